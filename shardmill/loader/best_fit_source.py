"""Rows of whole documents, packed a block at a time."""

import itertools
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.loader.gather import DOCUMENT, LAST_TARGET, LENGTH, START
from shardmill.loader.mapped import MappedStream
from shardmill.loader.pack import PackedBlock
from shardmill.loader.shard_source import ROWS_AT_ONCE, Cursor, Layout, ShardSource, run_of_rows
from shardmill.loader.source import Rows, Run

# A block's last row is half empty on average, so short documents need larger blocks.
_DOCUMENTS_IN_A_BLOCK = 1024
_LEAST_ROWS_IN_A_BLOCK = 256
_MOST_DOCUMENTS_IN_A_BLOCK = 65536


class BestFitSource(ShardSource):
    """Each epoch shuffles the documents, cuts them into blocks, and shuffles each block's rows."""

    @property
    def rows_per_epoch(self) -> int:
        """An estimate: it leaves out the padding."""
        return -(-self.data.num_tokens // self.seq_len)

    @property
    def remainder(self) -> int:
        if self.data.delimiter_side == "none":
            return self._items  # nothing stands before the first token of a document
        return 1 if self._has_fragment or not self._ends_with_a_target else 0

    @cached_property
    def _index(self) -> MappedStream:
        return MappedStream(self.data.starts, self.use_mmap)

    @cached_property
    def _has_fragment(self) -> bool:
        """Whether tokens stand before the first document. They are packed like one."""
        starts = self.data.starts
        return len(starts) == 0 or bool(starts.read(0, 1)[0] > 0)

    @cached_property
    def _items(self) -> int:
        return len(self.data.starts) + self._has_fragment

    @cached_property
    def _ends_with_a_target(self) -> bool:
        """Whether the very last token is followed by a delimiter, as if the data went on."""
        return self.data.delimiter_side == "before" and len(self.data.starts) > 0

    @cached_property
    def _blocks(self) -> int:
        for_enough_rows = (
            _LEAST_ROWS_IN_A_BLOCK * self.seq_len * self._items // self.data.num_tokens
        )
        size = min(max(_DOCUMENTS_IN_A_BLOCK, for_enough_rows), _MOST_DOCUMENTS_IN_A_BLOCK)
        return max(self._items // size, 1)

    def _runs_of_epoch(self, cursor: Cursor) -> Iterator[Run]:
        epoch, has_rows = cursor.epoch, cursor != Cursor(cursor.epoch)
        for number in range(cursor.block, self._blocks):
            block = self._block(epoch, number)
            used = cursor.row if number == cursor.block else 0
            for first in range(used, len(block), ROWS_AT_ONCE):
                has_rows = True
                order = self._order(len(block), first, first + ROWS_AT_ONCE, epoch, number)
                layout = self._layout(block, order)
                ids = layout.pieces[layout.edges[:-1], START]
                yield run_of_rows(Cursor(epoch, number, first), ids, layout)
        if not has_rows:
            raise ShardmillError(
                f"no document of {self.name} has two tokens, so best-fit finds nothing to predict: "
                "use concat packing"
            )

    def _block(self, epoch: int, number: int) -> PackedBlock:
        first, stop = (edge * self._items // self._blocks for edge in (number, number + 1))
        items = self._order(self._items, first, stop, epoch)
        documents = items - self._has_fragment
        starts, stops = self._spans(documents)
        # From the spans of the documents to the spans of x.
        starts = np.maximum(starts - self._lead, 0)
        if self.data.delimiter_side in ("after", "none"):
            stops -= 1
        elif not self._ends_with_a_target:
            stops = np.minimum(stops, self.data.num_tokens - 1)
        documents[documents < 0] = len(self.data.starts)
        return PackedBlock(documents, starts, stops, self.seq_len)

    def _spans(self, documents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where each begins and ends. -1 is the leading fragment."""
        edges = documents[:, None] + [0, 1]
        spans = np.where(edges < 0, 0, self.data.num_tokens)
        indexed = (edges >= 0) & (edges < len(self.data.starts))
        spans[indexed] = self._index.gather(np.maximum(documents, 0), indexed.sum(1))
        return spans[:, 0], spans[:, 1]

    def _layout(self, block: PackedBlock, rows: np.ndarray) -> Layout:
        pieces, edges = block.pieces(rows)
        # No delimiter follows the last document, so its own stands in.
        for last in np.flatnonzero(pieces[:, LAST_TARGET] >= self.data.num_tokens).tolist():
            document = int(pieces[last, DOCUMENT])
            pieces[last, LAST_TARGET] = self.data.starts.read(document, document + 1)[0]
        return Layout(pieces, edges)

    def documents(self, rows: Rows) -> list[list[tuple[int, int]]]:
        described = []
        for run, first, stop in rows:
            pieces, edges = run.pieces
            for start, end in itertools.pairwise(edges[first : stop + 1].tolist()):
                described.append([(p[LENGTH], p[DOCUMENT]) for p in pieces[start:end].tolist()])
        return described
