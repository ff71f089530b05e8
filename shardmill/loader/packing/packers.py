"""Fit tokens into rows: end to end (`concat`), or as whole documents (`best-fit`, `one-per-row`).

Packing looks only at positions and lengths. Its result is rows of slices, which others copy.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shardmill.errors import SettingError

PACKINGS = ("concat", "best-fit", "one-per-row")

TokenSlice = tuple[Any, int, int]  # what holds some tokens in memory, a start and a stop


class RowLayout(NamedTuple):
    """Rows of slices as arrays, for the kernels that read shards."""

    slices: np.ndarray  # (slices, 4): start, length, document, position of the last token's target
    edges: np.ndarray  # (rows + 1,): each row's first slice, and the end of the last row


def check_packing(packing: str | None) -> None:
    if packing is not None and packing not in PACKINGS:
        raise SettingError(f"there is no packing {packing!r}: choose {', '.join(PACKINGS)}")


def concat_layout(rows: np.ndarray, seq_len: int) -> RowLayout:
    """Any rows of a stream under concat. Each is one slice, whose documents are not looked up."""
    slices = rows[:, None] * [seq_len, 0, 0, seq_len] + [0, seq_len, 0, seq_len]
    return RowLayout(slices, np.arange(len(rows) + 1))


class BestFit:
    """A block of documents as rows: first the full rows cut from long ones, then the packed rest.

    The full rows are only counted, since one document may be larger than memory.
    """

    def __init__(self, documents: np.ndarray, seq_len: int, share_rows: bool = True) -> None:
        """`documents` is (documents, 3): the start, the stop and the number of each."""
        from shardmill.loader.fetch import row_kernels as kernels

        full, rest = np.divmod(np.maximum(documents[:, 1] - documents[:, 0], 0), seq_len)
        items = np.argsort(-rest, kind="stable")[: np.count_nonzero(rest)]
        rows = kernels.best_fit(rest[items], seq_len) if share_rows else np.arange(len(items))
        # The end of a cut document has no delimiter to open it, so it goes first in its row.
        items = items[np.argsort(2 * rows + (full[items] == 0), kind="stable")]
        full_before, items_before = (np.append(0, n.cumsum()) for n in (full, np.bincount(rows)))
        self._length = int(full_before[-1]) + len(items_before) - 1
        self._kernel = kernels.best_fit_layout
        self._tables = documents, full_before, items, items_before, seq_len

    def __len__(self) -> int:
        return self._length

    def layout(self, rows: np.ndarray) -> RowLayout:
        return RowLayout(*self._kernel(rows, *self._tables))


class Packer:
    """Packs tokens that are in memory, as they come.

    Under concat, what does not fill a row waits in `unfinished`, which has `room` tokens free.
    """

    def __init__(self, packing: str, seq_len: int) -> None:
        self._packing, self._seq_len, self.room = packing, seq_len, seq_len
        self.unfinished: list[TokenSlice] = []

    def add(self, block: Sequence[TokenSlice]) -> list[list[TokenSlice]]:
        """The rows that `block` completes. Best-fit cuts only slices that are longer than a row."""
        return self._concat(block) if self._packing == "concat" else self._best_fit(block)

    def _concat(self, block: Sequence[TokenSlice]) -> list[list[TokenSlice]]:
        rows = []
        for tokens, start, stop in block:
            while (cut := start + self.room) <= stop:
                rows.append([*self.unfinished, (tokens, start, cut)])
                start, self.unfinished, self.room = cut, [], self._seq_len
            if start < stop:
                self.unfinished.append((tokens, start, stop))
                self.room -= stop - start
        return rows

    def _best_fit(self, block: Sequence[TokenSlice]) -> list[list[TokenSlice]]:
        documents = np.empty((len(block), 3), np.int64)
        documents.T[:] = [s[1] for s in block], [s[2] for s in block], range(len(block))
        packed = BestFit(documents, self._seq_len, share_rows=self._packing == "best-fit")
        table, edges = packed.layout(np.arange(len(packed)))
        starts, _, numbers, stops = table.T.tolist()
        slices = list(zip([block[n][0] for n in numbers], starts, stops, strict=True))
        return [slices[first:stop] for first, stop in itertools.pairwise(edges.tolist())]


def split_by_document(
    starts: np.ndarray, first_document: int, start: int, stop: int
) -> list[tuple[int, int]]:
    """The (length, document) of each part of a slice. `first_document` begins at `starts[0]`."""
    low, high = starts.searchsorted([start + 1, stop]).tolist()
    parts = itertools.pairwise([start, *starts[low:high].tolist(), stop])
    return [(end - begin, n) for n, (begin, end) in enumerate(parts, first_document + low - 1)]
