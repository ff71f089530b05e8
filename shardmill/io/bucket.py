"""Folders and streams in an object store, through fsspec. Its client does the retrying."""

import contextlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, BinaryIO

from shardmill.errors import ShardmillError
from shardmill.io.folder import Folder, Stat, parent_and_name
from shardmill.shards.stream import Stream


class BucketFolder(Folder):
    """An object appears only when its upload completes, so nothing here needs a rename."""

    def listing(self) -> tuple[dict[str, Stat], list[str]]:
        try:
            with self._client() as store:
                entries = store.ls(self.location, detail=True)
                prefix = store._strip_protocol(self.location) + "/"
        except FileNotFoundError:
            return {}, []
        inside = [(e["name"][len(prefix) :].rstrip("/"), e) for e in entries]
        files = {name: _stat(entry) for name, entry in inside if name and entry["type"] == "file"}
        return files, sorted(name for name, entry in inside if name and name not in files)

    def stat(self, name: str) -> Stat | None:
        try:
            with self._client(name) as store:
                entry = store.info(self.path(name))
        except FileNotFoundError:
            return None
        return _stat(entry) if entry["type"] == "file" else None

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        if start == stop:  # an empty range would be taken for the whole object
            return b""
        with self._client(name) as store:
            return store.cat_file(self.path(name), start=start or None, end=stop)

    @contextlib.contextmanager
    def create(self, name: str, drafts: Folder | None = None) -> Iterator[BinaryIO]:
        with self._client(name) as store:
            file = store.open(self.path(name), "wb", block_size=32 << 20)
            try:
                yield file
            except BaseException:
                # Closing, as `with` and the garbage collector do, would publish what it has so far.
                file.closed = True
                with contextlib.suppress(Exception):
                    file.discard()
                raise
            file.close()

    def create_scratch(self, name: str) -> AbstractContextManager[BinaryIO]:
        return self.create(name)

    def create_exclusively(self, name: str, data: bytes) -> None:
        with self._client(name) as store:
            store.pipe_file(self.path(name), data, mode="create")

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            with contextlib.suppress(FileNotFoundError), self._client(name) as store:
                store.rm_file(self.path(name))

    def remove_tree(self) -> None:
        with contextlib.suppress(FileNotFoundError), self._client() as store:
            store.rm(self.location, recursive=True)

    def remove_if_empty(self) -> None:
        """A prefix goes with its last object."""

    @contextlib.contextmanager
    def _client(self, name: str = "") -> Iterator[Any]:
        import fsspec

        protocol = self.location.partition("://")[0]
        if protocol in ("http", "https", "hf"):
            raise ShardmillError(f"{self.location}: shards must be on a disk or in s3://")
        # Cloudflare's R2 refuses an upload whose parts differ in size.
        options = {"fixed_upload_size": True} if protocol in ("s3", "s3a") else {}
        try:
            store = fsspec.filesystem(protocol, use_listings_cache=False, **options)
        except (ImportError, ValueError) as error:
            advice = "pip install 'shardmill[s3]'" if protocol == "s3" else str(error)
            raise ShardmillError(f"{self.location} needs a driver: {advice}") from None
        try:
            yield store
        except OSError as error:
            error.strerror = error.strerror or str(error)
            error.filename = error.filename or self.path(name)
            raise
        except Exception as error:
            if not type(error).__module__.startswith(("botocore", "aiobotocore", "aiohttp")):
                raise
            raise ShardmillError(f"{self.path(name)}: {error}") from None


class BucketStream(Stream):
    """Its extents name objects, and every read is a request."""

    def _fill(self, buffer: memoryview, number: int, offset: int) -> None:
        extent = self.extents[number]
        folder, name = parent_and_name(extent.path)
        data = folder.read(name, extent.offset + offset, extent.offset + offset + len(buffer))
        if len(data) != len(buffer):
            raise ShardmillError(f"{extent.path} is shorter than it should be: it was cut off")
        buffer[:] = data


def _stat(entry: dict[str, Any]) -> Stat:
    version = entry.get("ETag") or entry.get("etag") or entry.get("mtime") or ""
    return Stat(entry["size"], str(version).strip('"'))
