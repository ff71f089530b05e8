"""The commands that make and use a run, which is the folder that `shardmill train` writes.

`train.py` starts or resumes a run. `generate.py`, `evaluate.py` and `export.py` use its model, or a
pretrained one. Their options are in `options.py`, and `trained_model.py` loads the model for them.
`run.py` offers the same three as methods of `Run`, which loads the model only once.

`compare.py` sets runs side by side, and `trace.py` shows the batch that a run trained on at a step.
`comparison.py`, `history.py` and `token_losses.py` do their work, and `plots.py` draws runs.
"""
