"""One order, whatever the world size, batch size and restarts."""

import json
import multiprocessing
import pickle
import shutil
import threading

import hypothesis
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardmill
from shardmill import Loader, ShardmillError
from tests.loader.helpers import contents, dataset, numbered, take, through_json

packings = st.sampled_from(["concat", "best-fit"])
sizes = st.integers(1, 3)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    web = dataset(tmp_path_factory.mktemp("web"), numbered([3, 40, 9, 1] * 12), shard_size=250)
    code = dataset(tmp_path_factory.mktemp("code"), numbered([8, 21] * 3, 2000))
    return {web: 0.7, code: 0.3}


def world(sources, size, state=None, **settings):
    settings = {"seq_len": 16, "batch_size": 7} | settings
    ranks = [Loader(sources, rank=rank, world_size=size, **settings) for rank in range(size)]
    for rank in ranks if state else ():
        rank.load_state_dict(through_json(state))
    return ranks


def steps(ranks, count):
    """The batches of all ranks, in the order of the global batch."""
    return [next(rank) for _ in range(count) for rank in ranks]


@hypothesis.settings(max_examples=60)
@given(packings, st.integers(0, 8), sizes, sizes, st.integers(0, 3), st.integers(0, 99))
def test_resuming_at_any_world_size_gives_the_same_global_batches(
    sources, packing, step, before, after, prefetch, seed
):
    settings = {"packing": packing, "seed": seed, "seq_len": 4, "batch_size": 23}
    expected = steps(world(sources, 1, prefetch=0, **settings), step + 2)
    first = world(sources, before, prefetch=prefetch, **settings)
    found, state = steps(first, step), first[-1].state_dict()
    assert all(rank.state_dict() == state for rank in first)
    found += steps(world(sources, after, state, prefetch=prefetch, **settings), 2)
    assert contents(found) == contents(expected)


@given(packings, st.integers(0, 30), st.integers(2, 12))
def test_resuming_at_another_batch_size_gives_the_same_rows(sources, packing, step, batch_size):
    (first,) = world(sources, 1, packing=packing)
    take(first, step)
    resumed = world(sources, 2, first.state_dict(), packing=packing, batch_size=batch_size)
    assert contents(steps(resumed, 7)) == contents(take(first, batch_size))


@pytest.mark.parametrize("packing", ["concat", "best-fit"])
def test_resume_is_exact_across_the_blocks_of_a_larger_dataset(tmp_path, packing):
    path = dataset(tmp_path, [[n] * (n % 9 + 1) for n in range(3300)], shard_size=10_000)
    (unbroken,) = world(path, 1, packing=packing, seq_len=8, batch_size=350)
    for _ in range(10):
        resumed = world(path, 1, unbroken.state_dict(), packing=packing, seq_len=8, batch_size=350)
        assert contents(steps(resumed, 1)) == contents([next(unbroken)])


@pytest.mark.parametrize("packing", ["concat", "best-fit"])
def test_resume_does_not_replay_the_past(sources, packing):
    state = world(sources, 1, packing=packing)[0].state_dict() | {"step": 10**15}
    for source in state["sources"]:
        source["cursor"]["epoch"] = 10**14
    (resumed,) = world(sources, 1, state, packing=packing)
    next(resumed)
    assert resumed.state_dict()["step"] == 10**15 + 1
    assert len(json.dumps(resumed.state_dict())) < 1000


def test_skip_lands_where_reading_does(sources):
    skipping, reading = world(sources, 1) + world(sources, 1)
    next(skipping)
    skipping.skip(20)
    assert contents(take(skipping, 2)) == contents(take(reading, 23)[21:])


def test_a_state_from_the_end_gives_nothing_more(sources):
    (first,) = world(sources, 1, epochs=1)
    list(first)
    assert list(world(sources, 1, first.state_dict(), epochs=1)[0]) == []


def test_data_may_move(sources, tmp_path):
    (first,) = world(sources, 1)
    take(first, 5)
    moved = {shutil.copytree(path, tmp_path / str(w)): w for path, w in sources.items()}
    assert contents(steps(world(moved, 1, first.state_dict()), 3)) == contents(take(first, 3))


def test_different_data_is_refused(tmp_path):
    path = dataset(tmp_path / "a", numbered([20] * 5), val=numbered([20] * 5, 500))
    state = world(path, 1)[0].state_dict()
    same_size = dataset(tmp_path / "b", numbered([20] * 5, 1), val=numbered([20] * 5, 500))
    for other in (same_size, shardmill.open(path, "val"), shardmill.open(path).section(0, 50)):
        with pytest.raises(ShardmillError, match="different data"):
            world(other, 1, state)


@pytest.mark.parametrize("change", [{"seq_len": 8}, {"seed": 1}, {"packing": "best-fit"}])
def test_changed_settings_are_refused_by_name(sources, change):
    with pytest.raises(ShardmillError, match=f"saved with {next(iter(change))}="):
        world(sources, 1, world(sources, 1)[0].state_dict(), **change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kind": "TextLoader"}, "not the state of a Loader"),
        ({"version": 4}, "upgrade shardmill"),
        ({"sources": [{}]}, "damaged"),
        ({"step": -1}, "damaged"),
    ],
)
def test_a_foreign_or_damaged_state_is_refused(sources, change, message):
    with pytest.raises(ShardmillError, match=message):
        world(sources, 1, world(sources, 1)[0].state_dict() | change)


def test_no_thread_outlives_the_data_a_with_block_or_the_loader(sources):
    before = set(threading.enumerate())
    (loader,) = world(sources, 1, epochs=1)
    list(loader)
    assert set(threading.enumerate()) <= before
    with loader:
        next(iter(loader))
    assert set(threading.enumerate()) <= before
    (loader,) = world(sources, 1)
    next(loader)
    (thread,) = set(threading.enumerate()) - before
    del loader
    thread.join(10)
    assert not thread.is_alive()


def test_a_running_loader_can_be_sent_to_another_process(sources):
    (loader,) = world(sources, 1)
    take(loader, 3)
    copy = pickle.loads(pickle.dumps(loader))
    assert contents(take(copy, 5)) == contents(take(loader, 5))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_running_loader_goes_on_in_a_forked_child(sources):
    (loader,) = world(sources, 1)
    take(loader, 3)
    fork = multiprocessing.get_context("fork")
    ours, theirs = fork.Pipe()
    child = fork.Process(target=lambda: theirs.send([b.x.tolist() for b in take(loader, 5)]))
    child.start()
    try:
        assert ours.poll(60)
        assert ours.recv() == [batch.x.tolist() for batch in take(loader, 5)]
    finally:
        child.kill()
        child.join()
