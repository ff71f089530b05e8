"""The loops that copy tokens from files into rows, compiled by numba.

`files` is the table that `file_kernels.py` describes. `slices` and `edges` are a `RowLayout`'s.
Each public kernel returns -1 on success, or else the number of the slice that it could not read.
"""

import numpy as np

from shardmill.jit import kernel
from shardmill.loader.fetch.file_kernels import copy, new_buffers
from shardmill.loader.packing.layout import LAST_TARGET, LENGTH, START


@kernel
def gather(files: np.ndarray, starts: np.ndarray, lengths: np.ndarray, out: np.ndarray) -> int:
    """Copy these ranges of items into `out`, end to end."""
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
    """Fill row rows[n] with the slices from edges[n] up to edges[n + 1], and then pad it."""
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
    """Set a target to `ignore_index` where its loss mask, which `files` hold, is 0."""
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
def _widen(tokens: np.ndarray, out: np.ndarray) -> None:
    for index in range(len(out)):  # numba vectorises this loop, but not `out[:] = tokens`
        out[index] = tokens[index]


@kernel
def _copy_slice(
    files: np.ndarray, buffers: tuple, slices: np.ndarray, index: int, out: np.ndarray
) -> bool:
    """Copy a slice's tokens into `out`, followed by its last target."""
    start, length, last = slices[index, START], slices[index, LENGTH], slices[index, LAST_TARGET]
    width, address = out.itemsize, np.int64(out.ctypes.data)
    if last == start + length:
        return copy(files, buffers, start, length + 1, width, address)
    if not copy(files, buffers, start, length, width, address):
        return False
    return copy(files, buffers, last, 1, width, address + length * width)
