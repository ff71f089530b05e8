"""Whole copies of remote shards, brought in while their rows are read from afar.

A cache that is smaller than the data fills once and stays so. Under a shuffle no shard is likelier
than another, and to replace one with the next would only download for ever.
"""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from shardmill.checks import as_bytes, as_local_path
from shardmill.console import say_once
from shardmill.errors import ShardmillError
from shardmill.shards.stream import Extent, Stream, in_temporary_file
from shardmill.storage.caches.cache_folder import CacheFolder, Claimed, DamagedCopy, NoRoom, sums_of
from shardmill.storage.checksums import size_of_sums
from shardmill.storage.inputs import download
from shardmill.storage.listed import ListedFile, damaged_error
from shardmill.storage.remote import RemoteFile

_SECONDS_BETWEEN_LOOKS = 0.5  # at a file that another process is fetching
_READ_BYTES = 8 << 20


class ShardCache:
    """Fills in a thread, from when it is given a stream until it is dropped."""

    def __init__(self, folder: str | os.PathLike[str], size: int | str | None = None) -> None:
        path = as_local_path("cache_dir", folder)
        root = Path(os.path.abspath(os.path.expanduser(path)))
        self._folder = CacheFolder(root, None if size is None else as_bytes("cache_size", size))
        self._wanted: dict[Path, _Original] = {}
        self._groups, self._reading = set[Path](), contextlib.ExitStack()
        self._filler: _Filler | None = None
        weakref.finalize(self, self._reading.close)

    def __reduce__(self) -> tuple[type, tuple]:
        return ShardCache, (self._folder.root, self._folder.size)

    def stream(self, dataset: Stream, stream: Stream) -> Stream:
        """The same items, from a copy wherever there is one. `dataset` is its split's tokens."""
        group, extents = self._group(dataset), []
        for extent in stream.extents:
            original = _Original.of(extent)
            path = group / original.key
            self._wanted[path] = original
            extents.append(Extent(_CachedFile(self, original, path), extent.offset, extent.length))
        self._fill()
        return Stream(extents, stream.dtype)

    def index(self, dataset: Stream, key: object, scan: Callable[[], Stream]) -> Stream:
        """What `scan` gives, which one process works out for all, and for later runs."""
        path = self._group(dataset) / _digest(repr(key))
        with self._folder.one_at_a_time(path.parent):
            try:
                return in_temporary_file(self._read_whole(path), "<i8")
            except (FileNotFoundError, DamagedCopy):
                self._folder.discard(path)
            found = scan()
            chunks = (starts.data.cast("B") for _, starts in found.chunks())
            with contextlib.suppress(NoRoom, OSError):
                self._folder.add(path, 8 * len(found), chunks, is_vital=True)
            return found

    def read(self, path: Path, size: int, start: int, stop: int) -> memoryview | None:
        """Return a range of a copy, or None if there is none. A damaged one is fetched again."""
        filler = self._running_filler()
        if filler.damaged:
            raise damaged_error(filler.damaged)
        try:
            return self._folder.read(path, size, start, stop)
        except DamagedCopy:
            say_once(f"the cached copy of {self._wanted[path]} is damaged: fetching it again")
            self._folder.discard(path)
            filler.fetch_again(path)
            return None

    def _read_whole(self, path: Path) -> Iterator[np.ndarray]:
        size = path.stat().st_size
        if sums_of(path).stat().st_size != size_of_sums(size):
            raise DamagedCopy
        for start in range(0, size, _READ_BYTES):
            data = self._folder.read(path, size, start, min(start + _READ_BYTES, size))
            if data is None:
                raise DamagedCopy
            yield np.frombuffer(data, "<i8")

    def _running_filler(self) -> "_Filler":
        """After a fork, this starts another."""
        if self._filler is None or self._filler.pid != os.getpid():
            self._filler = _Filler(self._folder)
            weakref.finalize(self, self._filler.stop).atexit = False
            self._filler.want(dict(self._wanted))
        return self._filler

    def _fill(self) -> None:
        self._running_filler().want(dict(self._wanted))

    def _group(self, dataset: Stream) -> Path:
        keys = [_Original.of(extent).key for extent in dataset.extents]
        if (group := self._folder.group(_digest("".join(keys)))) not in self._groups:
            self._reading.enter_context(self._folder.reading(group))
            self._groups.add(group)
        return group


@dataclass(frozen=True)
class _Original:
    """A remote file, and what a manifest says of it."""

    file: RemoteFile
    listed: ListedFile | None

    @classmethod
    def of(cls, extent: Extent) -> "_Original":
        assert isinstance(extent.path, RemoteFile)
        return cls(extent.path, extent.listed)

    def __str__(self) -> str:
        return str(self.file)

    @property
    def key(self) -> str:
        """The same for the same bytes if a manifest lists them, and else for the same version."""
        content = self.listed.xxh3 if self.listed else (str(self), self.file.pin().version)
        return _digest(f"{self.file.size} {content}")

    def read(self, start: int, stop: int) -> bytes:
        return bytes(self.listed.read(start, stop)) if self.listed else self.file.read(start, stop)


@dataclass(frozen=True)
class _CachedFile:
    cache: ShardCache
    original: _Original
    path: Path

    def __str__(self) -> str:
        return str(self.original)

    def read(self, start: int, stop: int) -> bytes:
        copied = self.cache.read(self.path, self.original.file.size, start, stop)
        return self.original.read(start, stop) if copied is None else bytes(copied)


class _Abandoned(Exception):
    pass


class _Filler:
    """Fetches one file at a time, the smallest first. Each rank takes one that no other has."""

    def __init__(self, folder: CacheFolder) -> None:
        self.pid, self._folder = os.getpid(), folder
        self.damaged: _Original | None = None
        self._wanted: dict[Path, _Original] = {}
        self._settled: set[Path] = set()
        self._wake, self._is_stopped = threading.Event(), False
        threading.Thread(target=self._work, name="shardmill-cache", daemon=True).start()

    def want(self, files: dict[Path, _Original]) -> None:
        self._wanted = files
        self._wake.set()

    def fetch_again(self, path: Path) -> None:
        self._settled.discard(path)
        self._wake.set()

    def stop(self) -> None:
        self._is_stopped = True
        self._wake.set()

    def _work(self) -> None:
        while not self._is_stopped:
            wanted = self._wanted
            for _, path in sorted((wanted[p].file.size, p) for p in wanted.keys() - self._settled):
                if self._is_stopped or self._wanted is not wanted:
                    break
                self._settled.add(path)  # first, since `fetch_again` may come at any moment
                try:
                    self._bring(path, wanted[path])
                except (Claimed, _Abandoned):  # its writer may yet be killed
                    self._settled.discard(path)
            self._wake.wait(_SECONDS_BETWEEN_LOOKS if wanted.keys() - self._settled else None)
            self._wake.clear()

    def _bring(self, path: Path, original: _Original) -> None:
        root = self._folder.root
        try:
            if not self._folder.has(path):
                self._folder.add(path, original.file.size, self._checked(original))
        except NoRoom:
            say_once(f"the cache in {root} is full: the other shards are read from afar")
        except OSError as error:
            say_once(f"warning: the cache in {root} cannot be filled ({error.strerror})")
        except ShardmillError as error:  # if it lasts, the rows' own reads will fail too
            say_once(f"warning: a shard was not cached. {error}")

    def _checked(self, original: _Original) -> Iterator[bytes]:
        hasher, file = xxhash.xxh3_64(), original.file
        for chunk in download(file.pin(), 0, file.size):
            if self._is_stopped:
                raise _Abandoned
            hasher.update(chunk)
            yield chunk
        if (listed := original.listed) and listed.xxh3 != hasher.hexdigest():
            if listed.sidecar and not listed.verify:  # the user wants its rows as they are
                raise damaged_error(original)
            self.damaged, self._is_stopped = original, True
            raise _Abandoned


def _digest(text: str) -> str:
    return xxhash.xxh3_128_hexdigest(os.fsencode(text))
