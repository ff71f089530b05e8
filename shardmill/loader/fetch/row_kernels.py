"""The loader's loops, compiled by numba: copy tokens from files into rows, and pack documents.

`files` is the table of `file_kernels.py`, and `slices` is that of a `RowLayout`. A kernel that
reads returns -1, or the number of the slice that it could not read.
"""

import numpy as np

from shardmill.jit import kernel
from shardmill.loader.fetch.file_kernels import copy, new_buffers

# Of a slice: the position of its first token, and that of its last token's target.
START, LENGTH, DOCUMENT, LAST_TARGET = range(4)


@kernel
def gather(files: np.ndarray, starts: np.ndarray, lengths: np.ndarray, out: np.ndarray) -> int:
    """Ranges of items, end to end."""
    address, buffers = np.int64(out.ctypes.data), new_buffers()
    for number in range(len(starts)):
        if not copy(files, buffers, starts[number], lengths[number], out.itemsize, address):
            return number
        address += lengths[number] * out.itemsize
    return -1


@kernel
def fill_rows(
    files: np.ndarray,
    scratch: np.ndarray,
    slices: np.ndarray,
    edges: np.ndarray,
    rows: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    ignore_index: int,
) -> int:
    """Row rows[n] gets the slices from edges[n] up to edges[n + 1], and then padding."""
    buffers = new_buffers()
    for number in range(len(edges) - 1):
        row, at = rows[number], 0
        for index in range(edges[number], edges[number + 1]):
            if not _copy_slice(files, buffers, slices, index, scratch):
                return index
            length = slices[index, LENGTH]
            _widen(scratch, x[row, at : at + length])
            _widen(scratch[1:], y[row, at : at + length])
            at += length
        x[row, at:] = 0
        y[row, at:] = ignore_index
    return -1


@kernel
def mask_rows(
    files: np.ndarray,
    scratch: np.ndarray,
    slices: np.ndarray,
    edges: np.ndarray,
    rows: np.ndarray,
    y: np.ndarray,
    ignore_index: int,
) -> int:
    """Overwrite the targets that a stream of loss masks gives 0."""
    buffers = new_buffers()
    for number in range(len(edges) - 1):
        row, at = rows[number], 0
        for index in range(edges[number], edges[number + 1]):
            if not _copy_slice(files, buffers, slices, index, scratch):
                return index
            for token in range(slices[index, LENGTH]):
                if not scratch[token + 1]:
                    y[row, at + token] = ignore_index
            at += slices[index, LENGTH]
    return -1


@kernel
def best_fit(lengths: np.ndarray, capacity: int) -> np.ndarray:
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
def best_fit_layout(
    rows: np.ndarray,
    documents: np.ndarray,
    full_before: np.ndarray,
    items: np.ndarray,
    items_before: np.ndarray,
    seq_len: int,
) -> tuple[np.ndarray, np.ndarray]:
    """The slices and edges of these rows of a `BestFit`."""
    slices = np.empty((len(rows) + len(items), 4), np.int64)
    edges, count = np.zeros(len(rows) + 1, np.int64), 0
    for number, row in enumerate(rows):
        packed = row - full_before[-1]
        if packed < 0:
            item = np.searchsorted(full_before, row, "right") - 1
            start = documents[item, 0] + (row - full_before[item]) * seq_len
            _set_slice(slices[count], start, seq_len, documents[item, 2])
            count += 1
        else:
            for item in items[items_before[packed] : items_before[packed + 1]]:
                length = (documents[item, 1] - documents[item, 0]) % seq_len
                _set_slice(slices[count], documents[item, 1] - length, length, documents[item, 2])
                count += 1
        edges[number + 1] = count
    return slices[:count], edges


@kernel
def _set_slice(out: np.ndarray, start: int, length: int, document: int) -> None:
    out[START], out[LENGTH], out[DOCUMENT] = start, length, document
    out[LAST_TARGET] = start + length


@kernel
def _widen(tokens: np.ndarray, out: np.ndarray) -> None:
    for index in range(len(out)):  # vectorised, which an assignment of slices is not
        out[index] = tokens[index]


@kernel
def _copy_slice(
    files: np.ndarray, buffers: tuple, slices: np.ndarray, index: int, out: np.ndarray
) -> bool:
    """A slice's tokens, and its last target after them."""
    start, length, last = slices[index, START], slices[index, LENGTH], slices[index, LAST_TARGET]
    width, address = out.itemsize, np.int64(out.ctypes.data)
    if last == start + length:
        return copy(files, buffers, start, length + 1, width, address)
    if not copy(files, buffers, start, length, width, address):
        return False
    return copy(files, buffers, last, 1, width, address + length * width)
