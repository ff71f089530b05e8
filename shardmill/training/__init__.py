"""Training: settings become a config, a trainer takes steps, and checkpoints record the result.

- `config/` declares every *setting* once. `Settings` holds those that are known, and a
  `RunConfig` holds all of them, resolved.
- `plan/` resolves them. `plan/learning.py` shows where the learning rate comes from.
- `data/` opens shards or text as a *corpus*, and picks the text to validate on.
- `trainer.py` takes one optimizer step. `loop.py` repeats it, and runs `callbacks/` after each:
  validation, tasks, samples, logging, trackers and saving. `fit.py` puts these together.
- `checkpoint/` reads and writes a run's folder. `checkpoint/state.py` says what a checkpoint holds.
- `optim/` has the optimizers and the rate's schedule, and `extras/` two rarely used methods.

The other files fit a run to its machine: `build.py` puts the model there, `costs.py` and
`memory.py` estimate what it needs, `trials.py` tries it, and `distributed.py` joins the ranks.
"""
