"""Fits a classifier's weights by logistic regression, and measures its AUC on held-out examples."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch

from shardmill.console import Progress
from shardmill.ops.classifier import BUCKETS
from shardmill.ops.classifier.examples import Examples
from shardmill.ops.classifier.features import add_rows, multiply
from shardmill.ops.classifier.model import Classifier, sigmoid

FOLDS = 5
_ENOUGH_HELD_OUT = 2000  # on each side. The AUC is then known well, so other folds are not tried.

# The loss is a sum over the examples, so the more there are, the less this penalty matters.
_PENALTY = 0.1  # times half the sum of the squared weights
_MOST_STEPS = 100
_TOLERANCE = 1e-7  # of the loss for each example: L-BFGS stops when a step gains less


class _Side(NamedTuple):
    examples: Examples
    sign: int  # 1 for good, and -1 for bad
    shares: np.ndarray  # of each example in the loss. They add up to a half.


def fit(good: Examples, bad: Examples, without_fold: int | None = None) -> Classifier:
    """Fit a classifier to all examples, or all but one fold. Both sides count the same in all."""
    sides, counts = [], []
    for examples, sign in ((good, 1), (bad, -1)):
        is_used = _folds_of(examples) != without_fold
        sides.append(_Side(examples, sign, is_used / is_used.sum() / 2))
        counts.append(is_used.sum())
    # Sides of unequal sizes tell as much as this many examples would, if half were good.
    penalty = _PENALTY / (4 / (1 / counts[0] + 1 / counts[1]))

    buckets = _buckets_in(good, bad)  # the others keep the weight 0, and cost L-BFGS no time
    # These are the weights of those buckets, and then the bias.
    parameters = torch.zeros(len(buckets) + 1, dtype=torch.float32, device="cpu")

    def current() -> Classifier:
        weights = np.zeros(BUCKETS, np.float32)
        weights[buckets] = parameters.numpy()[:-1]
        return Classifier(weights, parameters.numpy()[-1:].copy())

    def evaluate() -> float:
        loss, gradient, bias_gradient = _loss_and_gradient(current(), sides)
        weights = parameters.numpy()[:-1].astype(np.float64)
        gradient = np.append(gradient[buckets] + penalty * weights, bias_gradient)
        parameters.grad = torch.from_numpy(gradient).float()
        progress.advance(1)
        return loss + penalty / 2 * (weights**2).sum()

    optimizer = torch.optim.LBFGS(
        [parameters],
        max_iter=_MOST_STEPS,
        tolerance_grad=0,
        tolerance_change=_TOLERANCE,
        history_size=10,
        line_search_fn="strong_wolfe",
    )
    label = "fitting" if without_fold is None else f"fitting without fold {without_fold + 1}"
    with _one_thread(), Progress(label, None, "passes") as progress:
        optimizer.step(evaluate)
    return current()


def cross_validate(good: Examples, bad: Examples) -> tuple[float, list[float]]:
    """Hold out one fold after another, and return the AUC and its 95% interval."""
    good_logits = bad_logits = np.zeros(0)
    for fold in range(FOLDS):
        classifier = fit(good, bad, fold)
        good_logits = np.append(good_logits, _logits_of_fold(classifier, good, fold))
        bad_logits = np.append(bad_logits, _logits_of_fold(classifier, bad, fold))
        if min(len(good_logits), len(bad_logits)) >= _ENOUGH_HELD_OUT:
            break
    auc = _auc_of(good_logits, bad_logits)
    return auc, _interval_of(auc, len(good_logits), len(bad_logits))


def _logits_of_fold(classifier: Classifier, examples: Examples, fold: int) -> np.ndarray:
    batches = examples.batches()
    products = [multiply(*features, classifier.weights) * scales for _, features, scales in batches]
    return np.concatenate(products)[_folds_of(examples) == fold] + classifier.bias


def _auc_of(good: np.ndarray, bad: np.ndarray) -> float:
    """Return the share of pairs in which the good score is above the bad one. A tie is a half."""
    bad = np.sort(bad)
    below = bad.searchsorted(good, "left") + bad.searchsorted(good, "right")
    return float(below.mean() / 2 / len(bad))


def _interval_of(auc: float, good: int, bad: int) -> list[float]:
    """Return a 95% interval for a cross-validated AUC: the true values that may have given it.

    This is Newcombe's score method, which also works at an AUC of 1. The variance is doubled, since
    two examples each help to fit the model that scores the other.
    """
    true = np.linspace(0, 1, 1001)
    shared = ((good + bad) / 2 - 1) * ((1 - true) / (2 - true) + true / (1 + true))
    variance = 2 * true * (1 - true) * (1 + shared) / (good * bad)
    plausible = true[np.abs(auc - true) <= 1.96 * np.sqrt(variance) + 0.0005]
    return plausible[[0, -1]].round(3).tolist()


def _folds_of(examples: Examples) -> np.ndarray:
    """Deal the examples out in turn. A hash of their text has shuffled them already."""
    return np.arange(len(examples)) % FOLDS


def _buckets_in(*sides: Examples) -> np.ndarray:
    sums = np.zeros(BUCKETS)
    for examples in sides:
        for _, features, scales in examples.batches():
            add_rows(*features, scales, sums)
    return np.flatnonzero(sums)


def _loss_and_gradient(
    classifier: Classifier, sides: list[_Side]
) -> tuple[float, np.ndarray, float]:
    """Return the mean logistic loss, and its gradients for the weights and for the bias."""
    loss, gradient, bias_gradient = 0.0, np.zeros(BUCKETS), 0.0
    for examples, sign, shares in sides:
        for rows, features, scales in examples.batches():
            margins = sign * (multiply(*features, classifier.weights) * scales + classifier.bias)
            slopes = -sign * shares[rows] * sigmoid(-margins)
            loss += (shares[rows] * np.logaddexp(0, -margins)).sum()
            add_rows(*features, slopes * scales, gradient)
            bias_gradient += slopes.sum()
    return loss, gradient, bias_gradient


@contextmanager
def _one_thread() -> Iterator[None]:
    """Keep torch to one thread, since the rounding of its sums depends on their number."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
