"""A folder in any store, and the way from a location to its folder."""

import errno
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO, NamedTuple, Self, TypeVar
from urllib.parse import unquote

from shardmill.checks import safe_location
from shardmill.errors import ShardmillError
from shardmill.storage.files import InputFile
from shardmill.storage.remote import RemoteFile
from shardmill.storage.stores.base import Denied, RemoteStore, Store, read_only_error
from shardmill.storage.stores.disk import DISK
from shardmill.storage.stores.http import HttpStore
from shardmill.storage.stores.hub import HubStore
from shardmill.storage.stores.object_store import ObjectStore
from shardmill.storage.threads import map_in_threads
from shardmill.urls import is_url, is_web_url, without_secrets

T = TypeVar("T")
U = TypeVar("U")


class Stat(NamedTuple):
    size: int
    version: str  # whatever shows a change: a modification time or an ETag


@dataclass
class _Seen:
    """What a folder and its subfolders have seen of their store."""

    files: dict[str, InputFile] = field(default_factory=dict)  # by path
    listings: dict[str, tuple[dict[str, Stat], list[str]]] = field(default_factory=dict)
    serves_ranges: bool = False


@dataclass(frozen=True)
class Folder:
    """Files by name. `location` is safe to show and to store, and is all that is compared.

    A remote folder from `folders_to_read` pins each file to the version that it first sees, so
    that no two reads mix versions. Any other folder shows what is there at the moment.
    """

    location: str
    store: Store = field(default=DISK, compare=False, repr=False)
    _url: str = field(default="", compare=False, repr=False)
    _seen: _Seen | None = field(default=None, compare=False, repr=False)

    def __truediv__(self, name: str) -> Self:
        return replace(self, location=self.path(name), _url=self._url and self.address(name))

    def path(self, name: str) -> str:
        return os.path.join(self.location, name)

    def address(self, name: str = "") -> str:
        """Return what opens it again. Unlike `path`, it may hold a password."""
        own = self._url or self.location
        return self.store.join(own, name) if name else own

    @property
    def can_list(self) -> bool:
        return self.store.can_list

    def file(self, name: str, size: int) -> Any:
        """Return what an `Extent` reads: a path, or a RemoteFile."""
        return self.path(name) if self._seen is None else RemoteFile(self, name, size)

    def each(self, function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
        """Like `map`, for a function that reads from this folder."""
        return map(function, items) if self._seen is None else map_in_threads(function, items)

    def listing(self) -> tuple[dict[str, Stat], list[str]]:
        """Return the files and the subfolders. A folder that does not exist has neither."""
        listings = self._seen.listings if self._seen else {}
        if self.location not in listings:
            files, subfolders = self.store.list_folder(self.address())
            stats = {name: _stat(self._keep(name, file)) for name, file in files.items()}
            listings[self.location] = stats, subfolders
        return listings[self.location]

    def stat(self, name: str) -> Stat | None:
        """Return None unless `name` is a file."""
        return _stat(file) if (file := self.pin(name)) else None

    def pin(self, name: str) -> InputFile | None:
        """Return the version of a file that this folder reads, or None if there is no such file."""
        if self._seen is None:
            return self.store.describe(self.address(name))
        if self.path(name) not in self._seen.files:
            with suppress(Denied):
                if found := self.store.describe(self.address(name)):
                    self._keep(name, found)
        return self._seen.files.get(self.path(name))

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        if self._seen is None:
            return b"" if start == stop else self.store.read(self.address(name), start, stop)
        if (file := self.pin(name)) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.path(name))
        if start and not self._seen.serves_ranges:
            _require_ranges(self.store, file)
            self._seen.serves_ranges = True
        return b"".join(self.store.stream(file, start, file.size or None if stop is None else stop))

    def read_if_present(self, name: str) -> bytes | None:
        try:
            return self.read(name)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def create(self, name: str, drafts: "Folder | None" = None) -> AbstractContextManager[BinaryIO]:
        """Open a file that gets its name only once it is complete and durable."""
        return self.store.create(self.address(name), drafts.address() if drafts else None)

    def create_scratch(self, name: str) -> AbstractContextManager[BinaryIO]:
        return self.store.create_scratch(self.address(name))

    def create_exclusively(self, name: str, data: bytes) -> None:
        self.store.create_exclusively(self.address(name), data)

    def write(self, name: str, data: bytes, drafts: "Folder | None" = None) -> None:
        with self.create(name, drafts) as file:
            file.write(data)

    def move(self, name: str, target: "Folder") -> None:
        """Move a file to the same name in `target`, where it replaces any other at one stroke."""
        self.store.move(self.address(name), target.address(name))

    def remove(self, names: Iterable[str]) -> None:
        """Remove those that exist."""
        for name in names:
            self.store.remove(self.address(name))

    def remove_tree(self) -> None:
        self.store.remove_tree(self.address())

    def remove_if_empty(self) -> None:
        self.store.remove_if_empty(self.address())

    def _keep(self, name: str, found: InputFile) -> InputFile:
        if self._seen is None:
            return found
        file = InputFile(self.path(name), found.size, found.version, found.address)
        return self._seen.files.setdefault(file.path, file)


def is_remote(location: str) -> bool:
    return is_url(location) and not location.startswith("file:")


def store_of(address: str) -> Store:
    return remote_store(address) if is_remote(address) else DISK


def remote_store(url: str, is_output: bool = False) -> RemoteStore:
    if url.startswith("hf:"):
        return HubStore()
    if is_web_url(url):
        return HttpStore()
    if url.startswith(("s3://", "s3a://")):
        from shardmill.storage.stores.s3 import S3Store

        return S3Store(is_output)
    return ObjectStore(is_output)


def folder_at(location: str | os.PathLike[str]) -> Folder:
    """Return a folder to write to."""
    given = safe_location(os.fspath(location))
    if not is_remote(given):
        return Folder(os.path.abspath(os.path.expanduser(given.removeprefix("file://"))))
    url, store = given.rstrip("/"), remote_store(given, is_output=True)
    if isinstance(store, HttpStore):
        raise read_only_error(url)
    return Folder(without_secrets(url), store, url)


def parent_and_name(location: str | os.PathLike[str]) -> tuple[Folder, str]:
    folder = folder_at(location)
    parent, name = os.path.split(folder.address())
    if is_remote(folder.location) and not is_remote(parent):  # a bucket has no parent
        return folder, ""
    return folder_at(parent), name


def folders_to_read(location: str | os.PathLike[str]) -> tuple[Folder, Folder, str]:
    """Return a location as a folder, and as its parent and a name there. A root has no name."""
    given = safe_location(os.fspath(location))
    if not is_remote(given) and (os.path.exists(given) or not given.startswith("hf:")):
        return folder_at(given), *parent_and_name(given)
    store = remote_store(given)
    url = store.pinned(given.rstrip("/")) if isinstance(store, HubStore) else given
    base, *query = url.partition("#")[0].split("?", 1) if is_web_url(url) else [url]
    base, shown = base.rstrip("/"), without_secrets(given).rstrip("/")
    if re.fullmatch(r"hf://datasets/[^@]+@[^/]+|\w+://[^/]*", base):
        root = Folder(shown, store, "?".join([base, *query]), _Seen())
        return root, root, ""
    above, name = base.rsplit("/", 1)
    parent = Folder(shown.rsplit("/", 1)[0], store, "?".join([above, *query]), _Seen())
    name = unquote(name) if is_web_url(url) else name
    return parent / name, parent, name


def shown(location: str) -> str:
    """A location for messages: relative, if it lies below the working directory."""
    return location.removeprefix(os.path.join(os.getcwd(), ""))


def _stat(file: InputFile) -> Stat:
    return Stat(file.size, file.version.strip('"'))


def _require_ranges(store: Store, file: InputFile) -> None:
    """Refuse a server from which every read would download all that stands before it."""
    if not store.serves_ranges(file):
        raise ShardmillError(
            f"the server of {file.path} ignores range requests, as `python -m http.server` "
            "does. Use one that serves them, such as nginx, or copy the shards to a disk"
        )
