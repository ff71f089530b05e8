"""Training: `train` makes a plan of the settings, a trainer carries it out, and a `Run` is left.

`config.py` declares each setting once, and `plan.py` completes those that were given, with
`defaults.py`. A `Corpus` is the data. `trainer.py` has the step, and `loop.py` what happens between
steps: `validation.py` and `saving.py`.
"""
