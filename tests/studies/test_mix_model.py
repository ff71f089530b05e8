"""The mathematics of tune-mix, against laws that do not have the model's own form."""

import numpy as np
import pytest

from shardmill import ShardmillError
from shardmill.studies.mixes.draw import draw_mixes, within_caps
from shardmill.studies.mixes.model import MixModel, _scores_and_gradients
from shardmill.studies.mixes.proposal import KL_WEIGHT, propose
from shardmill.studies.mixes.validation import held_out_predictions, spearman

NATURAL = np.array([0.6, 0.394, 0.006])
CAPS = np.array([1, 1, 0.3])


def exponential(mixes):
    """Olmix's law, for a set that resembles the smallest source."""
    return 1.8 + 0.3 * np.exp(-mixes @ [[0.3], [0.1], [8]])


def own_sets(mixes):
    """A set for each source, which only that source helps."""
    return 2 - 0.08 * np.log(mixes / CAPS + 0.05)


def blended_set(mixes):
    """One set that holds all three kinds of text, so its best mix has every source."""
    return own_sets(mixes) @ [[0.4], [0.2], [0.4]]


def overfitting(mixes):
    """The small source helps at first, and does harm once it repeats too often."""
    share = mixes[:, 2:] / CAPS[2]
    return 2 - 0.1 * np.log(share + 0.05) + 0.3 * share**2


def trials(law, seed, count=15, noise=0.01):
    mixes = draw_mixes(NATURAL, CAPS, count, seed)
    scores = law(mixes)
    return mixes, scores + np.random.default_rng([seed, 1]).normal(0, noise, scores.shape)


def grid(caps):
    first, last = np.meshgrid(np.linspace(0, caps[0], 121), np.linspace(0, caps[2], 121))
    mixes = np.c_[first.ravel(), 1 - first.ravel() - last.ravel(), last.ravel()]
    return mixes[(mixes[:, 1] >= 0) & (mixes[:, 1] <= caps[1])]


def assert_allowed(mixes, caps):
    np.testing.assert_allclose(mixes.sum(axis=-1), 1, rtol=0, atol=1e-12)
    assert (mixes >= 0).all() and (mixes <= caps).all()


@pytest.mark.parametrize("sources", [1, 2, 3, 12])
@pytest.mark.parametrize("repeats", [1, 1.05, 4, 1000])
def test_trials_and_the_proposal_sum_to_one_within_the_caps(sources, repeats):
    random = np.random.default_rng(sources)
    natural = random.dirichlet(np.full(sources, 0.5))
    caps = natural * repeats
    mixes = draw_mixes(natural, caps, 10, seed=0)
    assert mixes.shape == (10, sources)
    assert_allowed(mixes, caps)
    model = MixModel.fit(mixes, 2 - mixes[:, :1] / 5)
    assert_allowed(propose(model, natural, caps), caps)


def test_what_a_cap_cuts_off_goes_to_the_others_in_proportion():
    # The second source is over its cap only after it has taken its part of the first one's excess.
    shares = within_caps(np.array([14.0, 3, 2, 1]), np.array([0.2, 0.35, 1, 1]))
    np.testing.assert_allclose(shares, [0.2, 0.35, 0.3, 0.15])


def test_more_trials_only_add_rows():
    many = draw_mixes(NATURAL, CAPS, 20, seed=3)
    for count in (0, 1, 7):
        np.testing.assert_array_equal(draw_mixes(NATURAL, CAPS, count, seed=3), many[:count])
    assert not np.allclose(draw_mixes(NATURAL, CAPS, 20, seed=4), many)


@pytest.mark.parametrize("cap", [0.024, 0.3])
def test_few_trials_give_a_tiny_source_little_some_and_all_that_it_may_have(cap):
    for seed in range(10):
        shares = draw_mixes(NATURAL, [1, 1, cap], 15, seed)[:, 2] / cap
        assert shares.min() < 0.15 and shares.max() > 0.9
        assert ((shares > 0.2) & (shares < 0.8)).sum() >= 2


@pytest.mark.parametrize("law", [exponential, own_sets, blended_set, overfitting])
def test_fifteen_noisy_trials_rank_new_mixes_and_find_most_of_the_gain(law):
    unseen = draw_mixes(NATURAL, CAPS, 40, seed=100)
    natural, best = law(NATURAL[None]).mean(), law(grid(CAPS)).mean(axis=1).min()
    for seed in range(4):
        model = MixModel.fit(*trials(law, seed))
        assert spearman(model.predict(unseen).mean(axis=1), law(unseen).mean(axis=1)) > 0.85
        assert np.abs(model.predict(unseen) - law(unseen)).mean() < 0.015
        proposed = law(propose(model, NATURAL, CAPS)[None]).mean()
        assert natural - proposed > 0.85 * (natural - best)


def test_many_sources_with_weights_of_zero_are_ranked():
    random = np.random.default_rng(0)
    mixes = random.dirichlet(np.full(12, 0.2), 200).round(3)
    transfer = np.eye(12) + 0.1 * random.random((12, 12))
    scores = 2 - 0.2 * np.log(mixes @ transfer + 0.01) @ random.dirichlet(np.full(12, 0.1), 3).T
    predicted = MixModel.fit(mixes[:120], scores[:120]).predict(mixes[120:])
    assert min(map(spearman, predicted.T, scores[120:].T)) > 0.96


def test_the_fit_is_repeatable_and_follows_the_units_of_the_scores():
    mixes, scores = trials(own_sets, seed=0)
    predicted = MixModel.fit(mixes, scores).predict(mixes)
    np.testing.assert_array_equal(MixModel.fit(mixes, scores).predict(mixes), predicted)
    rescaled = MixModel.fit(mixes, 100 * scores + 7)
    np.testing.assert_allclose(rescaled.predict(mixes), 100 * predicted + 7, rtol=1e-5)
    np.testing.assert_allclose(rescaled.predict(mixes[4]), rescaled.predict(mixes)[4], strict=True)


def test_the_gradients_equal_finite_differences():
    law = np.random.default_rng(0).normal(size=10)
    log_weights = np.log(draw_mixes(NATURAL, CAPS, 5, seed=0))
    scores, gradients = _scores_and_gradients(law, log_weights)
    moved = [_scores_and_gradients(law + step, log_weights)[0] for step in 1e-7 * np.eye(10)]
    np.testing.assert_allclose(gradients.T, (moved - scores) / 1e-7, rtol=1e-4, atol=1e-6)


def test_trials_that_cannot_be_fitted_are_refused():
    mixes, scores = trials(own_sets, seed=0)
    with pytest.raises(ShardmillError, match=r"\(15, 3\) and \(15,\)"):
        MixModel.fit(mixes, scores[:, 0])
    with pytest.raises(ShardmillError, match="at least 2 trials"):
        held_out_predictions(mixes[:1], scores[:1])
    scores[4, 1] = np.nan
    for call in (MixModel.fit, held_out_predictions):
        with pytest.raises(ShardmillError, match="trial 5 has a score that is not finite"):
            call(mixes, scores)


@pytest.mark.parametrize("count", [15, 30])
def test_a_held_out_prediction_never_sees_its_own_score(count):
    mixes, scores = trials(exponential, seed=0, count=count)
    before = held_out_predictions(mixes, scores)
    assert spearman(before[:, 0], scores[:, 0]) > 0.85
    scores[3] += 0.2
    after = held_out_predictions(mixes, scores)
    assert after[3] == before[3]
    assert (after != before).sum() >= count - 2


def test_spearman_equals_the_correlation_of_counted_ranks():
    def ranks(values):
        return [(values < value).sum() + (values == value).sum() / 2 for value in values]

    random = np.random.default_rng(0)
    for distinct in (2, 5, 1000):
        a, b = random.integers(distinct, size=(2, 30)) ** 3
        assert spearman(a, b) == pytest.approx(np.corrcoef(ranks(a), ranks(b))[0, 1])
    assert spearman([1, 2, 3], [100, 10, 1]) == -1
    assert spearman([2, 2, 2], [1, 2, 3]) == spearman([1], [1]) == 0


@pytest.mark.parametrize("caps", [[1, 1, 0.3], [1, 1, 0.024], [0.62, 0.4, 0.1]])
@pytest.mark.parametrize("kl_weight", [0, KL_WEIGHT, 0.1])
def test_no_mix_on_a_grid_beats_the_proposal(caps, kl_weight):
    model = MixModel.fit(*trials(own_sets, seed=1))

    def objective(mixes):
        divergence = (mixes * (np.log(mixes + 1e-300) - np.log(NATURAL))).sum(axis=1)
        return model.predict(mixes).mean(axis=1) + kl_weight * divergence

    proposal = propose(model, NATURAL, caps, kl_weight)
    assert_allowed(proposal, caps)
    assert objective(proposal[None])[0] <= objective(grid(caps)).min() + 1e-9


def test_a_tiny_source_that_helps_gets_all_that_its_cap_allows():
    caps = [1, 1, 0.024]
    mixes = draw_mixes(NATURAL, caps, 15, seed=0)
    scores = exponential(mixes) + np.random.default_rng(1).normal(0, 0.005, (15, 1))
    assert propose(MixModel.fit(mixes, scores), NATURAL, caps)[2] == pytest.approx(0.024)


def test_equal_scores_propose_the_natural_mix():
    model = MixModel.fit(draw_mixes(NATURAL, CAPS, 15, seed=0), np.full((15, 2), 2.1))
    np.testing.assert_allclose(propose(model, NATURAL, CAPS), NATURAL, atol=1e-6)
