"""Read the rows and the document index of remote shards, with many requests under way at once.

These classes have the methods of `MappedStream`, but use no compiled kernels. A request costs far
more than NumPy does, and a new container would wait seconds for the compiler.
"""

import os
import tempfile
import weakref
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future

import numpy as np

from shardmill.loader.batch import IGNORE_INDEX
from shardmill.shards.stream import Stream
from shardmill.storage.threads import map_in_threads, submit

_PAGE_ITEMS = 4096


class RemoteRows:
    """Reads rows from a remote `Stream`, with one request for each slice of a row."""

    needs_read_ahead = True

    def __init__(self, stream: Stream) -> None:
        self._stream, self._pid = stream, os.getpid()
        self._pending: deque[tuple[tuple[int, int], Future[np.ndarray]]] = deque()
        weakref.finalize(self, _cancel, self._pending).atexit = False

    @property
    def is_late(self) -> bool:
        """Whether the server is falling behind: the oldest third of the requests is not all in."""
        pending = list(self._pending)
        return not all(future.done() for _, future in pending[: -(-len(pending) // 3)])

    def read_ahead(self, starts: np.ndarray, lengths: np.ndarray) -> None:
        """Request these ranges, and the item after each. They must then be read in this order."""
        if self._pid != os.getpid():  # after a fork, only the parent gets the pending answers
            self._pending, self._pid = deque(), os.getpid()
        stops = np.minimum(starts + lengths + 1, len(self._stream))
        for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
            self._pending.append(((start, stop), submit(self._stream.read, start, stop)))

    def gather(self, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        return self._stream.gather(starts, lengths)

    def cancel_read_ahead(self) -> None:
        if self._pid == os.getpid():
            _cancel(self._pending)

    def fill_rows(
        self, slices: np.ndarray, edges: np.ndarray, rows: np.ndarray, x: np.ndarray, y: np.ndarray
    ) -> None:
        filled = rows[: len(edges) - 1]
        x[filled], y[filled] = 0, IGNORE_INDEX  # padding, wherever no slice lands
        for where, tokens in self._read(slices, edges, rows):
            x[where], y[where] = tokens[:-1], tokens[1:]

    def mask_rows(
        self, slices: np.ndarray, edges: np.ndarray, rows: np.ndarray, y: np.ndarray
    ) -> None:
        for where, flags in self._read(slices, edges, rows):
            y[where][flags[1:] == 0] = IGNORE_INDEX

    def _read(
        self, slices: np.ndarray, edges: np.ndarray, rows: np.ndarray
    ) -> Iterator[tuple[tuple[int, slice], np.ndarray]]:
        """Yield each slice's place in the batch, and its items followed by its last target."""
        for row, first, stop in zip(rows.tolist(), edges[:-1], edges[1:], strict=False):
            at = 0
            for start, length, _, last_target in slices[first:stop].tolist():
                items = self._take(start, min(start + length + 1, len(self._stream)))
                if last_target != start + length:
                    last = self._stream.read(last_target, last_target + 1)
                    items = np.append(items[:length], last)
                yield (row, slice(at, at + length)), items
                at += length

    def _take(self, start: int, stop: int) -> np.ndarray:
        """Return a range that was read ahead, or else read it now. Earlier requests are dropped."""
        while self._pending:
            bounds, future = self._pending.popleft()
            if bounds == (start, stop):
                return future.result()
            future.cancel()
        return self._stream.read(start, stop)


class RemoteIndex:
    """Reads a remote document index. It fetches each page once, and keeps it in a temporary file.

    Every rank looks up every document of a best-fit order, so a request for each document would
    cost more than the tokens do.
    """

    needs_read_ahead = True

    def __init__(self, stream: Stream) -> None:
        self._stream, self._file = stream, tempfile.TemporaryFile()  # noqa: SIM115
        self._is_fetched = np.zeros(-(-len(stream) // _PAGE_ITEMS), bool)
        weakref.finalize(self, self._file.close).atexit = False

    def read_ahead(self, starts: np.ndarray, lengths: np.ndarray) -> None:
        stops = np.minimum(starts + lengths, len(self._stream))
        spans = zip(starts // _PAGE_ITEMS, -(-stops // _PAGE_ITEMS), strict=True)
        pages = {page for span in spans for page in range(*span) if not self._is_fetched[page]}
        for page in map_in_threads(self._fetch, sorted(pages)):
            self._is_fetched[page] = True

    def gather(self, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        self.read_ahead(starts, lengths)
        dtype, descriptor = self._stream.dtype, self._file.fileno()
        ranges = zip(starts * dtype.itemsize, lengths * dtype.itemsize, strict=True)
        parts = (os.pread(descriptor, size, offset) for offset, size in ranges)
        return np.frombuffer(bytearray().join(parts), dtype)

    def _fetch(self, page: int) -> int:
        start = page * _PAGE_ITEMS
        data = self._stream.read(start, min(start + _PAGE_ITEMS, len(self._stream))).data.cast("B")
        offset = start * self._stream.dtype.itemsize
        while data:  # after a short write, the next one raises the disk's error
            count = os.pwrite(self._file.fileno(), data, offset)
            data, offset = data[count:], offset + count
        return page


def _cancel(pending: deque[tuple[tuple[int, int], Future[np.ndarray]]]) -> None:
    while pending:
        pending.pop()[1].cancel()
