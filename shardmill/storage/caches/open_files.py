"""Keeps local files open for many reads, within one limit for the whole process."""

import os
import resource
import weakref

import numpy as np

_MOST_KEPT_OPEN = 1024

# The descriptors that the process holds. Past the limit, a file is opened for each read. Nothing is
# evicted: shuffled reads favour no file over another, and without eviction a read needs no lock.
_kept_open: set[int] = set()


class OpenFiles:
    """Opens each file when it is first read, and closes all when it is garbage-collected."""

    def __init__(self) -> None:
        self._descriptors: dict[str, int] = {}  # by path
        # Leave them open at exit, when a prefetching thread may still be reading.
        weakref.finalize(self, _close_all, self._descriptors).atexit = False

    def descriptor(self, path: str) -> int:
        """Return a file's descriptor, or -1 if too many are open."""
        if path not in self._descriptors and len(_kept_open) < _room_for_files():
            opened = os.open(path, os.O_RDONLY)
            if self._descriptors.setdefault(path, opened) == opened:
                _kept_open.add(opened)
            else:  # another thread was faster
                os.close(opened)
        return self._descriptors.get(path, -1)

    def read(self, path: str, start: int, stop: int) -> memoryview:
        if (descriptor := self.descriptor(path)) >= 0:
            return _read_fully(descriptor, start, stop)
        with open(path, "rb", buffering=0) as file:
            return _read_fully(file.fileno(), start, stop)


def _room_for_files() -> int:
    """Return how many files may stay open: a quarter of the process's limit, which may change."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return _MOST_KEPT_OPEN if limit == resource.RLIM_INFINITY else min(limit // 4, _MOST_KEPT_OPEN)


def _read_fully(descriptor: int, start: int, stop: int) -> memoryview:
    """Read a range, or as much of it as the file has. One system call may return only a part."""
    buffer, done = np.empty(stop - start, np.uint8).data, 0
    while done < len(buffer) and (count := os.preadv(descriptor, [buffer[done:]], start + done)):
        done += count
    return buffer[:done]


def _close_all(descriptors: dict[str, int]) -> None:
    for descriptor in descriptors.values():
        _kept_open.discard(descriptor)
        os.close(descriptor)
