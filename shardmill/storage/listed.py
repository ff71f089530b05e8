"""Reads files that a manifest lists, and checks every read against their checksums."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO

from shardmill.console import say_once
from shardmill.errors import ShardmillError
from shardmill.storage.atomic import atomic_file
from shardmill.storage.caches import pages
from shardmill.storage.caches.home import writable_cache
from shardmill.storage.checksums import (
    BLOCK_BYTES,
    SUM,
    BlockHasher,
    Ranges,
    ReadRange,
    checksum,
    checksum_of_chunks,
    read_checked,
    salt_of,
)
from shardmill.storage.file_lock import file_lock
from shardmill.storage.folder import Folder, RemoteFile, is_remote, shown

MANIFEST_FILE = "manifest.json"
MANIFEST_FORMAT = "shardmill dataset"  # the value of its "format" key

_CACHE_FOLDER = "blocks-1"
_READ_BYTES = 8 << 20
_BYTES_WORTH_A_NOTE = 64 << 20
# For each block that a remote read checks, it fetches up to this many bytes of neighbouring sums.
# That spares most later reads a second request, and costs a short run little.
_SUMS_FETCHED_PER_BLOCK = BLOCK_BYTES * 3 // 4


@dataclass(frozen=True)
class ListedFile:
    """A file that should have this size and checksum.

    Its block sums lie in the file `sidecar`, from byte `sums_offset` on. A file with no sidecar is
    read whole when it is first used. If it matches its checksum, its sums are computed and kept in
    this machine's cache.
    """

    folder: Folder
    name: str
    size: int
    xxh3: str
    sidecar: "ListedFile | None" = None
    sums_offset: int = 0
    verify: bool = True  # False: ranges are read unchecked

    def __str__(self) -> str:
        return shown(self.folder.path(self.name))

    @cached_property
    def sums_path(self) -> str:
        """The file that holds the block sums. One in the cache may not exist yet."""
        if self.sidecar:
            return self.sidecar.folder.path(self.sidecar.name)
        return str(writable_cache(_CACHE_FOLDER) / f"{self.xxh3}-{self.size}")

    def __getstate__(self) -> dict[str, object]:
        """Leave `sums_path` out of a pickle, since another machine has its own cache."""
        return {name: value for name, value in vars(self).items() if name != "sums_path"}

    def read(self, start: int, stop: int) -> memoryview:
        return self.read_ranges([(start, stop)], self._read)[0]

    def read_ranges(
        self, ranges: Ranges, read: ReadRange, read_sums: ReadRange | None = None
    ) -> list[memoryview]:
        """Return these ranges of bytes, or raise an error that names the damaged file.

        `read` reads the file and `read_sums` its sums, so that a caller can use files that it holds
        open. After a mismatch both are opened again by name, since they may have been restored.
        """
        if not self.verify:
            return [memoryview(read(start, stop)) for start, stop in ranges]
        if (found := self._read_if_sound(ranges, read, read_sums or self._read_sums)) is None:
            self._renew_sums()
            found = self._read_if_sound(ranges, self._read, self._read_sums)
        if found is None:
            raise damaged_error(self)
        return found

    def compute_sums(self) -> Iterator[bytes]:
        """Check the whole file against its checksum, and return its block sums."""
        hasher = BlockHasher()
        check_file(self.folder, self.name, self.xxh3, hasher)
        return hasher.sums()

    def _read_if_sound(
        self, ranges: Ranges, read: ReadRange, read_sums: ReadRange
    ) -> list[memoryview] | None:
        """Return the ranges, or None if they do not match their sums or a file is missing."""
        salt = salt_of(self.xxh3)
        try:
            return read_checked(read, self.size, ranges, read_sums, salt, self.sums_offset)
        except FileNotFoundError:
            return None

    def _read_sums(self, start: int, stop: int) -> bytes:
        if self.sidecar and is_remote(self.sums_path):
            blocks = (stop - start) // SUM.itemsize
            page_bytes = (blocks - 1) * _SUMS_FETCHED_PER_BLOCK
            fetched = pages.of(self.sidecar.xxh3, self.sidecar.size)
            return fetched.read(self.sidecar._read, start, stop, page_bytes)
        with open(self.sums_path, "rb", buffering=0) as file:
            return os.pread(file.fileno(), stop - start, start)

    def _renew_sums(self) -> None:
        """After a mismatch, rule out damaged sums: check the sidecar, or compute them again."""
        if self.sidecar:
            pages.forget(self.sidecar.xxh3)
            check_file(self.sidecar.folder, self.sidecar.name, self.sidecar.xxh3)
            return
        path = Path(self.sums_path)
        before = _inode(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # without locks, some work is done twice
                stack.enter_context(file_lock(f"{path}.lock"))
            if _inode(path) != before:  # another process has just computed them
                return
            if self.size > _BYTES_WORTH_A_NOTE:
                say_once(
                    f"{shown(self.folder.location)} has no block checksums: each shard is read "
                    "whole and checked when it is first used, once on this machine. "
                    "`shardmill verify PATH --upgrade` adds them"
                )
            sums = self.compute_sums()
            with atomic_file(path) as file:
                file.writelines(sums)

    def _read(self, start: int, stop: int) -> bytes:
        if isinstance(file := self.folder.file(self.name, self.size), RemoteFile):
            return file.read(start, stop)
        try:
            return self.folder.read(self.name, start, stop)
        except FileNotFoundError:
            raise missing_error(str(self)) from None


def check_file(folder: Folder, name: str, xxh3: str, hasher: BlockHasher | None = None) -> None:
    """Compare a whole file with the manifest's checksum. A `hasher` also gets its block sums."""
    if checksum_of_chunks(_chunks(folder, name), hasher) != xxh3:
        raise damaged_error(shown(folder.path(name)))


def checked_copy(folder: Folder, name: str, xxh3: str) -> IO[bytes]:
    """Return a temporary copy of a file that matches its checksum, for a library to read."""
    copy = tempfile.SpooledTemporaryFile(_READ_BYTES)  # noqa: SIM115

    def copied(chunk: bytes) -> bytes:
        copy.write(chunk)
        return chunk

    if checksum_of_chunks(map(copied, _chunks(folder, name))) != xxh3:
        raise damaged_error(shown(folder.path(name)))
    copy.seek(0)
    return copy


def listed_checksums(folder: Folder) -> dict[str, str]:
    """Return the checksums by name that a folder's manifest lists, or {} if it is no dataset.

    This serves `load_tokenizer`, which is below shards/ and so cannot use `read_manifest`.
    """
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        manifest = json.loads(folder.read(MANIFEST_FILE))
        if manifest["format"] == MANIFEST_FORMAT:
            return dict(manifest["files"])
    return {}


def read_if_present(folder: Folder, name: str, listed: Mapping[str, str]) -> bytes | None:
    """Return all of a small file, or None if it is absent.

    `listed` has checksums by name. A file that it names must be there, and must match.
    """
    if name not in listed:
        return folder.read_if_present(name)
    data = b"".join(_chunks(folder, name))
    if checksum(data) != listed[name]:
        raise damaged_error(shown(folder.path(name)))
    return data


def damaged_error(file: object) -> ShardmillError:
    return ShardmillError(
        f"{file} is damaged: its checksum is not the manifest's. Copy or make it again"
    )


def missing_error(path: str) -> ShardmillError:
    return ShardmillError(f"{path} is missing: the manifest lists it. Copy or make it again")


def _chunks(folder: Folder, name: str) -> Iterator[bytes]:
    if (stat := folder.stat(name)) is None:
        raise missing_error(shown(folder.path(name)))
    for start in range(0, stat.size, _READ_BYTES):
        yield folder.read(name, start, min(start + _READ_BYTES, stat.size))


def _inode(path: Path) -> int | None:
    with contextlib.suppress(FileNotFoundError):
        return path.stat().st_ino
    return None
