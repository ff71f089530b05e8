"""The files that passes leave for each other: arrays in numbered pieces, each with a checksum.

Like parts, they are never synced. One that a power cut has damaged raises `LostScratch`.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import repeat

import numpy as np
import xxhash

from shardmill.errors import ShardmillError
from shardmill.io.folder import Folder, is_remote
from shardmill.shards.stream import Extent, Stream

_REQUESTS = 16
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

    def pick(self, name: str, dtype: np.dtype, indices: np.ndarray) -> np.ndarray:
        """Some rows of a file of one piece, with no check but that none is all zeros."""
        extent = Extent(self.folder.path(name), _ENTRY.itemsize, int(indices.max()) + 1)
        try:
            rows = Stream([extent], dtype).gather(indices, np.ones(len(indices), np.int64))
        except (FileNotFoundError, ShardmillError):
            return np.frombuffer(self.read(name), dtype)[indices]  # or it says what is wrong
        if not rows.view(np.uint8).reshape(len(rows), -1).any(axis=1).all():
            raise LostScratch(name)
        return rows


def _as_bytes(part: np.ndarray | bytes) -> memoryview:
    return memoryview(part) if isinstance(part, bytes) else part.view(np.uint8).data
