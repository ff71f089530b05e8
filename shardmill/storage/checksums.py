"""Checksums of files."""

import hashlib
import os
from typing import BinaryIO

import numpy as np
import xxhash

from shardmill.errors import ShardmillError
from shardmill.storage.folder import Folder, shown

_READ_BYTES = 4 << 20

checksum = xxhash.xxh3_64_hexdigest


class ChecksumWriter:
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


def file_checksum(path: str | os.PathLike[str]) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


def check_file(folder: Folder, name: str, expected: str) -> None:
    """Compare a file with the checksum that the manifest has for it."""
    path, hasher = shown(folder.path(name)), xxhash.xxh3_64()
    if (stat := folder.stat(name)) is None:
        raise ShardmillError(f"{path} is missing: the manifest lists it. Copy or make it again")
    for start in range(0, stat.size, _READ_BYTES):
        hasher.update(folder.read(name, start, min(start + _READ_BYTES, stat.size)))
    if hasher.hexdigest() != expected:
        raise ShardmillError(
            f"{path} is damaged: its checksum is not the manifest's. Copy or make it again"
        )
