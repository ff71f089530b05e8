"""A dataset as a sequence of rows, each a pure function of the seed and a cursor."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.feed.order import permutation

if TYPE_CHECKING:
    from shardmill.store import Dataset

ROWS_AT_ONCE = 1024  # enough to make the fixed cost of a NumPy call vanish


class Cursor(NamedTuple):
    """Where a source's next row is. Under concat, an epoch is one block."""

    epoch: int = 0
    block: int = 0
    row: int = 0


class Row(NamedTuple):
    """The plan of one row. Every rank plans all rows, and reads only its own."""

    id: int
    size: int  # tokens, without padding
    after: Cursor
    pieces: Any = None  # what the source needs to read it, beyond the id


@dataclass
class Source(ABC):
    """One dataset of a mix."""

    name: str
    weight: float
    data: "Dataset"
    seq_len: int
    seed: int
    shuffle: bool

    def __post_init__(self) -> None:
        if self.data.num_tokens < 2:
            raise ShardmillError(
                f"{self.name} has fewer than 2 tokens in its {self.data.split} split, so there is "
                "nothing to predict: give more data"
            )

    @property
    @abstractmethod
    def rows_per_epoch(self) -> int: ...

    @property
    @abstractmethod
    def remainder(self) -> int:
        """How many tokens are never a target, because of where they stand."""

    def rows(self, cursor: Cursor, epochs: int | None) -> Iterator[Row]:
        """The rows from `cursor` to the end of the last epoch."""
        for epoch in itertools.count(cursor.epoch):
            if epochs is not None and epoch >= epochs:
                return
            yield from self._rest_of_epoch(cursor if epoch == cursor.epoch else Cursor(epoch))

    @abstractmethod
    def _rest_of_epoch(self, cursor: Cursor) -> Iterator[Row]: ...

    @abstractmethod
    def read(self, rows: Sequence[Row]) -> tuple[np.ndarray, np.ndarray]:
        """x and y of these rows."""

    @abstractmethod
    def documents(self, rows: Sequence[Row]) -> list[list[tuple[int, int]]]:
        """For each row, the (length, document) of its runs of tokens."""

    def _order(self, size: int, first: int, stop: int, epoch: int, *part: int) -> np.ndarray:
        """Items `first` up to `stop` of a shuffle of range(size)."""
        indices = np.arange(first, min(stop, size))
        return permutation(size, self.seed, epoch, *part)[indices] if self.shuffle else indices

    @property
    def _lead(self) -> int:
        """1 where delimiters close documents. In x such a delimiter opens the next one instead."""
        return int(self.data.delimiter_side == "after")
