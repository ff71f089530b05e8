"""Lets only one process at a time write to a folder.

On a disk this is a file lock. In a bucket, or on a file system with no locks, it is a *lease*: a
small file that its holder rewrites every few seconds, and that expires when the holder stops.
"""

import contextlib
import errno
import json
import os
import re
import socket
import threading
import time
from collections.abc import Callable, Iterator

from shardmill.errors import ShardmillError
from shardmill.storage.file_lock import file_lock
from shardmill.storage.folder import Folder
from shardmill.urls import is_url

_NO_FILE_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)  # as on some Lustre mounts
_LEASE_SECONDS = 60  # a lease expires if it is not renewed for this long
_RENEWAL_SECONDS = 10
_RENEWER_SECONDS = 3  # the longest wait for the renewing thread, which an outage may hold up
_SETTLING_SECONDS = 2  # the wait for a rival's write, in a store with no conditional writes


class LockLost(ShardmillError):
    """The lock is gone, so this process must not write to the folder or delete from it."""


@contextlib.contextmanager
def locked(
    folder: Folder, path: str, *, name: str = "lock", in_use: str | None = None
) -> Iterator[Callable[[], None]]:
    """Create `folder`, and keep other processes out of it. Killing the holder frees the lock.

    Yields a function that raises LockLost once the lock is gone or belongs to another process, as
    when the folder was deleted while this process was suspended.

    `name` is the lock file's name, and `path` is what messages call the output. A second process is
    told `in_use`, or by default that another job is writing `path`.
    """

    def refusal(advice: str = "") -> ShardmillError:
        if in_use:
            return ShardmillError(f"{in_use}. {advice}" if advice else in_use)
        advice = advice or "Wait for it, or write somewhere else"
        return ShardmillError(f"another job is writing {path}. {advice}")

    def check() -> None:
        if not is_held():
            raise LockLost(
                f"{path} was deleted, or taken over by another process, while this one was "
                "writing it. This one has stopped"
            )

    with contextlib.ExitStack() as stack:
        is_file_lock_held = _take_file_lock(stack, folder, name, refusal)
        is_held = is_file_lock_held or stack.enter_context(_lease(folder, refusal))
        yield check


def _take_file_lock(
    stack: contextlib.ExitStack, folder: Folder, name: str, refusal: Callable[[], ShardmillError]
) -> Callable[[], bool] | None:
    """Take the lock, and return a test of whether it is still held. None if there are no locks."""
    if is_url(folder.location):
        return None
    path = folder.path(name)
    try:
        stack.enter_context(file_lock(path, wait=False))
    except BlockingIOError:
        raise refusal() from None
    except OSError as error:
        if error.errno not in _NO_FILE_LOCKS:
            raise
        return None
    held = os.stat(path)  # while it is open, no other file can get its inode

    def is_held() -> bool:
        try:
            return os.path.samestat(held, os.stat(path))
        except (FileNotFoundError, NotADirectoryError):
            return False

    return is_held


@contextlib.contextmanager
def _lease(folder: Folder, refusal: Callable[..., ShardmillError]) -> Iterator[Callable[[], bool]]:
    """Take the next lease, keep renewing it, and yield a test of whether it is still held.

    The folder belongs to whoever created the `lease-N` file with the highest N.
    """
    released, lost = threading.Event(), threading.Event()
    token = os.urandom(8).hex()  # N is not enough: it starts again in a re-created folder

    def highest_number() -> int:
        names = filter(re.compile(r"lease-\d+").fullmatch, folder.listing()[0])
        return max((int(name.removeprefix("lease-")) for name in names), default=0)

    def is_ours() -> bool:
        return token.encode() in (folder.read_if_present(name) or b"")

    def confirm() -> bool:
        if highest_number() != number or not is_ours():
            lost.set()
        return not lost.is_set()

    def renew() -> None:
        while not released.wait(_RENEWAL_SECONDS):
            with contextlib.suppress(OSError, ShardmillError):
                if confirm() and not released.is_set():
                    folder.write(name, _lease_contents(token))

    def is_held() -> bool:
        with contextlib.suppress(OSError, ShardmillError):  # an outage does not lose the lease
            confirm()
        return not lost.is_set()

    number = highest_number() + 1
    name = f"lease-{number}"
    if _is_alive(folder.read_if_present(f"lease-{number - 1}")):
        raise refusal(f"If it was killed, try again in {_LEASE_SECONDS} s")
    if not _claim(folder, name, _lease_contents(token)):
        raise refusal()
    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield is_held
    finally:
        released.set()
        renewer.join(_RENEWER_SECONDS)
        with contextlib.suppress(OSError, ShardmillError):  # if this fails, the lease expires
            if is_ours():
                folder.remove([name])


def _claim(folder: Folder, name: str, holder: bytes) -> bool:
    """Create a lease, and return whether it is ours."""
    try:
        folder.create_exclusively(name, holder)
    except FileExistsError:
        return False
    with contextlib.suppress(FileExistsError):
        # If a second write succeeds, the store has no conditional writes. Jobs that start
        # together may then all have written the lease, so wait, and let the last writer win.
        folder.create_exclusively(name, holder)
        time.sleep(_SETTLING_SECONDS)
    return folder.read_if_present(name) == holder


def _lease_contents(token: str) -> bytes:
    holder = {"machine": _machine_id(), "pid": os.getpid(), "time": time.time(), "token": token}
    return json.dumps(holder).encode()


def _machine_id() -> str:
    """Name this machine and its PID namespace. Containers may share a host name but not PIDs."""
    namespace = "/proc/self/ns/pid"
    return f"{socket.gethostname()} {os.readlink(namespace) if os.path.islink(namespace) else ''}"


def _is_alive(lease: bytes | None) -> bool:
    """Whether a lease still holds: it is recent, and its process is not known to be dead."""
    try:
        holder = json.loads(lease or b"")
        if holder["machine"] == _machine_id():
            os.kill(holder["pid"], 0)  # signal 0 only asks whether the process exists
    except PermissionError:
        pass
    except (ValueError, ProcessLookupError):
        return False
    return time.time() - holder["time"] < _LEASE_SECONDS
