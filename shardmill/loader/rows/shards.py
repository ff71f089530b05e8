"""A dataset as a sequence of rows, each a pure function of the seed and a cursor."""

import itertools
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from shardmill.console import say
from shardmill.errors import ShardmillError
from shardmill.loader.fetch.mapped import MappedStream
from shardmill.loader.fetch.remote import RemoteIndex, RemoteRows
from shardmill.loader.fetch.row_kernels import DOCUMENT, LAST_TARGET, LENGTH, START
from shardmill.loader.mixing import PlannedRows, RowRanges, RowSource, row_ids
from shardmill.loader.order import Permutation
from shardmill.loader.packing.conversations import (
    LeftOut,
    begins_in_a_conversation,
    count_left_out,
    input_bounds,
)
from shardmill.loader.packing.packers import BestFit, RowLayout, concat_layout, split_by_document
from shardmill.shards import Dataset
from shardmill.shards.stream import Stream

_ROWS_AT_ONCE = 2048  # enough to make the fixed cost of a NumPy call vanish
_STARTS_IN_ONE_READ = 512
_MASKS_IN_ONE_READ = 256  # rows
_BLOCKS_COUNTED = 16
# A block's last row is half empty on average, so short documents need larger blocks.
_MIN_BLOCK_DOCUMENTS, _MAX_BLOCK_DOCUMENTS, _MIN_BLOCK_ROWS = 1024, 65536, 256


class ShardCursor(NamedTuple):
    """Where the next row is. Under concat, an epoch is one block."""

    epoch: int = 0
    block: int = 0
    row: int = 0


@dataclass
class ShardSource(RowSource):
    """What the packings share."""

    name: str
    data: Dataset = field(repr=False)
    seq_len: int
    seed: int
    shuffle: bool
    use_mmap: bool
    continue_conversations: bool
    quiet: bool

    start, cursor_keys = ShardCursor(), ShardCursor._fields

    def __post_init__(self) -> None:
        if self.data.num_tokens < 2:
            raise ShardmillError(
                f"{self.name} has fewer than 2 tokens in its {self.data.split} split, so there is "
                "nothing to predict: give more data"
            )

    def __getstate__(self) -> dict[str, Any]:
        """A copy in another process makes its own maps and requests."""
        return {k: v for k, v in vars(self).items() if k not in ("_tokens", "_mask", "_starts")}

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

    @property
    def padded_tokens(self) -> int:
        """The size of an epoch's rows, padding included."""
        return self.rows_per_epoch * self.seq_len

    @cached_property
    def left_out(self) -> LeftOut:
        """What each epoch leaves out of conversations that are longer than a row."""
        return count_left_out(self.data, self.seq_len) if self._cuts_conversations else LeftOut()

    def repacked(self, packing: str, continue_conversations: bool) -> "ShardSource":
        same = self.name, self.data, self.seq_len, self.seed, self.shuffle, self.use_mmap
        return SOURCE_TYPES[packing](*same, continue_conversations, self.quiet)

    def plan(self, cursor: ShardCursor, epochs: int | None) -> Iterator[PlannedRows]:
        while epochs is None or cursor.epoch < epochs:
            yield from self._plan_epoch(cursor)
            cursor = ShardCursor(cursor.epoch + 1)

    def read_ahead(self, rows: RowRanges) -> None:
        for stream in (self._tokens, self._mask):
            if stream and stream.needs_read_ahead:
                for planned, start, stop in rows:
                    slices, edges = planned.layout
                    wanted = slices[edges[start] : edges[stop]]
                    stream.read_ahead(wanted[:, START], wanted[:, LENGTH])

    def forget_read_ahead(self) -> None:
        for name in ("_tokens", "_mask", "_starts"):
            if getattr(vars(self).get(name), "has_failed", False):
                delattr(self, name)  # so that its files are opened again
        for stream in filter(None, map(vars(self).get, ("_tokens", "_mask"))):
            stream.forget()

    def read(self, rows: RowRanges, indices: np.ndarray, x: np.ndarray, y: np.ndarray) -> None:
        for planned, start, stop in rows:
            slices, edges = planned.layout.slices, planned.layout.edges[start : stop + 1]
            self._tokens.fill_rows(slices, edges, indices, x, y)
            if self._mask:
                self._mask.mask_rows(slices, edges, indices, y)
            indices = indices[stop - start :]

    @abstractmethod
    def _plan_epoch(self, cursor: ShardCursor) -> Iterator[PlannedRows]:
        """The rest of an epoch, up to _ROWS_AT_ONCE rows at a time."""

    @property
    def _cuts_conversations(self) -> bool:
        return False

    @cached_property
    def _tokens(self) -> MappedStream | RemoteRows:
        return self._rows_of(self.data.tokens)

    @cached_property
    def _mask(self) -> MappedStream | RemoteRows | None:
        return None if self.data.mask is None else self._rows_of(self.data.mask)

    @cached_property
    def _starts(self) -> MappedStream | RemoteIndex:
        starts = self.data.starts
        return RemoteIndex(starts) if starts.is_remote else MappedStream(starts, self.use_mmap)

    def _rows_of(self, stream: Stream) -> MappedStream | RemoteRows:
        return RemoteRows(stream) if stream.is_remote else MappedStream(stream, self.use_mmap)

    def _order(self, size: int, start: int, stop: int, *key: int) -> np.ndarray:
        """Items `start` up to `stop` of a shuffle of range(size)."""
        indices = np.arange(start, min(stop, size))
        return Permutation(size, self.seed, *key)[indices] if self.shuffle else indices


class ConcatSource(ShardSource):
    """Row i holds the tokens from i * seq_len on. Its last target opens row i + 1."""

    @property
    def rows_per_epoch(self) -> int:
        return (self.data.num_tokens - 1) // self._width

    @property
    def remainder(self) -> int:
        return self.data.num_tokens - self.rows_per_epoch * self._width

    def plan_rows(self, ids: np.ndarray, cursor: ShardCursor) -> PlannedRows:
        """The rows with these ids, after which the source is at `cursor`."""
        layout = concat_layout(ids, self._width)
        return PlannedRows(ids.tolist(), [self._width] * len(ids), cursor, layout)

    def documents(self, rows: RowRanges) -> list[list[tuple[int, int]]]:
        # A delimiter that closes a document opens the next one in x.
        positions = np.array(row_ids(rows)) * self._width + (self.data.delimiter_side == "after")
        found, firsts = [], self._bisect(positions)
        if self.data.starts.is_remote:
            self._starts.read_ahead(firsts, np.full_like(firsts, 2 * _STARTS_IN_ONE_READ))
        for start, first in zip(positions.tolist(), firsts.tolist(), strict=True):
            stop = start + self._width
            parts = split_by_document(self._starts_until(first, stop), first, start, stop)
            if parts[0][1] < 0:  # the fragment before the first document takes the next free number
                parts[0] = parts[0][0], len(self.data)
            found.append(parts)
        return found

    @cached_property
    def _width(self) -> int:
        """Tokens in a row. Data shorter than a row makes a single, padded one."""
        return min(self.seq_len, self.data.num_tokens - 1)

    def _plan_epoch(self, cursor: ShardCursor) -> Iterator[PlannedRows]:
        for start in range(cursor.row, self.rows_per_epoch, _ROWS_AT_ONCE):
            ids = self._order(self.rows_per_epoch, start, start + _ROWS_AT_ONCE, cursor.epoch)
            yield self.plan_rows(ids, cursor._replace(row=start + len(ids)))

    def _bisect(self, positions: np.ndarray) -> np.ndarray:
        """Search the index on disk, to a little before the documents that hold `positions`."""
        low, ones, size = np.zeros_like(positions), np.ones_like(positions), len(self.data)
        while size > _STARTS_IN_ONE_READ:
            half = size // 2
            low += half * (self._starts.gather(low + half, ones) <= positions)
            size -= half
        return low

    def _starts_until(self, first: int, position: int) -> np.ndarray:
        """The index from entry `first` on, at least as far as `position`."""
        count, left = 2 * _STARTS_IN_ONE_READ, len(self.data) - first
        while True:
            found = self._starts.gather(np.array([first]), np.array([min(count, left)]))
            if len(found) < count or found[-1] >= position:
                return found
            count *= 4


class BestFitSource(ShardSource):
    """Each epoch shuffles the documents, cuts them into blocks, and shuffles each block's rows."""

    share_rows = True

    @property
    def rows_per_epoch(self) -> int:
        """An estimate: it leaves out the padding."""
        return -(-(self.data.num_tokens - self.left_out.tokens) // self.seq_len)

    @property
    def padded_tokens(self) -> int:
        """Count the first epoch's rows. With many blocks, estimate them from the first few."""
        counted = min(self._num_blocks, 1 if self.data.is_remote else _BLOCKS_COUNTED)
        rows = sum(len(self._block(0, number)) for number in range(counted))
        return rows * self._num_blocks // counted * self.seq_len

    @property
    def remainder(self) -> int:
        if self.data.delimiter_side == "none":
            return self._num_items  # nothing stands before the first token of a document
        return 1 if self._has_fragment or not self._ends_with_a_target else 0

    def documents(self, rows: RowRanges) -> list[list[tuple[int, int]]]:
        return [
            [(part[LENGTH], part[DOCUMENT]) for part in planned.layout.slices[low:high].tolist()]
            for planned, start, stop in rows
            for low, high in itertools.pairwise(planned.layout.edges[start : stop + 1].tolist())
        ]

    @property
    def _cuts_conversations(self) -> bool:
        """Data in which no document begins has no conversation to tell from the rest."""
        return self.data.shards.has_mask and not self.continue_conversations and len(self.data) > 0

    @cached_property
    def _has_fragment(self) -> bool:
        """Whether tokens stand before the first document. They are packed like one."""
        return len(self.data) == 0 or bool(self.data.starts.read(0, 1)[0] > 0)

    @property
    def _num_items(self) -> int:
        return len(self.data) + self._has_fragment

    @property
    def _ends_with_a_target(self) -> bool:
        """Whether the very last token is followed by a delimiter, as if the data went on."""
        return self.data.delimiter_side == "before" and len(self.data) > 0

    @property
    def _num_blocks(self) -> int:
        items = self._num_items
        wanted = _MIN_BLOCK_ROWS * self.seq_len * items // self.data.num_tokens  # documents
        return max(items // min(max(wanted, _MIN_BLOCK_DOCUMENTS), _MAX_BLOCK_DOCUMENTS), 1)

    def _block(self, epoch: int, number: int) -> BestFit:
        items, blocks = self._num_items, self._num_blocks
        edges = number * items // blocks, (number + 1) * items // blocks
        return self._pack(self._order(items, *edges, epoch) - self._has_fragment)

    def _plan_epoch(self, cursor: ShardCursor) -> Iterator[PlannedRows]:
        epoch, has_rows = cursor.epoch, cursor != (cursor.epoch, 0, 0)
        for number in range(cursor.block, self._num_blocks):
            block = self._block(epoch, number)
            used = cursor.row if number == cursor.block else 0
            for start in range(used, len(block), _ROWS_AT_ONCE):
                rows = self._order(len(block), start, start + _ROWS_AT_ONCE, epoch, number)
                after, has_rows = ShardCursor(epoch, number, start + len(rows)), True
                yield self._planned(block.layout(rows), after)
        if not has_rows:
            raise ShardmillError(
                f"no document of {self.name} has two tokens, so best-fit finds nothing to predict: "
                "use concat packing"
            )

    def _pack(self, documents: np.ndarray) -> BestFit:
        """Look up these documents in the index, and pack them. -1 is the leading fragment."""
        entries = documents[:, None] + [0, 1]  # (documents, 2), as is bounds
        bounds = np.where(entries < 0, 0, self.data.num_tokens)
        indexed = (entries >= 0) & (entries < len(self.data))
        ranges = np.maximum(documents, 0), indexed.sum(1)
        if self._starts.needs_read_ahead:
            self._starts.read_ahead(*ranges)
        bounds[indexed] = self._starts.gather(*ranges)
        starts, stops = input_bounds(self.data, *bounds.T)
        if self._cuts_conversations:
            stops = self._cut_conversations(starts, stops, is_fragment=documents < 0)
        documents[documents < 0] = len(self.data)
        return BestFit(np.stack([starts, stops, documents], axis=1), self.seq_len, self.share_rows)

    def _cut_conversations(
        self, starts: np.ndarray, stops: np.ndarray, is_fragment: np.ndarray
    ) -> np.ndarray:
        """Return the stops that `first_rows` gives, reading only the masks that decide them."""
        assert self._mask is not None
        kept, width = stops.copy(), self.seq_len
        if is_fragment.any() and begins_in_a_conversation(self.data):
            kept[is_fragment] = 0
        long = np.flatnonzero(kept - starts > width)
        for first in range(0, len(long), _MASKS_IN_ONE_READ):
            some = long[first : first + _MASKS_IN_ONE_READ]
            flags = self._mask.gather(starts[some] + 1, np.full(len(some), width))
            flags = flags.reshape(len(some), width)
            kept[some] = np.where(flags[:, 0], stops[some], starts[some] + width * flags.any(1))
        if (kept != stops).any():
            self._report_left_out()
        return kept

    def _report_left_out(self) -> None:
        left_out = self.left_out
        if left_out.is_everything:
            raise left_out.refusal(self.name, self.seq_len)
        if not self.quiet and (left_out.conversations or left_out.is_estimate):
            say(f"{self.name}, {self.data.split}: {left_out.describe(self.seq_len)}")
        self.quiet = True

    def _planned(self, layout: RowLayout, cursor: ShardCursor) -> PlannedRows:
        slices, firsts = layout.slices, layout.edges[:-1]
        # No delimiter follows the last document, so its own stands in.
        for last in np.flatnonzero(slices[:, LAST_TARGET] >= self.data.num_tokens).tolist():
            document = int(slices[last, DOCUMENT])
            slices[last, LAST_TARGET] = self.data.starts.read(document, document + 1)[0]
        sizes = np.add.reduceat(slices[:, LENGTH], firsts)
        return PlannedRows(slices[firsts, START].tolist(), sizes.tolist(), cursor, layout)


class OnePerRowSource(BestFitSource):
    """Gives each document its own row, for a model that cannot keep them apart."""

    share_rows = False


SOURCE_TYPES: dict[str, type[ShardSource]] = {
    "concat": ConcatSource,
    "best-fit": BestFitSource,
    "one-per-row": OnePerRowSource,
}
