from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill.errors import ShardmillError
from shardmill.runs.history import RunHistory
from shardmill.training.config.sections import OrderConfig
from shardmill.training.extras.curriculum import LearnFocusReview
from tests.datasets import make_dataset
from tests.training.runs import column, rewind, train


@given(st.integers(1, 4), st.integers(1, 3), st.integers(0, 99), st.integers(0, 39))
def test_each_phase_visits_exactly_its_blocks_also_after_a_resume(size, tens, seed, resume_at):
    blocks, per_pass = size * tens * 10, tens * 10
    first, second = np.random.default_rng(seed).permuted([np.arange(blocks)] * 2, axis=1)
    lfr, visits = LearnFocusReview(OrderConfig().lfr_phases, blocks, size, seed, None), []
    assert lfr.steps == 4 * per_pass
    for step in range(lfr.steps):
        if step == resume_at * tens:
            state, lfr = (
                lfr.state_dict(),
                LearnFocusReview(OrderConfig().lfr_phases, blocks, size, seed, None),
            )
            lfr.load_state_dict(state)
        visits += lfr(step).tolist()
        lfr.record(step, (first if step < per_pass else second)[lfr(step)])

    everything, half, third = range(blocks), blocks // 2, blocks * 3 // 10
    passes = [everything, np.argsort(first)[-half:], everything, *[np.argsort(second)[-third:]] * 5]
    for expected in passes:
        assert Counter(visits[: len(expected)]) == Counter(expected)
        del visits[: len(expected)]
    assert not visits


def test_a_short_run_takes_all_phases_over_fewer_blocks():
    lfr = LearnFocusReview(OrderConfig().lfr_phases, 10**9, 8, seed=0, max_steps=400)
    assert (lfr.steps, lfr.pool_size) == (400, 800)


def test_run_dwells_on_the_hard_rows_and_resumes_in_mid_phase(tmp_path):
    noise = np.random.default_rng(0).integers(100, 256, (41, 31)).tolist()
    rows = [noise[n] if n % 4 == 1 else [7] * 31 for n in range(41)]
    data, run = make_dataset(tmp_path / "data", rows, noise[::10]), tmp_path / "run"
    flags = f"--shards {data} --curriculum lfr --lfr-phases 1:2 0.25:3 --batch-size 5"
    flags += " --save-every 19 --keep-checkpoints 9"
    unbroken = train(run, flags)
    assert column(unbroken, "phase") == [1] * 16 + [2] * 6
    assert unbroken[-1]["lr"] < unbroken[0]["lr"] / 10  # the schedule spans all the phases
    focus = [row for step in range(17, 23) for row in RunHistory(run).replay(step)[1][0].row_id]
    assert Counter(focus) == dict.fromkeys(range(1, 40, 4), 3)
    rewind(run, 19)
    assert column(train(run, flags)) == column(unbroken)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lfr-phases 0.5:1", "must start with a share of 1"),
        ("--lfr-phases 1:1 hard", "not SHARE:PASSES"),
        ("--steps 3", "need --steps 8 or more"),
        ("--packing best-fit", "--packing concat"),
    ],
)
def test_mistakes(tmp_path, code, flags, message):
    with pytest.raises(ShardmillError, match=message):
        train(tmp_path, f"--shards {code} --curriculum lfr {flags}")
