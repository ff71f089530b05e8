"""Read the rows of remote shards from the server until all are cached, and then from the copies."""

import contextlib
from collections import deque
from collections.abc import Callable

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.loader.fetch.mapped import MappedStream
from shardmill.loader.fetch.remote import RemoteRows
from shardmill.shards.cache import CachedStream

_Reader = MappedStream | RemoteRows


class CachedRows:
    """Reads rows with the compiled kernels whenever every file of the stream has a copy.

    Otherwise `RemoteRows` reads them, each from its copy or from the server. That is also how a
    damaged copy gets replaced.
    """

    needs_read_ahead = True

    def __init__(self, stream: CachedStream) -> None:
        self._stream, self._remote = stream, RemoteRows(stream)
        self._reader: _Reader = self._remote
        self._coming: deque[tuple[np.ndarray, np.ndarray]] = deque()  # read ahead, but not yet read
        self._reads = 0
        self._next_file = self._copies_in_a_row = 0

    def read_ahead(self, starts: np.ndarray, lengths: np.ndarray) -> None:
        self._coming.append((starts, lengths))
        self._reader.read_ahead(starts, lengths)

    def cancel_read_ahead(self) -> None:
        self._coming.clear()
        self._remote.cancel_read_ahead()

    def gather(self, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        return self._remote.gather(starts, lengths)

    def fill_rows(self, *arrays: np.ndarray) -> None:
        self._read(lambda reader: reader.fill_rows(*arrays))

    def mask_rows(self, *arrays: np.ndarray) -> None:
        self._read(lambda reader: reader.mask_rows(*arrays))

    def _read(self, read: Callable[[_Reader], None]) -> None:
        # The first rows are always late, since they are all requested at once.
        if self._reads >= len(self._coming) and self._remote.is_late:
            self._stream.cache.finish_if_quick()
        if not (self._has_all_copies() and self._read_copies(read)):
            self._use(self._remote)
            read(self._remote)
        self._reads += 1
        with contextlib.suppress(IndexError):  # another pass over the source may have cleared it
            self._coming.popleft()

    def _read_copies(self, read: Callable[[_Reader], None]) -> bool:
        """Read with the kernels, and return False if a copy is damaged or gone."""
        try:
            if self._reader is self._remote:
                # With no maps, whatever happens to a copy is an error and never a signal.
                self._use(MappedStream(self._stream.copies(), use_mmap=False))
            read(self._reader)
        except (OSError, ShardmillError):
            self._copies_in_a_row = 0
            return False
        return True

    def _has_all_copies(self) -> bool:
        """Look for the copies in turn, up to the first that is missing.

        Once all were found, each call still looks for one. So deleted copies are soon closed, which
        frees their space.
        """
        files = len(self._stream.extents)
        while self._stream.has_copy(self._next_file):
            self._next_file = (self._next_file + 1) % files
            self._copies_in_a_row += 1
            if self._copies_in_a_row >= files:
                return True
        self._copies_in_a_row = 0
        return False

    def _use(self, reader: _Reader) -> None:
        """Change to this reader, and hand it the rows that the other was reading ahead."""
        if reader is not self._reader:
            self._reader = reader
            self._remote.cancel_read_ahead()
            for starts, lengths in list(self._coming):
                reader.read_ahead(starts, lengths)
