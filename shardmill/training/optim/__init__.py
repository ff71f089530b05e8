"""Optimizers, and the schedule of their rates.

Each row of `config.OPTIMIZERS` has a module here with a function `build`. An optimizer that needs
more than gradients, as Sophia does, is also a `trainer.Hook`.
"""

import importlib
import math
from collections.abc import Callable, Sequence

from torch import nn
from torch.optim import Optimizer

from shardmill.errors import SettingError
from shardmill.training.config import Settings
from shardmill.training.distributed import Ranks

Optimizers = Optimizer | Sequence[Optimizer]
OwnOptimizer = Optimizers | Callable[[nn.Module], Optimizers]


def build_optimizers(
    model: nn.Module, vocab_size: int, settings: Settings, ranks: Ranks, own: OwnOptimizer | None
) -> list[Optimizer]:
    if own is None:
        module = importlib.import_module(f"{__name__}.{settings.optimizer}")
        own = module.build(model, vocab_size, settings, ranks)
    made = own(model) if callable(own) else own
    optimizers = list(made) if isinstance(made, Sequence) else [made]
    if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
        raise SettingError(
            "--optimizer takes a name, a torch optimizer, or a function from the model to one or "
            f"to a list of them. This is a {type(made).__name__}"
        )
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    if not {p for group in groups for p in group["params"]} <= set(model.parameters()):
        raise SettingError("--optimizer has parameters that are not the model's: give a function")
    for group in groups:
        group.setdefault("initial_lr", group["lr"])  # torch's name for the peak of a schedule
    return optimizers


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
