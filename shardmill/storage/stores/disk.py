"""The store for local files."""

import contextlib
import math
import os
import shutil
import stat
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO

from shardmill.storage.atomic import atomic_file, sync_folder
from shardmill.storage.files import InputFile, changed_error
from shardmill.storage.stores.base import Listing, Store

CHUNK_BYTES = 1 << 18


class DiskStore(Store):
    def join(self, address: str, name: str) -> str:
        return os.path.join(address, name)

    def describe(self, address: str) -> InputFile | None:
        try:
            status = os.stat(address)
        except (FileNotFoundError, NotADirectoryError):
            return None
        is_file = stat.S_ISREG(status.st_mode)
        return InputFile(address, status.st_size, str(status.st_mtime_ns)) if is_file else None

    def list_folder(self, address: str) -> Listing:
        try:
            entries = list(os.scandir(address))
        except (FileNotFoundError, NotADirectoryError):
            return {}, []
        files = {entry.name: file for entry in entries if (file := self.describe(entry.path))}
        return files, sorted(entry.name for entry in entries if entry.is_dir())

    def stream(
        self, file: InputFile, start: int, stop: int | None, likely_stop: int | None = None
    ) -> Generator[bytes, None, None]:
        left = math.inf if stop is None else max(stop - start, 0)
        with open(file.path, "rb", buffering=0) as opened:
            if self.describe(file.path) != file:
                raise changed_error(file)
            opened.seek(start)
            while chunk := opened.read(int(min(left, CHUNK_BYTES))):
                left -= len(chunk)
                yield chunk

    def read(self, address: str, start: int, stop: int | None) -> bytes:
        with open(address, "rb") as file:
            file.seek(start)
            return file.read(-1 if stop is None else stop - start)

    def create(self, address: str, drafts: str | None) -> AbstractContextManager[BinaryIO]:
        return atomic_file(_with_parents(address), Path(drafts) if drafts else None)

    @contextlib.contextmanager
    def create_scratch(self, address: str) -> Iterator[BinaryIO]:
        try:
            with _with_parents(address).open("wb") as file:
                yield file
        except OSError as error:
            error.filename = error.filename or address
            raise

    def create_exclusively(self, address: str, data: bytes) -> None:
        with _with_parents(address).open("xb") as file:
            file.write(data)

    def move(self, address: str, target: str) -> None:
        os.replace(address, _with_parents(target))
        sync_folder(Path(target).parent)

    def remove(self, address: str) -> None:
        Path(address).unlink(missing_ok=True)

    def remove_tree(self, address: str) -> None:
        shutil.rmtree(address, ignore_errors=True)

    def remove_if_empty(self, address: str) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(address)


def _with_parents(address: str) -> Path:
    path = Path(address)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


DISK = DiskStore()
