"""Rows as equal windows over the whole stream of tokens."""

import itertools
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from shardmill.loader.gather import LAST_TARGET, LENGTH, START
from shardmill.loader.shard_source import ROWS_AT_ONCE, Cursor, Layout, ShardSource, run_of_rows
from shardmill.loader.source import Rows, Run, ids_of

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

    def chosen_rows(self, ids: np.ndarray) -> Rows:
        ids = ids.astype(np.int64)
        return [(run_of_rows(self.start, ids, self._layout(ids)), 0, len(ids))]

    def _runs_of_epoch(self, cursor: Cursor) -> Iterator[Run]:
        for first in range(cursor.row, self.rows_per_epoch, ROWS_AT_ONCE):
            ids = self._order(self.rows_per_epoch, first, first + ROWS_AT_ONCE, cursor.epoch)
            yield run_of_rows(cursor._replace(row=first), ids, self._layout(ids))

    def _layout(self, ids: np.ndarray) -> Layout:
        """One piece to a row. Its documents are looked up only if they are asked for."""
        pieces = np.zeros((len(ids), 4), np.int64)
        pieces[:, START], pieces[:, LENGTH] = ids * self._width, self._width
        pieces[:, LAST_TARGET] = (ids + 1) * self._width
        return Layout(pieces, np.arange(len(ids) + 1))

    def documents(self, rows: Rows) -> list[list[tuple[int, int]]]:
        starts, width = self.data.starts, self._width
        positions = np.array(ids_of(rows)) * width + self._lead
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
