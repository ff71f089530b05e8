import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardmill
from shardmill import Loader, ShardmillError
from tests.commands import write_bare
from tests.datasets import make_dataset
from tests.loader.helpers import contents, dataset, joined, numbered, take, tokenizer

SEQ_LEN = 16


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    """Under best-fit, the rows of the second are nearly half padding."""
    documents = numbered([3, 20, 9] * 30), numbered([8] * 20, 1000), numbered([40] * 3, 2000)
    return [dataset(tmp_path_factory.mktemp("data"), part) for part in documents]


def mix(paths, weights, **more):
    return Loader(dict(zip(paths, weights, strict=False)), seq_len=SEQ_LEN, **more)


@given(
    st.lists(st.integers(0, 100), min_size=3, max_size=3).filter(any),
    st.sampled_from(["concat", "best-fit"]),
)
def test_shares_of_tokens_hold_over_every_stretch(paths, weights, packing):
    source = joined(take(mix(paths, weights, packing=packing), 6), "source").numpy()
    served = np.stack([(source == number).sum(1) for number in range(3)], 1).cumsum(0)
    lead = served - served.sum(1, keepdims=True) * np.array(weights) / sum(weights)
    assert np.ptp(lead, axis=0).max() <= 2 * SEQ_LEN


def test_each_source_goes_through_its_own_epochs(paths):
    batches = take(mix(paths, [1, 1, 1], batch_size=30), 10)
    x, source = joined(batches, "x"), joined(batches, "source")[:, 0]
    for number, path in enumerate(paths):
        alone = next(Loader(path, seq_len=SEQ_LEN, batch_size=100))
        assert x[source == number].equal(alone.x)


def test_with_epochs_a_source_that_ends_leaves_the_others_running(paths):
    loader = mix(paths, [1, 1, 1], epochs=2)
    row_source = np.concatenate([batch.row_source for batch in loader])
    for number, source in enumerate(loader.sources):
        assert (row_source == number).sum() == 2 * source.rows_per_epoch


def test_after_a_source_is_added_the_old_ones_go_on_and_the_new_shares_hold_at_once(paths):
    before = mix(paths, [1], batch_size=8)
    take(before, 50)
    after = mix(paths[1::-1], [1, 3], batch_size=16)
    after.load_state_dict(before.state_dict())
    batch = next(after)
    assert (batch.row_source == 0).sum() == 4
    assert batch.x[batch.row_source == 1].equal(joined(take(before, 2), "x")[:12])


def test_weights_that_change_at_every_step_do_not_starve_a_rare_source(paths):
    state, rare = None, 0
    for step in range(100):
        loader = mix(paths, [95 + step / 1000, 5], batch_size=2, prefetch=0)
        if state:
            loader.load_state_dict(state)
        rare += (next(loader).row_source == 1).sum()
        state = loader.state_dict()
    assert 8 <= rare <= 14


def test_a_source_at_weight_0_keeps_its_place_or_can_be_dropped(paths):
    loader = mix(paths, [1, 1])
    take(loader, 3)
    resting = mix(paths, [1, 0])
    resting.load_state_dict(loader.state_dict())
    assert all((batch.row_source == 0).all() for batch in take(resting, 3))
    woken, unrested = mix(paths, [0, 1]), mix(paths, [0, 1])
    woken.load_state_dict(resting.state_dict())
    unrested.load_state_dict(loader.state_dict())
    assert contents(take(woken, 2)) == contents(take(unrested, 2))
    alone = mix(paths, [1])
    alone.load_state_dict(resting.state_dict())
    assert contents(take(alone, 2)) == contents(take(resting, 2))


def test_different_vocabularies_are_refused(paths, tmp_path):
    other = make_dataset(tmp_path, numbered([100]), tokenizer=tokenizer())
    with pytest.raises(ShardmillError, match=r"different vocabularies.*retokenize"):
        mix([paths[0], other], [1, 1])


def test_a_source_that_names_no_vocabulary_is_not_taken_to_have_the_others(paths, tmp_path):
    write_bare(bare := tmp_path / "train.bin", [4999, *range(300, 320)] * 50)
    with pytest.raises(ShardmillError, match=r"train\.bin does not name.*tokenizer="):
        next(mix([paths[0], bare], [1, 1]))
    named = mix([paths[0], shardmill.open(bare, tokenizer=tokenizer(5000))], [1, 1])
    next(named)
    resumed = mix([paths[0], bare], [1, 1])
    resumed.load_state_dict(named.state_dict())
    assert next(resumed).x.equal(next(named).x)


@pytest.mark.parametrize("weights", [[1, -1], [0, 0], [1, float("nan")], [1, "two"], [1, None], []])
def test_bad_weights_are_refused(paths, weights):
    with pytest.raises(ShardmillError, match=r"weight|nothing to draw from"):
        mix(paths, weights)
