"""Streaming input files, the same from every store."""

import io
import os
import tempfile
from collections.abc import Generator

from shardmill.errors import ShardmillError
from shardmill.storage.files import InputFile, changed_error
from shardmill.storage.folder import store_of
from shardmill.storage.stores.disk import DISK

_GAP_WORTH_A_REQUEST = 1 << 20
_BUFFER_BYTES_IN_MEMORY = 16 << 20


def local_file(path: str) -> InputFile:
    if file := DISK.describe(path):
        return file
    os.stat(path)  # raises if nothing is there
    raise ShardmillError(
        f"{path} is a pipe or device, which cannot be read twice. Save it to a file first"
    )


def read_bytes(
    file: InputFile, start: int = 0, likely_stop: int | None = None
) -> Generator[bytes, None, None]:
    """Stream a file from `start` on. `likely_stop` only sizes the requests for a remote one."""
    return store_of(file.address).stream(file, start, None, likely_stop)


def download(
    file: InputFile, start: int = 0, stop: int | None = None
) -> Generator[bytes, None, None]:
    """Stream a range of a file."""
    return store_of(file.address).stream(file, start, stop)


def check_unchanged(file: InputFile) -> None:
    """Refuse a local file that has changed. A remote one is checked by every request."""
    if not file.is_remote and local_file(file.path) != file:
        raise changed_error(file)


def is_seekable(file: InputFile) -> bool:
    return store_of(file.address).serves_ranges(file)


class RangeReader(io.RawIOBase):
    """A seekable remote file for pyarrow, which reads in small steps here and there.

    Each run of `wanted` ranges is downloaded as one stream, and only as far as it is read.
    """

    def __init__(self, file: InputFile, wanted: list[tuple[int, int]]) -> None:
        self._file, self._position = file, 0
        self._runs: list[_Run] = []
        for start, stop in sorted(wanted):
            if self._runs and start - self._runs[-1].stop < _GAP_WORTH_A_REQUEST:
                run = self._runs.pop()
                start, stop = run.start, max(stop, run.stop)
            self._runs.append(_Run(file, start, stop))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        start = self._position
        stop = self._file.size if size < 0 else min(start + size, self._file.size)
        run = next((run for run in self._runs if run.start <= start and stop <= run.stop), None)
        data = run.read(start, stop) if run else b"".join(download(self._file, start, stop))
        self._position += len(data)
        return data


class _Run:
    """One download, which is kept, since the columns of a row group are read side by side."""

    def __init__(self, file: InputFile, start: int, stop: int) -> None:
        self.start, self.stop, self._chunks = start, stop, download(file, start, stop)
        self._spool = tempfile.SpooledTemporaryFile(_BUFFER_BYTES_IN_MEMORY)  # noqa: SIM115

    def read(self, start: int, stop: int) -> bytes:
        self._spool.seek(0, io.SEEK_END)
        while self.start + self._spool.tell() < stop:
            self._spool.write(next(self._chunks))
        self._spool.seek(start - self.start)
        return self._spool.read(stop - start)

    def __del__(self) -> None:
        self._spool.close()
