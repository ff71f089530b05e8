"""Streams input files in the same way from every store."""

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
    """Describe a regular local file, and refuse anything else."""
    if file := DISK.describe(path):
        return file
    os.stat(path)  # raises if nothing is there
    raise ShardmillError(
        f"{path} is a pipe or device, which cannot be read twice. Save it to a file first"
    )


def read_bytes(
    file: InputFile, start: int = 0, stop: int | None = None, *, likely_stop: int | None = None
) -> Generator[bytes, None, None]:
    """Stream a range of a file. `likely_stop` only sizes the requests for a remote one."""
    return store_of(file.address).stream(file, start, stop, likely_stop)


def check_unchanged(file: InputFile) -> None:
    """Refuse a local file that has changed. A remote one is checked by every request."""
    if not file.is_remote and local_file(file.path) != file:
        raise changed_error(file)


def is_seekable(file: InputFile) -> bool:
    """Whether a range of the file can be read without reading all that comes before it."""
    return store_of(file.address).serves_ranges(file)


class RangeReader(io.RawIOBase):
    """A seekable remote file for pyarrow, which makes many small, scattered reads.

    `wanted` has the byte ranges that will be read. Those that lie close together share one
    download, which goes only as far as it is read.
    """

    def __init__(self, file: InputFile, wanted: list[tuple[int, int]]) -> None:
        self._file, self._position = file, 0
        self._downloads: list[_Download] = []
        for start, stop in sorted(wanted):
            if self._downloads and start - self._downloads[-1].stop < _GAP_WORTH_A_REQUEST:
                previous = self._downloads.pop()
                start, stop = previous.start, max(stop, previous.stop)
            self._downloads.append(_Download(file, start, stop))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        bases = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._file.size}
        self._position = bases[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        start = self._position
        stop = self._file.size if size < 0 else min(start + size, self._file.size)
        covering = next((d for d in self._downloads if d.start <= start and stop <= d.stop), None)
        if covering:
            data = covering.read(start, stop)
        else:
            data = b"".join(read_bytes(self._file, start, stop))
        self._position += len(data)
        return data


class _Download:
    """One range of a file. Its bytes are kept, since pyarrow alternates between columns."""

    def __init__(self, file: InputFile, start: int, stop: int) -> None:
        self.start, self.stop = start, stop
        self._chunks = read_bytes(file, start, stop)
        self._received = tempfile.SpooledTemporaryFile(_BUFFER_BYTES_IN_MEMORY)  # noqa: SIM115

    def read(self, start: int, stop: int) -> bytes:
        self._received.seek(0, io.SEEK_END)
        while self.start + self._received.tell() < stop:
            self._received.write(next(self._chunks))
        self._received.seek(start - self.start)
        return self._received.read(stop - start)

    def __del__(self) -> None:
        self._received.close()
