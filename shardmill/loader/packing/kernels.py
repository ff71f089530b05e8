"""The loops of best-fit packing, compiled by numba. `BestFit` explains their terms."""

import numpy as np

from shardmill.jit import kernel
from shardmill.loader.packing.layout import DOCUMENT, LAST_TARGET, LENGTH, START


@kernel
def best_fit(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """Put each item in the fullest row that has room for it, and return the row of each.

    Give the longest items first.
    """
    chosen, scale = np.empty_like(lengths), len(lengths)
    # gaps[:count] is sorted, and has `free space * scale + row` for each row that is not yet full.
    gaps = np.empty_like(lengths)
    rows = count = 0
    for item, length in enumerate(lengths):
        at = np.searchsorted(gaps[:count], length * scale)
        if at < count:
            gap = gaps[at] - length * scale
        else:  # open a new row
            gap, rows, count = (capacity - length) * scale + rows, rows + 1, count + 1
        chosen[item] = gap % scale
        if gap < scale:  # the row is full, so remove its gap
            count -= 1
            for later in range(at, count):
                gaps[later] = gaps[later + 1]
        else:  # move the smaller gap to its sorted place
            while at and gaps[at - 1] > gap:
                gaps[at], at = gaps[at - 1], at - 1
            gaps[at] = gap
    return chosen


@kernel
def best_fit_layout(
    rows: np.ndarray,
    documents: np.ndarray,
    full_rows_before: np.ndarray,
    tails: np.ndarray,
    tails_before: np.ndarray,
    seq_len: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the slices and the edges of these rows of a `BestFit`."""
    slices = np.empty((len(rows) + len(tails), 4), np.int64)
    edges, count = np.zeros(len(rows) + 1, np.int64), 0
    for number, row in enumerate(rows):
        packed = row - full_rows_before[-1]
        if packed < 0:  # a full row, cut from one long document
            item = np.searchsorted(full_rows_before, row, "right") - 1
            start = documents[item, 0] + (row - full_rows_before[item]) * seq_len
            _set_slice(slices[count], start, seq_len, documents[item, 2])
            count += 1
        else:
            for item in tails[tails_before[packed] : tails_before[packed + 1]]:
                length = (documents[item, 1] - documents[item, 0]) % seq_len
                _set_slice(slices[count], documents[item, 1] - length, length, documents[item, 2])
                count += 1
        edges[number + 1] = count
    return slices[:count], edges


@kernel
def _set_slice(out: np.ndarray, start: int, length: int, document: int) -> None:
    out[START], out[LENGTH], out[DOCUMENT] = start, length, document
    out[LAST_TARGET] = start + length
