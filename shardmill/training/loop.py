"""The training loop. `callbacks/` has all that happens between two steps."""

import time
from collections.abc import Callable, Sequence

from shardmill.training.callbacks.step import Callback, Step
from shardmill.training.trainer import Trainer


def take_steps(
    trainer: Trainer,
    callbacks: Sequence[Callback],
    has_signal: Callable[[], bool],
    is_save_overdue: Callable[[], bool],
    fault: Callable[[], str | None],
) -> bool:
    """Train to the last step and return True, or return False if the run stops before that.

    Ranks learn of a signal, the time or a fault at different moments. So each step adds up their
    requests, and all act on them after the same step.
    """

    def requests() -> tuple[bool, bool, bool]:
        return has_signal(), is_save_overdue(), fault() is not None

    steps = trainer.config.length.steps
    while trainer.step < steps:
        started = time.perf_counter()
        metrics, (must_stop, must_save, has_failed) = trainer.train_step(requests)
        if has_failed:
            trainer.ranks.raise_together(fault())
        step = Step(
            number=trainer.step,
            is_last=trainer.step == steps,
            metrics=metrics,
            seconds=time.perf_counter() - started,
            is_stopping=must_stop,
            is_save_overdue=must_save,
        )
        for callback in callbacks:
            callback.after_step(trainer, step)
        if step.is_stopping:
            return False
    return True
