"""Optimizers, and the schedule of their rates.

Each row of `config.OPTIMIZERS` has a module here with a function `build`. An optimizer that needs
more than gradients, as Sophia does, has `after_update(trainer, metrics)`, and may add
to the log with `logged_metrics(trainer)`.
"""

import bisect
import importlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.optim import Optimizer

from shardmill.errors import SettingError, named
from shardmill.training.config.options import Settings
from shardmill.training.distributed import Ranks

Optimizers = Optimizer | Sequence[Optimizer]
OwnOptimizer = Optimizers | Callable[[nn.Module], Optimizers]


def build_optimizers(
    model: nn.Module, vocab_size: int, settings: Settings, ranks: Ranks, own: OwnOptimizer | None
) -> list[Optimizer]:
    if own is None:
        module = importlib.import_module(f"{__name__}.{settings.optimizer}")
        return module.build(model, vocab_size, settings, ranks)
    is_torchs_class = getattr(own, "__module__", "").startswith("torch.optim")  # wants parameters
    made = own(model) if callable(own) and not is_torchs_class else own
    optimizers: list[Any] = list(made) if isinstance(made, Sequence) else [made]
    if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
        raise SettingError(
            f"{named('optimizer')} takes a name, a torch optimizer, or a function from the model "
            f"to one or to a list of them. This is {made!r:.60}",
            "optimizer",
        )
    parameters = [p for group in param_groups(optimizers) for p in group["params"]]
    if not set(parameters) <= set(model.parameters()):
        raise SettingError(
            f"{named('optimizer')} has parameters that are not the model's: give a function",
            "optimizer",
        )
    if len(set(parameters)) < len(parameters):
        raise SettingError(
            f"{named('optimizer')} would update a parameter twice: give a tied one only once",
            "optimizer",
        )
    if any(group.get("lr") is None for group in param_groups(optimizers)):
        raise SettingError(
            f"{named('optimizer')} needs an lr in each group, for the schedule to scale",
            "optimizer",
        )
    return optimizers


def param_groups(optimizers: list[Optimizer]) -> list[dict[str, Any]]:
    return [group for optimizer in optimizers for group in optimizer.param_groups]


@contextmanager
def scheduled(optimizers: list[Optimizer]) -> Iterator[None]:
    """Keep each group's peak rate under torch's name for it, and put it back for the next run."""
    for group in param_groups(optimizers):
        group.setdefault("initial_lr", group["lr"])
    try:
        yield
    finally:
        for group in param_groups(optimizers):
            group["lr"] = group.pop("initial_lr", group["lr"])


def follow_schedule(optimizers: list[Optimizer], step: int, settings: Settings) -> None:
    """Set each group's rate for this step, and Muon's momentum."""
    for group in param_groups(optimizers):
        group["lr"] = learning_rate(step, group["initial_lr"], settings)
        if settings.momentum_warmup and "momentum" in group:
            group["momentum"] = 0.85 + 0.1 * min((step - 1) / settings.momentum_warmup, 1)


def cooldown_start(settings: Settings) -> int | None:
    """The last step at the full rate, which a longer run would have taken just the same."""
    if settings.schedule != "cooldown" or settings.warmup >= settings.steps:
        return None
    later = range(settings.warmup + 1, settings.steps + 1)
    peak = learning_rate(later[0], 1.0, settings)
    flat = bisect.bisect(later, False, key=lambda step: learning_rate(step, 1.0, settings) < peak)
    return later[flat - 1]


def learning_rate(step: int, peak: float, settings: Settings) -> float:
    """The rate of a step, counted from 1. It reaches its floor just after the last step."""
    if step <= settings.warmup:
        return peak * step / settings.warmup
    done = (step - 1 - settings.warmup) / (settings.steps - settings.warmup)
    if settings.schedule == "cosine":
        height = (1 + math.cos(math.pi * done)) / 2
    elif settings.schedule == "linear":
        height = 1 - done
    elif settings.schedule == "cooldown":
        height = min(1.0, (1 - done) / settings.cooldown)
    else:
        height = 1.0
    return peak * (settings.final_lr + (1 - settings.final_lr) * height)
