"""Ranges of many files, read as one array."""

import bisect
import itertools
import os
import resource
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from shardmill.errors import ShardmillError
from shardmill.io.folder import is_remote, parent_and_name

_MOST_KEPT_OPEN = 1024

# The descriptors that all streams hold. Past the limit a file is opened for each read, and none is
# evicted: under a shuffle no file is likelier than another, and this way a read needs no lock.
_kept_open: set[int] = set()


@dataclass(frozen=True)
class Extent:
    """`length` items of one file, from byte `offset` on."""

    path: Path | str
    offset: int
    length: int


class Stream:
    """Extents laid end to end. Threads may share one.

    It reads by position. The loader maps the same files, through `loader/mapped.py`.
    """

    def __init__(self, extents: Sequence[Extent], dtype: np.dtype) -> None:
        self.extents = [extent for extent in extents if extent.length]
        self.dtype = np.dtype(dtype)
        self._starts = [0, *itertools.accumulate(extent.length for extent in self.extents)]
        self._stops = np.array(self._starts[1:] or [0], np.int64)
        # Where in each file the stream's first item would be, if the file held all those before.
        offsets = np.array([extent.offset for extent in self.extents] or [0], np.int64)
        self._origins = offsets - np.append(0, self._stops[:-1]) * self.dtype.itemsize
        self._descriptors: dict[int, int] = {}
        # Not at exit, when a prefetching thread may still be reading.
        weakref.finalize(self, _close_all, self._descriptors).atexit = False

    def __len__(self) -> int:
        return self._starts[-1]

    def __reduce__(self) -> tuple[type, tuple]:
        return type(self), (self.extents, self.dtype)

    def read(self, start: int, stop: int) -> np.ndarray:
        """A copy of the items from `start` up to `stop`."""
        out = np.empty(max(stop - start, 0), self.dtype)
        buffer, width, at = out.data.cast("B"), self.dtype.itemsize, 0
        for number, first, count in self._overlaps(start, stop):
            self._fill(buffer[at : at + count * width], number, first * width)
            at += count * width
        return out

    def gather(self, starts: ArrayLike, lengths: ArrayLike) -> np.ndarray:
        """Many short ranges of items, end to end in one array."""
        # A range inside one open file takes one system call and little else.
        starts, lengths = np.asarray(starts, np.int64), np.asarray(lengths, np.int64)
        stops, width = starts + lengths, self.dtype.itemsize
        numbers = self._stops[:-1].searchsorted(starts, "right")
        offsets = (self._origins[numbers] + starts * width).tolist()
        numbers[(stops > self._stops[numbers]) | (starts < 0)] = -1
        files, sizes = map(self._descriptors.get, numbers.tolist()), (lengths * width).tolist()
        parts = [
            b"" if file is None else os.pread(file, size, offset)
            for file, size, offset in zip(files, sizes, offsets, strict=True)
        ]
        if len(joined := bytearray().join(parts)) != sum(sizes):
            for index, part in enumerate(parts):
                if len(part) != sizes[index]:  # it spans files, or its file is closed or cut short
                    parts[index] = self.read(int(starts[index]), int(stops[index])).tobytes()
            joined = bytearray().join(parts)
        return np.frombuffer(joined, self.dtype)

    def take(self, indices: np.ndarray) -> np.ndarray:
        """The items at `indices`."""
        return self.gather(indices, np.ones(len(indices), np.int64))

    def chunks(self, size: int = 1 << 22) -> Iterator[tuple[int, np.ndarray]]:
        """Every (position, items) in order. No chunk spans two extents."""
        for start, stop in itertools.pairwise(self._starts):
            for position in range(start, stop, size):
                yield position, self.read(position, min(position + size, stop))

    def section(self, start: int, stop: int) -> "Stream":
        """The items from `start` up to `stop`, as a stream of their own."""
        extents = []
        for number, first, length in self._overlaps(start, stop):
            extent = self.extents[number]
            offset = extent.offset + first * self.dtype.itemsize
            extents.append(replace(extent, offset=offset, length=length))
        return type(self)(extents, self.dtype)

    def descriptor(self, number: int) -> int:
        """An extent's file, open for as long as this stream lives. -1 if too many are open."""
        if number not in self._descriptors and len(_kept_open) < _room_for_files():
            self._keep_or_close(number, os.open(self.extents[number].path, os.O_RDONLY))
        return self._descriptors.get(number, -1)

    def _overlaps(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """(extent number, first item in it, length) for each extent that the range touches."""
        if not 0 <= start <= stop <= self._starts[-1]:
            raise IndexError(f"{start}:{stop} is outside a stream of {len(self)} items")
        number = bisect.bisect_right(self._starts, start) - 1
        while start < stop:
            end = min(stop, self._starts[number + 1])
            yield number, start - self._starts[number], end - start
            start, number = end, number + 1

    def _fill(self, buffer: memoryview, number: int, offset: int) -> None:
        """Fill `buffer` from an extent, `offset` bytes into it."""
        extent = self.extents[number]
        descriptor = self._descriptors.get(number)
        if descriptor is not None:
            _read_exactly(descriptor, buffer, extent.offset + offset, extent.path)
            return
        descriptor = os.open(extent.path, os.O_RDONLY)
        try:
            _read_exactly(descriptor, buffer, extent.offset + offset, extent.path)
        finally:
            self._keep_or_close(number, descriptor)

    def _keep_or_close(self, number: int, descriptor: int) -> None:
        has_room = len(_kept_open) < _room_for_files()
        # setdefault, since another thread may have opened the same file meanwhile.
        if has_room and self._descriptors.setdefault(number, descriptor) == descriptor:
            _kept_open.add(descriptor)
        else:
            os.close(descriptor)


class RemoteStream(Stream):
    """A stream whose extents name remote files. Every read is a request."""

    def _fill(self, buffer: memoryview, number: int, offset: int) -> None:
        extent = self.extents[number]
        folder, name = parent_and_name(extent.path)
        data = folder.read(name, extent.offset + offset, extent.offset + offset + len(buffer))
        if len(data) != len(buffer):
            raise too_short(extent.path)
        buffer[:] = data


def stream_over(files: Sequence[tuple[str, int, int]], dtype: np.dtype) -> Stream:
    """A stream over local or remote files, each given as (location, offset, length)."""
    if files and is_remote(files[0][0]):
        return RemoteStream([Extent(*file) for file in files], dtype)
    return Stream([Extent(Path(path), *rest) for path, *rest in files], dtype)


def too_short(path: Path | str) -> ShardmillError:
    return ShardmillError(
        f"{path} is shorter than it should be: it was cut off or changed while in use. "
        "Check the data with `shardmill verify`"
    )


def _room_for_files() -> int:
    """A quarter of the limit on open files, which the process may change at any time."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return _MOST_KEPT_OPEN if limit == resource.RLIM_INFINITY else min(limit // 4, _MOST_KEPT_OPEN)


def _read_exactly(descriptor: int, buffer: memoryview, offset: int, path: Path | str) -> None:
    while (count := os.preadv(descriptor, [buffer], offset)) < len(buffer):
        if count == 0:
            raise too_short(path)
        buffer, offset = buffer[count:], offset + count


def _close_all(descriptors: dict[int, int]) -> None:
    for descriptor in descriptors.values():
        _kept_open.discard(descriptor)
        os.close(descriptor)
