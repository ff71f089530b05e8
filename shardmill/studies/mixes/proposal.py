"""Finds the mix that a fitted model expects to score best."""

import numpy as np
from numpy.typing import ArrayLike

from shardmill.studies.mixes.draw import within_caps
from shardmill.studies.mixes.model import MixModel

# What one nat of KL divergence from the natural shares costs, in bits per byte.
# At 0.05, as in Olmix, the penalty for raising a tiny source can be as large as the gain from it.
KL_WEIGHT = 0.005
_SMALLEST_MOVE = 1e-7


def propose(
    model: MixModel, natural: ArrayLike, caps: ArrayLike, kl_weight: float = KL_WEIGHT
) -> np.ndarray:
    """Return the mix within `caps` with the least mean predicted score plus KL penalty.

    The penalty keeps the mix near the natural shares where the trials show no difference.

    The search moves weight from one source to another, and halves the amount when no move helps.
    The objective is convex, so the search ends at the best mix.
    """
    natural, caps = np.asarray(natural, float), np.asarray(caps, float)

    def objective(mixes: np.ndarray) -> np.ndarray:
        divergence = (mixes * np.log(np.where(mixes > 0, mixes / natural, 1))).sum(axis=1)
        return model.predict(mixes).mean(axis=1) + kl_weight * divergence

    sources = np.eye(len(natural))
    # These pairs include each source with itself. The first is therefore the mix as it is.
    giver, taker = np.indices(sources.shape).reshape(2, -1)
    directions = sources[taker] - sources[giver]
    mix, move = within_caps(natural, caps), 0.25
    while move > _SMALLEST_MOVE:
        room = np.minimum(mix[giver], caps[taker] - mix[taker])
        candidates = np.minimum(mix + np.minimum(room, move)[:, None] * directions, caps)
        costs = objective(candidates)
        if costs.min() < costs[0] - 1e-12:
            mix = candidates[costs.argmin()]
        else:
            move /= 2
    return mix
