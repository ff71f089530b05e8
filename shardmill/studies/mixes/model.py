"""Predicts each held-out set's score from the weights of a mix.

For one set, with a weight `w` for each source:

    effective data = sum(value * w ** returns)
    score          = floor + scale * effective data ** -exponent + sum(cost * w)

A source's `value` says how much it helps on that set. `returns` is between 0 and 1, and makes more
of one source help less and less, so the best mix need not be a single source. Its `cost` lets a
source do harm, as a small one may when it repeats. The score is convex in the weights, so it has no
false minimum for a search to stop in.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from shardmill.errors import ShardmillError

# The Gaussian prior's mean and standard deviation for each parameter of a law, in their order:
# the offset, the log of the slope, the log of the exponent, and the logit of the returns. The log
# of each source's value follows them, and then each source's cost.
_PRIOR = [(0.0, 10.0), (0.0, 3.0), (-1.5, 1.0), (1.0, 1.5)]
_VALUE_PRIOR = (0.0, 3.0)
_COST_PRIOR = (0.0, 1.0)
# The prior weighs as much as it would if the noise were this share of the scores' spread.
_NOISE = 0.2
# A weight of 0 counts as this much, which keeps its logarithm finite.
_TINY = 1e-9
_MOST_STEPS = 200


@dataclass(frozen=True, eq=False)
class MixModel:
    """A fitted law for each set. Weights and scores are rescaled, so one prior suits any units."""

    laws: np.ndarray  # (sets, parameters)
    weight_unit: np.ndarray  # each source's largest weight in the trials
    score_mean: np.ndarray
    score_spread: np.ndarray

    @classmethod
    def fit(cls, mixes: ArrayLike, scores: ArrayLike) -> Self:
        """Fit to trials: `mixes` is (trials, sources), and `scores` is (trials, sets)."""
        mixes, scores = np.asarray(mixes, float), np.asarray(scores, float)
        check_trials(mixes, scores)
        largest = mixes.max(axis=0)
        unit = np.where(largest > 0, largest, 1)
        mean, spread = scores.mean(axis=0), scores.std(axis=0)
        targets = (scores - mean) / np.where(spread > 0, spread, 1)
        log_weights = np.log(mixes / unit + _TINY)
        laws = [_fit_law(log_weights, target) for target in targets.T]
        return cls(np.array(laws), unit, mean, spread)

    def predict(self, mixes: ArrayLike) -> np.ndarray:
        """Return the scores of (mixes, sources) as (mixes, sets), or of one mix as (sets,)."""
        log_weights = np.log(np.asarray(mixes, float) / self.weight_unit + _TINY)
        rows = np.atleast_2d(log_weights)
        scores = np.column_stack([_scores_and_gradients(law, rows)[0] for law in self.laws])
        scores = self.score_mean + self.score_spread * scores
        return scores if log_weights.ndim == 2 else scores[0]


def check_trials(mixes: np.ndarray, scores: np.ndarray) -> None:
    """Refuse trials that cannot be fitted, such as one whose training diverged."""
    if mixes.ndim != 2 or scores.ndim != 2 or len(mixes) != len(scores) or not len(mixes):
        raise ShardmillError(
            "a mix model needs a row of weights and a row of scores for each trial, "
            f"but got the shapes {mixes.shape} and {scores.shape}"
        )
    finite = np.isfinite(scores).all(axis=1)
    if not finite.all():
        raise ShardmillError(f"trial {finite.argmin() + 1} has a score that is not finite")


def _scores_and_gradients(
    law: np.ndarray, log_weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the score of each mix, and its derivative by each of the law's parameters.

    The power is written as `(data ** -exponent - 1) / exponent`. That is the same law, but its
    offset and slope stay finite as the exponent nears 0, so the fit converges.
    """
    offset, slope, exponent = law[0], np.exp(law[1]), np.exp(law[2])
    returns = 1 / (1 + np.exp(-law[3]))
    log_values, costs = law[4:].reshape(2, -1)
    weights = np.exp(log_weights)
    terms = np.exp(log_values + returns * log_weights)
    data = terms.sum(axis=1)
    log_data = np.log(data)
    curve = slope * np.expm1(-exponent * log_data) / exponent

    by_log_data = -slope * data**-exponent
    by_values = (by_log_data / data)[:, None] * terms
    by_exponent = by_log_data * log_data - curve
    by_returns = (by_values * log_weights).sum(axis=1) * returns * (1 - returns)
    gradients = np.column_stack(
        [np.ones_like(data), curve, by_exponent, by_returns, by_values, weights]
    )
    return offset + curve + weights @ costs, gradients


def _fit_law(log_weights: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Minimise the squared error plus the prior's penalty, by Levenberg-Marquardt."""
    sources = log_weights.shape[1]
    prior, width = np.array(_PRIOR + [_VALUE_PRIOR] * sources + [_COST_PRIOR] * sources).T
    pull = _NOISE / width

    def errors_and_gradients(law: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scores, gradients = _scores_and_gradients(law, log_weights)
        errors = np.concatenate([scores - target, pull * (law - prior)])
        return errors, np.vstack([gradients, np.diag(pull)])

    law, damping = prior, 1.0
    errors, gradients = errors_and_gradients(law)
    for _ in range(_MOST_STEPS):
        curvature = gradients.T @ gradients + damping * np.eye(len(law))
        step = np.linalg.solve(curvature, -gradients.T @ errors)
        # Most parameters are logarithms, so a long step could overflow.
        step /= max(1, np.abs(step).max())
        if np.abs(step).max() < 1e-5:
            break
        new_errors, new_gradients = errors_and_gradients(law + step)
        if new_errors @ new_errors < errors @ errors:
            law, errors, gradients = law + step, new_errors, new_gradients
            damping /= 3
        else:
            damping *= 4
    return law
