"""Pages of small remote files, which a process fetches once and keeps in one temporary file.

A file is known by its checksum, so its pages cannot go stale.
"""

import os
import tempfile
import threading
from typing import BinaryIO

from shardmill.storage.checksums import ReadRange

_SMALLEST_PAGE, _LARGEST_PAGE = 256, 1 << 16


class Pages:
    """Keeps the pages of one file. They lie in `store`, from `offset` on."""

    def __init__(self, store: BinaryIO, offset: int, size: int) -> None:
        self._store, self._offset, self._size = store, offset, size
        self._is_here = bytearray(-(-size // _SMALLEST_PAGE))

    def read(self, fetch: ReadRange, start: int, stop: int, page: int) -> bytes:
        """Return a range. If it is not here yet, fetch the pages of about this size around it."""
        unit, descriptor = _SMALLEST_PAGE, self._store.fileno()
        if all(self._is_here[start // unit : -(-stop // unit)]):
            return os.pread(descriptor, stop - start, self._offset + start)
        page = min(max(page // unit * unit, unit), _LARGEST_PAGE)
        low = start // page * page
        high = min(max(low + page, -(-stop // unit) * unit), self._size)
        data = fetch(low, high)
        if os.pwrite(descriptor, data, self._offset + low) == high - low:
            units = range(low // unit, -(-high // unit))
            self._is_here[units.start : units.stop] = b"\1" * len(units)
        return bytes(data[start - low : stop - low])


class _Store:
    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)  # or both would fill the same places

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
        """Drop a file's pages, since they may have come damaged."""
        with self._lock:
            self._pages.pop(xxh3, None)


_store = _Store()
of, forget = _store.of, _store.forget
