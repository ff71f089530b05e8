"""Fit documents into rows."""

import itertools

import numpy as np

from shardmill.loader.jit import kernel


class PackedBlock:
    """Some documents as rows: first the full rows cut from long ones, then the packed rest.

    The full rows are only counted, since one document may be larger than memory.
    """

    def __init__(
        self, documents: np.ndarray, starts: np.ndarray, stops: np.ndarray, seq_len: int
    ) -> None:
        full, rest = np.divmod(np.maximum(stops - starts, 0), seq_len)
        self._seq_len, self._full_before = seq_len, np.append(0, full.cumsum())
        items = np.argsort(-rest, kind="stable")[: np.count_nonzero(rest)]
        rows = _best_fit(rest[items], seq_len)
        # The end of a cut document has no delimiter to open it, so it goes first in its row.
        self._items = items[np.argsort(2 * rows + (full[items] == 0), kind="stable")]
        self._items_before = np.append(0, np.bincount(rows).cumsum())
        self._spans = np.stack([starts, stops, documents], axis=1).astype(np.int64, copy=False)

    def __len__(self) -> int:
        return int(self._full_before[-1]) + len(self._items_before) - 1

    def pieces(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The pieces of these rows, with the columns of `gather.py`, and each row's first piece."""
        packed = self._items, self._items_before
        return _pieces(rows, self._spans, self._full_before, *packed, self._seq_len)

    def as_lists(self) -> list[list[list[int]]]:
        """Every row's pieces, as [start, length, document]."""
        pieces, edges = self.pieces(np.arange(len(self)))
        listed = pieces[:, :3].tolist()
        return [listed[first:stop] for first, stop in itertools.pairwise(edges.tolist())]


@kernel
def _best_fit(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """The row of each item: the fullest that has room for it. Give the longest items first."""
    chosen, scale = np.empty_like(lengths), len(lengths)
    gaps = np.empty_like(lengths)  # free space * scale + row, in order, of the rows with room
    rows = count = 0
    for item, length in enumerate(lengths):
        at = np.searchsorted(gaps[:count], length * scale)
        if at < count:
            gap = gaps[at] - length * scale
        else:
            gap, rows, count = (capacity - length) * scale + rows, rows + 1, count + 1
        chosen[item] = gap % scale
        if gap < scale:  # the row is full
            count -= 1
            for later in range(at, count):
                gaps[later] = gaps[later + 1]
        else:
            while at and gaps[at - 1] > gap:
                gaps[at], at = gaps[at - 1], at - 1
            gaps[at] = gap
    return chosen


@kernel
def _pieces(
    rows: np.ndarray,
    spans: np.ndarray,
    full_before: np.ndarray,
    items: np.ndarray,
    items_before: np.ndarray,
    seq_len: int,
) -> tuple[np.ndarray, np.ndarray]:
    pieces, edges = (
        np.empty((len(rows) + len(items), 4), np.int64),
        np.zeros(len(rows) + 1, np.int64),
    )
    count = 0
    for number, row in enumerate(rows):
        packed = row - full_before[-1]
        if packed < 0:
            item = np.searchsorted(full_before, row, "right") - 1
            start = spans[item, 0] + (row - full_before[item]) * seq_len
            _set_piece(pieces[count], start, seq_len, spans[item, 2])
            count += 1
        else:
            for item in items[items_before[packed] : items_before[packed + 1]]:
                length = (spans[item, 1] - spans[item, 0]) % seq_len
                _set_piece(pieces[count], spans[item, 1] - length, length, spans[item, 2])
                count += 1
        edges[number + 1] = count
    return pieces[:count], edges


@kernel
def _set_piece(piece: np.ndarray, start: int, length: int, document: int) -> None:
    piece[0], piece[1], piece[2], piece[3] = start, length, document, start + length
