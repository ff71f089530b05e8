"""Fit documents into rows."""

import bisect
from collections.abc import Sequence

import numpy as np

from shardmill.errors import ShardmillError

PACKINGS = ("concat", "best-fit")

Piece = tuple[int, int, int]  # the position of its first token, its length, its document


def check_packing(packing: str) -> None:
    if packing not in PACKINGS:
        raise ShardmillError(f"there is no packing {packing!r}: choose {' or '.join(PACKINGS)}")


class PackedBlock:
    """Some documents as rows: first the full rows cut from long ones, then the packed rest.

    The full rows are only counted, since one document may be larger than memory.
    """

    def __init__(
        self, documents: np.ndarray, starts: np.ndarray, stops: np.ndarray, seq_len: int
    ) -> None:
        full, rest = np.divmod(np.maximum(stops - starts, 0), seq_len)
        self._documents, self._starts, self._seq_len = documents.tolist(), starts.tolist(), seq_len
        self._full_before = [0, *full.cumsum().tolist()]
        items = np.argsort(-rest, kind="stable")[: np.count_nonzero(rest)]
        rows = np.array(_best_fit(rest[items].tolist(), seq_len), np.int64)
        self._sizes = np.append(seq_len, np.bincount(rows, rest[items])).astype(np.int64)
        # The end of a cut document has no delimiter to open it, so it goes first in its row.
        items = items[np.lexsort((full[items] == 0, rows))]
        columns = (column[items].tolist() for column in (stops - rest, rest, documents))
        # One flat tuple: a list for each row would keep the garbage collector busy.
        self._pieces = tuple(zip(*columns, strict=True))
        self._pieces_before = [0, *np.bincount(rows).cumsum().tolist()]

    def __len__(self) -> int:
        return self._full_before[-1] + len(self._pieces_before) - 1

    def __getitem__(self, row: int) -> tuple[Piece, ...]:
        if (packed := row - self._full_before[-1]) >= 0:
            return self._pieces[self._pieces_before[packed] : self._pieces_before[packed + 1]]
        item = bisect.bisect_right(self._full_before, row) - 1
        start = self._starts[item] + (row - self._full_before[item]) * self._seq_len
        return ((start, self._seq_len, self._documents[item]),)

    def sizes(self, rows: np.ndarray) -> list[int]:
        """The tokens in each of these rows. All the full ones share the first entry."""
        return self._sizes[np.maximum(rows - self._full_before[-1] + 1, 0)].tolist()


def _best_fit(lengths: Sequence[int], capacity: int) -> list[int]:
    """The row of each item: the fullest that has room for it. Give the longest items first."""
    chosen, rows, scale = [], 0, len(lengths)
    gaps: list[int] = []  # free space * scale + row, in order; integers compare faster than pairs
    for length in lengths:
        at = bisect.bisect_left(gaps, length * scale)
        if at < len(gaps):
            gap = gaps.pop(at) - length * scale
        else:
            gap, rows = (capacity - length) * scale + rows, rows + 1
        chosen.append(gap % scale)
        if gap >= scale:
            bisect.insort(gaps, gap)
    return chosen
