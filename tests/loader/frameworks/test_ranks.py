"""A loader among several processes, with no framework to tell it its rank."""

import pytest

from shardmill import Loader


class SecondHalf(Loader):
    def __init__(self, path):
        super().__init__(path, rank=1, world_size=2)


@pytest.mark.parametrize(
    ("kind", "given", "is_missing"),
    [
        (Loader, {}, True),
        (Loader, {"rank": 0, "world_size": 2}, False),
        (Loader, {"world_size": 1}, False),
        (SecondHalf, {}, False),
    ],
)
def test_a_rank_that_was_left_out_gets_a_note(data, kind, given, is_missing, monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", "2")
    next(kind(data, **given))
    assert ("all 2 processes read the same rows" in capsys.readouterr().err) == is_missing
