"""The process that local workers are forked from, so that they share the work of starting Python.

It is a fresh interpreter with no threads and no lock, so it is safe to fork, and the driver is not.
multiprocessing has such a server too, but that imports the program that started it, and cannot be
given an environment. glibc reads its settings from the environment only as a program starts.
"""

import contextlib
import ctypes
import gc
import importlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle

from shardmill.jobs.executors import ALLOCATOR, ONE_THREAD
from shardmill.storage.caches.home import worker_env

_PROGRAM = (
    "import gc, json, sys; gc.disable(); sys.path[:], *arguments = json.loads(sys.argv[1]); "
    "from shardmill.jobs.executors.fork_server import serve; serve(*arguments)"
)
_PR_SET_PDEATHSIG = 1

_started_early: list["ForkServer"] = []


class ForkServer:
    """Starts the server, which imports `modules`. It knows its workers by number, from 0."""

    def __init__(self, *modules: str) -> None:
        self._link, theirs = Pipe()
        self._has_workers = False
        arguments = [list(map(str, sys.path)), theirs.fileno(), os.getpid(), modules]
        # The server and its workers inherit this mask, so that Ctrl-C reaches only the driver.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, json.dumps(arguments)],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=_environment(),
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
            theirs.close()

    def fork(self, body: Callable[[Connection], None], env: dict[str, str]) -> Connection:
        """Start a worker that calls `body` with one end of a link, and return the other end.

        This does not wait. If the worker cannot be started, the link reads as closed.
        """
        ours, theirs = Pipe()
        self._has_workers = True
        with theirs, contextlib.suppress(ConnectionError):
            self._link.send(("fork", body, _environment() | env))
            send_handle(self._link, theirs.fileno(), self._process.pid)
        return ours

    def wait(self, worker: int) -> int:
        """Return a worker's exit status as `Popen.wait` does, or the server's if that has died."""
        try:
            self._link.send(("wait", worker))
            return self._link.recv()
        except (EOFError, OSError):
            return self._process.wait()

    def close(self) -> None:
        """Kill the workers, and wait until they and the server are gone."""
        if not self._has_workers:
            self._process.kill()  # it may still be importing
        with self._link, contextlib.suppress(OSError):
            self._link.send(("stop",))
        self._process.wait()


@contextlib.contextmanager
def started_early(module: str) -> Iterator[None]:
    """Start the next pool's server now, so that it imports `module` while this process does."""
    _started_early.append(ForkServer(module))
    try:
        yield
    finally:
        if _started_early:
            _started_early.pop().close()


def next_server() -> ForkServer:
    return _started_early.pop() if _started_early else ForkServer()


def serve(descriptor: int, driver: int, modules: list[str]) -> None:
    """Run the server, which talks to the driver through the file `descriptor`."""
    _die_with(driver)
    for module in modules:
        importlib.import_module(module)
    gc.freeze()  # modules last as long as the process, so there is no use in searching them
    gc.enable()
    link = Connection(descriptor)
    workers: list[int] = []  # their process ids
    statuses: dict[int, int] = {}  # of those that have ended, by process id
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            match link.recv():
                case "fork", body, env:
                    workers.append(_fork(link, body, env))
                case "wait", number:
                    if (pid := workers[number]) not in statuses:
                        statuses[pid] = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
                    link.send(statuses[pid])
                case _:
                    break
    running = set(workers).difference(statuses)
    for pid in running:
        os.kill(pid, signal.SIGKILL)
    for pid in running:
        os.waitpid(pid, 0)
    os._exit(0)


def _fork(link: Connection, body: Callable[[Connection], None], env: dict[str, str]) -> int:
    """Start a worker with the link that the driver sends next, and return its process id."""
    server = os.getpid()
    with Connection(recv_handle(link)) as own_link:
        if pid := os.fork():
            return pid
        try:
            link.close()
            _die_with(server)
            os.environ.update(env)
            body(own_link)
        finally:
            os._exit(1)


def _environment() -> dict[str, str]:
    return ALLOCATOR | os.environ | ONE_THREAD | worker_env()


def _die_with(parent: int) -> None:
    # A process exits when its link closes, but it cannot notice that during a long native call.
    # So on Linux, also ask the kernel to kill it when its parent dies.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
