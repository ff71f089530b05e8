"""A dataset as a sequence of rows, each a pure function of the seed and a cursor."""

import itertools
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.loader.gather import LENGTH, START, fill_rows, mask_rows
from shardmill.loader.mapped import MappedStream
from shardmill.loader.order import Permutation
from shardmill.loader.source import Rows, Run, Source
from shardmill.loader.state import count
from shardmill.shards import Dataset

ROWS_AT_ONCE = 2048  # enough to make the fixed cost of a NumPy call vanish


class Cursor(NamedTuple):
    """Where the next row is. Under concat, an epoch is one block."""

    epoch: int = 0
    block: int = 0
    row: int = 0


class Layout(NamedTuple):
    """Where the tokens of some consecutive rows are."""

    pieces: np.ndarray  # with the columns of gather.py
    edges: np.ndarray  # each row's first piece, and the end of the last row


@dataclass
class ShardSource(Source):
    """What the two packings share."""

    name: str
    weight: float
    data: Dataset = field(repr=False)
    seq_len: int
    seed: int
    shuffle: bool
    use_mmap: bool

    def __post_init__(self) -> None:
        self.start = Cursor()
        if self.data.num_tokens < 2:
            raise ShardmillError(
                f"{self.name} has fewer than 2 tokens in its {self.data.split} split, so there is "
                "nothing to predict: give more data"
            )

    def __getstate__(self) -> dict[str, Any]:
        """A copy in another process makes its own maps."""
        return {k: v for k, v in vars(self).items() if not isinstance(v, MappedStream)}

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

    def runs(self, cursor: Cursor, epochs: int | None) -> Iterator[Run]:
        numbers = itertools.count(cursor.epoch) if epochs is None else range(cursor.epoch, epochs)
        starts = (cursor if epoch == cursor.epoch else Cursor(epoch) for epoch in numbers)
        return itertools.chain.from_iterable(map(self._runs_of_epoch, starts))

    def hint(self, rows: Rows) -> None:
        for stream in (self._tokens, self._mask):
            if stream and stream.needs_hints:
                for run, first, stop in rows:
                    pieces, edges = run.pieces
                    wanted = pieces[edges[first] : edges[stop]]
                    stream.hint(wanted[:, START], wanted[:, LENGTH])

    def read(self, rows: Rows, places: np.ndarray, x: np.ndarray, y: np.ndarray) -> None:
        for run, first, stop in rows:
            pieces, edges = run.pieces.pieces, run.pieces.edges[first : stop + 1]
            self._tokens.run(fill_rows, pieces, edges, places, x, y)
            if self._mask:
                self._mask.run(mask_rows, pieces, edges, places, y)
            places = places[stop - first :]

    def parse_cursor(self, saved: Mapping[str, Any]) -> Cursor:
        return Cursor(count(saved["epoch"]), count(saved["block"]), count(saved["row"]))

    @cached_property
    def _tokens(self) -> MappedStream:
        return MappedStream(self.data.tokens, self.use_mmap)

    @cached_property
    def _mask(self) -> MappedStream | None:
        return None if self.data.mask is None else MappedStream(self.data.mask, self.use_mmap)

    @abstractmethod
    def _runs_of_epoch(self, cursor: Cursor) -> Iterator[Run]:
        """The rest of an epoch, up to ROWS_AT_ONCE rows at a time."""

    def _order(self, size: int, first: int, stop: int, epoch: int, *part: int) -> np.ndarray:
        """Items `first` up to `stop` of a shuffle of range(size)."""
        indices = np.arange(first, min(stop, size))
        return Permutation(size, self.seed, epoch, *part)[indices] if self.shuffle else indices

    @property
    def _lead(self) -> int:
        """1 where delimiters close documents. In x such a delimiter opens the next one instead."""
        return int(self.data.delimiter_side == "after")


def run_of_rows(first: Cursor, ids: np.ndarray, layout: Layout) -> Run:
    sizes = np.add.reduceat(layout.pieces[:, LENGTH], layout.edges[:-1])
    return Run(ids.tolist(), sizes.tolist(), first._replace(row=first.row + len(ids)), layout)
