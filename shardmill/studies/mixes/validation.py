"""Measures how well a mix model predicts trials that it has not seen."""

import numpy as np
from numpy.typing import ArrayLike

from shardmill.errors import ShardmillError
from shardmill.studies.mixes.model import MixModel, check_trials

_MOST_FOLDS = 20


def held_out_predictions(mixes: ArrayLike, scores: ArrayLike) -> np.ndarray:
    """Predict each trial's scores with a model that was fitted without it, as (trials, sets).

    Up to 20 trials are left out one at a time. More are dealt into 20 folds, to bound the time.
    """
    mixes, scores = np.asarray(mixes, float), np.asarray(scores, float)
    check_trials(mixes, scores)
    if len(mixes) < 2:
        raise ShardmillError(f"holding a trial out takes at least 2 trials, not {len(mixes)}")
    folds = np.arange(len(mixes)) % _MOST_FOLDS
    predictions = np.empty_like(scores)
    for fold in np.unique(folds):
        held_out = folds == fold
        model = MixModel.fit(mixes[~held_out], scores[~held_out])
        predictions[held_out] = model.predict(mixes[held_out])
    return predictions


def spearman(a: ArrayLike, b: ArrayLike) -> float:
    """Return the rank correlation of two sequences. Equal values share their mean rank.

    A constant sequence ranks nothing, so it gives 0, which JSON can hold and NaN cannot.
    """
    ranks_a, ranks_b = _centred_ranks(a), _centred_ranks(b)
    norm = np.sqrt((ranks_a @ ranks_a) * (ranks_b @ ranks_b))
    return float(ranks_a @ ranks_b / norm) if norm else 0.0


def _centred_ranks(values: ArrayLike) -> np.ndarray:
    _, group, sizes = np.unique(np.asarray(values, float), return_inverse=True, return_counts=True)
    ranks = sizes.cumsum() - sizes / 2
    return ranks[group] - len(group) / 2
