"""The store for any URL that fsspec has a driver for, such as gs://. s3.py builds on it."""

import contextlib
import errno
import functools
import glob
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, TypeVar, cast

from shardmill.errors import ShardmillError
from shardmill.storage.files import InputFile, changed_error, encoding_error, wrong_length_error
from shardmill.storage.stores.base import Denied, Listing, RemoteStore
from shardmill.storage.stores.retries import TransientError, Unreachable
from shardmill.storage.threads import map_in_threads
from shardmill.urls import without_secrets

T = TypeVar("T")
Info = dict[str, Any]  # what fsspec says of a file
Request = Callable[[Any, str], T]  # takes a file system, and a path within it

_REQUEST_BYTES = 8 << 20
_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified")


class NotFound(ShardmillError):
    """There is no such file, folder or bucket."""


class Exists(ShardmillError):
    """A file that had to be new exists already."""


class ObjectStore(RemoteStore):
    """An object appears only once it is complete, so writing needs no drafts and no rename."""

    def describe(self, address: str) -> InputFile | None:
        with contextlib.suppress(NotFound):
            info = self.call(address, lambda fs, path: fs.info(path), is_lookup=True)
            if info["type"] == "file":
                return self._file(address, info)
        return None

    def list_folder(self, address: str) -> Listing:
        def entries(fs: Any, path: str) -> list[tuple[str, Info]]:
            found = fs.ls(path, detail=True)
            return [(info["name"][len(path) + 1 :].rstrip("/"), info) for info in found]

        try:
            inside = self.call(address, entries, is_lookup=True)
        except NotFound:
            return {}, []
        files = {
            name: self._file(self.join(address, name), info)
            for name, info in inside
            if name and info["type"] == "file"
        }
        return files, sorted(name for name, _ in inside if name and name not in files)

    def find(self, address: str) -> list[InputFile]:
        def below(fs: Any, path: str) -> tuple[str, dict[str, Info]]:
            if glob.has_magic(path):
                return path, fs.glob(path, detail=True)
            info = fs.info(path)
            return path, {path: info} if info["type"] == "file" else fs.find(path, detail=True)

        path, found = self.call(address, below, is_lookup=True)
        return [
            self._file(_prefix(address, path) + name, info)
            for name, info in sorted(found.items())
            if info["type"] == "file" and not name.endswith("/")  # that marks a folder
        ]

    def fetch(self, file: InputFile, start: int, stop: int) -> Iterator[bytes]:
        stop = min(stop, file.size)
        for offset in range(start, stop, _REQUEST_BYTES):
            end = min(offset + _REQUEST_BYTES, stop)
            # Asking for a byte past the end shows whether the file is longer than it is listed.
            asked_end = end + 1 if end == file.size else end
            get = functools.partial(self._get, start=offset, stop=asked_end)
            data, info = self._attempt(file.address, get)
            if (info["size"], self._version(info)) != (file.size, file.version):
                raise changed_error(file)
            if len(data) > end - offset:
                raise wrong_length_error(file.path)
            if len(data) < end - offset:
                raise TransientError("the store sent less than was asked for")
            yield data

    def read(self, address: str, start: int, stop: int | None) -> bytes:
        def whole_range(fs: Any, path: str) -> bytes:
            data, info = self._get(fs, path, start, stop)
            if len(data) != len(range(info["size"])[start:stop]):
                raise TransientError("the store sent another length than was asked for")
            return data

        try:
            return self.call(address, whole_range)
        except NotFound:
            shown = without_secrets(address)
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), shown) from None

    @contextlib.contextmanager
    def create(self, address: str, drafts: str | None) -> Iterator[BinaryIO]:
        """Write a temporary file and then upload it, since drivers cannot retry a part."""
        with tempfile.NamedTemporaryFile(prefix="shardmill-") as file:
            yield cast(BinaryIO, file)
            file.flush()
            self.call(address, lambda fs, path: fs.put_file(file.name, path))

    def create_exclusively(self, address: str, data: bytes) -> None:
        attempts = 0

        def put(fs: Any, path: str) -> None:
            nonlocal attempts
            attempts += 1
            self._put_new(fs, path, data)

        try:
            self.call(address, put)
        except Exists:
            # An earlier attempt may have got through, with only its reply lost.
            if attempts == 1 or self.read(address, 0, None) != data:
                shown = without_secrets(address)
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), shown) from None

    def move(self, address: str, target: str) -> None:
        """Have the store copy the object, and then remove it. A kill may leave both."""
        fs, new_path = self.connect(address, is_copying=True)[0], self.connect(target)[1]
        self.call(address, lambda _, path: fs.cp_file(path, new_path))
        self.remove(address)

    def remove(self, address: str) -> None:
        with contextlib.suppress(NotFound):
            self.call(address, lambda fs, path: fs.rm_file(path))

    def remove_tree(self, address: str) -> None:
        """Remove each file by name. fsspec's own `rm` would take `[` and `*` for a pattern."""
        with contextlib.suppress(NotFound):
            path, names = self.call(address, lambda fs, path: (path, fs.find(path)))
            prefix = _prefix(address, path)
            list(map_in_threads(self.remove, (prefix + name for name in names)))

    def call(self, address: str, request: Request[T], is_lookup: bool = False) -> T:
        """Return what a request to the file system gives, retrying it through an outage."""
        return self.ask(address, lambda: self._attempt(address, request), is_lookup)

    def _attempt(self, address: str, request: Request[T]) -> T:
        fs, path = self.connect(address)
        try:
            fs.invalidate_cache()
            return request(fs, path)
        except (ShardmillError, MemoryError):
            raise
        except Exception as error:  # each driver has exceptions of its own
            raise self._as_our_error(error, without_secrets(address)) from None

    def connect(self, address: str, is_copying: bool = False) -> tuple[Any, str]:
        """Return an address's fsspec file system, and its path there.

        `is_copying` asks for a longer timeout, since a store is silent while it copies an object.
        """
        import fsspec

        try:
            return fsspec.url_to_fs(address)
        except (ImportError, ValueError) as error:
            raise ShardmillError(f"{without_secrets(address)} needs a driver: {error}") from None
        except Exception as error:  # some drivers log in at once
            raise self._as_our_error(error, without_secrets(address)) from None

    def _as_our_error(self, error: Exception, shown: str) -> ShardmillError:
        if isinstance(error, FileNotFoundError):
            return NotFound(f"{shown}: no such file, folder or bucket")
        if isinstance(error, FileExistsError):
            return Exists(f"{shown} exists")
        if isinstance(error, PermissionError):
            return Denied(f"{shown}: access denied ({reason_of(error)}). Check the credentials")
        return Unreachable(reason_of(error))

    def _get(self, fs: Any, path: str, start: int, stop: int | None) -> tuple[bytes, Info]:
        """Return a range, and the size and version of the file that it came from."""
        try:
            data = fs.cat_file(path, start=start or None, end=stop)
        finally:  # ask afterwards, so that a change during the read is noticed
            fs.invalidate_cache(path)
            info = fs.info(path)
            # Google Cloud Storage lists such an object at its stored size, and sends it decoded.
            if info.get("contentEncoding") == "gzip":
                raise encoding_error(without_secrets(fs.unstrip_protocol(path)), "gzip")
        return data, info

    def _put_new(self, fs: Any, path: str, data: bytes) -> None:
        fs.pipe_file(path, data, mode="create")

    def _version(self, info: Info) -> str:
        return next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), "")

    def _file(self, address: str, info: Info) -> InputFile:
        return InputFile(without_secrets(address), info["size"], self._version(info), address)


def reason_of(error: Exception) -> str:
    """Return an error's text as one short line."""
    reason = getattr(error, "strerror", None) or str(error)
    return " ".join(reason.split())[:200] or type(error).__name__


def _prefix(address: str, path: str) -> str:
    """Return what fsspec leaves out of its paths: the scheme, and for SFTP also the host."""
    return address[: address.rindex(path)] if path in address else address.split("://")[0] + "://"
