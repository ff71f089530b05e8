"""`Stream`, which reads ranges of many local or remote files as one array."""

import bisect
import functools
import itertools
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from shardmill.errors import ShardmillError
from shardmill.storage.caches.open_files import OpenFiles
from shardmill.storage.checksums import Ranges
from shardmill.storage.listed import ListedFile
from shardmill.storage.threads import map_in_threads

_RANGES_AT_ONCE = 1024  # limits memory, since each range is read as whole checksum blocks


class RangeFile(Protocol):
    """A file that is not read by its path, such as a remote one. `str` gives its location."""

    def read(self, start: int, stop: int) -> bytes: ...


class Extent(NamedTuple):
    """`length` items of one local or remote file, from byte `offset` on."""

    path: Path | str | RangeFile
    offset: int
    length: int
    listed: ListedFile | None = None  # if a manifest lists the file, every read is checked


class Stream:
    """Extents laid end to end, as one array of `dtype`. Threads may share a stream.

    It reads with system calls. For speed, the loader memory-maps the same extents instead.
    """

    def __init__(self, extents: Sequence[Extent], dtype: DTypeLike) -> None:
        self.extents = [extent for extent in extents if extent.length]
        self.dtype = np.dtype(dtype)
        self._starts = [0, *itertools.accumulate(extent.length for extent in self.extents)]
        self.is_remote = not all(isinstance(e.path, Path | str) for e in self.extents)
        self._files = OpenFiles()

    def __len__(self) -> int:
        return self._starts[-1]

    def __reduce__(self) -> tuple[type, tuple]:
        return Stream, (self.extents, self.dtype)

    def read(self, start: int, stop: int) -> np.ndarray:
        """Return a copy of the items from `start` up to `stop`."""
        parts = []
        for number, offset, count in self._overlaps(start, stop):
            (data,) = self._read_ranges(number, [(offset, offset + count * self.dtype.itemsize)])
            parts.append(np.frombuffer(data, self.dtype))
        if len(parts) == 1 and parts[0].flags.writeable and parts[0].flags.aligned:
            return parts[0]  # its buffer is new, so it needs no second copy
        return np.concatenate([np.zeros(0, self.dtype), *parts], dtype=self.dtype)

    def gather(self, starts: ArrayLike, lengths: ArrayLike) -> np.ndarray:
        """Return many short ranges of items, end to end in one array."""
        starts, lengths = np.asarray(starts, np.int64), np.asarray(lengths, np.int64)
        ranges = zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
        if self.is_remote:
            arrays = map_in_threads(lambda bounds: self.read(*bounds), ranges)
            return np.concatenate([np.zeros(0, self.dtype), *arrays])
        joined, width = bytearray(), self.dtype.itemsize
        overlaps = (overlap for start, stop in ranges for overlap in self._overlaps(start, stop))
        for number, in_file in itertools.groupby(overlaps, key=lambda overlap: overlap[0]):
            spans = ((offset, offset + count * width) for _, offset, count in in_file)
            while batch := list(itertools.islice(spans, _RANGES_AT_ONCE)):
                joined += b"".join(self._read_ranges(number, batch))
        return np.frombuffer(joined, self.dtype)

    def chunks(self, size: int = 1 << 22) -> Iterator[tuple[int, np.ndarray]]:
        """Yield (position, items) for the whole stream, in order. No chunk spans two extents."""
        for start, stop in itertools.pairwise(self._starts):
            for position in range(start, stop, size):
                yield position, self.read(position, min(position + size, stop))

    def section(self, start: int, stop: int) -> "Stream":
        """Return the items from `start` up to `stop` as a stream of their own."""
        extents = [
            self.extents[number]._replace(offset=offset, length=length)
            for number, offset, length in self._overlaps(start, stop)
        ]
        return Stream(extents, self.dtype)

    def _overlaps(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """Yield (extent's number, byte offset in its file, items) for each part of a range."""
        if not 0 <= start <= stop <= self._starts[-1]:
            raise IndexError(f"{start}:{stop} is outside a stream of {len(self)} items")
        number = bisect.bisect_right(self._starts, start) - 1
        while start < stop:
            end = min(stop, self._starts[number + 1])
            skipped = (start - self._starts[number]) * self.dtype.itemsize
            yield number, self.extents[number].offset + skipped, end - start
            start, number = end, number + 1

    def _read_ranges(self, number: int, ranges: Ranges) -> Sequence[bytes | memoryview]:
        """Return ranges of bytes of an extent's file, checked if a manifest lists it."""
        read = functools.partial(self._read, number)
        if not (listed := self.extents[number].listed):
            return list(itertools.starmap(read, ranges))
        # Only a local sidecar is kept open. Sums in the cache may be replaced at any time.
        if self.is_remote or not listed.sidecar:
            return listed.read_ranges(ranges, read)
        read_sums = functools.partial(self._files.read, listed.sums_path)
        return listed.read_ranges(ranges, read, read_sums)

    def _read(self, number: int, start: int, stop: int) -> bytes | memoryview:
        path = self.extents[number].path
        data: bytes | memoryview
        if isinstance(path, Path | str):
            data = self._files.read(str(path), start, stop)
        else:
            data = path.read(start, stop)
        if len(data) != stop - start:
            raise too_short(str(path))
        return data


def in_temporary_file(chunks: Iterable[np.ndarray], dtype: str) -> Stream:
    """Write computed items to a temporary file, and return them as a stream that owns the file.

    This keeps memory flat, and works when the dataset's own folder is read-only.
    """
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
