"""A stream's files as memory maps, within one budget for the whole process.

Files are mapped until the budget is spent, and stay so. The rest is read by position. Nothing is
evicted: under a shuffle no page is likelier than another, and to fault a page in and drop it again
costs several times as much as to read it.
"""

import ctypes
import mmap
import os
import threading
import weakref
from collections.abc import Callable

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.loader import kernels
from shardmill.loader.batch import IGNORE_INDEX
from shardmill.loader.kernels import BLOCK_BYTES
from shardmill.shards.stream import Extent, Stream, too_short

BUDGET_BYTES = 512 << 20

_maps: dict[int, int] = {}  # the size of every map in the process, by its address
_budget_lock = threading.Lock()
os.register_at_fork(
    before=_budget_lock.acquire,
    after_in_parent=_budget_lock.release,
    after_in_child=_budget_lock.release,
)

# Python's own mmap keeps a descriptor open for each map.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


class MappedStream:
    """Reads rows from a `Stream`. Without `use_mmap`, every read is positional."""

    def __init__(self, stream: Stream, use_mmap: bool) -> None:
        self._stream, self._addresses = stream, list[int]()
        # Not at exit, when a prefetching thread may still be reading.
        weakref.finalize(self, _unmap, self._addresses).atexit = False
        self._paths = [
            ctypes.create_string_buffer(os.fsencode(str(e.path))) for e in stream.extents
        ]
        self._files = np.zeros((len(stream.extents), 7), np.int64)
        lengths = [extent.length for extent in stream.extents]
        offsets = np.array([extent.offset for extent in stream.extents], np.int64)
        ends = offsets + np.array(lengths, np.int64) * stream.dtype.itemsize
        self._files[:, kernels.STOP] = np.cumsum(lengths)
        self._files[:, kernels.ORIGIN] = ends - self._files[:, kernels.STOP] * stream.dtype.itemsize
        self._files[:, kernels.PATH] = list(map(ctypes.addressof, self._paths))
        blocks = self._map_files(ends.tolist()) if use_mmap else 0
        unmapped = np.flatnonzero(self._files[:, kernels.MAP_END] < ends).tolist()
        self._files[:, kernels.DESCRIPTOR] = -1
        self._files[unmapped, kernels.DESCRIPTOR] = list(map(stream.descriptor, unmapped))
        self._requested = np.zeros(blocks, bool)
        self._unrequested = blocks + bool(unmapped)  # what is not mapped is read ahead for ever

    @property
    def needs_read_ahead(self) -> bool:
        return self._unrequested > 0

    def read_ahead(self, starts: np.ndarray, lengths: np.ndarray) -> None:
        """Start these ranges, and the item after each, on their way from the disk."""
        ranges = np.ascontiguousarray(starts), np.ascontiguousarray(lengths)
        width = self._stream.dtype.itemsize
        self._unrequested -= kernels.read_ahead(self._files, self._requested, *ranges, width)

    def gather(self, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Many short ranges of items, end to end in one array."""
        out = np.empty(lengths.sum(), self._stream.dtype)
        if (failed := kernels.gather(self._files, starts, lengths, out)) >= 0:
            self._explain((starts[failed], lengths[failed]))
        return out

    def forget(self) -> None:
        """What was read ahead will not be read. It is the operating system's to drop."""

    def fill_rows(
        self, slices: np.ndarray, edges: np.ndarray, rows: np.ndarray, x: np.ndarray, y: np.ndarray
    ) -> None:
        """Row rows[n] gets the slices from edges[n] up to edges[n + 1], and then padding."""
        self._run(kernels.fill_rows, slices, edges, rows, x, y)

    def mask_rows(
        self, slices: np.ndarray, edges: np.ndarray, rows: np.ndarray, y: np.ndarray
    ) -> None:
        """Overwrite the targets of those rows that this stream of loss masks gives 0."""
        self._run(kernels.mask_rows, slices, edges, rows, y)

    def _run(self, kernel: Callable[..., int], slices: np.ndarray, *arrays: np.ndarray) -> None:
        scratch = np.empty(arrays[-1].shape[1] + 1, self._stream.dtype)
        if (failed := kernel(self._files, scratch, slices, *arrays, IGNORE_INDEX)) >= 0:
            start, length, _, last_target = slices[failed]
            self._explain((start, length), (last_target, 1))

    def _map_files(self, ends: list[int]) -> int:
        """As far as the budget goes. Returns the number of blocks mapped."""
        blocks = 0
        with _budget_lock:
            room = BUDGET_BYTES - sum(map(_round_up, list(_maps.values())))
            for extent, end, file in zip(self._stream.extents, ends, self._files, strict=True):
                first = extent.offset // BLOCK_BYTES * BLOCK_BYTES
                size = min(end - first, room - blocks * BLOCK_BYTES)
                if size > 0 and (address := _map(extent, first, size, end)):
                    self._addresses.append(address)
                    file[kernels.MAP_END], file[kernels.ADDRESS] = first + size, address - first
                    file[kernels.FIRST_BLOCK] = blocks - first // BLOCK_BYTES
                    blocks += _round_up(size) // BLOCK_BYTES
        return blocks

    def _explain(self, *ranges: tuple[int, int]) -> None:
        """A kernel cannot say why a read failed, so make it again where an error can be raised."""
        for start, length in ranges:
            self._stream.read(int(start), int(start + length))
        path = self._stream.section(ranges[0][0], ranges[0][0] + 1).extents[0].path
        raise ShardmillError(f"{path} could not be read for a moment: check its storage")


def _map(extent: Extent, first: int, size: int, end: int) -> int:
    """The address of a new map, or 0 where the file system makes none."""
    with open(str(extent.path), "rb", buffering=0) as file:
        if os.fstat(file.fileno()).st_size < end:  # to touch the missing pages would be SIGBUS
            raise too_short(str(extent.path))
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), first)
    if address == -1:
        return 0
    _maps[address] = size
    return address


def _unmap(addresses: list[int]) -> None:
    for address in addresses:
        _libc.munmap(address, _maps.pop(address))


def _round_up(size: int) -> int:
    return -(-size // BLOCK_BYTES) * BLOCK_BYTES
