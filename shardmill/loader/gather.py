"""The kernels that copy tokens from files into rows, and announce them to the page cache.

`files` has a row for each file of a stream, and `pieces` one for each run of tokens in a batch's
row. Their columns are named below. A kernel that reads returns -1, or the piece that it could not.
"""

import mmap
import os

import numpy as np
from numba import types

from shardmill.loader.jit import kernel

# Of a file: the stream's position after it, and the byte at which position 0 would lie in it.
STOP, ORIGIN = 0, 1
# The byte at which its map ends, the address that its byte 0 would have, and the same in `hinted`.
MAP_END, ADDRESS, FIRST_BLOCK = 2, 3, 4
# Its descriptor, or -1 if it is opened for each use, and the address of its path.
DESCRIPTOR, PATH = 5, 6
# Of a piece: the position of its first token, and that of its last token's target.
START, LENGTH, DOCUMENT, LAST_TARGET = range(4)

BLOCK_BYTES = 1 << 16  # a map is hinted in blocks, each once. A page fault maps as much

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
    pieces: np.ndarray,
    edges: np.ndarray,
    places: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    ignored: int,
) -> int:
    """Row places[n] gets the pieces from edges[n] up to edges[n + 1], and then padding."""
    for number in range(len(edges) - 1):
        row, at = places[number], 0
        for piece in range(edges[number], edges[number + 1]):
            if not _copy_piece(files, pieces, piece, scratch):
                return piece
            length = pieces[piece, LENGTH]
            _widen(scratch, x[row, at : at + length])
            _widen(scratch[1:], y[row, at : at + length])
            at += length
        x[row, at:] = 0
        y[row, at:] = ignored
    return -1


@kernel
def mask_rows(
    files: np.ndarray,
    scratch: np.ndarray,
    pieces: np.ndarray,
    edges: np.ndarray,
    places: np.ndarray,
    y: np.ndarray,
    ignored: int,
) -> int:
    """Overwrite the targets that a stream of loss masks gives 0."""
    for number in range(len(edges) - 1):
        row, at = places[number], 0
        for piece in range(edges[number], edges[number + 1]):
            if not _copy_piece(files, pieces, piece, scratch):
                return piece
            for token in range(pieces[piece, LENGTH]):
                if not scratch[token + 1]:
                    y[row, at + token] = ignored
            at += pieces[piece, LENGTH]
    return -1


@kernel
def hint(
    files: np.ndarray, hinted: np.ndarray, starts: np.ndarray, lengths: np.ndarray, width: int
) -> int:
    """Have the kernel start reading these ranges. Returns how many blocks were new to `hinted`."""
    new = 0
    for piece in range(len(starts)):
        start, stop = max(starts[piece], 0), starts[piece] + lengths[piece] + 1
        number = _file_of(files, start)
        while start < stop and number < len(files):
            file, end = files[number], min(stop, files[number, STOP])
            first, last = file[ORIGIN] + start * width, file[ORIGIN] + end * width
            if last <= file[MAP_END]:
                for block in range(first // BLOCK_BYTES, (last - 1) // BLOCK_BYTES + 1):
                    if not hinted[file[FIRST_BLOCK] + block]:
                        hinted[file[FIRST_BLOCK] + block], new = True, new + 1
                        size = min(BLOCK_BYTES, file[MAP_END] - block * BLOCK_BYTES)
                        _madvise(file[ADDRESS] + block * BLOCK_BYTES, size, _MADV_WILLNEED)
            elif _HAS_FADVISE:
                descriptor = _borrow(file)
                _fadvise(descriptor, first, last - first, _FADV_WILLNEED)
                _give_back(file, descriptor)
            start, number = end, number + 1
    return new


@kernel
def _widen(tokens: np.ndarray, out: np.ndarray) -> None:
    for index in range(len(out)):  # vectorised, which an assignment of slices is not
        out[index] = tokens[index]


@kernel
def _copy_piece(files: np.ndarray, pieces: np.ndarray, piece: int, out: np.ndarray) -> bool:
    """A piece's tokens, and its last target after them."""
    start, length, last = pieces[piece, START], pieces[piece, LENGTH], pieces[piece, LAST_TARGET]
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
    descriptor, done = _borrow(file), 0
    while done < size:
        count = _pread(descriptor, address + done, size - done, offset + done)
        if count <= 0:
            break
        done += count
    _give_back(file, descriptor)
    return done == size


@kernel
def _file_of(files: np.ndarray, position: int) -> int:
    return np.searchsorted(files[:, STOP], position, "right")  # type: ignore[return-value]


@kernel
def _borrow(file: np.ndarray) -> int:
    return file[DESCRIPTOR] if file[DESCRIPTOR] >= 0 else _open(file[PATH], _OPEN_FLAGS)


@kernel
def _give_back(file: np.ndarray, descriptor: int) -> None:
    if file[DESCRIPTOR] < 0 <= descriptor:
        _close(descriptor)
