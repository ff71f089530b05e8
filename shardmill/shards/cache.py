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

import xxhash

from shardmill.console import say_once
from shardmill.errors import ShardmillError, as_bytes, as_path
from shardmill.shards.stream import Extent, Stream
from shardmill.storage.cache_folder import CacheFolder, Claimed, NoRoom, one_at_a_time
from shardmill.storage.inputs import download
from shardmill.storage.remote import RemoteFile

_SECONDS_BETWEEN_LOOKS = 0.5  # at a file that another process is fetching


class ShardCache:
    """Fills in a thread, from when it is given a stream until it is dropped."""

    def __init__(self, folder: str | os.PathLike[str], size: int | str | None = None) -> None:
        root = Path(os.path.abspath(os.path.expanduser(as_path("cache_dir", folder))))
        self._folder = CacheFolder(root, None if size is None else as_bytes("cache_size", size))
        self._wanted: dict[Path, RemoteFile] = {}
        self._held: dict[Path, int] = {}  # the groups in use, and the descriptors that say so
        self._filler: _Filler | None = None
        weakref.finalize(self, _close_all, self._held).atexit = False

    def __reduce__(self) -> tuple[type, tuple]:
        return ShardCache, (self._folder.root, self._folder.size)

    def stream(self, dataset: Stream, stream: Stream) -> Stream:
        """The same items, from a copy wherever there is one. `dataset` is its split's tokens."""
        group, extents = self._group(dataset), []
        for extent in stream.extents:
            assert isinstance(extent.path, RemoteFile)
            path = group / _content_key(extent.path)
            self._wanted[path] = extent.path
            extents.append(extent._replace(path=_CachedFile(self, extent.path, path)))
        self._fill()
        return Stream(extents, stream.dtype)

    def index(self, dataset: Stream, key: object, scan: Callable[[], Stream]) -> Stream:
        """What `scan` gives, which one process works out for all, and for later runs."""
        path = self._group(dataset) / f"{_digest(repr(key))}.starts"
        with one_at_a_time(path.with_suffix(".lock")):
            if not path.exists():
                found = scan()
                chunks = (starts.data for _, starts in found.chunks())
                try:
                    self._folder.add(path, 8 * len(found), chunks, is_dear=True)
                except (NoRoom, OSError):
                    return found
        return Stream([Extent(path, 0, path.stat().st_size // 8)], "<i8")

    def check(self) -> None:
        """Raise the damage that the thread has found. After a fork, start another."""
        assert self._filler is not None
        if self._filler.damaged:
            raise ShardmillError(
                f"{self._filler.damaged} is damaged: its checksum is not the manifest's. "
                "Copy or make it again"
            )
        if self._filler.pid != os.getpid():
            self._fill()

    def _fill(self) -> None:
        if self._filler is None or self._filler.pid != os.getpid():
            self._filler = _Filler(self._folder)
            weakref.finalize(self, self._filler.stop).atexit = False
        self._filler.want(dict(self._wanted))

    def _group(self, dataset: Stream) -> Path:
        files = (extent.path for extent in dataset.extents)
        keys = [_content_key(file) for file in files if isinstance(file, RemoteFile)]
        if (group := self._folder.group(_digest("".join(keys)))) not in self._held:
            self._held[group] = self._folder.hold(group)
        return group


@dataclass(frozen=True)
class _CachedFile:
    cache: ShardCache
    remote: RemoteFile
    path: Path

    def __str__(self) -> str:
        return str(self.remote)

    def read(self, start: int, stop: int) -> bytes:
        self.cache.check()
        # Opened for each read, so that a copy may come and go at any moment.
        with contextlib.suppress(OSError), self.path.open("rb", buffering=0) as file:
            if len(data := os.pread(file.fileno(), stop - start, start)) == stop - start:
                return data
        return self.remote.read(start, stop)


class _Abandoned(Exception):
    pass


class _Filler:
    """Fetches one file at a time, the smallest first. Each rank takes one that no other has."""

    def __init__(self, folder: CacheFolder) -> None:
        self.pid, self._folder = os.getpid(), folder
        self.damaged: RemoteFile | None = None
        self._wanted: dict[Path, RemoteFile] = {}
        self._settled: set[Path] = set()
        self._wake, self._is_stopped = threading.Event(), False
        threading.Thread(target=self._work, name="shardmill-cache", daemon=True).start()

    def want(self, files: dict[Path, RemoteFile]) -> None:
        self._wanted = files
        self._wake.set()

    def stop(self) -> None:
        self._is_stopped = True
        self._wake.set()

    def _work(self) -> None:
        while not self._is_stopped:
            wanted = self._wanted
            for path in sorted(wanted.keys() - self._settled, key=lambda p: (wanted[p].size, p)):
                if self._is_stopped or self._wanted is not wanted:
                    break
                with contextlib.suppress(Claimed, _Abandoned):  # its writer may yet be killed
                    self._bring(path, wanted[path])
                    self._settled.add(path)
            self._wake.wait(_SECONDS_BETWEEN_LOOKS if wanted.keys() - self._settled else None)
            self._wake.clear()

    def _bring(self, path: Path, file: RemoteFile) -> None:
        root = self._folder.root
        try:
            if not path.exists():
                self._folder.add(path, file.size, self._checked(file))
        except NoRoom:
            say_once(f"the cache in {root} is full: the other shards are read from afar")
        except OSError as error:
            say_once(f"warning: the cache in {root} cannot be filled ({error.strerror})")
        except ShardmillError as error:  # if it lasts, the rows' own reads will fail too
            say_once(f"warning: a shard was not cached. {error}")

    def _checked(self, file: RemoteFile) -> Iterator[bytes]:
        hasher = xxhash.xxh3_64()
        for chunk in download(file.pin(), 0, file.size):
            if self._is_stopped:
                raise _Abandoned
            hasher.update(chunk)
            yield chunk
        if file.xxh3 not in (None, hasher.hexdigest()):
            self.damaged, self._is_stopped = file, True
            raise _Abandoned


def _content_key(file: RemoteFile) -> str:
    """The same for the same bytes if a manifest lists them, and else for the same version."""
    return _digest(f"{file.size} {file.xxh3 or (str(file), file.pin().version)}")


def _digest(text: str) -> str:
    return xxhash.xxh3_128_hexdigest(os.fsencode(text))


def _close_all(descriptors: dict[Path, int]) -> None:
    for descriptor in descriptors.values():
        os.close(descriptor)
