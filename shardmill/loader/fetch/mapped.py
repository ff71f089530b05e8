"""Read local shards through memory maps, within one budget for the whole process.

Files are mapped until the budget is spent, and they stay mapped. The rest is read with `pread`.
No map is ever evicted. Under a shuffle, no page is likelier to be needed than another, and faulting
a page in only to drop it again costs several times as much as reading it. The checksums are mapped
before the data, because a few of their bytes serve many rows.
"""

import contextlib
import ctypes
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.loader.batch import IGNORE_INDEX
from shardmill.loader.fetch import file_kernels as table
from shardmill.loader.fetch import row_kernels
from shardmill.loader.fetch.file_kernels import DATA, SUMS, WINDOW_BYTES
from shardmill.shards.stream import Extent, Stream, too_short
from shardmill.storage.caches.open_files import OpenFiles
from shardmill.storage.checksums import BLOCK_BYTES, SUM, count_blocks, salt_of

BUDGET_BYTES = 512 << 20

_maps: dict[int, int] = {}  # the size of every map in the process, by its address
_budget_lock = threading.Lock()
os.register_at_fork(
    before=_budget_lock.acquire,
    after_in_parent=_budget_lock.release,
    after_in_child=_budget_lock.release,
)

# We call libc, because Python's own mmap keeps a file descriptor open for each map.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


class _Span(NamedTuple):
    """The bytes of a file that the kernels may read."""

    path: str
    start: int
    stop: int


class MappedStream:
    """Reads rows from a `Stream`. Without `use_mmap`, it maps nothing and uses `pread`."""

    def __init__(self, stream: Stream, use_mmap: bool) -> None:
        self.has_failed = False  # after a failure, replace this reader to see restored files
        self._stream = stream
        self._addresses: list[int] = []  # of its maps
        self._open_files = OpenFiles()  # the stream's own may be of files that were since replaced
        # Do not unmap at exit, when a prefetch thread may still be reading.
        weakref.finalize(self, _unmap, self._addresses).atexit = False
        self._files = _table_of(stream)
        self._keep_alive: list[object] = []  # the paths and open files to which the table points
        self._windows, self._has_unmapped_rows = 0, False
        spans = [_spans_of(extent, stream.dtype.itemsize) for extent in stream.extents]
        with _budget_lock:
            mapped = sum(map(_round_up, list(_maps.values())))
            self._room = BUDGET_BYTES - mapped if use_mmap else 0
            for number, (_, sums) in enumerate(spans):
                if sums:  # if they cannot be opened, the first read makes them or reports why
                    with contextlib.suppress(OSError, ShardmillError):
                        self._attach(number, SUMS, sums)
            for number, (data, _) in enumerate(spans):
                self._attach(number, DATA, data)
        self._requested = np.zeros(self._windows, bool)
        self._unrequested = self._windows

    @property
    def needs_read_ahead(self) -> bool:
        """Whether read-ahead still helps. Once every window was requested, it no longer does."""
        return self._has_unmapped_rows or self._unrequested > 0

    def read_ahead(self, starts: np.ndarray, lengths: np.ndarray) -> None:
        """Have the OS start to read these ranges, and the item after each, from the disk."""
        starts, lengths = np.ascontiguousarray(starts), np.ascontiguousarray(lengths)
        width = self._stream.dtype.itemsize
        self._unrequested -= table.read_ahead(self._files, self._requested, starts, lengths, width)

    def gather(self, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Return many short ranges of items, end to end in one array."""
        out = np.empty(lengths.sum(), self._stream.dtype)
        retried = -1
        while (failed := row_kernels.gather(self._files, starts, lengths, out)) >= 0:
            self._recover([(starts[failed], lengths[failed])], is_second_try=failed <= retried)
            retried = failed
        return out

    def fill_rows(
        self, slices: np.ndarray, edges: np.ndarray, rows: np.ndarray, x: np.ndarray, y: np.ndarray
    ) -> None:
        """Fill row rows[n] with the slices from edges[n] up to edges[n + 1], and then pad it."""
        self._run(row_kernels.fill_rows, slices, edges, rows, x, y)

    def mask_rows(
        self, slices: np.ndarray, edges: np.ndarray, rows: np.ndarray, y: np.ndarray
    ) -> None:
        """Set those rows' targets to -100 wherever this stream, which is a loss mask, has 0."""
        self._run(row_kernels.mask_rows, slices, edges, rows, y)

    def _run(self, kernel: Callable[..., int], slices: np.ndarray, *arrays: np.ndarray) -> None:
        """Call a row kernel until it succeeds. The last of its `arrays` is y."""
        seq_len = arrays[-1].shape[1]
        scratch = np.empty(seq_len + 1, self._stream.dtype)
        retried = -1
        while (failed := kernel(self._files, scratch, slices, *arrays, IGNORE_INDEX)) >= 0:
            start, length, _, last_target = slices[failed]
            self._recover([(start, length), (last_target, 1)], is_second_try=failed <= retried)
            retried = failed

    def _recover(self, ranges: Sequence[tuple[int, int]], is_second_try: bool) -> None:
        """Read in Python the ranges, each a (start, length), that a kernel could not read.

        That either raises an error that names the cause, or writes the checksums that were missing.
        """
        stream, stops = self._stream, self._files[:, table.STOP]
        self.has_failed = True  # until the end, in case anything here raises
        for start, length in ranges:
            stream.read(int(start), int(start + length))
            first, last = stops.searchsorted([start, start + length - 1], "right").tolist()
            if is_second_try:
                path = stream.extents[first].path
                raise ShardmillError(f"{path} could not be read for a moment: check its storage")
            for number in range(first, last + 1):
                _, sums = _spans_of(stream.extents[number], stream.dtype.itemsize)
                if sums:  # open them again, because they may now be in a new file
                    opened = OpenFiles()
                    self._keep_alive.append(opened)
                    self._files[number, SUMS + table.MAP_END] = 0
                    self._files[number, SUMS + table.DESCRIPTOR] = opened.descriptor(sums.path)
        self.has_failed = False

    def _attach(self, number: int, group: int, span: _Span) -> None:
        """Map as much of a span as the budget allows, and open its file to read the rest."""
        columns = self._files[number, group:]
        path = ctypes.create_string_buffer(os.fsencode(span.path))
        columns[table.PATH], columns[table.DESCRIPTOR] = ctypes.addressof(path), -1
        self._keep_alive.append(path)
        first = span.start // WINDOW_BYTES * WINDOW_BYTES
        size = min(span.stop - first, self._room)
        columns[table.FIRST_WINDOW] = self._windows - first // WINDOW_BYTES
        if group == SUMS:  # sums are read ahead in windows even where they are not mapped
            self._windows += _round_up(span.stop - first) // WINDOW_BYTES
        if size > 0 and (address := _map(span, first, size)):
            self._addresses.append(address)
            columns[table.MAP_END], columns[table.ADDRESS] = first + size, address - first
            self._room -= _round_up(size)
            if group == DATA:
                self._windows += _round_up(size) // WINDOW_BYTES
        if columns[table.MAP_END] < span.stop:
            self._has_unmapped_rows |= group == DATA
            columns[table.DESCRIPTOR] = self._open_files.descriptor(span.path)


def _table_of(stream: Stream) -> np.ndarray:
    """Return the kernels' table of files, with none of them mapped or open."""
    files, stop = np.zeros((len(stream.extents), table.COLUMNS), np.int64), 0
    for file, extent in zip(files, stream.extents, strict=True):
        file[table.ORIGIN] = extent.offset - stop * stream.dtype.itemsize
        file[table.STOP] = stop = stop + extent.length
        if (listed := extent.listed) and listed.verify:
            file[table.SIZE], file[table.SALT] = listed.size, salt_of(listed.xxh3)
            file[table.SUMS_OFFSET] = listed.sums_offset
    return files


def _spans_of(extent: Extent, width: int) -> tuple[_Span, _Span | None]:
    """Return the span of an extent's data, and that of its checksums if it has any.

    Checked data is widened to whole checksum blocks.
    """
    data = _Span(str(extent.path), extent.offset, extent.offset + extent.length * width)
    listed = extent.listed
    if not listed or not listed.verify:
        return data, None
    first, stop = data.start // BLOCK_BYTES, count_blocks(data.stop)
    data = _Span(data.path, first * BLOCK_BYTES, min(stop * BLOCK_BYTES, listed.size))
    offset = listed.sums_offset
    return data, _Span(
        listed.sums_path, offset + first * SUM.itemsize, offset + stop * SUM.itemsize
    )


def _map(span: _Span, first: int, size: int) -> int:
    """Map `size` bytes from byte `first`. Return the address, or 0 if the file cannot be mapped."""
    with open(span.path, "rb", buffering=0) as file:
        if os.fstat(file.fileno()).st_size < span.stop:  # a missing page would cause SIGBUS
            raise too_short(span.path)
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), first)
    if address == -1:
        return 0
    _maps[address] = size
    return address


def _unmap(addresses: list[int]) -> None:
    for address in addresses:
        _libc.munmap(address, _maps.pop(address))


def _round_up(size: int) -> int:
    return -(-size // WINDOW_BYTES) * WINDOW_BYTES
