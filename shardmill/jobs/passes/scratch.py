"""The files that passes leave for each other: arrays in numbered pieces, each with a checksum.

Like parts, they are never synced. One that a power cut has damaged raises `LostScratch`.
"""

import bisect
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import repeat

import numpy as np
import xxhash

from shardmill.storage.folder import Folder, is_remote

_REQUESTS = 16
_GAP = 64 << 10  # bytes that are quicker to read than to skip
# A file begins with one of these for each piece.
_ENTRY = np.dtype([("start", "<u8"), ("stop", "<u8"), ("xxh3", "<u8")])


class LostScratch(Exception):
    """The scratch file of this name is gone or damaged, so the passes must be done again."""


@dataclass(frozen=True)
class Scratch:
    folder: Folder

    def write(self, name: str, *pieces: Sequence[np.ndarray | bytes]) -> None:
        """Each piece is some arrays, end to end."""
        views = [[_as_bytes(part) for part in piece] for piece in pieces]
        entries, position = np.empty(len(pieces), _ENTRY), len(pieces) * _ENTRY.itemsize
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
        try:
            entry = self.folder.read(name, piece * _ENTRY.itemsize, (piece + 1) * _ENTRY.itemsize)
            if len(entry) == _ENTRY.itemsize:
                start, stop, xxh3 = np.frombuffer(entry, _ENTRY)[0].tolist()
                data = self.folder.read(name, start, stop) if start <= stop < 1 << 34 else None
                if data is not None and xxhash.xxh3_64_intdigest(data) == xxh3:
                    return data
        except FileNotFoundError:
            pass
        raise LostScratch(name)

    def read_each(self, names: Sequence[str], piece: int = 0) -> Iterator[bytes]:
        """One piece of many files. An object store is asked for several at once."""
        if not is_remote(self.folder.location):
            yield from (self.read(name, piece) for name in names)
            return
        with ThreadPoolExecutor(_REQUESTS) as threads:
            for first in range(0, len(names), _REQUESTS):
                yield from threads.map(self.read, names[first : first + _REQUESTS], repeat(piece))

    def pick(self, name: str, size: int, indices: list[int]) -> list[bytes]:
        """Rows of `size` bytes, by their sorted indices, from a file of one piece.

        No checksum covers them. So each must begin and end in a byte that is not zero, which is
        what a block that never reached the disk reads as.
        """
        rows, first, data = [], 0, b""
        for number, index in enumerate(indices):
            if (index - first + 1) * size > len(data):
                last = indices[bisect.bisect(indices, index + _GAP // size, number) - 1]
                first, bounds = index, (_ENTRY.itemsize + n * size for n in (index, last + 1))
                try:
                    data = self.folder.read(name, *bounds)
                except FileNotFoundError:
                    raise LostScratch(name) from None
            rows.append(row := data[(index - first) * size : (index - first + 1) * size])
            if len(row) < size or not (row[0] and row[-1]):
                raise LostScratch(name)
        return rows


def _as_bytes(part: np.ndarray | bytes) -> memoryview:
    return memoryview(part) if isinstance(part, bytes) else part.view(np.uint8).data
