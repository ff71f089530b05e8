"""One writer to a folder: a file lock where those work, and a lease elsewhere."""

import contextlib
import errno
import json
import os
import re
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from shardmill.errors import ShardmillError
from shardmill.urls import is_url

if TYPE_CHECKING:
    from shardmill.storage.folder import Folder

_NO_FILE_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)  # as on some Lustre mounts
_LEASE_SECONDS, _RENEWAL_SECONDS = 60, 10
_RENEWER_SECONDS = 3  # to wait for its last request. It may be sitting out an outage
_SETTLING_SECONDS = 2


class LockLost(ShardmillError):
    """Nothing more may be written to the folder, and nothing removed from it."""


@contextlib.contextmanager
def file_lock(path: str | os.PathLike[str], *, wait: bool = True) -> Iterator[None]:
    """Hold the lock on a local file, which is made if need be. A killed holder lets go.

    Without `wait`, it raises BlockingIOError if another process or thread has the lock.
    """
    import filelock

    # Its own fallback is a marker file, which a kill on another machine leaves for good.
    lock = filelock.FileLock(
        path, timeout=-1 if wait else 0, fallback_to_soft=False, thread_local=False
    )
    try:
        held = lock.acquire(poll_interval=0.01)
    except filelock.Timeout:
        raise BlockingIOError(errno.EWOULDBLOCK, "it is locked", os.fspath(path)) from None
    with held:
        yield


@contextlib.contextmanager
def locked(
    folder: "Folder", path: str, *, name: str = "lock", in_use: str | None = None
) -> Iterator[Callable[[], None]]:
    """Create `folder` and keep other processes out of it. A killed holder lets go.

    `name` is the lock file's. A second comer is told `in_use`, or else that another job is writing
    `path`. Yields a function that raises LockLost once the lock is gone or is another's, as when
    the folder was deleted while its holder was suspended.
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
        on_disk = _file_lock(stack, folder, name, refusal)
        is_held = on_disk or stack.enter_context(_lease(folder, refusal))
        yield check


def _file_lock(
    stack: contextlib.ExitStack, folder: "Folder", name: str, refusal: Callable[[], ShardmillError]
) -> Callable[[], bool] | None:
    """Returns a function that says whether it is still held, or None if there are no such locks."""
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
def _lease(
    folder: "Folder", refusal: Callable[..., ShardmillError]
) -> Iterator[Callable[[], bool]]:
    """Whoever created the highest `lease-N` holds it, for as long as they keep renewing it."""
    released, lost = threading.Event(), threading.Event()
    token = os.urandom(8).hex()  # a folder that was deleted and made again has the same numbers

    def highest() -> int:
        names = filter(re.compile(r"lease-\d+").fullmatch, folder.listing()[0])
        return max((int(name.removeprefix("lease-")) for name in names), default=0)

    def is_ours() -> bool:
        return token.encode() in (folder.read_if_present(name) or b"")

    def confirm() -> bool:
        if highest() != number or not is_ours():
            lost.set()
        return not lost.is_set()

    def renew() -> None:
        while not released.wait(_RENEWAL_SECONDS):
            with contextlib.suppress(OSError, ShardmillError):
                if confirm() and not released.is_set():
                    folder.write(name, _holder(token))

    def is_held() -> bool:
        with contextlib.suppress(OSError, ShardmillError):  # an outage is no loss
            confirm()
        return not lost.is_set()

    number = highest() + 1
    name = f"lease-{number}"
    if _is_alive(folder.read_if_present(f"lease-{number - 1}")):
        raise refusal(f"If it was killed, try again in {_LEASE_SECONDS} s")
    if not _claim(folder, name, _holder(token)):
        raise refusal()
    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield is_held
    finally:
        released.set()
        renewer.join(_RENEWER_SECONDS)
        with contextlib.suppress(OSError, ShardmillError):  # it also lapses by itself
            folder.remove([name] if is_ours() else [])


def _claim(folder: "Folder", name: str, holder: bytes) -> bool:
    """Create a lease, and return whether it is ours."""
    try:
        folder.create_exclusively(name, holder)
    except FileExistsError:
        return False
    with contextlib.suppress(FileExistsError):
        # A store with no conditional writes allows a second one. Of jobs that start together
        # there, the one that writes last wins.
        folder.create_exclusively(name, holder)
        time.sleep(_SETTLING_SECONDS)
    return folder.read_if_present(name) == holder


def _holder(token: str) -> bytes:
    holder = {"machine": _machine(), "pid": os.getpid(), "time": time.time(), "token": token}
    return json.dumps(holder).encode()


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
