"""Stretches of many files, read as one array."""

import bisect
import itertools
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

_MAX_OPEN_FILES = 32


@dataclass(frozen=True)
class Extent:
    """`length` items of one file, from byte `offset` on."""

    path: Path
    offset: int
    length: int


class Stream:
    """Extents laid end to end, memory-mapped on demand."""

    def __init__(self, extents: Sequence[Extent], dtype: np.dtype) -> None:
        self.extents = [extent for extent in extents if extent.length]
        self.dtype = np.dtype(dtype)
        self._starts = [0, *itertools.accumulate(extent.length for extent in self.extents)]
        self._maps: OrderedDict[int, np.ndarray] = OrderedDict()

    def __len__(self) -> int:
        return self._starts[-1]

    def __reduce__(self) -> tuple[type, tuple]:
        return Stream, (self.extents, self.dtype)

    def read(self, start: int, stop: int) -> np.ndarray:
        """A copy of the items from `start` up to `stop`."""
        out = np.empty(stop - start, self.dtype)
        at = 0
        for number, first, length in self._overlaps(start, stop):
            out[at : at + length] = self._map(number)[first : first + length]
            at += length
        return out

    def chunks(self, size: int = 1 << 22) -> Iterator[tuple[int, np.ndarray]]:
        """Every (position, items) in order. Plain reads keep a long scan's memory flat."""
        for position, extent in zip(self._starts, self.extents, strict=False):
            with extent.path.open("rb") as file:
                file.seek(extent.offset)
                for first in range(0, extent.length, size):
                    count = min(size, extent.length - first)
                    yield position + first, np.fromfile(file, self.dtype, count)

    def section(self, start: int, stop: int) -> "Stream":
        """The items from `start` up to `stop`, as a stream of their own."""
        extents = []
        for number, first, length in self._overlaps(start, stop):
            extent = self.extents[number]
            offset = extent.offset + first * self.dtype.itemsize
            extents.append(replace(extent, offset=offset, length=length))
        return Stream(extents, self.dtype)

    def _overlaps(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """(extent number, first item in it, length) for each extent that the range touches."""
        if not 0 <= start <= stop <= len(self):
            raise IndexError(f"{start}:{stop} is outside a stream of {len(self)} items")
        number = bisect.bisect_right(self._starts, start) - 1
        while start < stop:
            end = min(stop, self._starts[number + 1])
            yield number, start - self._starts[number], end - start
            start, number = end, number + 1

    def _map(self, number: int) -> np.ndarray:
        if number not in self._maps:
            if len(self._maps) >= _MAX_OPEN_FILES:
                self._maps.popitem(last=False)
            extent = self.extents[number]
            mapped = np.memmap(extent.path, self.dtype, "r", extent.offset, (extent.length,))
            self._maps[number] = mapped.view(np.ndarray)
        return self._maps[number]
