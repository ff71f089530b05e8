"""Copies remote shards to a local folder in the background, while their rows are read remotely.

A cache that is smaller than the data fills once, and then keeps what it has. Shuffled reads favour
no shard over another, so replacing one with the next would only download for ever.

A row that is requested alone takes far more work than its share of a download, and slows the
download. So a reader that outruns the server waits for the copies, if they take only seconds.
"""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from shardmill.checks import as_bytes, as_local_path
from shardmill.console import say_once
from shardmill.errors import ShardmillError
from shardmill.shards.stream import Extent, Stream, in_temporary_file
from shardmill.storage.caches.cache_folder import (
    CacheFolder,
    Claimed,
    DamagedCopy,
    NoRoom,
    WrongChecksum,
    sums_of,
)
from shardmill.storage.checksums import size_of_sums
from shardmill.storage.folder import Folder, RemoteFile
from shardmill.storage.inputs import read_bytes
from shardmill.storage.listed import ListedFile, damaged_error

_POLL_SECONDS = 0.5  # between looks at a file that another process is fetching
_READ_BYTES, _WRITE_BYTES = 8 << 20, 1 << 20
# A reader waits for downloads only if this little is left, and only while they keep a pace that
# ends them in this time. They get a moment to start, and more files are fetched at once meanwhile.
_QUICK_BYTES, _QUICK_SECONDS = 2 << 30, 10
_START_SECONDS, _QUICK_POLL_SECONDS, _QUICK_FILES_AT_ONCE = 1, 0.02, 4


class ShardCache:
    """A cache of remote shards. A thread fills it until this object is garbage-collected."""

    def __init__(self, folder: str | os.PathLike[str], size: int | str | None = None) -> None:
        path = as_local_path("cache_dir", folder)
        root = Path(os.path.abspath(os.path.expanduser(path)))
        self._folder = CacheFolder(root, None if size is None else as_bytes("cache_size", size))
        self._wanted: dict[Path, _Original] = {}
        self._groups: set[Path] = set()
        self._reading = contextlib.ExitStack()  # protects those groups from eviction
        self._filler: _Filler | None = None
        weakref.finalize(self, self._reading.close)

    def __reduce__(self) -> tuple[type, tuple]:
        return ShardCache, (self._folder.root, self._folder.size)

    def stream(self, dataset: Stream, stream: Stream) -> "CachedStream":
        """Start copying the files of `stream`, and return it reading from a copy where one exists.

        `dataset` is the tokens of the split that it belongs to, which names the copies' group.
        """
        group = self._group(dataset)
        files = []
        for original in map(_Original.of, stream.extents):
            path = group / original.key
            self._wanted[path] = original
            files.append(_CachedFile(self, original, path))
        self._running_filler().want(dict(self._wanted))
        return CachedStream(self, stream, files)

    def finish_if_quick(self) -> None:
        """Wait for all the copies, if that takes only seconds. Later calls return at once."""
        self._running_filler().finish_if_quick()

    def has(self, path: Path) -> bool:
        return self._folder.has(path)

    def index(self, dataset: Stream, key: object, scan: Callable[[], Stream]) -> Stream:
        """Return the index that `scan` builds. It is built once, for all ranks and later runs."""
        path = self._group(dataset) / _digest(repr(key))
        with self._folder.one_at_a_time(path.parent):
            try:
                return in_temporary_file(self._read_whole(path), "<i8")
            except (FileNotFoundError, DamagedCopy):
                self._folder.discard(path)
            found = scan()
            chunks = (starts.data.cast("B") for _, starts in found.chunks())
            with contextlib.suppress(NoRoom, OSError):
                self._folder.add(path, 8 * len(found), chunks, has_priority=True)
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
        """Return this process's filler. A forked child has to start its own."""
        if self._filler is None or self._filler.pid != os.getpid():
            self._filler = _Filler(self._folder)
            weakref.finalize(self, self._filler.stop).atexit = False
            self._filler.want(dict(self._wanted))
        return self._filler

    def _group(self, dataset: Stream) -> Path:
        """Return the folder of a split's copies, and protect it from eviction."""
        keys = [_Original.of(extent).key for extent in dataset.extents]
        if (group := self._folder.group(_digest("".join(keys)))) not in self._groups:
            self._reading.enter_context(self._folder.reading(group))
            self._groups.add(group)
        return group


class CachedStream(Stream):
    """A remote stream whose files are each read from a copy, once there is one."""

    def __init__(self, cache: ShardCache, remote: Stream, files: Sequence["_CachedFile"]) -> None:
        pairs = zip(files, remote.extents, strict=True)
        super().__init__([Extent(file, e.offset, e.length) for file, e in pairs], remote.dtype)
        self.cache, self._cached_files = cache, files

    def has_copy(self, number: int) -> bool:
        """Whether the file of this extent has a copy just now."""
        return self.cache.has(self._cached_files[number].path)

    def copies(self) -> Stream:
        """Return the same items as a local stream. It fails where a copy is missing or damaged."""
        pairs = zip(self._cached_files, self.extents, strict=True)
        extents = [Extent(file.path, e.offset, e.length, file.listed_copy()) for file, e in pairs]
        return Stream(extents, self.dtype)


@dataclass(frozen=True)
class _Original:
    """A remote file to copy, with its manifest's checksums if it has any."""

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
        """The copy's name. It follows the content if a manifest lists it, or else the version."""
        content = self.listed.xxh3 if self.listed else (str(self), self.file.pin().version)
        return _digest(f"{self.file.size} {content}")

    def read(self, start: int, stop: int) -> bytes:
        return bytes(self.listed.read(start, stop)) if self.listed else self.file.read(start, stop)


@dataclass(frozen=True)
class _CachedFile:
    """A file that is read from its copy if there is one, and otherwise from the original."""

    cache: ShardCache
    original: _Original
    path: Path

    def __str__(self) -> str:
        return str(self.original)

    def read(self, start: int, stop: int) -> bytes:
        copied = self.cache.read(self.path, self.original.file.size, start, stop)
        return self.original.read(start, stop) if copied is None else bytes(copied)

    def listed_copy(self) -> ListedFile:
        """Describe the copy for checked reads. Its name stands in for a checksum, as the salt."""
        folder, name, size = Folder(str(self.path.parent)), self.path.name, self.original.file.size
        sums = ListedFile(folder, sums_of(self.path).name, size_of_sums(size), name)
        return ListedFile(folder, name, size, name, sums)


class _Stopped(Exception):
    """The filler was stopped in the middle of a download."""


class _Filler:
    """A thread that copies files one at a time, smallest first. It skips another rank's file."""

    def __init__(self, folder: CacheFolder) -> None:
        self.pid, self._folder = os.getpid(), folder
        self.damaged: _Original | None = None  # a file whose download failed its checksum
        self._wanted: dict[Path, _Original] = {}
        self._settled: set[Path] = set()  # the files that are copied, or were given up on
        self._wake, self._is_stopped = threading.Event(), False
        self._has_waited = False
        self._has_given_up = False  # on some file, so the cache will never have them all
        _start_thread(self._work)

    def want(self, files: dict[Path, _Original]) -> None:
        self._wanted = files
        self._wake.set()

    def fetch_again(self, path: Path) -> None:
        self._settled.discard(path)
        self._wake.set()

    def stop(self) -> None:
        self._is_stopped = True
        self._wake.set()

    def finish_if_quick(self) -> None:
        """Fetch with more threads and wait, for as long as the copies arrive on time. Once only."""
        if self._has_waited:
            return
        self._has_waited, started = True, time.monotonic()
        left = total = self._bytes_left()
        if total > _QUICK_BYTES or self._has_given_up:
            return
        is_over = threading.Event()
        for _ in range(_QUICK_FILES_AT_ONCE - 1):
            _start_thread(lambda: self._help(is_over))
        while left and not (self._is_stopped or self._has_given_up):
            share_due = (time.monotonic() - started - _START_SECONDS) / _QUICK_SECONDS
            if total - left < share_due * total:
                break
            time.sleep(_QUICK_POLL_SECONDS)
            left = self._bytes_left()
        is_over.set()

    def _bytes_left(self) -> int:
        """Return how much is still to be copied, but stop counting once that is too much."""
        left = 0
        for path, original in self._wanted.items():
            if (left := left + self._folder.lacking(path, original.file.size)) > _QUICK_BYTES:
                break
        return left

    def _work(self) -> None:
        while not self._is_stopped:
            self._fetch_each()
            self._wake.wait(_POLL_SECONDS if self._wanted.keys() - self._settled else None)
            self._wake.clear()

    def _help(self, is_over: threading.Event) -> None:
        self._fetch_each(is_over.is_set)
        self._wake.set()  # the lasting thread looks again at what was skipped here

    def _fetch_each(self, should_end: Callable[[], bool] = lambda: False) -> None:
        """Go once through the files that are not settled, or until other files are wanted."""
        wanted = self._wanted
        for _, path in sorted((wanted[p].file.size, p) for p in wanted.keys() - self._settled):
            if self._is_stopped or self._wanted is not wanted or should_end():
                break
            if path in self._settled:  # another thread has taken it
                continue
            self._settled.add(path)  # before the fetch, so as not to undo a `fetch_again`
            try:
                self._fetch(path, wanted[path])
            except (Claimed, _Stopped):  # try again later: its writer may be killed
                self._settled.discard(path)
            else:
                if not self._folder.has(path):
                    self._has_given_up = True

    def _fetch(self, path: Path, original: _Original) -> None:
        root, listed = self._folder.root, original.listed
        try:
            if not self._folder.has(path):
                xxh3 = listed.xxh3 if listed else None
                self._folder.add(path, original.file.size, self._download(original), xxh3=xxh3)
        except WrongChecksum:
            if listed and listed.sidecar and not listed.verify:  # the user turned checks off
                say_once(f"warning: a shard was not cached. {damaged_error(original)}")
            else:
                self.damaged = original
                self.stop()
        except NoRoom:
            say_once(f"the cache in {root} is full: the other shards are read remotely")
        except OSError as error:
            say_once(f"warning: the cache in {root} cannot be filled ({error.strerror})")
        except ShardmillError as error:  # if the fault lasts, reading the rows will raise it too
            say_once(f"warning: a shard was not cached. {error}")

    def _download(self, original: _Original) -> Iterator[bytes]:
        """Yield a file in pieces that are large enough to be cheap to hash and to write."""
        chunks, size = [], 0
        for chunk in read_bytes(original.file.pin(), 0, original.file.size):
            if self._is_stopped:
                raise _Stopped
            chunks.append(chunk)
            if (size := size + len(chunk)) >= _WRITE_BYTES:
                yield b"".join(chunks)
                chunks, size = [], 0
        yield b"".join(chunks)


def _start_thread(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="shardmill-cache", daemon=True).start()


def _digest(text: str) -> str:
    return xxhash.xxh3_128_hexdigest(os.fsencode(text))
