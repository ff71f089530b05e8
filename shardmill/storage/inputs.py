"""Reading input files, the same on a disk, the web, the Hub and S3."""

import io
import math
import os
import stat
import tempfile
from collections.abc import Generator
from typing import Any

from shardmill.errors import ShardmillError
from shardmill.storage import object_store
from shardmill.storage.files import InputFile, changed_error
from shardmill.storage.retries import Retries, StatusError, TransientError, retried
from shardmill.urls import is_web_url

CHUNK_BYTES = 1 << 18
_SMALLEST_REQUEST = 1 << 10
_FIRST_REQUEST = 1 << 18
_LARGEST_REQUEST = 64 << 20
_OVERRUN = 1 << 15  # a range's last line ends past its stop, and this usually spares a request
_GAP_WORTH_A_REQUEST = 1 << 20
_BUFFER_BYTES_IN_MEMORY = 16 << 20


def local_file(path: str) -> InputFile:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise ShardmillError(
            f"{path} is a pipe or device, which cannot be read twice. Save it to a file first"
        )
    return InputFile(path, status.st_size, str(status.st_mtime_ns))


def read_bytes(
    file: InputFile, start: int = 0, likely_stop: int | None = None
) -> Generator[bytes, None, None]:
    """Stream a file from `start` on. `likely_stop` only sizes the requests for a remote one."""
    if file.is_remote:
        yield from download(file, start, likely_stop=likely_stop)
        return
    check_unchanged(file)
    with open(file.path, "rb", buffering=0) as stream:
        stream.seek(start)
        while chunk := stream.read(CHUNK_BYTES):
            yield chunk


def check_unchanged(file: InputFile) -> None:
    """Refuse a local file that has changed. A remote one is checked by every request."""
    if not file.is_remote and local_file(file.path) != file:
        raise changed_error(file)


def is_seekable(file: InputFile) -> bool:
    if not file.is_on_web:
        return True
    return file.size > 0 and retried(lambda: store_of(file.path).serves_ranges(file), file.path)


def resolve_link(file: InputFile) -> Any:
    """A Hub file's download link, for `reuse_link` in other processes. None for other files."""
    if not file.is_on_hub:
        return None
    return retried(lambda: store_of(file.path).link_of(file.address), file.path)


def reuse_link(file: InputFile, link: Any) -> None:
    if link:
        store_of(file.path).link_of.offer(file.address, link)


def store_of(url: str) -> Any:
    """The module that has `list_files` and `fetch` for a URL."""
    if not (url.startswith("hf:") or is_web_url(url)):
        return object_store
    from shardmill.storage import http

    return http


def download(
    file: InputFile, start: int = 0, stop: int | None = None, likely_stop: int | None = None
) -> Generator[bytes, None, None]:
    """Stream a remote file from `start` on, carrying on after a dropped connection.

    Most readers find out where to stop only as they read. So requests reach to `likely_stop`,
    and from there on begin small and double, and little is fetched in vain. With neither stop,
    a reader that gets past the first small request is taken to want the rest.
    """
    end = min(file.size or math.inf, math.inf if stop is None else stop)
    goal = stop or (likely_stop + _OVERRUN if likely_stop else start)
    has_goal = bool(stop or likely_stop)
    retries, largest = Retries(file.path), _LARGEST_REQUEST
    while start < end:
        before = start
        until = int(min(start + min(max(abs(goal - start), _FIRST_REQUEST), largest), end))
        try:
            for chunk in store_of(file.path).fetch(file, start, until):
                wanted = chunk[: int(min(end - start, len(chunk)))]
                start += len(wanted)
                retries.failures = 0
                yield wanted
                if len(wanted) < len(chunk):
                    return
            if not file.size:
                return
            if start == before:
                raise TransientError("the server sent nothing")
            largest, goal = min(2 * largest, _LARGEST_REQUEST), goal if has_goal else file.size
        except TransientError as failure:
            # A reset discards what was buffered, so only a smaller request may get through.
            if not isinstance(failure, StatusError):
                largest = max((until - before) // 8, _SMALLEST_REQUEST)
            retries.wait_after(failure)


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
