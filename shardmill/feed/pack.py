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
        lengths, was_cut = rest.tolist(), (full > 0).tolist()
        pieces = list(zip((stops - rest).tolist(), lengths, self._documents, strict=True))
        # The end of a cut document has no delimiter to open it, so it goes first in its row.
        self._packed = [
            [pieces[item] for item in sorted(row, key=was_cut.__getitem__, reverse=True)]
            for row in _best_fit(lengths, seq_len)
        ]

    def __len__(self) -> int:
        return self._full_before[-1] + len(self._packed)

    def __getitem__(self, row: int) -> list[Piece]:
        if row >= self._full_before[-1]:
            return self._packed[row - self._full_before[-1]]
        item = bisect.bisect_right(self._full_before, row) - 1
        start = self._starts[item] + (row - self._full_before[item]) * self._seq_len
        return [(start, self._seq_len, self._documents[item])]


def _best_fit(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Group the numbers of items, longest first, each into the fullest row that has room.

    No length may be above `capacity`. Items of length 0 are left out.
    """
    rows: list[list[int]] = []
    gaps: list[tuple[int, int]] = []  # (free space, row), in order
    for item in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        length = lengths[item]
        if length == 0:
            break
        at = bisect.bisect_left(gaps, (length, 0))
        if at < len(gaps):
            free, row = gaps.pop(at)
        else:
            free, row = capacity, len(rows)
            rows.append([])
        rows[row].append(item)
        if free > length:
            bisect.insort(gaps, (free - length, row))
    return rows
