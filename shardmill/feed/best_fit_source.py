"""Rows of whole documents, packed a block at a time."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.feed.batch import NO_LOSS
from shardmill.feed.pack import PackedBlock, Piece
from shardmill.feed.shard_source import ROWS_AT_ONCE, Cursor, ShardSource, run_of_rows
from shardmill.feed.source import Row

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

    def _runs(self, cursor: Cursor) -> Iterator[Iterator[Row]]:
        epoch, has_rows = cursor.epoch, cursor != Cursor(cursor.epoch)
        for number in range(cursor.block, self._blocks):
            block = self._block(epoch, number)
            used = cursor.row if number == cursor.block else 0
            for first in range(used, len(block), ROWS_AT_ONCE):
                has_rows = True
                order = self._order(len(block), first, first + ROWS_AT_ONCE, epoch, number)
                rows = [block[row] for row in order.tolist()]
                ids = [pieces[0][0] for pieces in rows]
                yield run_of_rows(Cursor(epoch, number, first), ids, block.sizes(order), rows)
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
        index = self.data.starts
        edges = documents[:, None] + [0, 1]
        spans = np.where(edges < 0, 0, self.data.num_tokens)
        indexed = (edges >= 0) & (edges < len(index))
        spans[indexed] = index.gather(np.maximum(documents, 0), indexed.sum(1))
        return spans[:, 0], spans[:, 1]

    def read(self, rows: Sequence[Row]) -> tuple[np.ndarray, np.ndarray]:
        starts, lengths = self._ranges([piece for row in rows for piece in row.pieces])
        tokens = self.data.tokens.gather(starts, lengths)
        x, y = (part.astype(np.int64) for part in self._laid_out(tokens, rows))
        if self.data.mask is not None:
            y[self._laid_out(self.data.mask.gather(starts, lengths), rows)[1] == 0] = NO_LOSS
        for number, row in enumerate(rows):
            if row.size < self.seq_len:
                y[number, row.size :] = NO_LOSS
        return x, y

    def _laid_out(self, items: np.ndarray, rows: Sequence[Row]) -> np.ndarray:
        """What `_ranges` gave, in rows twice over: less each piece's last item, and its first."""
        both = np.zeros((2, len(rows), self.seq_len), items.dtype)
        # Slices of memoryviews are copied at less than half the fixed cost of NumPy's.
        x, y, inputs, targets = (part.ravel().data for part in (*both, items, items[1:]))
        taken = 0
        for number, row in enumerate(rows):
            at = number * self.seq_len
            for _, length, _ in row.pieces:
                x[at : at + length] = inputs[taken : taken + length]
                y[at : at + length] = targets[taken : taken + length]
                at, taken = at + length, taken + length + 1
        return both

    def _ranges(self, pieces: Sequence[Piece]) -> tuple[list[int], list[int]]:
        """The starts and lengths to read, for each piece and one more token: its last target."""
        starts, lengths, end = [], [], self.data.num_tokens
        for start, length, document in pieces:
            if start + length < end:
                starts.append(start)
                lengths.append(length + 1)
            else:  # no delimiter follows the last document, so its own stands in
                starts += [start, int(self.data.starts.read(document, document + 1)[0])]
                lengths += [length, 1]
        return starts, lengths

    def documents(self, rows: Sequence[Row]) -> list[list[tuple[int, int]]]:
        return [[(length, document) for _, length, document in row.pieces] for row in rows]
