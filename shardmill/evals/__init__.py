"""Scores a model, on held-out text or on tasks.

*Held-out text* gives a loss and bits per byte. `split.py` chooses the tokens that `evaluate`
scores, `rows.py` cuts them into rows, and `loss.py` scores the rows. Validation during training
uses the last two as well, so both give the same figures.

A *held-out set* is any text of the user's. `val_sets.py` reads it, `val_set_loss.py` scores it.

A *task*, such as HellaSwag, is a file of examples. `tasks/` turns each example into pairs of a
prompt and an ending, and `endings.py` tokenizes those. `likelihood.py` measures how likely the
model finds each ending, and `shared_prefix.py` lets the endings share their prompt's forward pass.
"""
