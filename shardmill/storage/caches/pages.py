"""Keeps the fetched parts of small remote files, so that a process fetches each part only once.

They all lie in one temporary file. Files are keyed by their checksum, so a page cannot go stale.
"""

import os
import tempfile
import threading
from typing import BinaryIO

from shardmill.storage.checksums import ReadRange

_SMALLEST_PAGE, _LARGEST_PAGE = 256, 1 << 16


class Pages:
    """The pages of one remote file of `size` bytes. They are kept in `kept`, from `offset` on."""

    def __init__(self, kept: BinaryIO, offset: int, size: int) -> None:
        self._kept, self._offset, self._size = kept, offset, size
        self._is_fetched = bytearray(-(-size // _SMALLEST_PAGE))  # a flag for each smallest page

    def read(self, fetch: ReadRange, start: int, stop: int, page_bytes: int) -> bytes:
        """Return a range. If it is missing, fetch a page of about `page_bytes` around it."""
        unit, descriptor = _SMALLEST_PAGE, self._kept.fileno()
        stop_unit = -(-stop // unit)
        if all(self._is_fetched[start // unit : stop_unit]):
            return os.pread(descriptor, stop - start, self._offset + start)
        page_bytes = min(max(page_bytes // unit * unit, unit), _LARGEST_PAGE)
        low = start // page_bytes * page_bytes
        high = min(max(low + page_bytes, stop_unit * unit), self._size)
        data = fetch(low, high)
        if os.pwrite(descriptor, data, self._offset + low) == high - low:
            units = range(low // unit, -(-high // unit))
            self._is_fetched[units.start : units.stop] = b"\1" * len(units)
        return bytes(data[start - low : stop - low])


class _PageFile:
    """The process's temporary file, which gives each remote file a range of its own."""

    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)  # or a child would overwrite its parent's

    def reset(self) -> None:
        self._lock, self._end = threading.Lock(), 0
        self._file: BinaryIO | None = None
        self._pages: dict[str, Pages] = {}

    def of(self, xxh3: str, size: int) -> Pages:
        """Return the pages of the file that has this checksum and size."""
        with self._lock:
            if xxh3 not in self._pages:
                self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                self._pages[xxh3] = Pages(self._file, self._end, size)
                self._end += size
            return self._pages[xxh3]

    def forget(self, xxh3: str) -> None:
        """Drop a file's pages, since they may have been damaged on the way."""
        with self._lock:
            self._pages.pop(xxh3, None)


_store = _PageFile()
of, forget = _store.of, _store.forget
