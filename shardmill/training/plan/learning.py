"""Why the learning rate is what it is, and the optimizer's other settings.

At a step, a parameter's rate is  `peak_rate` x its role's multiple x the schedule's factor.
This file chooses all three. `optim/groups.py` sorts parameters into roles, and
`optim/schedule.py` computes the factor.
"""

import math
from typing import Any

from shardmill.training.config.options import Settings
from shardmill.training.config.sections import FROM_PYTHON, OptimizerConfig, ScheduleConfig

_FINE_TUNING_RATE = 1e-4

# Every role has the one rate, unless the recipe below applies.
_PLAIN: dict[str, Any] = {
    "embedding_lr_mult": 1.0,
    "head_lr_mult": 1.0,
    "vector_lr_mult": 1.0,
    "betas": (0.9, 0.95),
    "adam_eps": 1e-8,
    "momentum_warmup": 0,
    "weight_decay": 0.1,
}
_SOPHIA = _PLAIN | {"betas": (0.965, 0.99), "weight_decay": 0.2}

# How the speedrun presets learn with Muon. At width 768 and 512K tokens a step, these are the
# values of modded-nanogpt's plain Muon baseline.
RECIPE: dict[str, Any] = {
    "embedding_lr_mult": 3.5,  # an update of 0.7 of the embedding's first standard deviation
    "head_lr_mult": 1.0,
    "vector_lr_mult": 3.75,
    "betas": (0.8, 0.95),
    "adam_eps": 1e-10,
    "momentum_warmup": 300,
    "weight_decay": 0.3125,  # times the rate, that is 1.25e-3 a step
    "embedding_decay": 0.05,  # 7e-4 a step
    "head_decay": 0.001,  # 4e-6 a step
}
RECIPE_SCHEDULE: dict[str, Any] = {"warmup": 0, "cooldown": 0.7}


def choose_learning(
    given: Settings,
    *,
    preset: str | None,
    width: int,
    tokens_per_step: int,
    steps: int,
    is_pretrained: bool,
) -> tuple[OptimizerConfig | None, ScheduleConfig]:
    """Choose what was not given. For the user's own optimizer there is only a schedule."""
    is_speedrun = preset is not None and preset.startswith("speedrun")
    optimizer = given.optimizer or ("muon" if is_speedrun else "adamw")
    uses_recipe = is_speedrun and optimizer == "muon"
    schedule = _choose_schedule(given, optimizer, uses_recipe, steps)
    if optimizer == FROM_PYTHON:
        return None, schedule

    usual = _SOPHIA if optimizer == "sophia" else _PLAIN
    if uses_recipe:
        usual = RECIPE
    chosen = usual | {"optimizer": optimizer}
    chosen["lr"] = peak_rate(
        given.lr, optimizer, uses_recipe, is_pretrained, width, tokens_per_step
    )
    # The matrices' decay holds for the embeddings and the head too, unless all is the recipe's.
    if given.weight_decay is not None or not uses_recipe:
        decay = usual["weight_decay"] if given.weight_decay is None else given.weight_decay
        chosen |= {"embedding_decay": decay, "head_decay": decay}
    return given.section(OptimizerConfig, **chosen), schedule


def peak_rate(
    given: float | None,
    optimizer: str,
    uses_recipe: bool,
    is_pretrained: bool,
    width: int,
    tokens_per_step: int,
) -> float:
    """Return the peak learning rate of the weight matrices."""
    # It is --lr, or in the TOML file. A resumed run has its checkpoint's, and refuses another.
    if given is not None:
        return given
    # A fine-tune has a low rate, so that it keeps what the model knows.
    if is_pretrained:
        return _FINE_TUNING_RATE

    # A wider model needs a lower rate. The constants are the rates at GPT-2's width of 768.
    if optimizer == "muon":
        rate = 4e-3 * math.sqrt(768 / width)
    elif optimizer == "adamw":
        rate = 6e-4 * 768 / width
    else:  # most of Sophia's updates are at the full rate, so it cannot follow AdamW upwards
        rate = min(6e-4 * 768 / width, 6e-4)

    # In the recipe the rate also goes with the square root of the batch, from 1/4 to 2 times.
    # The rate above is known to be good at 2K tokens a step up to width 256, by our measurements,
    # and at 512K from width 768 on.
    if uses_recipe:
        between = min(max(math.log(width / 256, 3), 0), 1)
        known_batch = 2 ** (11 + 8 * between)
        rate *= min(max(math.sqrt(tokens_per_step / known_batch), 0.25), 2)

    return float(f"{rate:.2g}")  # two digits


def _choose_schedule(
    given: Settings, optimizer: str, uses_recipe: bool, steps: int
) -> ScheduleConfig:
    schedule = given.schedule or ("cooldown" if optimizer == "muon" else "cosine")
    chosen = {
        "schedule": schedule,
        "warmup": min(steps // 10, 2000),
        "cooldown": 0.6,
        "final_lr": 0.1 if schedule == "cosine" else 0.0,
    }
    if uses_recipe:
        chosen |= RECIPE_SCHEDULE
    return given.section(ScheduleConfig, **chosen)
