"""What happens between two steps.

A *callback* has an `after_step(trainer, step)`. `loop.py` calls each in turn, with one `Step` on
which it leaves its results for those that follow. `fit.py` lists them, in this order:

1. `when_to_save.py` stops the run if it cannot save.
2. `validation.py` and `tasks.py` score the model and write samples, if they are due.
3. `logging.py` writes a line of metrics.jsonl, and `trackers.py` sends it on.
4. `user.py` calls the user's own functions.
5. `when_to_save.py` writes a checkpoint, if one is due, and `plot.py` then redraws loss.png.
"""
