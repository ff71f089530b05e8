"""The learning rate over time: a linear warm-up to the peak, and then a fall."""

import bisect
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer

from shardmill.training.config.run_config import RunConfig
from shardmill.training.config.sections import ScheduleConfig


def learning_rate(step: int, peak: float, schedule: ScheduleConfig, steps: int) -> float:
    """Return the rate of a step, counted from 1. It reaches its floor just after the last step."""
    if step <= schedule.warmup:
        return peak * step / schedule.warmup
    done = (step - 1 - schedule.warmup) / (steps - schedule.warmup)
    if schedule.schedule == "cosine":
        height = (1 + math.cos(math.pi * done)) / 2
    elif schedule.schedule == "linear":
        height = 1 - done
    elif schedule.schedule == "cooldown":
        height = min(1.0, (1 - done) / schedule.cooldown)
    else:
        height = 1.0
    return peak * (schedule.final_lr + (1 - schedule.final_lr) * height)


def follow_schedule(optimizers: list[Optimizer], step: int, config: RunConfig) -> None:
    """Set each group's rate for this step, and Muon's momentum."""
    momentum_warmup = config.optimizer.momentum_warmup if config.optimizer else 0
    for group in param_groups(optimizers):
        group["lr"] = learning_rate(step, group["initial_lr"], config.schedule, config.length.steps)
        if momentum_warmup and "momentum" in group:
            group["momentum"] = 0.85 + 0.1 * min((step - 1) / momentum_warmup, 1)


def last_step_at_peak(schedule: ScheduleConfig, steps: int) -> int | None:
    """Return the step before the cooldown. Up to there, a longer run would be just the same."""
    if schedule.schedule != "cooldown" or schedule.warmup >= steps:
        return None
    later = range(schedule.warmup + 1, steps + 1)

    def rate(step: int) -> float:
        return learning_rate(step, 1.0, schedule, steps)

    flat_steps = bisect.bisect(later, False, key=lambda step: rate(step) < rate(later[0]))
    return later[flat_steps - 1]


@contextmanager
def keeping_peak_rates(optimizers: list[Optimizer]) -> Iterator[None]:
    """Keep each group's peak rate under torch's name for it, and put it back for the next run."""
    for group in param_groups(optimizers):
        group.setdefault("initial_lr", group["lr"])
    try:
        yield
    finally:
        for group in param_groups(optimizers):
            group["lr"] = group.pop("initial_lr", group["lr"])


def param_groups(optimizers: list[Optimizer]) -> list[dict[str, Any]]:
    return [group for optimizer in optimizers for group in optimizer.param_groups]
