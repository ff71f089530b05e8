"""The loader's loops, compiled by numba: copy tokens from files into rows, read ahead, and pack.

`files` has a row for each file of a stream, and `slices` is that of a `RowLayout`. Their columns
are named below. A kernel that reads returns -1, or the number of the slice that it could not read.
"""

import mmap
import os

import numpy as np
from numba import types

from shardmill.jit import kernel

# Of a file: the stream's position after it, and the byte at which position 0 would lie in it.
STOP, ORIGIN = 0, 1
# The byte at which its map ends, the address of its byte 0, and that byte's block in `requested`.
MAP_END, ADDRESS, FIRST_BLOCK = 2, 3, 4
# Its descriptor, or -1 if it is opened for each use, and the address of its path.
DESCRIPTOR, PATH = 5, 6
# Of a slice: the position of its first token, and that of its last token's target.
START, LENGTH, DOCUMENT, LAST_TARGET = range(4)

BLOCK_BYTES = 1 << 16  # a map is read ahead in blocks, each once. A page fault maps as much

_int, _long = types.intc, types.int64
_open = types.ExternalFunction("open", _int(_long, _int))
_close = types.ExternalFunction("close", _int(_int))
_pread = types.ExternalFunction("pread", _long(_int, _long, _long, _long))
_memcpy = types.ExternalFunction("memcpy", _long(_long, _long, _long))
_madvise = types.ExternalFunction("madvise", _int(_long, _long, _int))
_fadvise = types.ExternalFunction("posix_fadvise", _int(_int, _long, _long, _int))
_OPEN_FLAGS, _MADV_WILLNEED = os.O_RDONLY | os.O_CLOEXEC, mmap.MADV_WILLNEED
_HAS_FADVISE, _FADV_WILLNEED = hasattr(os, "posix_fadvise"), getattr(os, "POSIX_FADV_WILLNEED", 0)


@kernel
def gather(files: np.ndarray, starts: np.ndarray, lengths: np.ndarray, out: np.ndarray) -> int:
    """Ranges of items, end to end."""
    address = np.int64(out.ctypes.data)
    for number in range(len(starts)):
        if not _copy(files, starts[number], lengths[number], out.itemsize, address):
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
    for number in range(len(edges) - 1):
        row, at = rows[number], 0
        for index in range(edges[number], edges[number + 1]):
            if not _copy_slice(files, slices, index, scratch):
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
    for number in range(len(edges) - 1):
        row, at = rows[number], 0
        for index in range(edges[number], edges[number + 1]):
            if not _copy_slice(files, slices, index, scratch):
                return index
            for token in range(slices[index, LENGTH]):
                if not scratch[token + 1]:
                    y[row, at + token] = ignore_index
            at += slices[index, LENGTH]
    return -1


@kernel
def read_ahead(
    files: np.ndarray, requested: np.ndarray, starts: np.ndarray, lengths: np.ndarray, width: int
) -> int:
    """Have the OS start reading these ranges. Returns how many blocks were new to `requested`."""
    new = 0
    for index in range(len(starts)):
        start, stop = max(starts[index], 0), starts[index] + lengths[index] + 1
        number = _file_of(files, start)
        while start < stop and number < len(files):
            file, end = files[number], min(stop, files[number, STOP])
            first, last = file[ORIGIN] + start * width, file[ORIGIN] + end * width
            if last <= file[MAP_END]:
                for block in range(first // BLOCK_BYTES, (last - 1) // BLOCK_BYTES + 1):
                    if not requested[file[FIRST_BLOCK] + block]:
                        requested[file[FIRST_BLOCK] + block], new = True, new + 1
                        size = min(BLOCK_BYTES, file[MAP_END] - block * BLOCK_BYTES)
                        _madvise(file[ADDRESS] + block * BLOCK_BYTES, size, _MADV_WILLNEED)
            elif _HAS_FADVISE:
                descriptor = _acquire(file)
                _fadvise(descriptor, first, last - first, _FADV_WILLNEED)
                _release(file, descriptor)
            start, number = end, number + 1
    return new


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
def _copy_slice(files: np.ndarray, slices: np.ndarray, index: int, out: np.ndarray) -> bool:
    """A slice's tokens, and its last target after them."""
    start, length, last = slices[index, START], slices[index, LENGTH], slices[index, LAST_TARGET]
    width, address = out.itemsize, np.int64(out.ctypes.data)
    if last == start + length:
        return _copy(files, start, length + 1, width, address)
    return _copy(files, start, length, width, address) and _copy(
        files, last, 1, width, address + length * width
    )


@kernel
def _copy(files: np.ndarray, start: int, count: int, width: int, address: int) -> bool:
    number, stop = _file_of(files, start), start + count
    while start < stop:
        if start < 0 or number == len(files):
            return False
        file, end = files[number], min(stop, files[number, STOP])
        offset, size = file[ORIGIN] + start * width, (end - start) * width
        if offset + size <= file[MAP_END]:
            _memcpy(address, file[ADDRESS] + offset, size)
        elif not _read(file, offset, size, address):
            return False
        start, number, address = end, number + 1, address + size
    return True


@kernel
def _read(file: np.ndarray, offset: int, size: int, address: int) -> bool:
    descriptor, done = _acquire(file), 0
    while done < size:
        count = _pread(descriptor, address + done, size - done, offset + done)
        if count <= 0:
            break
        done += count
    _release(file, descriptor)
    return done == size


@kernel
def _file_of(files: np.ndarray, position: int) -> int:
    return np.searchsorted(files[:, STOP], position, "right")  # type: ignore[return-value]


@kernel
def _acquire(file: np.ndarray) -> int:
    return file[DESCRIPTOR] if file[DESCRIPTOR] >= 0 else _open(file[PATH], _OPEN_FLAGS)


@kernel
def _release(file: np.ndarray, descriptor: int) -> None:
    if file[DESCRIPTOR] < 0 <= descriptor:
        _close(descriptor)
