"""How the speedrun presets learn with Muon.

At width 768 and 512K tokens a step, these are the values of modded-nanogpt's plain Muon baseline.
"""

import math

from shardmill.training.config.options import OPTIMIZERS, TABLE_DECAYS, Settings

RECIPE = {
    "embedding_lr_mult": 3.5,  # a step of 0.7 of the embedding's first deviation
    "head_lr_mult": 1.0,
    "vector_lr_mult": 3.75,
    "betas": (0.8, 0.95),
    "adam_eps": 1e-10,
    "momentum_warmup": 300,
    "weight_decay": 0.3125,  # 1.25e-3 a step
    "embedding_decay": 0.05,  # 7e-4
    "head_decay": 0.001,  # 4e-6
    "warmup": 0,
}
_COOLDOWN = 0.7


def follow_recipe(settings: Settings, width: int) -> None:
    lr = OPTIMIZERS["muon"].lr(width) * _batch_factor(settings.batch_size * settings.seq_len, width)
    settings.set_defaults(**dict.fromkeys(TABLE_DECAYS, settings.weight_decay))
    settings.set_defaults(lr=float(f"{lr:.2g}"), schedule="cooldown", **RECIPE)
    if settings.schedule == "cooldown":
        settings.set_defaults(cooldown=_COOLDOWN)


def _batch_factor(tokens: int, width: int) -> float:
    """The square root of the batch, over one at which the rate of this width is known to be good.

    That is 2K tokens up to width 256, by our measurements, and 512K from width 768 on.
    """
    between = min(max(math.log(width / 256, 3), 0), 1)
    return min(max(math.sqrt(tokens / 2 ** (11 + 8 * between)), 0.25), 2)
