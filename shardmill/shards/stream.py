"""Ranges of many files, read as one array."""

import bisect
import itertools
import os
import resource
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from shardmill.errors import ShardmillError
from shardmill.storage.pool import side_by_side

_MOST_KEPT_OPEN = 1024

# The descriptors that all streams hold. Past the limit a file is opened for each read, and none is
# evicted: under a shuffle no file is likelier than another, and this way a read needs no lock.
_kept_open: set[int] = set()


class RangeFile(Protocol):
    """A file that is not on a disk. `str` gives its address."""

    def read(self, start: int, stop: int) -> bytes: ...


class Extent(NamedTuple):
    """`length` items of one local or remote file, from byte `offset` on."""

    path: Path | str | RangeFile
    offset: int
    length: int


class Stream:
    """Extents laid end to end. Threads may share one.

    It reads by position. The loader maps the same files, through `loader/mapped.py`.
    """

    def __init__(self, extents: Sequence[Extent], dtype: DTypeLike) -> None:
        self.extents = [extent for extent in extents if extent.length]
        self.dtype = np.dtype(dtype)
        self._starts = [0, *itertools.accumulate(extent.length for extent in self.extents)]
        self._stops = np.array(self._starts[1:] or [0], np.int64)
        # Where in each file the stream's first item would be, if the file held all those before.
        offsets = np.array([extent.offset for extent in self.extents] or [0], np.int64)
        self._origins = offsets - np.append(0, self._stops[:-1]) * self.dtype.itemsize
        self.is_remote = not all(isinstance(e.path, Path | str) for e in self.extents)
        self._descriptors: dict[int, int] = {}
        # Not at exit, when a prefetching thread may still be reading.
        weakref.finalize(self, _close_all, self._descriptors).atexit = False

    def __len__(self) -> int:
        return self._starts[-1]

    def __reduce__(self) -> tuple[type, tuple]:
        return Stream, (self.extents, self.dtype)

    def read(self, start: int, stop: int) -> np.ndarray:
        """A copy of the items from `start` up to `stop`."""
        out = np.empty(max(stop - start, 0), self.dtype)
        buffer, width, at = out.data.cast("B"), self.dtype.itemsize, 0
        for number, offset, count in self._overlaps(start, stop):
            self._fill(buffer[at : at + count * width], number, offset)
            at += count * width
        return out

    def gather(self, starts: ArrayLike, lengths: ArrayLike) -> np.ndarray:
        """Many short ranges of items, end to end in one array."""
        # A range inside one open file takes one system call and little else.
        starts, lengths = np.asarray(starts, np.int64), np.asarray(lengths, np.int64)
        stops, width = starts + lengths, self.dtype.itemsize
        if self.is_remote:
            ranges = zip(starts.tolist(), stops.tolist(), strict=True)
            arrays = side_by_side(lambda bounds: self.read(*bounds), ranges)
            return np.concatenate([np.zeros(0, self.dtype), *arrays])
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

    def chunks(self, size: int = 1 << 22) -> Iterator[tuple[int, np.ndarray]]:
        """Every (position, items) in order. No chunk spans two extents."""
        for start, stop in itertools.pairwise(self._starts):
            for position in range(start, stop, size):
                yield position, self.read(position, min(position + size, stop))

    def section(self, start: int, stop: int) -> "Stream":
        """The items from `start` up to `stop`, as a stream of their own."""
        overlaps = self._overlaps(start, stop)
        extents = [Extent(self.extents[n].path, offset, length) for n, offset, length in overlaps]
        return Stream(extents, self.dtype)

    def descriptor(self, number: int) -> int:
        """An extent's file, open for as long as this stream lives. -1 if too many are open."""
        if number not in self._descriptors and len(_kept_open) < _room_for_files():
            opened = os.open(str(self.extents[number].path), os.O_RDONLY)
            if self._descriptors.setdefault(number, opened) == opened:
                _kept_open.add(opened)
            else:  # another thread was faster
                os.close(opened)
        return self._descriptors.get(number, -1)

    def _overlaps(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """(number, byte offset in its file, length) of each extent that the range touches."""
        if not 0 <= start <= stop <= self._starts[-1]:
            raise IndexError(f"{start}:{stop} is outside a stream of {len(self)} items")
        number = bisect.bisect_right(self._starts, start) - 1
        while start < stop:
            end = min(stop, self._starts[number + 1])
            skipped = (start - self._starts[number]) * self.dtype.itemsize
            yield number, self.extents[number].offset + skipped, end - start
            start, number = end, number + 1

    def _fill(self, buffer: memoryview, number: int, offset: int) -> None:
        path = self.extents[number].path
        if not isinstance(path, Path | str):
            if len(data := path.read(offset, offset + len(buffer))) != len(buffer):
                raise too_short(str(path))
            buffer[:] = data
        elif (descriptor := self.descriptor(number)) >= 0:
            _read_exactly(descriptor, buffer, offset, path)
        else:
            with open(path, "rb", buffering=0) as file:
                _read_exactly(file.fileno(), buffer, offset, path)


def in_temporary_file(chunks: Iterable[np.ndarray], dtype: str) -> Stream:
    """A stream that is worked out: the data's folder may be read-only, and memory stays flat."""
    descriptor, name = tempfile.mkstemp(prefix="shardmill-")
    try:
        with open(descriptor, "wb") as file:
            size = sum(file.write(chunk.astype(dtype).tobytes()) for chunk in chunks)
    except BaseException:
        os.unlink(name)
        raise
    stream = Stream([Extent(name, 0, size // np.dtype(dtype).itemsize)], dtype)
    weakref.finalize(stream, _remove_if_owner, Path(name), os.getpid())
    return stream


def _remove_if_owner(path: Path, owner: int) -> None:
    if os.getpid() == owner:  # not a forked child
        path.unlink(missing_ok=True)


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
