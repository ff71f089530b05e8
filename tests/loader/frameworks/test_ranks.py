"""A loader among several processes, with no framework to tell it its rank."""

import pytest

from shardmill import Loader, ShardmillError


class SecondHalf(Loader):
    def __init__(self, path):
        super().__init__(path, rank=1, world_size=2)


def test_a_rank_that_was_left_out_is_asked_for(data, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ShardmillError, match=r"all 2 processes .* world_size=1"):
        next(Loader(data))
    for loader, rows in [
        (Loader(data, rank=0, world_size=2), 32),
        (SecondHalf(data), 32),
        (Loader(data, world_size=1), 64),
        (Loader(data, split="val"), 64),
    ]:
        assert len(next(loader).x) == rows
