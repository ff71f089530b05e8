"""A lock on a local file, which the system releases if its holder is killed."""

import contextlib
import errno
import os
from collections.abc import Iterator


@contextlib.contextmanager
def file_lock(path: str | os.PathLike[str], *, wait: bool = True) -> Iterator[None]:
    """Hold the lock on a local file, and create the file if it is missing.

    Without `wait`, raise BlockingIOError if another process or thread has the lock.
    """
    import filelock

    # The library's fallback is a marker file, which would stay for good if a process on another
    # machine were killed.
    lock = filelock.FileLock(
        path, timeout=-1 if wait else 0, fallback_to_soft=False, thread_local=False
    )
    try:
        held = lock.acquire(poll_interval=0.01)
    except filelock.Timeout:
        raise BlockingIOError(errno.EWOULDBLOCK, "it is locked", os.fspath(path)) from None
    with held:
        yield
