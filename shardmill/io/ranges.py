"""A remote file for pyarrow, which reads in small steps here and there."""

import io
import tempfile

from shardmill.io.files import InputFile
from shardmill.io.remote import download

_GAP_WORTH_A_REQUEST = 1 << 20
_SPAN_BYTES_IN_MEMORY = 16 << 20


class RangeReader(io.RawIOBase):
    """Downloads each run of `wanted` ranges as one stream, and only as far as it is read."""

    def __init__(self, file: InputFile, wanted: list[tuple[int, int]]) -> None:
        self._file, self._position = file, 0
        self._runs = _merged(wanted)
        self._spans: dict[tuple[int, int], _Span] = {}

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
        run = next((run for run in self._runs if run[0] <= start and stop <= run[1]), None)
        if run is None:
            data = b"".join(download(self._file, start, stop))
        else:
            if run not in self._spans:
                self._spans[run] = _Span(self._file, *run)
            data = self._spans[run].read(start, stop)
        self._position += len(data)
        return data


class _Span:
    """Keeps what has arrived, since the columns of a row group are read side by side."""

    def __init__(self, file: InputFile, start: int, stop: int) -> None:
        self._start, self._chunks = start, download(file, start, stop)
        self._spool = tempfile.SpooledTemporaryFile(_SPAN_BYTES_IN_MEMORY)  # noqa: SIM115

    def read(self, start: int, stop: int) -> bytes:
        self._spool.seek(0, io.SEEK_END)
        while self._start + self._spool.tell() < stop:
            self._spool.write(next(self._chunks))
        self._spool.seek(start - self._start)
        return self._spool.read(stop - start)

    def __del__(self) -> None:
        self._spool.close()


def _merged(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    runs: list[tuple[int, int]] = []
    for start, stop in sorted(ranges):
        if runs and start - runs[-1][1] < _GAP_WORTH_A_REQUEST:
            runs[-1] = runs[-1][0], max(stop, runs[-1][1])
        else:
            runs.append((start, stop))
    return runs
