"""xxh3 checksums, as files are written and when they are read again."""

from typing import BinaryIO

import numpy as np
import xxhash

from shardmill.errors import ShardmillError
from shardmill.io.folder import Folder, shown
from shardmill.shards.shard import Shard

_READ_BYTES = 4 << 20


class SummedFile:
    """A file, and the checksum of what was written to it."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._hasher, self.size = file, xxhash.xxh3_64(), 0

    def write(self, data: bytes | np.ndarray) -> None:
        view = data if isinstance(data, bytes) else data.view(np.uint8).data
        self._file.write(view)
        self._hasher.update(view)
        self.size += len(view)

    @property
    def checksum(self) -> str:
        return self._hasher.hexdigest()


def checksum(data: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def check_file(folder: Folder, name: str, expected: str) -> None:
    place, hasher = shown(folder.path(name)), xxhash.xxh3_64()
    if (stat := folder.stat(name)) is None:
        raise ShardmillError(f"{place} is missing: the manifest lists it. Copy or make it again")
    for start in range(0, stat.size, _READ_BYTES):
        hasher.update(folder.read(name, start, min(start + _READ_BYTES, stat.size)))
    if hasher.hexdigest() != expected:
        raise ShardmillError(
            f"{place} is damaged: its checksum is not the manifest's. Copy or make it again"
        )


def recorded_files(folder: Folder, shard: Shard) -> list[tuple[Folder, str, str]]:
    """A shard and the files that go with it, with their checksums, if a manifest has them."""
    if shard.record is None:
        return []
    entry, meta_dir = shard.record.entry, shard.record.meta_dir
    return [
        (folder, shard.name, entry.xxh3),
        *((folder, name, xxh3) for name, xxh3 in entry.companions.items()),
        *((meta_dir, entry.sidecar(kind), xxh3) for kind, xxh3 in entry.sidecars.items()),
    ]
