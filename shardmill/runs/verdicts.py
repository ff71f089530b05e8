"""Decides from the scores of several seeds whether one arm is better than another."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Literal, NamedTuple

import numpy as np

CONFIDENCE = 0.95
HEADINGS = ["difference", f"{CONFIDENCE:.0%} interval", "verdict"]  # of `Verdict.cells`


class Verdict(NamedTuple):
    """How an arm differs from the baseline. One seed gives no interval."""

    difference: float
    interval: list[float] | None
    verdict: Literal["better", "worse", "cannot tell"]

    def cells(self, form: str = ".4f") -> list[str]:
        """Return the three fields as text."""
        bounds = [f"{bound:+{form}}" for bound in self.interval or ()]
        return [f"{self.difference:+{form}}", " to ".join(bounds) or "needs 2 seeds", self.verdict]


def judge(
    scores: Sequence[float], baseline: Sequence[float], *, lower_is_better: bool = True
) -> Verdict:
    """Compare paired scores by Student's t-test. Pairing cancels what a seed does to both arms."""
    differences = [own - other for own, other in zip(scores, baseline, strict=True)]
    mean, count = fmean(differences), len(differences)
    if count < 2:
        return Verdict(mean, None, "cannot tell")
    margin = _t_quantile(count - 1) * stdev(differences) / math.sqrt(count)
    interval = [mean - margin, mean + margin]
    if abs(mean) <= margin:
        return Verdict(mean, interval, "cannot tell")
    return Verdict(mean, interval, "better" if (mean < 0) == lower_is_better else "worse")


def _t_quantile(degrees: int) -> float:
    """Return the bound that Student's t stays within, on both sides, with a chance of CONFIDENCE.

    The angle `atan(t / sqrt(degrees))` has a density in proportion to `cos ** (degrees - 1)`.
    """
    angles = np.linspace(0, math.pi / 2, 10_001)
    density = np.cos((angles[:-1] + angles[1:]) / 2) ** (degrees - 1)
    chances = np.append(0, density.cumsum()) / density.sum()
    return math.sqrt(degrees) * math.tan(np.interp(CONFIDENCE, chances, angles))
