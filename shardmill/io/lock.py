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

from shardmill.errors import ShardmillError
from shardmill.io.folder import Folder, is_remote

_NO_FILE_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)  # as on some Lustre mounts
_LEASE_SECONDS, _RENEWAL_SECONDS = 60, 10


@contextlib.contextmanager
def locked(
    folder: Folder, path: str, *, name: str = "lock", in_use: str | None = None
) -> Iterator[Callable[[], None]]:
    """Create `folder` and keep other processes out of it. A killed holder lets go.

    `name` is the lock file's. A second comer is told `in_use`, or else that another job is writing
    `path`. Yields a function that raises once a lease has passed to someone else.
    """

    def refusal(advice: str = "") -> ShardmillError:
        if in_use:
            return ShardmillError(f"{in_use}. {advice}" if advice else in_use)
        advice = advice or "Wait for it, or write somewhere else"
        return ShardmillError(f"another job is writing {path}. {advice}")

    with contextlib.ExitStack() as stack:
        if not is_remote(folder.location):
            import filelock

            # Its own fallback is a marker file, which a kill on another machine leaves for good.
            lock = filelock.FileLock(folder.path(name), timeout=0, fallback_to_soft=False)
            try:
                stack.enter_context(lock)
            except filelock.Timeout:
                raise refusal() from None
            except OSError as error:
                if error.errno not in _NO_FILE_LOCKS:
                    raise
            else:
                yield lambda: None
                return
        yield stack.enter_context(_lease(folder, refusal))


@contextlib.contextmanager
def _lease(folder: Folder, refusal: Callable[..., ShardmillError]) -> Iterator[Callable[[], None]]:
    """Whoever created the highest `lease-N` holds it, for as long as they keep renewing it."""
    released, lost = threading.Event(), threading.Event()

    def highest() -> int:
        names = filter(re.compile(r"lease-\d+").fullmatch, folder.listing()[0])
        return max((int(name.removeprefix("lease-")) for name in names), default=0)

    def renew() -> None:
        while not released.wait(_RENEWAL_SECONDS):
            with contextlib.suppress(OSError, ShardmillError):
                if highest() != number:
                    lost.set()
                    return
                folder.write(f"lease-{number}", _holder())

    def check() -> None:
        if lost.is_set():
            raise refusal("It took over while this one was out of touch")

    number = highest() + 1
    if _is_alive(folder.read_if_present(f"lease-{number - 1}")):
        raise refusal(f"If it was killed, try again in {_LEASE_SECONDS} s")
    try:
        folder.create_exclusively(f"lease-{number}", _holder())
    except FileExistsError:
        raise refusal() from None
    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield check
    finally:
        released.set()
        renewer.join()
        with contextlib.suppress(OSError, ShardmillError):  # it also lapses by itself
            folder.remove([f"lease-{number}"])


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
