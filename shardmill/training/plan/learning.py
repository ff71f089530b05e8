"""Why the learning rate is what it is, and the optimizer's other settings.

At a step, a parameter's rate is  `peak_rate` x its role's multiple x the schedule's factor.
This file chooses all three. `optim/groups.py` sorts parameters into roles, and
`optim/schedule.py` computes the factor. The defaults follow from where the model comes from:

    the model                    optimizer  schedule  warm-up  multiples, betas  peak rate
    a speedrun preset            Muon       cooldown  none     `RECIPE`          by width and batch
    another preset, or a module  AdamW      cosine    a tenth  `_PLAIN`          by width
    a fine-tune, as with --init  AdamW      cosine    a tenth  `_PLAIN`          1e-4

So a fine-tune of a speedrun run does not learn as that run did. A speedrun preset with another
--optimizer loses the recipe too. On a CPU, the recipe may also have a sampled softmax.
"""

import math
from typing import Any

from shardmill.errors import SettingError, named
from shardmill.training.config.options import Settings
from shardmill.training.config.sections import LossConfig, OptimizerConfig, ScheduleConfig
from shardmill.training.config.setting import FROM_PYTHON
from shardmill.training.costs import Costs

_FINE_TUNING_RATE = 1e-4
_LARGE_VOCABULARY = 32_000

# Two widths, each with the tokens a step at which its rate is known to be good.
_NARROW_WIDTH, _NARROW_BATCH = 256, 2**11  # by our own measurements
_WIDE_WIDTH, _WIDE_BATCH = 768, 2**19  # modded-nanogpt's

# Every role has the one rate, unless the recipe below applies.
_PLAIN: dict[str, Any] = {
    "embedding_lr_mult": 1.0,
    "head_lr_mult": 1.0,
    "vector_lr_mult": 1.0,
    "betas": (0.9, 0.95),
    "adam_eps": 1e-8,
    "momentum_warmup": 0,
    "weight_decay": 0.1,
    "embedding_decay": 0.1,
    "head_decay": 0.1,
}
_SOPHIA = _PLAIN | {
    "betas": (0.965, 0.99),
    "weight_decay": 0.2,
    "embedding_decay": 0.2,
    "head_decay": 0.2,
}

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
    known: Settings,
    *,
    preset: str | None,
    width: int,
    tokens_per_step: int,
    steps: int,
    is_pretrained: bool,
) -> tuple[OptimizerConfig | None, ScheduleConfig]:
    """Choose what is not yet known. For the user's own optimizer there is only a schedule."""
    uses_recipe = _uses_recipe(known, preset, is_pretrained)
    optimizer = known.optimizer or ("muon" if uses_recipe else "adamw")
    schedule = _choose_schedule(known, optimizer, uses_recipe, steps)
    if optimizer == FROM_PYTHON:
        return None, schedule

    defaults = _SOPHIA if optimizer == "sophia" else _PLAIN
    if uses_recipe:
        defaults = RECIPE
    # --weight-decay is for the embeddings and the head too, even where the recipe has its own.
    if known.weight_decay is not None:
        defaults = defaults | dict.fromkeys(["embedding_decay", "head_decay"], known.weight_decay)

    # A rate from --lr, the TOML file or the checkpoint wins over this default, as for all settings.
    if is_pretrained:  # a low rate keeps what the model knows
        lr = _FINE_TUNING_RATE
    else:
        lr = peak_rate(optimizer, uses_recipe, width, tokens_per_step)
    return known.section(OptimizerConfig, optimizer=optimizer, lr=lr, **defaults), schedule


def choose_loss(
    known: Settings, *, preset: str | None, costs: Costs, is_cuda: bool, is_pretrained: bool
) -> LossConfig:
    """Choose a sampled softmax only where it is known to reach a loss sooner."""
    has_curriculum = known.curriculum not in (None, "none")
    if known.sampled_softmax and has_curriculum:
        raise SettingError(
            f"{named('curriculum')} ranks rows by their whole loss, which "
            f"{named('sampled_softmax')} does not compute: turn one off",
            "sampled_softmax",
        )
    if known.sampled_softmax and not costs.chunk_tokens:
        raise SettingError(
            f"{named('sampled_softmax')} needs shardmill's GPT, with its own head: turn it off",
            "sampled_softmax",
        )
    pays = (
        _uses_recipe(known, preset, is_pretrained)
        and not is_cuda
        and costs.vocab_size >= _LARGE_VOCABULARY
        and costs.vocab_size * costs.width > costs.hidden_parameters
    )
    return known.section(LossConfig, sampled_softmax=pays and not has_curriculum)


def _uses_recipe(known: Settings, preset: str | None, is_pretrained: bool) -> bool:
    is_new_speedrun = not is_pretrained and (preset or "").startswith("speedrun")
    return is_new_speedrun and known.optimizer in (None, "muon")


def peak_rate(optimizer: str, uses_recipe: bool, width: int, tokens_per_step: int) -> float:
    """Return the default peak learning rate of a new model's weight matrices.

    The default on a CPU is speedrun-tiny, of width 128, with 2,048 tokens a step. That is its
    reference batch, so its rate is 0.004 x sqrt(768 / 128) x 1 = 0.0098.
    """
    # A wider model needs a lower rate. The constants are the rates at GPT-2's width of 768.
    if optimizer == "muon":
        # Our Muon multiplies each update by 0.2 x sqrt(the matrix's longer side), to give it the
        # size of AdamW's. So this rate is below the 0.02 or so of a Muon that does not.
        rate = 4e-3 * math.sqrt(768 / width)
    elif optimizer == "adamw":
        rate = 6e-4 * 768 / width
    else:  # most of Sophia's updates are at the full rate, so it cannot follow AdamW upwards
        rate = min(6e-4 * 768 / width, 6e-4)

    # In the recipe the rate also goes with the square root of the batch, from 1/4 to 2 times.
    if uses_recipe:
        batch_factor = math.sqrt(tokens_per_step / reference_batch(width))
        rate *= min(max(batch_factor, 0.25), 2)

    return float(f"{rate:.2g}")  # two digits


def reference_batch(width: int) -> float:
    """Return the tokens a step that suit this width's rate.

    Between the two known widths, it follows a straight line on logarithmic axes.
    """
    width = min(max(width, _NARROW_WIDTH), _WIDE_WIDTH)
    share_of_the_way = math.log(width / _NARROW_WIDTH, _WIDE_WIDTH / _NARROW_WIDTH)
    return _NARROW_BATCH * (_WIDE_BATCH / _NARROW_BATCH) ** share_of_the_way


def _choose_schedule(
    known: Settings, optimizer: str, uses_recipe: bool, steps: int
) -> ScheduleConfig:
    schedule = known.schedule or ("cooldown" if optimizer == "muon" else "cosine")
    defaults = {
        "schedule": schedule,
        "warmup": min(steps // 10, 2000),
        "cooldown": 0.6,
        "final_lr": 0.1 if schedule == "cosine" else 0.0,
    }
    if uses_recipe:
        defaults |= RECIPE_SCHEDULE
    return known.section(ScheduleConfig, **defaults)
