"""How many CPU threads a run takes."""

import os

import pytest
import torch

import shardmill

SMALL = {"layers": 1, "width": 32, "seq_len": 16, "batch_size": 2, "val_tokens": 32, "steps": 1}


@pytest.fixture
def threads_of(code, tmp_path, monkeypatch):
    """Of a run on eight cores, in a process where torch began with `at_start` threads."""
    before = torch.get_num_threads()
    monkeypatch.setattr("shardmill.training.distributed.usable_cores", lambda: 8)

    def run(at_start, variables, **settings):
        monkeypatch.setattr(os, "environ", {**os.environ, "OMP_NUM_THREADS": ""} | variables)
        torch.set_num_threads(at_start)
        seen = []
        callbacks = [lambda *_: seen.append(torch.get_num_threads())]
        shardmill.train(code, out=tmp_path, callbacks=callbacks, **SMALL | settings)
        assert torch.get_num_threads() == at_start
        return seen[0]

    yield run
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("at_start", "variables", "settings", "expected"),
    [
        (12, {}, {}, 8),  # torch counts the host's cores, and not a container's
        (4, {}, {}, 4),  # and leaves out hyperthreads
        (1, {"OMP_NUM_THREADS": "1", "LOCAL_WORLD_SIZE": "4"}, {}, 2),  # as torchrun sets them
        (3, {"OMP_NUM_THREADS": "3", "LOCAL_WORLD_SIZE": "4"}, {}, 3),
        (1, {"OMP_NUM_THREADS": "1"}, {}, 1),
        (1, {"OMP_NUM_THREADS": "1"}, {"threads": 3}, 3),
    ],
)
def test_threads_follow_the_cores_the_ranks_and_the_user(
    threads_of, at_start, variables, settings, expected
):
    assert threads_of(at_start, variables, **settings) == expected
