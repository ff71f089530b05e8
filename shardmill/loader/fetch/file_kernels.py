"""Compiled reads from a stream's files, which verify checksums wherever a file has them.

A file is checked in *checksum blocks* of BLOCK_BYTES, and a second file holds the sum of each.
Kernels cannot use Python objects, so all that they know of the files is in one table of integers,
`files`. It has a row for each file of the stream, and the columns that are named below.
"""

import mmap
import os

import numpy as np
from numba import types

from shardmill.jit import kernel
from shardmill.storage.checksums import BLOCK_BYTES, SUM

STOP = 0  # the position in the stream at which this file's items end
ORIGIN = 1  # the byte offset at which the stream's position 0 would lie in this file
SIZE = 2  # the file's size in bytes, or 0 if it is not checked
SALT = 3  # what its sums are XORed with
SUMS_OFFSET = 4  # the byte offset of its sums in the file that holds them
# Two groups of five columns follow. One describes the file itself, and one the file of its sums.
DATA, SUMS, COLUMNS = 5, 10, 15
# These are offsets within a group.
MAP_END = 0  # the byte at which the memory map ends
ADDRESS = 1  # the address that the file's byte 0 would have in the map
FIRST_WINDOW = 2  # the index that the file's window 0 would have in `requested`
DESCRIPTOR = 3  # the open file, or -1 if it must be opened for each read
PATH = 4  # the address of its path, as a C string

# A map is read ahead in windows of this size, and each only once. One page fault maps as much.
WINDOW_BYTES = 1 << 16

_SUM_BYTES, _BLOCK_WORDS, _BLOCKS_AT_ONCE = SUM.itemsize, BLOCK_BYTES // 8, 32
_PRIMES = (0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0x85EBCA77C2B2AE63)
_P1, _P2, _P3, _P4 = map(np.uint64, _PRIMES)

_int, _long = types.intc, types.int64
_open = types.ExternalFunction("open", _int(_long, _int))
_close = types.ExternalFunction("close", _int(_int))
_pread = types.ExternalFunction("pread", _long(_int, _long, _long, _long))
_memcpy = types.ExternalFunction("memcpy", _long(_long, _long, _long))
_memset = types.ExternalFunction("memset", _long(_long, _int, _long))
_madvise = types.ExternalFunction("madvise", _int(_long, _long, _int))
_fadvise = types.ExternalFunction("posix_fadvise", _int(_int, _long, _long, _int))
_OPEN_FLAGS, _MADV_WILLNEED = os.O_RDONLY | os.O_CLOEXEC, mmap.MADV_WILLNEED
_HAS_FADVISE, _FADV_WILLNEED = hasattr(os, "posix_fadvise"), getattr(os, "POSIX_FADV_WILLNEED", 0)


@kernel
def new_buffers() -> tuple[np.ndarray, np.ndarray]:
    """Return room for the checksum blocks that `copy` checks at once, and for their sums."""
    return np.empty(_BLOCKS_AT_ONCE * _BLOCK_WORDS, np.uint64), np.empty(_BLOCKS_AT_ONCE, np.uint32)


@kernel
def copy(
    files: np.ndarray,
    buffers: tuple[np.ndarray, np.ndarray],
    start: int,
    count: int,
    width: int,
    address: int,
) -> bool:
    """Copy `count` items of `width` bytes to an address. Return False if unreadable or damaged."""
    number, stop = _file_of(files, start), start + count
    while start < stop:
        if start < 0 or number == len(files):
            return False
        file, end = files[number], min(stop, files[number, STOP])
        offset, size = file[ORIGIN] + start * width, (end - start) * width
        if file[SIZE]:
            is_read = _read_checked(file, buffers, offset, size, address)
        else:
            is_read = _read(file, DATA, offset, size, address)
        if not is_read:
            return False
        start, number, address = end, number + 1, address + size
    return True


@kernel
def read_ahead(
    files: np.ndarray, requested: np.ndarray, starts: np.ndarray, lengths: np.ndarray, width: int
) -> int:
    """Have the OS start reading these ranges. Return how many windows were newly requested."""
    new = 0
    for index in range(len(starts)):
        start, stop = max(starts[index], 0), starts[index] + lengths[index] + 1
        number = _file_of(files, start)
        while start < stop and number < len(files):
            file, end = files[number], min(stop, files[number, STOP])
            first, last = file[ORIGIN] + start * width, file[ORIGIN] + end * width
            new += _request(file, DATA, requested, first, last)
            if file[SIZE]:
                first, last = _sum_at(file, first), _sum_at(file, last - 1) + _SUM_BYTES
                new += _request(file, SUMS, requested, first, last)
            start, number = end, number + 1
    return new


@kernel
def _request(file: np.ndarray, group: int, requested: np.ndarray, first: int, last: int) -> int:
    """Request the bytes from `first` up to `last`, and return how many windows were new.

    Each window of a map or of sums is requested once. Unmapped data is requested every time.
    """
    new, map_end = 0, file[group + MAP_END]
    if group == DATA and last > map_end:
        _advise(file, group, first, last - first)
        return 0
    for window in range(first // WINDOW_BYTES, (last - 1) // WINDOW_BYTES + 1):
        if not requested[file[group + FIRST_WINDOW] + window]:
            requested[file[group + FIRST_WINDOW] + window], new = True, new + 1
            start = window * WINDOW_BYTES
            if start < map_end:
                size = min(WINDOW_BYTES, map_end - start)
                _madvise(file[group + ADDRESS] + start, size, _MADV_WILLNEED)
            else:
                _advise(file, group, start, WINDOW_BYTES)
    return new


@kernel
def _advise(file: np.ndarray, group: int, offset: int, size: int) -> None:
    if _HAS_FADVISE:
        descriptor = _acquire(file, group)
        _fadvise(descriptor, offset, size, _FADV_WILLNEED)
        _release(file, group, descriptor)


@kernel
def _read_checked(
    file: np.ndarray, buffers: tuple[np.ndarray, np.ndarray], offset: int, size: int, address: int
) -> bool:
    """Read whole checksum blocks into a buffer, verify them, and copy out the part asked for."""
    words, sums = buffers
    buffer, stop = np.int64(words.ctypes.data), offset + size
    while offset < stop:
        low = offset // BLOCK_BYTES * BLOCK_BYTES
        count = min((stop - low - 1) // BLOCK_BYTES + 1, _BLOCKS_AT_ONCE)
        held = min(count * BLOCK_BYTES, file[SIZE] - low)
        if not (
            _read(file, SUMS, _sum_at(file, low), count * _SUM_BYTES, np.int64(sums.ctypes.data))
            and _read(file, DATA, low, held, buffer)
        ):
            return False
        _memset(buffer + held, 0, count * BLOCK_BYTES - held)
        for block in range(count):
            if _hash_block(words, block * _BLOCK_WORDS) != sums[block] ^ np.uint32(file[SALT]):
                return False
        wanted = min(stop, low + held) - offset
        _memcpy(address, buffer + offset - low, wanted)
        offset, address = offset + wanted, address + wanted
    return True


@kernel
def _sum_at(file: np.ndarray, offset: int) -> int:
    """Return where the file of sums holds the sum that covers this byte of the data."""
    return file[SUMS_OFFSET] + offset // BLOCK_BYTES * _SUM_BYTES


@kernel
def _hash_block(words: np.ndarray, first: int) -> np.uint32:
    """Return the low half of XXH64, with seed 0, of the checksum block that begins at this word."""
    a, b, c, d = _P1 + _P2, _P2, np.uint64(0), np.uint64(0) - _P1
    for stripe in range(_BLOCK_WORDS // 4):
        at = np.uint64(first + 4 * stripe)  # unsigned, so numba skips its test for a negative index
        a = _round(a, words[at])
        b = _round(b, words[at + np.uint64(1)])
        c = _round(c, words[at + np.uint64(2)])
        d = _round(d, words[at + np.uint64(3)])
    digest = _rotate(a, 1) + _rotate(b, 7) + _rotate(c, 12) + _rotate(d, 18)
    for lane in (a, b, c, d):
        digest = (digest ^ _round(np.uint64(0), lane)) * _P1 + _P4
    digest += np.uint64(BLOCK_BYTES)
    digest = (digest ^ digest >> np.uint64(33)) * _P2
    digest = (digest ^ digest >> np.uint64(29)) * _P3
    return np.uint32(digest ^ digest >> np.uint64(32))


@kernel
def _round(lane: np.uint64, word: np.uint64) -> np.uint64:
    return _rotate(lane + word * _P2, 31) * _P1


@kernel
def _rotate(value: np.uint64, bits: int) -> np.uint64:
    return value << np.uint64(bits) | value >> np.uint64(64 - bits)


@kernel
def _read(file: np.ndarray, group: int, offset: int, size: int, address: int) -> bool:
    """Copy bytes from the map if it covers them, and otherwise read them from the file."""
    if offset + size <= file[group + MAP_END]:
        _memcpy(address, file[group + ADDRESS] + offset, size)
        return True
    descriptor, done = _acquire(file, group), 0
    while done < size:
        count = _pread(descriptor, address + done, size - done, offset + done)
        if count <= 0:
            break
        done += count
    _release(file, group, descriptor)
    return done == size


@kernel
def _file_of(files: np.ndarray, position: int) -> int:
    return np.searchsorted(files[:, STOP], position, "right")  # type: ignore[return-value]


@kernel
def _acquire(file: np.ndarray, group: int) -> int:
    """Return the file's descriptor, and open the file if it has none. `_release` closes it."""
    descriptor = file[group + DESCRIPTOR]
    return descriptor if descriptor >= 0 else _open(file[group + PATH], _OPEN_FLAGS)


@kernel
def _release(file: np.ndarray, group: int, descriptor: int) -> None:
    if file[group + DESCRIPTOR] < 0 <= descriptor:
        _close(descriptor)
