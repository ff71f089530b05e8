"""A folder, on a disk or in an object store, behind the few operations that both offer."""

import contextlib
import os
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self, TypeVar

from shardmill.errors import ShardmillError, safe_location
from shardmill.storage import object_store
from shardmill.storage.atomic import atomic_file, sync_folder
from shardmill.urls import is_url

T = TypeVar("T")
U = TypeVar("U")


class Stat(NamedTuple):
    size: int
    version: str  # whatever shows a change: a modification time or an ETag


@dataclass(frozen=True)
class Folder:
    """Files by name in a folder on a disk. `folder_at` gives a BucketFolder for a URL."""

    location: str

    def __truediv__(self, name: str) -> Self:
        return type(self)(self.path(name))

    def path(self, name: str) -> str:
        return os.path.join(self.location, name)

    @property
    def can_list(self) -> bool:
        return True

    def address(self, name: str = "") -> str:
        """What opens it again. Unlike `path`, it may hold a password."""
        return self.path(name) if name else self.location

    def file(self, name: str, size: int, xxh3: str | None = None) -> Any:
        """What an `Extent` reads: here, a path."""
        return self.path(name)

    def each(self, function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
        """`map`, for a function that reads from this folder."""
        return map(function, items)

    def read_if_present(self, name: str) -> bytes | None:
        try:
            return self.read(name)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def write(self, name: str, data: bytes, drafts: "Folder | None" = None) -> None:
        with self.create(name, drafts) as file:
            file.write(data)

    def listing(self) -> tuple[dict[str, Stat], list[str]]:
        """The files and the subfolders. A folder that does not exist has neither."""
        try:
            entries = list(os.scandir(self.location))
        except (FileNotFoundError, NotADirectoryError):
            return {}, []
        files = {entry.name: found for entry in entries if (found := self.stat(entry.name))}
        return files, sorted(entry.name for entry in entries if entry.is_dir())

    def stat(self, name: str) -> Stat | None:
        """None unless `name` is a file."""
        try:
            status = os.stat(self.path(name))
        except (FileNotFoundError, NotADirectoryError):
            return None
        is_file = stat.S_ISREG(status.st_mode)
        return Stat(status.st_size, str(status.st_mtime_ns)) if is_file else None

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        with open(self.path(name), "rb") as file:
            file.seek(start)
            return file.read(-1 if stop is None else stop - start)

    def create(self, name: str, drafts: "Folder | None" = None) -> AbstractContextManager[BinaryIO]:
        """A file that gets its name only once it is complete and durable."""
        return atomic_file(self._with_parents(name), Path(drafts.location) if drafts else None)

    @contextlib.contextmanager
    def create_scratch(self, name: str) -> Iterator[BinaryIO]:
        """A file that may be left partial, for a reader who checks it."""
        try:
            with self._with_parents(name).open("wb") as file:
                yield file
        except OSError as error:
            error.filename = error.filename or self.path(name)
            raise

    def create_exclusively(self, name: str, data: bytes) -> None:
        """Raises FileExistsError if there is such a file."""
        with self._with_parents(name).open("xb") as file:
            file.write(data)

    def move(self, name: str, target: "Folder") -> None:
        """Move a file to the same name in `target`, where it replaces any other at one stroke."""
        path = target._with_parents(name)
        os.replace(self.path(name), path)
        sync_folder(path.parent)

    def remove(self, names: Iterable[str]) -> None:
        """Remove those that exist."""
        for name in names:
            Path(self.path(name)).unlink(missing_ok=True)

    def remove_tree(self) -> None:
        shutil.rmtree(self.location, ignore_errors=True)

    def remove_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self.location)

    def _with_parents(self, name: str) -> Path:
        path = Path(self.path(name))
        path.parent.mkdir(parents=True, exist_ok=True)
        return path


class BucketFolder(Folder):
    """A prefix in an object store. An object appears only once it is complete, with no rename."""

    def listing(self) -> tuple[dict[str, Stat], list[str]]:
        with self._connect() as connection:
            files, subfolders = object_store.entries_of(*connection)
        return {name: _stat(entry) for name, entry in files.items()}, subfolders

    def stat(self, name: str) -> Stat | None:
        try:
            with self._connect(name) as (store, path):
                entry = store.info(path)
        except FileNotFoundError:
            return None
        return _stat(entry) if entry["type"] == "file" else None

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        if start == stop:  # an empty range would be taken for the whole object
            return b""
        with self._connect(name) as (store, path):
            return store.cat_file(path, start=start or None, end=stop)

    @contextlib.contextmanager
    def create(self, name: str, drafts: Folder | None = None) -> Iterator[BinaryIO]:
        with self._connect(name) as (store, path):
            file = store.open(path, "wb", block_size=32 << 20)
            try:
                yield file
            except BaseException:
                # Closing, as `with` and the garbage collector do, would publish what it has so far.
                file.closed = True
                with contextlib.suppress(Exception):
                    file.discard()
                raise
            file.close()

    create_scratch = create

    def create_exclusively(self, name: str, data: bytes) -> None:
        with self._connect(name) as (store, path):
            store.pipe_file(path, data, mode="create")

    def move(self, name: str, target: Folder) -> None:
        """The store copies the object itself. A kill may leave it in both places."""
        with self._connect(name) as (store, path):
            store.cp_file(path, store._strip_protocol(target.path(name)))
        self.remove([name])

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            with contextlib.suppress(FileNotFoundError), self._connect(name) as (store, path):
                store.rm_file(path)

    def remove_tree(self) -> None:
        with contextlib.suppress(FileNotFoundError), self._connect() as (store, path):
            store.rm(path, recursive=True)

    def remove_if_empty(self) -> None:
        """A prefix goes with its last object."""

    def _connect(self, name: str = "") -> AbstractContextManager[tuple[Any, str]]:
        if self.location.startswith(("http://", "https://", "hf://")):
            raise ShardmillError(f"{self.location}: shards are written to a disk or to s3://")
        return object_store.connect(self.path(name) if name else self.location)


def _stat(info: dict[str, Any]) -> Stat:
    return Stat(info["size"], object_store.version_of(info).strip('"'))


def is_remote(location: str) -> bool:
    return is_url(location) and not location.startswith("file:")


def folder_at(location: str | os.PathLike[str]) -> Folder:
    location = safe_location(os.fspath(location))
    if is_remote(location):
        return BucketFolder(location.rstrip("/"))
    return Folder(os.path.abspath(os.path.expanduser(location.removeprefix("file://"))))


def parent_and_name(location: str | os.PathLike[str]) -> tuple[Folder, str]:
    folder = folder_at(location)
    parent, name = os.path.split(folder.location)
    if is_remote(folder.location) and not is_remote(parent):  # a bucket has no parent
        return folder, ""
    return type(folder)(parent), name


def shown(location: str) -> str:
    """A location for messages: relative, if it lies below the working directory."""
    return location.removeprefix(os.path.join(os.getcwd(), ""))
