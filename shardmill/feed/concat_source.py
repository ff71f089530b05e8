"""Rows as equal windows over the whole stream of tokens."""

import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from shardmill.feed.batch import NO_LOSS, empty_rows
from shardmill.feed.shard_source import ROWS_AT_ONCE, Cursor, ShardSource, run_of_rows
from shardmill.feed.source import Row

_STARTS_IN_ONE_READ = 512


class ConcatSource(ShardSource):
    """Row i holds the tokens from i * seq_len on. Its last target opens row i + 1."""

    @property
    def rows_per_epoch(self) -> int:
        return (self.data.num_tokens - 1) // self._width

    @property
    def remainder(self) -> int:
        return self.data.num_tokens - self.rows_per_epoch * self._width

    @cached_property
    def _width(self) -> int:
        """Tokens in a row. Data shorter than a row makes a single, padded one."""
        return min(self.seq_len, self.data.num_tokens - 1)

    def row(self, number: int, after: Cursor) -> Row:
        return Row(number, self._width, after)

    def _runs(self, cursor: Cursor) -> Iterator[Iterator[Row]]:
        sizes, no_pieces = itertools.repeat(self._width), itertools.repeat(None)
        for first in range(cursor.row, self.rows_per_epoch, ROWS_AT_ONCE):
            ids = self._order(self.rows_per_epoch, first, first + ROWS_AT_ONCE, cursor.epoch)
            yield run_of_rows(cursor._replace(row=first), ids.tolist(), sizes, no_pieces)

    def read(self, rows: Sequence[Row]) -> tuple[np.ndarray, np.ndarray]:
        width = self._width
        starts, lengths = [row.id * width for row in rows], np.full(len(rows), width + 1)
        tokens = self.data.tokens.gather(starts, lengths).reshape(len(rows), -1)
        x, y = tokens[:, :-1].astype(np.int64), tokens[:, 1:].astype(np.int64)
        if self.data.mask is not None:
            y[self.data.mask.gather(starts, lengths).reshape(len(rows), -1)[:, 1:] == 0] = NO_LOSS
        if width == self.seq_len:
            return x, y
        padded_x, padded_y = empty_rows(len(rows), self.seq_len)
        padded_x[:, :width], padded_y[:, :width] = x, y
        return padded_x, padded_y

    def documents(self, rows: Sequence[Row]) -> list[list[tuple[int, int]]]:
        starts, width = self.data.starts, self._width
        positions = np.array([row.id for row in rows]) * width + self._lead
        described = []
        for position, low in zip(positions.tolist(), self._near(positions).tolist(), strict=True):
            nearby = self._starts_until(low, position + width)
            begun, end = nearby.searchsorted([position + 1, position + width]).tolist()
            edges = [position, *nearby[begun:end].tolist(), position + width]
            # Document -1 is the fragment before the first start, which takes the next free number.
            described.append([
                (stop - start, document if document >= 0 else len(starts))
                for document, (start, stop) in enumerate(itertools.pairwise(edges), low + begun - 1)
            ])  # fmt: skip
        return described

    def _near(self, positions: np.ndarray) -> np.ndarray:
        """Bisect the index on disk, to a little before the documents that hold `positions`."""
        starts = self.data.starts
        low, span = np.zeros(len(positions), np.int64), len(starts)
        while span > _STARTS_IN_ONE_READ:
            half = span // 2
            low += half * (starts.take(low + half) <= positions)
            span -= half
        return low

    def _starts_until(self, first: int, position: int) -> np.ndarray:
        """The index from entry `first` on, at least as far as `position`."""
        starts, count = self.data.starts, 2 * _STARTS_IN_ONE_READ
        while True:
            found = starts.read(first, min(first + count, len(starts)))
            if len(found) < count or found[-1] >= position:
                return found
            count *= 4
