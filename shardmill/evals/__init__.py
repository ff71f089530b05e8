"""Scoring a model.

`loss.py` has the one held-out loss and bits per byte, for validation and `evaluate` alike, and
`rows.py` cuts tokens into rows for it. `split.py` chooses those that `evaluate` scores. A task in
`tasks.py` poses (context, ending) pairs, which `likelihood.py` scores.
"""
