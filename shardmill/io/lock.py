"""Keeps a second job out of an output, and lets go of it when the first is killed."""

import contextlib
import errno
import fcntl
import json
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator

from shardmill.errors import ShardmillError
from shardmill.io.folder import Folder, is_remote

_NO_FILE_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)  # as on some Lustre mounts
_LEASE = "lease-"
_LEASE_SECONDS, _RENEWAL_SECONDS = 60, 10


@contextlib.contextmanager
def locked(work: Folder, place: str) -> Iterator[Callable[[], None]]:
    """Gives a function that raises once the lock is no longer ours."""
    descriptor = None if is_remote(work.location) else _lock_file(work, place)
    if descriptor is None:
        with _Lease(work, place) as lease:
            yield lease.check
        return
    try:
        yield lambda: None
    finally:
        os.close(descriptor)


def _lock_file(work: Folder, place: str) -> int | None:
    while True:
        os.makedirs(work.location, exist_ok=True)
        descriptor = os.open(work.path("lock"), os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A job that just ended may have removed the file that we opened.
            if os.path.samestat(os.fstat(descriptor), os.stat(work.path("lock"))):
                return descriptor
        except FileNotFoundError:
            pass
        except OSError as error:
            os.close(descriptor)
            if error.errno in _NO_FILE_LOCKS:
                return None
            if error.errno in (errno.EAGAIN, errno.EACCES):
                raise _in_use(place) from None
            raise
        os.close(descriptor)


def _in_use(place: str, advice: str = "Wait for it, or write somewhere else") -> ShardmillError:
    return ShardmillError(f"another job is writing {place}. {advice}")


class _Lease:
    """Whoever created the highest number holds it, for as long as they keep renewing it."""

    def __init__(self, work: Folder, place: str) -> None:
        self._work, self._place = work, place
        self._released, self._lost = threading.Event(), threading.Event()
        self._renewer = threading.Thread(target=self._renew, daemon=True)
        self._number = 0

    def __enter__(self) -> "_Lease":
        last = self._highest()
        if _is_alive(self._work.read_if_present(f"{_LEASE}{last}")):
            raise _in_use(self._place, f"If it was killed, try again in {_LEASE_SECONDS} s")
        self._number = last + 1
        try:
            self._work.create_exclusively(f"{_LEASE}{self._number}", _holder())
        except FileExistsError:
            raise _in_use(self._place) from None
        self._renewer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._renewer.join()
        with contextlib.suppress(OSError, ShardmillError):  # it also lapses by itself
            self._work.remove([f"{_LEASE}{self._number}"])

    def check(self) -> None:
        if self._lost.is_set():
            raise _in_use(self._place, "It took over while this one was out of touch")

    def _renew(self) -> None:
        while not self._released.wait(_RENEWAL_SECONDS):
            with contextlib.suppress(OSError, ShardmillError):
                if self._highest() != self._number:
                    self._lost.set()
                    return
                self._work.write(f"{_LEASE}{self._number}", _holder())

    def _highest(self) -> int:
        names = [name for name in self._work.listing()[0] if name.startswith(_LEASE)]
        return max((int(name.removeprefix(_LEASE)) for name in names), default=0)


def _holder() -> bytes:
    return json.dumps({"machine": _machine(), "pid": os.getpid(), "time": time.time()}).encode()


def _machine() -> str:
    """Containers may share a host name, and yet not see each other's processes."""
    namespace = "/proc/self/ns/pid"
    return f"{socket.gethostname()} {os.readlink(namespace) if os.path.islink(namespace) else ''}"


def _is_alive(lease: bytes | None) -> bool:
    try:
        holder = json.loads(lease or b"")
        if holder["machine"] == _machine():
            os.kill(holder["pid"], 0)  # sends nothing: only asks whether it exists
    except PermissionError:
        pass
    except (ValueError, ProcessLookupError):
        return False
    return time.time() - holder["time"] < _LEASE_SECONDS
