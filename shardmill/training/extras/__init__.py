"""Two methods that a usual run does not use: the Sophia optimizer, and the LFR curriculum.

Each has an `after_update(trainer, metrics)`, which the trainer calls after every optimizer step,
and may add to the log with `logged_metrics(trainer)`.
"""
