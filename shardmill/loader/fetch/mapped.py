"""A stream's files as memory maps, within one budget for the whole process.

Files are mapped until the budget is spent, and stay so. The rest is read by position. Nothing is
evicted: under a shuffle no page is likelier than another, and to fault a page in and drop it again
costs several times as much as to read it. Block checksums are mapped first, since a few of their
bytes serve many rows.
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
from shardmill.loader.fetch import row_kernels as kernels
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

# Python's own mmap keeps a descriptor open for each map.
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
    """Reads rows from a `Stream`. Without `use_mmap`, every read is positional."""

    def __init__(self, stream: Stream, use_mmap: bool) -> None:
        self.has_failed = False  # its files may since have been restored, so it must be replaced
        self._stream, self._addresses = stream, list[int]()
        self._open_files = OpenFiles()  # not the stream's own, which may be of replaced files
        # Not at exit, when a prefetching thread may still be reading.
        weakref.finalize(self, _unmap, self._addresses).atexit = False
        self._files = _table_of(stream)
        self._held: list[object] = []  # the paths and open files to which the table points
        self._windows, self._has_unmapped_rows = 0, False
        spans = [_spans_of(extent, stream.dtype.itemsize) for extent in stream.extents]
        with _budget_lock:
            mapped = sum(map(_round_up, list(_maps.values())))
            self._room = BUDGET_BYTES - mapped if use_mmap else 0
            for number, (_, sums) in enumerate(spans):
                if sums:  # if they cannot be had, the first read makes them or says why
                    with contextlib.suppress(OSError, ShardmillError):
                        self._attach(number, SUMS, sums)
            for number, (data, _) in enumerate(spans):
                self._attach(number, DATA, data)
        self._requested = np.zeros(self._windows, bool)
        # Rows that are not mapped are read ahead for ever.
        self._unrequested = self._windows + self._has_unmapped_rows

    @property
    def needs_read_ahead(self) -> bool:
        return self._unrequested > 0

    def read_ahead(self, starts: np.ndarray, lengths: np.ndarray) -> None:
        """Start these ranges, and the item after each, on their way from the disk."""
        ranges = np.ascontiguousarray(starts), np.ascontiguousarray(lengths)
        width = self._stream.dtype.itemsize
        self._unrequested -= table.read_ahead(self._files, self._requested, *ranges, width)

    def gather(self, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Many short ranges of items, end to end in one array."""
        out = np.empty(lengths.sum(), self._stream.dtype)
        mended = -1
        while (failed := kernels.gather(self._files, starts, lengths, out)) >= 0:
            self._mend([(starts[failed], lengths[failed])], is_again=failed <= mended)
            mended = failed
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
        mended = -1
        while (failed := kernel(self._files, scratch, slices, *arrays, IGNORE_INDEX)) >= 0:
            start, length, _, last_target = slices[failed]
            self._mend([(start, length), (last_target, 1)], is_again=failed <= mended)
            mended = failed

    def _mend(self, ranges: Sequence[tuple[int, int]], is_again: bool) -> None:
        """Read in Python what a kernel could not. That names the cause, or makes missing sums."""
        stream, stops = self._stream, self._files[:, table.STOP]
        self.has_failed = True
        for start, length in ranges:
            stream.read(int(start), int(start + length))
            first, last = stops.searchsorted([start, start + length - 1], "right").tolist()
            if is_again:
                path = stream.extents[first].path
                raise ShardmillError(f"{path} could not be read for a moment: check its storage")
            for number in range(first, last + 1):
                if sums := _spans_of(stream.extents[number], stream.dtype.itemsize)[1]:
                    self._held.append(opened := OpenFiles())  # they may be in a new file
                    self._files[number, SUMS + table.MAP_END] = 0
                    self._files[number, SUMS + table.DESCRIPTOR] = opened.descriptor(sums.path)
        self.has_failed = False

    def _attach(self, number: int, group: int, span: _Span) -> None:
        """Map a span as far as the budget goes, and open its file for the rest."""
        columns = self._files[number, group:]
        path = ctypes.create_string_buffer(os.fsencode(span.path))
        columns[table.PATH], columns[table.DESCRIPTOR] = ctypes.addressof(path), -1
        self._held.append(path)
        first = span.start // WINDOW_BYTES * WINDOW_BYTES
        size = min(span.stop - first, self._room)
        columns[table.FIRST_WINDOW] = self._windows - first // WINDOW_BYTES
        if group == SUMS:  # which are read ahead in windows even where they are not mapped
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
    """Return the span of an extent. If it is checked, that is whole blocks, and they have sums."""
    data = _Span(str(extent.path), extent.offset, extent.offset + extent.length * width)
    if not (listed := extent.listed) or not listed.verify:
        return data, None
    first, stop = data.start // BLOCK_BYTES, count_blocks(data.stop)
    sums = (listed.sums_offset + block * SUM.itemsize for block in (first, stop))
    data = _Span(data.path, first * BLOCK_BYTES, min(stop * BLOCK_BYTES, listed.size))
    return data, _Span(listed.sums_path, *sums)


def _map(span: _Span, first: int, size: int) -> int:
    """The address of a new map, or 0 where the file system makes none."""
    with open(span.path, "rb", buffering=0) as file:
        if os.fstat(file.fileno()).st_size < span.stop:  # to touch the missing pages is SIGBUS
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
