"""The ways to fill rows: end to end (concat), or with whole documents (best-fit, one-per-row)."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardmill.loader.packing.layout import RowLayout

PACKINGS = ("concat", "best-fit", "one-per-row")

# (holder, start, stop): a range of the tokens that some object holds in memory.
TokenSlice = tuple[Any, int, int]


class BestFit:
    """A group of documents, packed into rows.

    A document that is longer than a row first gives some full rows. What remains of each document
    is its *tail*, and the tails are packed by best-fit decreasing. The full rows are numbered
    first. They are only counted and never listed, because one document may be larger than memory.
    """

    def __init__(self, documents: np.ndarray, seq_len: int, share_rows: bool = True) -> None:
        """`documents` has shape (documents, 3), with the start, the stop and the number of each."""
        from shardmill.loader.packing import kernels  # here, so that concat over text skips numba

        lengths = np.maximum(documents[:, 1] - documents[:, 0], 0)
        full_rows, tail_lengths = np.divmod(lengths, seq_len)
        tails = np.argsort(-tail_lengths, kind="stable")[: np.count_nonzero(tail_lengths)]
        if share_rows:
            row_of_tail = kernels.best_fit(tail_lengths[tails], seq_len)
        else:
            row_of_tail = np.arange(len(tails))
        # The tail of a long document has no delimiter before it, so it goes first in its row.
        is_whole = full_rows[tails] == 0
        self._tails = tails[np.argsort(2 * row_of_tail + is_whole, kind="stable")]
        self._full_rows_before = np.append(0, full_rows.cumsum())  # for each document
        self._tails_before = np.append(0, np.bincount(row_of_tail).cumsum())  # for each packed row
        self._documents, self._seq_len = documents, seq_len
        self._layout_kernel = kernels.best_fit_layout

    def __len__(self) -> int:
        return int(self._full_rows_before[-1]) + len(self._tails_before) - 1

    def layout(self, rows: np.ndarray) -> RowLayout:
        """Return the layout of the rows that have these numbers."""
        slices, edges = self._layout_kernel(
            rows,
            self._documents,
            self._full_rows_before,
            self._tails,
            self._tails_before,
            self._seq_len,
        )
        return RowLayout(slices, edges)


class Packer:
    """Packs tokens that are already in memory, as they arrive.

    Under concat, the tokens that do not fill a row wait in `unfinished`, which has `room` for more.
    """

    def __init__(self, packing: str, seq_len: int) -> None:
        self._packing, self._seq_len = packing, seq_len
        self.unfinished: list[TokenSlice] = []
        self.room = seq_len

    def add(self, slices: Sequence[TokenSlice]) -> list[list[TokenSlice]]:
        """Return the rows that `slices` complete. Best-fit cuts only a slice longer than a row."""
        return self._concat(slices) if self._packing == "concat" else self._best_fit(slices)

    def _concat(self, slices: Sequence[TokenSlice]) -> list[list[TokenSlice]]:
        rows = []
        for holder, start, stop in slices:
            while (cut := start + self.room) <= stop:
                rows.append([*self.unfinished, (holder, start, cut)])
                start, self.unfinished, self.room = cut, [], self._seq_len
            if start < stop:
                self.unfinished.append((holder, start, stop))
                self.room -= stop - start
        return rows

    def _best_fit(self, slices: Sequence[TokenSlice]) -> list[list[TokenSlice]]:
        documents = np.empty((len(slices), 3), np.int64)
        documents[:, 0] = [start for _, start, _ in slices]
        documents[:, 1] = [stop for _, _, stop in slices]
        documents[:, 2] = np.arange(len(slices))
        packed = BestFit(documents, self._seq_len, share_rows=self._packing == "best-fit")
        layout = packed.layout(np.arange(len(packed)))
        starts, _, numbers, stops = layout.slices.T.tolist()  # LAST_TARGET is also the stop
        holders = [slices[number][0] for number in numbers]
        parts = list(zip(holders, starts, stops, strict=True))
        return [parts[first:stop] for first, stop in itertools.pairwise(layout.edges.tolist())]
