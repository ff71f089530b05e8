"""Scoring a model.

`loss.py` has the one held-out loss and bits per byte, for validation and `evaluate` alike, and
`split.py` cuts a whole split into rows for it. A task in `tasks.py` poses (context, ending) pairs,
which `likelihood.py` scores.
"""
