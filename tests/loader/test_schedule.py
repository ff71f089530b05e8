"""Weights that change with the tokens seen."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill import Loader, ShardmillError
from shardmill.loader.schedule import as_shares
from tests.loader.helpers import dataset, joined, numbered, take, through_json

SEQ_LEN, ROWS = 16, 1200
WEIGHTS = st.lists(st.sampled_from([0, 0.02, 0.5, 1, 3]), min_size=3, max_size=3).filter(any)
TIMES = st.lists(st.integers(0, ROWS * SEQ_LEN), min_size=2, max_size=6, unique=True).map(sorted)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    lengths = np.random.default_rng(0).integers(1, 30, (3, 100))
    return [dataset(tmp_path_factory.mktemp("source"), numbered(each)) for each in lengths]


@st.composite
def schedules(draw):
    """The first weights, the schedule, and each row's shares, worked out by interpolation."""
    weights = [draw(WEIGHTS)]
    times, schedule, edges = [0], {}, draw(TIMES)
    for start, stop in zip(edges[::2], edges[1::2], strict=False):
        is_ramp, new = draw(st.booleans()), draw(WEIGHTS)
        schedule[(start, stop) if is_ramp else start] = new
        times += [start - 0.5, stop if is_ramp else start - 0.25]
        weights += [weights[-1], new]
    shares = np.array(weights) / np.sum(weights, axis=1, keepdims=True)
    clock = np.arange(ROWS) * SEQ_LEN
    rows = [np.interp(clock, times[1:], column[1:]) for column in shares.T]
    return weights[0], schedule, np.stack(rows, axis=1)


def rows_of(loaders, steps):
    """The source, id and tokens of each row, over all ranks."""
    batches = [next(loader) for _ in range(steps) for loader in loaders]
    columns = [np.concatenate([getattr(b, n) for b in batches]) for n in ("row_source", "row_id")]
    return np.stack([*columns, (joined(batches, "source") >= 0).sum(dim=1).numpy()], axis=1)


@pytest.mark.slow
@given(schedules(), st.sampled_from(["concat", "best-fit"]), st.integers(1, ROWS // 30 - 1))
def test_the_shares_hold_over_every_stretch_and_across_a_resume(paths, case, packing, stop):
    first, schedule, shares = case

    def ranks(batch_size, world_size):
        sources, size = dict(zip(paths, first, strict=True)), (batch_size, world_size)
        more = {"packing": packing, "mix_schedule": schedule, "seq_len": SEQ_LEN, "prefetch": 0}
        more |= dict(zip(("batch_size", "world_size"), size, strict=True))
        return [Loader(sources, rank=rank, **more) for rank in range(world_size)]

    before, after = ranks(30, 2), ranks(10, 3)
    rows = rows_of(before, stop)
    for loader in after:
        loader.load_state_dict(through_json(before[1].state_dict()))
    rows = np.concatenate([rows, rows_of(after, ROWS // 10 - 3 * stop)])
    assert rows.tolist() == rows_of(ranks(ROWS, 1), 1).tolist()

    sources, _, sizes = rows.T
    assert np.all(shares[np.arange(ROWS), sources] + np.roll(shares, -1, 0)[range(ROWS), sources])
    leads = ((np.eye(3)[sources] - shares) * sizes[:, None]).cumsum(axis=0)
    assert np.ptp(leads, axis=0).max() < 4 * SEQ_LEN  # the most that any stretch is off by


def test_a_step_is_the_same_as_resuming_with_other_weights(paths):
    size = {"seq_len": SEQ_LEN, "batch_size": 7, "packing": "best-fit"}
    old, new = (dict(zip(paths, weights, strict=True)) for weights in ([5, 1, 0], [1, 0, 2]))
    first, second = Loader(old, **size), Loader(new, **size)
    expected = rows_of([first], 9).tolist()
    second.load_state_dict(first.state_dict())
    expected += rows_of([second], 9).tolist()
    for schedule in [
        {63 * SEQ_LEN: dict(reversed(new.items()))},
        ["1.008k:1,0,2"],
        "1000: 1, 0, 2",
    ]:
        assert rows_of([Loader(old, mix_schedule=schedule, **size)], 18).tolist() == expected


def test_a_change_takes_over_from_a_ramp_where_that_has_got_to(paths):
    schedule = {"0..32k": [0, 1], "16k..32k": [1, 0]}
    loader = Loader(
        {paths[0]: 1, paths[1]: 0}, seq_len=SEQ_LEN, batch_size=500, mix_schedule=schedule
    )
    shares = [batch.row_source.mean() for batch in take(loader, 5)]
    assert shares == pytest.approx([1 / 8, 3 / 8, 3 / 8, 1 / 8, 0], abs=0.005)


def test_a_state_with_no_count_of_rows_is_placed_by_its_steps(paths):
    sources, size = {paths[0]: 1, paths[1]: 0}, {"seq_len": SEQ_LEN, "batch_size": 4}
    take(plain := Loader(sources, **size), 5)
    loader = Loader(sources, mix_schedule={22 * SEQ_LEN: [0, 1]}, **size)
    loader.load_state_dict({k: v for k, v in plain.state_dict().items() if k != "rows"})
    assert next(loader).row_source.tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (["1k"], "is not AT:WEIGHT"),
        ([(1000, [1, 1])], "is not AT:WEIGHT"),
        ({1000: [1]}, "a weight for each source"),
        ({1000: [0, 0]}, "one above 0"),
        ({1000: [1, -1]}, "not a number"),
        ({1000: {"web": 1}}, "same keys"),
        ({0.8: [1, 1]}, "not a count"),
        ({"80%": [1, 1]}, "no length"),
        ({"2k..1k": [1, 1]}, "back in time"),
        ({"2k": [1, 1], "1k": [1, 2]}, "back in time"),
    ],
)
def test_a_bad_schedule_is_refused(paths, schedule, message):
    with pytest.raises(ShardmillError, match=f"^mix_schedule.*{message}"):
        Loader(dict.fromkeys(paths[:2], 1), mix_schedule=schedule)


def test_a_schedule_and_epochs_exclude_each_other(paths):
    with pytest.raises(ShardmillError, match="leave out epochs"):
        Loader(dict.fromkeys(paths[:2], 1), mix_schedule={1000: [1, 2]}, epochs=1)


def test_overlapping_ramps_take_work_in_step_with_their_number(paths, monkeypatch):
    def work(ramps):
        counted = mock.Mock(side_effect=as_shares)
        monkeypatch.setattr("shardmill.loader.schedule.as_shares", counted)
        entries = [f"{n * SEQ_LEN}..1000000:1,{n % 5},2" for n in range(ramps)]
        sources = dict.fromkeys(paths, 1)
        with Loader(
            sources, seq_len=SEQ_LEN, batch_size=ramps, mix_schedule=entries, prefetch=0
        ) as loader:
            next(loader)
        return counted.call_count

    assert 0 < work(300) < 12 * work(30)
