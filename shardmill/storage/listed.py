"""A file that a manifest lists. Every read of it is checked, wherever it lies."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from shardmill.console import say_once
from shardmill.errors import ShardmillError
from shardmill.storage.atomic import atomic_file
from shardmill.storage.caches import pages
from shardmill.storage.caches.home import writable_cache
from shardmill.storage.checksums import (
    BLOCK_BYTES,
    SUM,
    Ranges,
    ReadRange,
    Summer,
    blocks_of,
    checksum,
    checksum_of_chunks,
    read_checked,
    salt_of,
)
from shardmill.storage.folder import Folder, is_remote, shown
from shardmill.storage.lock import file_lock

_CACHE_FOLDER = "blocks-1"
_READ_BYTES = 8 << 20
_BYTES_WORTH_A_NOTE = 64 << 20
# A remote read also fetches the sums around its own, in up to this share of its own bytes. That
# spares most later reads a second request, and costs a short run little.
_SUMS_FETCHED_PER_BLOCK = BLOCK_BYTES * 3 // 4


@dataclass(frozen=True)
class ListedFile:
    """A file that should have this size and checksum.

    The sums of its blocks lie in `sidecar`, from `sums_offset` on. Older datasets have no sidecar.
    Such a file is read whole when it is first used, and if it matches its checksum, its sums go
    into this machine's cache.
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
        """Where the sums are, or will be once the file has been read."""
        if self.sidecar:
            return self.sidecar.folder.path(self.sidecar.name)
        return str(writable_cache(_CACHE_FOLDER) / f"{self.xxh3}-{self.size}")

    def __getstate__(self) -> dict[str, object]:
        """Another machine has a cache of its own."""
        return {name: value for name, value in vars(self).items() if name != "sums_path"}

    def read(self, start: int, stop: int) -> memoryview:
        return self.read_ranges([(start, stop)], self._read)[0]

    def read_ranges(
        self, ranges: Ranges, read: ReadRange, read_sums: ReadRange | None = None
    ) -> list[memoryview]:
        """Return these ranges of bytes, or name the file that is damaged.

        A caller that has the files open gives its own readers. After a mismatch the files are
        opened again by name, since they may have been restored.
        """
        if not self.verify:
            return [memoryview(read(start, stop)) for start, stop in ranges]
        if (found := self._try(ranges, read, read_sums or self._read_sums)) is None:
            self._renew_sums()
            found = self._try(ranges, self._read, self._read_sums)
        if found is None:
            raise damaged_error(self)
        return found

    def work_out_sums(self) -> Iterator[bytes]:
        """Check the whole file, and return its sums."""
        check_file(self.folder, self.name, self.xxh3, summer := Summer())
        return summer.sums()

    def _try(
        self, ranges: Ranges, read: ReadRange, read_sums: ReadRange
    ) -> list[memoryview] | None:
        offset, width = self.sums_offset, SUM.itemsize
        try:
            sums = b"".join(
                read_sums(offset + first * width, offset + stop * width)
                for first, stop in blocks_of(ranges)
            )
        except FileNotFoundError:
            return None
        return read_checked(read, self.size, ranges, sums, salt_of(self.xxh3))

    def _read_sums(self, start: int, stop: int) -> bytes:
        if self.sidecar and is_remote(self.sums_path):
            page = ((stop - start) // SUM.itemsize - 1) * _SUMS_FETCHED_PER_BLOCK
            fetched = pages.of(self.sidecar.xxh3, self.sidecar.size)
            return fetched.read(self.sidecar._read, start, stop, page)
        with open(self.sums_path, "rb", buffering=0) as file:
            return os.pread(file.fileno(), stop - start, start)

    def _renew_sums(self) -> None:
        """Make sure of the sums after a mismatch, since the fault may be theirs."""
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
            if _inode(path) != before:  # another process has just made them
                return
            if self.size > _BYTES_WORTH_A_NOTE:
                say_once(
                    f"{shown(self.folder.location)} has no block checksums: each shard is read "
                    "whole and checked when it is first used, once on this machine. "
                    "`shardmill verify PATH --upgrade` adds them"
                )
            sums = self.work_out_sums()
            with atomic_file(path) as file:
                file.writelines(sums)

    def _read(self, start: int, stop: int) -> bytes:
        file = self.folder.file(self.name, self.size)
        if not isinstance(file, str):
            return file.read(start, stop)
        try:
            return self.folder.read(self.name, start, stop)
        except FileNotFoundError:
            raise _missing_error(str(self)) from None


def check_file(folder: Folder, name: str, xxh3: str, summer: Summer | None = None) -> None:
    """Compare a whole file with the manifest's checksum. A `summer` also gets its sums."""
    if checksum_of_chunks(_chunks(folder, name), summer) != xxh3:
        raise damaged_error(shown(folder.path(name)))


def read_if_present(folder: Folder, name: str, listed: Mapping[str, str]) -> bytes | None:
    """Return all of a small file. One that is `listed` must be there, and have that checksum."""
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


def _missing_error(path: str) -> ShardmillError:
    return ShardmillError(f"{path} is missing: the manifest lists it. Copy or make it again")


def _chunks(folder: Folder, name: str) -> Iterator[bytes]:
    if (stat := folder.stat(name)) is None:
        raise _missing_error(shown(folder.path(name)))
    for start in range(0, stat.size, _READ_BYTES):
        yield folder.read(name, start, min(start + _READ_BYTES, stat.size))


def _inode(path: Path) -> int | None:
    with contextlib.suppress(FileNotFoundError):
        return path.stat().st_ino
    return None
