"""Rows from token shards. Each row is a pure function of the seed and a cursor."""

import itertools
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from shardmill.console import say
from shardmill.errors import ShardmillError
from shardmill.loader.fetch.cached import CachedRows
from shardmill.loader.fetch.mapped import MappedStream
from shardmill.loader.fetch.remote import RemoteIndex, RemoteRows
from shardmill.loader.order import Permutation
from shardmill.loader.packing.conversations import (
    LeftOut,
    begins_in_a_conversation,
    count_left_out,
    input_bounds,
)
from shardmill.loader.packing.layout import (
    DOCUMENT,
    LAST_TARGET,
    LENGTH,
    START,
    RowLayout,
    concat_layout,
    split_by_document,
)
from shardmill.loader.packing.packers import BestFit
from shardmill.loader.rows.source import PlannedRows, RowRanges, RowSource, row_ids
from shardmill.loader.settings import ShardSettings, cuts_conversations
from shardmill.shards import Dataset
from shardmill.shards.cache import CachedStream
from shardmill.shards.stream import Stream

_ROWS_PLANNED_AT_ONCE = 2048  # enough to hide the fixed cost of a NumPy call
_STARTS_IN_ONE_READ = 512  # entries of the document index
_MASK_ROWS_IN_ONE_READ = 256
_GROUPS_COUNTED = 16  # to estimate the rows in an epoch
# The size of a group that best-fit packs together. Its last row is half empty on average, so short
# documents get larger groups.
_MIN_GROUP_DOCUMENTS, _MAX_GROUP_DOCUMENTS, _MIN_GROUP_ROWS = 1024, 65536, 256

_READERS = ("_tokens", "_mask", "_starts")  # the cached properties that hold files or requests
_RowReader = MappedStream | RemoteRows | CachedRows


class ShardCursor(NamedTuple):
    """Where the next row is. Under concat, the whole epoch is group 0."""

    epoch: int = 0
    group: int = 0
    row: int = 0


@dataclass
class ShardSource(RowSource):
    """A dataset as rows. A subclass for each packing says which tokens go in which row."""

    name: str
    data: Dataset = field(repr=False)
    settings: ShardSettings
    use_mmap: bool
    quiet: bool

    start = ShardCursor()
    cursor_keys = ("epoch", "block", "row")

    def __post_init__(self) -> None:
        self.seq_len = self.settings.seq_len
        if self.data.num_tokens < 2:
            raise ShardmillError(
                f"{self.name} has fewer than 2 tokens in its {self.data.split} split, so there is "
                "nothing to predict: give more data"
            )

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the readers, so that a copy in another process opens its own."""
        return {name: value for name, value in vars(self).items() if name not in _READERS}

    @property
    def fingerprint(self) -> str:
        return f"{self.data.fingerprint}:{self.data.num_tokens}"

    @property
    @abstractmethod
    def rows_per_epoch(self) -> int: ...

    @property
    @abstractmethod
    def remainder(self) -> int:
        """How many tokens are never a target because of their position, such as the very first."""

    @property
    def padded_tokens(self) -> int:
        """How many tokens an epoch's rows hold, padding included."""
        return self.rows_per_epoch * self.seq_len

    @cached_property
    def left_out(self) -> LeftOut:
        """What each epoch leaves out of the conversations that are longer than a row."""
        return count_left_out(self.data, self.seq_len) if self._cuts_conversations else LeftOut()

    def with_settings(self, settings: ShardSettings) -> "ShardSource":
        return shard_source(self.name, self.data, settings, self.use_mmap, self.quiet)

    def plan(self, cursor: ShardCursor, epochs: int | None) -> Iterator[PlannedRows]:
        while epochs is None or cursor.epoch < epochs:
            yield from self._plan_epoch(cursor)
            cursor = ShardCursor(cursor.epoch + 1)

    def read_ahead(self, rows: RowRanges) -> None:
        for reader in (self._tokens, self._mask):
            if reader and reader.needs_read_ahead:
                for planned, start, stop in rows:
                    slices = planned.layout.slices_of(start, stop)
                    reader.read_ahead(slices[:, START], slices[:, LENGTH])

    def cancel_read_ahead(self) -> None:
        for name in _READERS:
            reader = vars(self).get(name)  # without opening it
            if isinstance(reader, RemoteRows | CachedRows):
                reader.cancel_read_ahead()
            elif isinstance(reader, MappedStream) and reader.has_failed:
                delattr(self, name)  # open its files again, since they may have been restored

    def read(self, rows: RowRanges, indices: np.ndarray, x: np.ndarray, y: np.ndarray) -> None:
        for planned, start, stop in rows:
            slices, edges = planned.layout.slices, planned.layout.edges[start : stop + 1]
            self._tokens.fill_rows(slices, edges, indices, x, y)
            if self._mask:
                self._mask.mask_rows(slices, edges, indices, y)
            indices = indices[stop - start :]

    @abstractmethod
    def _plan_epoch(self, cursor: ShardCursor) -> Iterator[PlannedRows]:
        """Yield the rows from `cursor` to the end of its epoch."""

    @property
    def _cuts_conversations(self) -> bool:
        has_conversations = self.data.shards.has_mask and len(self.data) > 0
        return has_conversations and cuts_conversations(self.settings)

    @cached_property
    def _tokens(self) -> _RowReader:
        return self._row_reader(self.data.tokens)

    @cached_property
    def _mask(self) -> _RowReader | None:
        return None if self.data.mask is None else self._row_reader(self.data.mask)

    @cached_property
    def _starts(self) -> MappedStream | RemoteIndex:
        """The reader of the document index, which has the position at which each one starts."""
        starts = self.data.starts
        return RemoteIndex(starts) if starts.is_remote else MappedStream(starts, self.use_mmap)

    def _row_reader(self, stream: Stream) -> _RowReader:
        if stream.is_remote:
            return CachedRows(stream) if isinstance(stream, CachedStream) else RemoteRows(stream)
        return MappedStream(stream, self.use_mmap)

    def _shuffled(self, size: int, start: int, stop: int, key: tuple[int, ...]) -> np.ndarray:
        """Return items `start` up to `stop` of a shuffle of range(size). Each key has its own."""
        indices = np.arange(start, min(stop, size))
        if not self.settings.shuffle:
            return indices
        return Permutation(size, self.settings.seed, *key)[indices]


class ConcatSource(ShardSource):
    """Row i holds the tokens from i * seq_len on. Its last target is the next row's first token."""

    @property
    def rows_per_epoch(self) -> int:
        return (self.data.num_tokens - 1) // self._width

    @property
    def remainder(self) -> int:
        return self.data.num_tokens - self.rows_per_epoch * self._width

    def plan_rows(self, ids: np.ndarray, cursor: ShardCursor) -> PlannedRows:
        """Plan the rows that have these ids. After them, the source is at `cursor`."""
        layout = concat_layout(ids, self._width)
        return PlannedRows(ids.tolist(), [self._width] * len(ids), cursor, layout)

    def documents(self, rows: RowRanges) -> list[list[tuple[int, int]]]:
        positions = np.array(row_ids(rows)) * self._width
        if self.data.delimiter_side == "after":  # in x, such a delimiter opens the next document
            positions += 1
        firsts = self._documents_shortly_before(positions)
        if self.data.starts.is_remote:
            self._starts.read_ahead(firsts, np.full_like(firsts, 2 * _STARTS_IN_ONE_READ))
        by_row = []
        for start, first in zip(positions.tolist(), firsts.tolist(), strict=True):
            stop = start + self._width
            parts = split_by_document(self._starts_until(first, stop), first, start, stop)
            length, document = parts[0]
            if document < 0:  # the tokens before the first document take the next free number
                parts[0] = length, len(self.data)
            by_row.append(parts)
        return by_row

    @cached_property
    def _width(self) -> int:
        """The tokens in a row. Data that is shorter than `seq_len` makes one padded row."""
        return min(self.seq_len, self.data.num_tokens - 1)

    def _plan_epoch(self, cursor: ShardCursor) -> Iterator[PlannedRows]:
        for start in range(cursor.row, self.rows_per_epoch, _ROWS_PLANNED_AT_ONCE):
            stop = start + _ROWS_PLANNED_AT_ONCE
            ids = self._shuffled(self.rows_per_epoch, start, stop, key=(cursor.epoch,))
            yield self.plan_rows(ids, cursor._replace(row=start + len(ids)))

    def _documents_shortly_before(self, positions: np.ndarray) -> np.ndarray:
        """Bisect the index on disk, until each position's document is within one read."""
        low, ones, size = np.zeros_like(positions), np.ones_like(positions), len(self.data)
        while size > _STARTS_IN_ONE_READ:
            half = size // 2
            low += half * (self._starts.gather(low + half, ones) <= positions)
            size -= half
        return low

    def _starts_until(self, first: int, position: int) -> np.ndarray:
        """Read the index from document `first` on, at least as far as the token at `position`."""
        count, left = 2 * _STARTS_IN_ONE_READ, len(self.data) - first
        while True:
            starts = self._starts.gather(np.array([first]), np.array([min(count, left)]))
            if len(starts) < count or starts[-1] >= position:
                return starts
            count *= 4


class BestFitSource(ShardSource):
    """Rows of whole documents, for the packings best-fit and one-per-row.

    Each epoch shuffles the documents and divides them into groups. It then packs one group at a
    time, and shuffles that group's rows. Any tokens before the first document are the *fragment*,
    which is packed like a document.
    """

    @property
    def rows_per_epoch(self) -> int:
        """A lower bound, because it does not count padding."""
        return -(-(self.data.num_tokens - self.left_out.tokens) // self.seq_len)

    @property
    def padded_tokens(self) -> int:
        """The size of the first epoch's rows. With many groups, it is estimated from a few."""
        counted = min(self._num_groups, 1 if self.data.is_remote else _GROUPS_COUNTED)
        rows = sum(len(self._group(0, number)) for number in range(counted))
        return rows * self._num_groups // counted * self.seq_len

    @property
    def remainder(self) -> int:
        side = self.data.delimiter_side
        if side == "none":
            return self._num_items  # no token stands before the first one of each document
        # The first token is a target only if it is a delimiter, which then ends the last document.
        begins_with_delimiter = side == "before" and not self._has_fragment
        return 0 if begins_with_delimiter else 1

    def documents(self, rows: RowRanges) -> list[list[tuple[int, int]]]:
        return [
            [(part[LENGTH], part[DOCUMENT]) for part in planned.layout.slices[low:high].tolist()]
            for planned, start, stop in rows
            for low, high in itertools.pairwise(planned.layout.edges[start : stop + 1].tolist())
        ]

    @cached_property
    def _has_fragment(self) -> bool:
        return len(self.data) == 0 or bool(self.data.starts.read(0, 1)[0] > 0)

    @property
    def _num_items(self) -> int:
        """The number of documents, with the fragment counted as one."""
        return len(self.data) + self._has_fragment

    @property
    def _num_groups(self) -> int:
        wanted = _MIN_GROUP_ROWS * self.seq_len * self._num_items // self.data.num_tokens
        group_documents = min(max(wanted, _MIN_GROUP_DOCUMENTS), _MAX_GROUP_DOCUMENTS)
        return max(self._num_items // group_documents, 1)

    def _plan_epoch(self, cursor: ShardCursor) -> Iterator[PlannedRows]:
        epoch = cursor.epoch
        has_rows = cursor != ShardCursor(epoch)  # an epoch that is under way has given some
        for number in range(cursor.group, self._num_groups):
            group = self._group(epoch, number)
            used = cursor.row if number == cursor.group else 0
            for start in range(used, len(group), _ROWS_PLANNED_AT_ONCE):
                stop = start + _ROWS_PLANNED_AT_ONCE
                rows = self._shuffled(len(group), start, stop, key=(epoch, number))
                after = ShardCursor(epoch, number, start + len(rows))
                has_rows = True
                yield self._plan_rows(group.layout(rows), after)
        if not has_rows:
            raise ShardmillError(
                f"no document of {self.name} has two tokens, so best-fit finds nothing to predict: "
                "use concat packing"
            )

    def _plan_rows(self, layout: RowLayout, cursor: ShardCursor) -> PlannedRows:
        slices, firsts = layout.slices, layout.edges[:-1]
        # No delimiter follows the very last document, so its last target is its own delimiter.
        for last in np.flatnonzero(slices[:, LAST_TARGET] >= self.data.num_tokens).tolist():
            document = int(slices[last, DOCUMENT])
            slices[last, LAST_TARGET] = self.data.starts.read(document, document + 1)[0]
        sizes = np.add.reduceat(slices[:, LENGTH], firsts)
        return PlannedRows(slices[firsts, START].tolist(), sizes.tolist(), cursor, layout)

    def _group(self, epoch: int, number: int) -> BestFit:
        """Choose the documents of one group, and pack them."""
        items, groups = self._num_items, self._num_groups
        first, stop = number * items // groups, (number + 1) * items // groups
        documents = self._shuffled(items, first, stop, key=(epoch,)) - self._has_fragment
        is_fragment = documents < 0
        starts, stops = self._input_bounds(documents)
        if self._cuts_conversations:
            stops = self._cut_conversations(starts, stops, is_fragment)
        documents[is_fragment] = len(self.data)  # it takes the next free number
        share_rows = self.settings.packing != "one-per-row"
        return BestFit(np.stack([starts, stops, documents], axis=1), self.seq_len, share_rows)

    def _input_bounds(self, documents: np.ndarray) -> np.ndarray:
        """Look up where the inputs of these documents start and stop. -1 is the fragment."""
        entries = documents[:, None] + [0, 1]  # a document stops where the next one starts
        is_in_index = (entries >= 0) & (entries < len(self.data))
        firsts, counts = np.maximum(documents, 0), is_in_index.sum(1)
        if self._starts.needs_read_ahead:
            self._starts.read_ahead(firsts, counts)
        bounds = np.where(entries < 0, 0, self.data.num_tokens)
        bounds[is_in_index] = self._starts.gather(firsts, counts)
        return input_bounds(self.data, bounds[:, 0], bounds[:, 1])

    def _cut_conversations(
        self, starts: np.ndarray, stops: np.ndarray, is_fragment: np.ndarray
    ) -> np.ndarray:
        """Return the stops that `first_rows` would, but read only one row of each long mask."""
        assert self._mask is not None
        kept_stops, seq_len = stops.copy(), self.seq_len
        if is_fragment.any() and begins_in_a_conversation(self.data):
            kept_stops[is_fragment] = 0
        too_long = np.flatnonzero(kept_stops - starts > seq_len)
        for first in range(0, len(too_long), _MASK_ROWS_IN_ONE_READ):
            some = too_long[first : first + _MASK_ROWS_IN_ONE_READ]
            is_target = self._mask.gather(starts[some] + 1, np.full(len(some), seq_len))
            is_target = is_target.reshape(len(some), seq_len)
            is_plain_document = is_target[:, 0]
            cut_stops = np.where(is_target.any(1), starts[some] + seq_len, starts[some])
            kept_stops[some] = np.where(is_plain_document, stops[some], cut_stops)
        if (kept_stops != stops).any():
            self._report_left_out()
        return kept_stops

    def _report_left_out(self) -> None:
        left_out = self.left_out
        left_out.require_targets(self.name, self.seq_len)
        if not self.quiet and (left_out.conversations or left_out.is_estimate):
            say(f"{self.name}, {self.data.split}: {left_out.describe(self.seq_len)}")
        self.quiet = True


def shard_source(
    name: str, data: Dataset, settings: ShardSettings, use_mmap: bool, quiet: bool = False
) -> ShardSource:
    """Return the source for the packing that `settings` name."""
    kind = ConcatSource if settings.packing == "concat" else BestFitSource
    return kind(name, data, settings, use_mmap, quiet)
