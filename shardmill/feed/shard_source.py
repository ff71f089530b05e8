"""A dataset as a sequence of rows, each a pure function of the seed and a cursor."""

import itertools
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.feed.order import Permutation
from shardmill.feed.source import Row, Source
from shardmill.feed.state import count
from shardmill.store import Dataset

ROWS_AT_ONCE = 2048  # enough to make the fixed cost of a NumPy call vanish


class Cursor(NamedTuple):
    """Where the next row is. Under concat, an epoch is one block."""

    epoch: int = 0
    block: int = 0
    row: int = 0


@dataclass
class ShardSource(Source):
    """What the two packings share."""

    name: str
    weight: float
    data: Dataset = field(repr=False)
    seq_len: int
    seed: int
    shuffle: bool

    def __post_init__(self) -> None:
        self.start = Cursor()
        if self.data.num_tokens < 2:
            raise ShardmillError(
                f"{self.name} has fewer than 2 tokens in its {self.data.split} split, so there is "
                "nothing to predict: give more data"
            )

    @property
    def fingerprint(self) -> str:
        return f"{self.data.fingerprint}:{self.data.num_tokens}"

    @property
    @abstractmethod
    def rows_per_epoch(self) -> int: ...

    @property
    @abstractmethod
    def remainder(self) -> int:
        """How many tokens are never a target, because of where they stand."""

    def rows(self, cursor: Cursor, epochs: int | None) -> Iterator[Row]:
        numbers = itertools.count(cursor.epoch) if epochs is None else range(cursor.epoch, epochs)
        starts = (cursor if epoch == cursor.epoch else Cursor(epoch) for epoch in numbers)
        return itertools.chain.from_iterable(run for at in starts for run in self._runs(at))

    def parse_cursor(self, saved: Mapping[str, Any]) -> Cursor:
        return Cursor(count(saved["epoch"]), count(saved["block"]), count(saved["row"]))

    @abstractmethod
    def _runs(self, cursor: Cursor) -> Iterator[Iterator[Row]]:
        """The rest of an epoch, up to ROWS_AT_ONCE rows at a time."""

    def _order(self, size: int, first: int, stop: int, epoch: int, *part: int) -> np.ndarray:
        """Items `first` up to `stop` of a shuffle of range(size)."""
        indices = np.arange(first, min(stop, size))
        return Permutation(size, self.seed, epoch, *part)[indices] if self.shuffle else indices

    @property
    def _lead(self) -> int:
        """1 where delimiters close documents. In x such a delimiter opens the next one instead."""
        return int(self.data.delimiter_side == "after")


def run_of_rows(
    first: Cursor, ids: Iterable[int], sizes: Iterable[int], pieces: Iterable[Any]
) -> Iterator[Row]:
    """The rows from `first` on. Every rank plans all rows, so no Python code runs for each."""
    epochs, blocks = itertools.repeat(first.epoch), itertools.repeat(first.block)
    afters = zip(epochs, blocks, itertools.count(first.row + 1))
    return map(tuple.__new__, itertools.repeat(Row), zip(ids, sizes, afters, pieces, strict=False))
