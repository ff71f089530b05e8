"""Scratch files, which one pass leaves for another. A file has numbered, checksummed pieces.

They are never synced to the disk, since making them again after a power cut costs less. Reading
one that is missing or damaged raises `LostScratch`.
"""

import bisect
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import repeat

import numpy as np
import xxhash

from shardmill.jobs.calls import LostWork
from shardmill.storage.folder import Folder, is_remote

_PARALLEL_REQUESTS = 16  # to an object store
_GAP_BYTES = 64 << 10  # reading this many bytes is quicker than skipping them
_LARGEST_FILE = 1 << 34  # an entry that points further is damaged
# A file begins with an entry for each of its pieces.
_ENTRY = np.dtype([("start", "<u8"), ("stop", "<u8"), ("xxh3", "<u8")])


class LostScratch(LostWork):
    """The scratch file of this name is gone or damaged, so the passes must be done again."""


@dataclass(frozen=True)
class Scratch:
    """The folder that holds a job's scratch files."""

    folder: Folder

    def write(self, name: str, *pieces: Sequence[np.ndarray | bytes]) -> None:
        """Write a file. Each piece is a list of arrays, which are stored end to end."""
        views = [[_as_bytes(part) for part in piece] for piece in pieces]
        entries = np.empty(len(pieces), _ENTRY)
        position = entries.nbytes
        for number, parts in enumerate(views):
            start, hasher = position, xxhash.xxh3_64()
            for part in parts:
                hasher.update(part)
                position += len(part)
            entries[number] = start, position, hasher.intdigest()
        with self.folder.create_scratch(name) as file:
            file.write(entries.tobytes())
            for parts in views:
                for part in parts:
                    file.write(part)

    def read(self, name: str, piece: int = 0) -> bytes:
        """Return one piece of a file, after checking it against its checksum."""
        entry = self._read_range(name, piece * _ENTRY.itemsize, (piece + 1) * _ENTRY.itemsize)
        if len(entry) == _ENTRY.itemsize:
            start, stop, xxh3 = np.frombuffer(entry, _ENTRY)[0].tolist()
            if start <= stop < _LARGEST_FILE:
                data = self._read_range(name, start, stop)
                if xxhash.xxh3_64_intdigest(data) == xxh3:
                    return data
        raise LostScratch(name)

    def read_each(self, names: Sequence[str], piece: int = 0) -> Iterator[bytes]:
        """Yield the same piece of many files. From an object store, several are read at once."""
        if not is_remote(self.folder.location):
            yield from (self.read(name, piece) for name in names)
            return
        with ThreadPoolExecutor(_PARALLEL_REQUESTS) as threads:
            for first in range(0, len(names), _PARALLEL_REQUESTS):
                batch = names[first : first + _PARALLEL_REQUESTS]
                yield from threads.map(self.read, batch, repeat(piece))

    def pick(self, name: str, row_size: int, indices: list[int]) -> list[bytes]:
        """Return the rows at these sorted indices, from a file with one piece of equal rows.

        The checksum cannot be checked without reading the whole piece. Instead, every row must
        begin and end with a byte that is not zero, since data lost in a power cut reads as zeros.
        """
        rows, first, data = [], 0, b""  # `data` holds the rows from index `first` on
        for number, index in enumerate(indices):
            if (index - first + 1) * row_size > len(data):
                # One read also fetches the wanted rows that follow closely.
                first = index
                last = indices[bisect.bisect(indices, index + _GAP_BYTES // row_size, number) - 1]
                start = _ENTRY.itemsize + first * row_size
                data = self._read_range(name, start, start + (last - first + 1) * row_size)
            row = data[(index - first) * row_size : (index - first + 1) * row_size]
            if len(row) < row_size or not (row[0] and row[-1]):
                raise LostScratch(name)
            rows.append(row)
        return rows

    def _read_range(self, name: str, start: int, stop: int) -> bytes:
        try:
            return self.folder.read(name, start, stop)
        except FileNotFoundError:
            raise LostScratch(name) from None


def _as_bytes(part: np.ndarray | bytes) -> memoryview:
    return memoryview(part) if isinstance(part, bytes) else part.view(np.uint8).data
