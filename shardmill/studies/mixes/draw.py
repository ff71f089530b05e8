"""Draws the mixes that the trials train on."""

import numpy as np
from numpy.typing import ArrayLike

# Each trial is the best of this many draws. More would push the trials into the corners.
_CANDIDATES = 4


def draw_mixes(natural: ArrayLike, caps: ArrayLike, count: int, seed: int) -> np.ndarray:
    """Return `count` mixes, one to a row. Each sums to 1 and is within `caps`.

    A draw is a flat Dirichlet sample, tilted towards a centre that lies between the natural shares
    and the most even mix that the caps allow. A Dirichlet whose mean is the natural shares would
    give a small source almost nothing in almost every trial.

    A row depends only on the rows before it, so a larger `count` adds rows and changes none.
    """
    natural, caps = np.asarray(natural, float), np.asarray(caps, float)
    even = within_caps(np.ones_like(natural), caps)
    random = np.random.default_rng(seed)
    mixes = np.empty((count, len(natural)))
    for trial in range(count):
        evenness = random.random((_CANDIDATES, 1))
        centres = (1 - evenness) * natural + evenness * even
        draws = centres * random.exponential(size=centres.shape)
        candidates = np.array([within_caps(draw, caps) for draw in draws])
        mixes[trial] = _farthest(candidates, mixes[:trial], caps)
    return mixes


def within_caps(weights: np.ndarray, caps: np.ndarray) -> np.ndarray:
    """Scale positive weights to sum to 1. What a cap cuts off goes to the others, in proportion."""
    capped = np.zeros(len(weights), bool)
    while not capped.all():
        scale = max(1 - caps[capped].sum(), 0) / weights[~capped].sum()
        shares = np.where(capped, caps, weights * scale)
        if not (shares > caps).any():
            return shares
        capped |= shares > caps
    return caps.copy()


def _farthest(candidates: np.ndarray, earlier: np.ndarray, caps: np.ndarray) -> np.ndarray:
    """Return the candidate that is farthest from every earlier mix, so few trials leave no gap.

    A share is measured against its cap, which gives a small source as much say as a large one.
    """
    limits = np.minimum(caps, 1)
    gaps = np.sqrt(candidates / limits)[:, None] - np.sqrt(earlier / limits)
    nearest = np.linalg.norm(gaps, axis=2).min(axis=1, initial=np.inf)
    return candidates[nearest.argmax()]
