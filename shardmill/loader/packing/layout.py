"""A row is a list of slices of the token stream. This module holds many rows as two arrays."""

import itertools
from typing import NamedTuple

import numpy as np

# The columns of a slice. Its inputs are the LENGTH tokens from position START. Each input's target
# is the next token, except that the last input's target is the token at position LAST_TARGET.
START, LENGTH, DOCUMENT, LAST_TARGET = range(4)


class RowLayout(NamedTuple):
    """Rows in a form that the compiled loops can read. Row n is `slices[edges[n]:edges[n + 1]]`."""

    slices: np.ndarray  # (slices, 4)
    edges: np.ndarray  # (rows + 1,)

    def slices_of(self, start: int, stop: int) -> np.ndarray:
        """Return the slices of the rows from `start` up to `stop`."""
        return self.slices[self.edges[start] : self.edges[stop]]


def concat_layout(rows: np.ndarray, seq_len: int) -> RowLayout:
    """Return the layout of these rows under concat. Each is one slice, with DOCUMENT left at 0."""
    slices = np.zeros((len(rows), 4), np.int64)
    slices[:, START] = rows * seq_len
    slices[:, LENGTH] = seq_len
    slices[:, LAST_TARGET] = (rows + 1) * seq_len
    return RowLayout(slices, np.arange(len(rows) + 1))


def split_by_document(
    starts: np.ndarray, first_document: int, start: int, stop: int
) -> list[tuple[int, int]]:
    """Cut the range from `start` to `stop` where documents begin. Return each (length, document).

    `starts` holds the positions at which documents begin, from number `first_document` on.
    """
    low, high = starts.searchsorted([start + 1, stop]).tolist()
    parts = itertools.pairwise([start, *starts[low:high].tolist(), stop])
    return [(end - begin, n) for n, (begin, end) in enumerate(parts, first_document + low - 1)]
