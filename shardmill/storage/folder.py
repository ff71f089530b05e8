"""`Folder`, which reads and writes files by name in any store, and the ways to get one.

A folder has a *location*, which is safe to show and to store, and an *address*, which is the same
path or URL with its password or signed query.
"""

import errno
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from typing import BinaryIO, NamedTuple, Self, TypeVar
from urllib.parse import unquote

from shardmill.checks import safe_location
from shardmill.errors import ShardmillError
from shardmill.storage.files import InputFile
from shardmill.storage.stores.base import Denied, RemoteStore, Store, read_only_error
from shardmill.storage.stores.disk import DISK
from shardmill.storage.threads import map_in_threads
from shardmill.urls import is_url, is_web_url, without_secrets

T = TypeVar("T")
U = TypeVar("U")


class Stat(NamedTuple):
    size: int
    version: str  # changes when the file does: a modification time or an ETag


@dataclass
class _Snapshot:
    """What a remote folder and its subfolders have learned from their store so far."""

    files: dict[str, InputFile] = field(default_factory=dict)  # by path
    listings: dict[str, tuple[dict[str, Stat], list[str]]] = field(default_factory=dict)
    serves_ranges: bool = False


@dataclass(frozen=True)
class Folder:
    """A folder in any store. Two folders are equal if their `location` is.

    A remote folder from `folders_to_read` *pins* each file: it keeps reading the version that it
    first saw, so that no two reads mix versions. Any other folder shows what is there now.
    """

    location: str
    store: Store = field(default=DISK, compare=False, repr=False)
    _url: str = field(default="", compare=False, repr=False)  # a remote folder's address
    _snapshot: _Snapshot | None = field(default=None, compare=False, repr=False)

    def __truediv__(self, name: str) -> Self:
        return replace(self, location=self.path(name), _url=self._url and self.address(name))

    def path(self, name: str) -> str:
        """Return a file's location, which has no secrets."""
        return os.path.join(self.location, name)

    def address(self, name: str = "") -> str:
        """Return the address of a file, or of the folder itself. It may hold a password."""
        own = self._url or self.location
        return self.store.join(own, name) if name else own

    @property
    def can_list(self) -> bool:
        return self.store.can_list

    def unpinned(self) -> Self:
        """Return the same folder, with none of its files pinned yet."""
        return self if self._snapshot is None else replace(self, _snapshot=_Snapshot())

    def file(self, name: str, size: int) -> "str | RemoteFile":
        """Return a file for random reads: its path if it is local, or else a `RemoteFile`."""
        return self.path(name) if self._snapshot is None else RemoteFile(self, name, size)

    def each(self, function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
        """Map a function that reads from this folder, in threads if the folder is remote."""
        return map(function, items) if self._snapshot is None else map_in_threads(function, items)

    def listing(self) -> tuple[dict[str, Stat], list[str]]:
        """Return the files and the subfolders. A folder that does not exist has neither."""
        listings = self._snapshot.listings if self._snapshot else {}
        if self.location not in listings:
            files, subfolders = self.store.list_folder(self.address())
            stats = {name: _stat(self._remember(name, file)) for name, file in files.items()}
            listings[self.location] = stats, subfolders
        return listings[self.location]

    def stat(self, name: str) -> Stat | None:
        """Return a file's size and version, or None if there is no such file."""
        return _stat(file) if (file := self.pin(name)) else None

    def pin(self, name: str) -> InputFile | None:
        """Return the version of a file that this folder reads, or None if there is no such file."""
        if self._snapshot is None:
            return self.store.describe(self.address(name))
        if self.path(name) not in self._snapshot.files:
            with suppress(Denied):
                if found := self.store.describe(self.address(name)):
                    self._remember(name, found)
        return self._snapshot.files.get(self.path(name))

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        if self._snapshot is None:
            return b"" if start == stop else self.store.read(self.address(name), start, stop)
        if (file := self.pin(name)) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.path(name))
        if start and not self._snapshot.serves_ranges:
            if not self.store.serves_ranges(file):  # each read would start at byte 0
                raise ShardmillError(
                    f"the server of {file.path} ignores range requests, as `python -m http.server` "
                    "does. Use one that serves them, such as nginx, or copy the shards to a disk"
                )
            self._snapshot.serves_ranges = True
        if stop is None and file.size:
            stop = file.size
        return b"".join(self.store.stream(file, start, stop))

    def read_if_present(self, name: str) -> bytes | None:
        try:
            return self.read(name)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def create(self, name: str, drafts: "Folder | None" = None) -> AbstractContextManager[BinaryIO]:
        """Open a file that gets its name only once it is complete and durable."""
        return self.store.create(self.address(name), drafts.address() if drafts else None)

    def create_scratch(self, name: str) -> AbstractContextManager[BinaryIO]:
        """Open a file that a crash may leave partial, so its reader must check it."""
        return self.store.create_scratch(self.address(name))

    def create_exclusively(self, name: str, data: bytes) -> None:
        """Write a new file, or raise FileExistsError."""
        self.store.create_exclusively(self.address(name), data)

    def write(self, name: str, data: bytes, drafts: "Folder | None" = None) -> None:
        with self.create(name, drafts) as file:
            file.write(data)

    def move(self, name: str, target: "Folder") -> None:
        """Move a file to the same name in `target`, atomically replacing any file there."""
        self.store.move(self.address(name), target.address(name))

    def remove(self, names: Iterable[str]) -> None:
        """Remove these files. Those that do not exist are ignored."""
        for name in names:
            self.store.remove(self.address(name))

    def remove_tree(self) -> None:
        self.store.remove_tree(self.address())

    def remove_if_empty(self) -> None:
        self.store.remove_if_empty(self.address())

    def _remember(self, name: str, found: InputFile) -> InputFile:
        """Pin a file to this version unless it is pinned already, and return the pinned one."""
        if self._snapshot is None:
            return found
        file = InputFile(self.path(name), found.size, found.version, found.address)
        return self._snapshot.files.setdefault(file.path, file)


@dataclass(frozen=True)
class RemoteFile:
    """A remote file that should have this size. No request is made until it is read."""

    folder: Folder
    name: str
    size: int

    def __str__(self) -> str:
        return self.folder.path(self.name)

    def pin(self) -> InputFile:
        """Return the version that is read, after checking that it exists and has the right size."""
        if (file := self.folder.pin(self.name)) is None:
            raise ShardmillError(f"{self} is missing, or access to it is denied. Copy it again")
        if file.size != self.size:
            raise ShardmillError(
                f"{self} has {file.size:,} bytes and should have {self.size:,}: it was cut off, "
                "or changed while in use. Copy or make it again"
            )
        return file

    def read(self, start: int, stop: int) -> bytes:
        self.pin()
        return self.folder.read(self.name, start, stop)


def is_remote(location: str) -> bool:
    return is_url(location) and not location.startswith("file:")


def store_of(address: str) -> Store:
    return remote_store(address) if is_remote(address) else DISK


def remote_store(url: str, is_output: bool = False) -> RemoteStore:
    """Choose a URL's store by its scheme. Each is imported here, so local work starts sooner."""
    if url.startswith("hf:"):
        from shardmill.storage.stores.hub import HubStore

        return HubStore()
    if is_web_url(url):
        from shardmill.storage.stores.http import HttpStore

        return HttpStore()
    if url.startswith(("s3://", "s3a://")):
        from shardmill.storage.stores.s3 import S3Store

        return S3Store(is_output)
    from shardmill.storage.stores.object_store import ObjectStore

    return ObjectStore(is_output)


def folder_at(location: str | os.PathLike[str]) -> Folder:
    """Return the folder at a location, to write to. The web and the Hub are refused."""
    given = safe_location(os.fspath(location))
    if not is_remote(given):
        return Folder(os.path.abspath(os.path.expanduser(given.removeprefix("file://"))))
    url, store = given.rstrip("/"), remote_store(given, is_output=True)
    if not store.can_write:
        raise read_only_error(url)
    return Folder(without_secrets(url), store, url)


def parent_and_name(location: str | os.PathLike[str]) -> tuple[Folder, str]:
    """Split a location to write to into its folder and its name there."""
    folder = folder_at(location)
    parent, name = os.path.split(folder.address())
    if is_remote(folder.location) and not is_remote(parent):  # a bucket has no parent
        return folder, ""
    return folder_at(parent), name


def folders_to_read(location: str | os.PathLike[str]) -> tuple[Folder, Folder, str]:
    """Return (folder, parent, name) for a location that may be a folder or a file in `parent`.

    A bucket, a host or a Hub repository is its own parent, and its name is "".
    """
    given = safe_location(os.fspath(location))
    if not is_remote(given) and (os.path.exists(given) or not given.startswith("hf:")):
        parent, name = parent_and_name(given)
        return folder_at(given), parent, name

    store = remote_store(given)
    url = store.pinned(given)
    base, query = url, ""
    if is_web_url(url):  # elsewhere, ? and # may be part of a name
        base, mark, parameters = url.partition("#")[0].partition("?")
        query = mark + parameters
    base = base.rstrip("/")
    public = without_secrets(given).rstrip("/")
    if re.fullmatch(r"hf://datasets/[^@]+@[^/]+|\w+://[^/]*", base):
        root = Folder(public, store, base + query, _Snapshot())
        return root, root, ""
    above, name = base.rsplit("/", 1)
    parent = Folder(public.rsplit("/", 1)[0], store, above + query, _Snapshot())
    if is_web_url(url):
        name = unquote(name)
    return parent / name, parent, name


def shown(location: str) -> str:
    """Return a location for a message: relative, if it lies below the working directory."""
    return location.removeprefix(os.path.join(os.getcwd(), ""))


def _stat(file: InputFile) -> Stat:
    return Stat(file.size, file.version.strip('"'))
