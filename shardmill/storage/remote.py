"""A folder in an object store, on the web or on the Hub, to be read at random.

A file is pinned to the version that was first seen of it, so no two reads mix versions.
"""

import errno
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self, TypeVar
from urllib.parse import quote, unquote

from shardmill.errors import ShardmillError, safe_location
from shardmill.storage import hub
from shardmill.storage.files import InputFile
from shardmill.storage.folder import Folder, Stat, folder_at, is_remote, parent_and_name
from shardmill.storage.inputs import download, is_seekable, store_of
from shardmill.storage.pool import side_by_side
from shardmill.urls import is_web_url, without_secrets

T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True)
class RemoteFolder(Folder):
    """Only for reading. `location` is safe to show and to store, and `url` is what is asked for."""

    url: str = field(compare=False, repr=False)
    # By path, and shared with the subfolders.
    _pinned: dict[str, InputFile] = field(default_factory=dict, compare=False, repr=False)
    _seekable: list[bool] = field(default_factory=list, compare=False, repr=False)

    def __truediv__(self, name: str) -> Self:
        return replace(self, location=self.path(name), url=self.address(name))

    @property
    def can_list(self) -> bool:
        return not is_web_url(self.location)  # only some servers have index pages

    def address(self, name: str = "") -> str:
        if not name or not is_web_url(self.url):
            return f"{self.url}/{name}" if name else self.url
        base, mark, query = self.url.partition("?")
        return f"{base}/{quote(name, safe='/*[]')}{mark}{query}"

    def file(self, name: str, size: int, xxh3: str | None = None) -> "RemoteFile":
        return RemoteFile(self, name, size, xxh3)

    def each(self, function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
        return side_by_side(function, items)

    def listing(self) -> tuple[dict[str, Stat], list[str]]:
        return self._listing

    def stat(self, name: str) -> Stat | None:
        """None also where access is denied, which is how stores hide that a file is absent."""
        return _stat(file) if (file := self.pin(name)) else None

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        if (file := self.pin(name)) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.path(name))
        if start:
            self._require_ranges(file)
        return b"".join(download(file, start, file.size or None if stop is None else stop))

    def pin(self, name: str) -> InputFile | None:
        path = self.path(name)
        if path not in self._pinned:
            address = self.address(name)
            if found := store_of(address).describe(address, first_contact=not self._pinned):
                self._keep(name, found)
        return self._pinned.get(path)

    def _keep(self, name: str, found: InputFile) -> InputFile:
        file = InputFile(self.path(name), found.size, found.version, found.address)
        return self._pinned.setdefault(file.path, file)

    @cached_property
    def _listing(self) -> tuple[dict[str, Stat], list[str]]:
        store = hub if self.url.startswith("hf:") else store_of(self.url)
        files, subfolders = store.list_folder(self.url)
        return {name: _stat(self._keep(name, file)) for name, file in files.items()}, subfolders

    def _require_ranges(self, file: InputFile) -> None:
        """Or every read would download all that stands before it."""
        if not self._seekable:
            self._seekable.append(is_seekable(file))
        if not self._seekable[0]:
            raise ShardmillError(
                f"the server of {file.path} ignores range requests, as `python -m http.server` "
                "does. Use one that serves them, such as nginx, or copy the shards to a disk"
            )


@dataclass(frozen=True)
class RemoteFile:
    """A file that should have this size and checksum. Nothing is asked until it is read."""

    folder: RemoteFolder
    name: str
    size: int
    xxh3: str | None  # if a manifest has it

    def __str__(self) -> str:
        return self.folder.path(self.name)

    def pin(self) -> InputFile:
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


def folders_to_read(location: str | os.PathLike[str]) -> tuple[Folder, Folder, str]:
    """A location as a folder, and as its parent and a name there. A root has no name."""
    given = safe_location(os.fspath(location))
    if not is_remote(given) and (os.path.exists(given) or not given.startswith("hf:")):
        return folder_at(given), *parent_and_name(given)
    url = hub.pinned(given.rstrip("/")) if given.startswith("hf:") else given
    base, *query = url.partition("#")[0].split("?", 1) if is_web_url(url) else [url]
    base, shown = base.rstrip("/"), without_secrets(given).rstrip("/")
    if re.fullmatch(r"hf://datasets/[^@]+@[^/]+|\w+://[^/]*", base):
        root = RemoteFolder(shown, "?".join([base, *query]))
        return root, root, ""
    above, name = base.rsplit("/", 1)
    parent = RemoteFolder(shown.rsplit("/", 1)[0], "?".join([above, *query]))
    name = unquote(name) if is_web_url(url) else name
    return parent / name, parent, name


def _stat(file: InputFile) -> Stat:
    return Stat(file.size, file.version.strip('"'))
