"""Workers as processes on this machine.

They are fresh interpreters, not forks, and unlike multiprocessing's they never import the
program that started them.
"""

import ctypes
import itertools
import json
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

from shardmill.console import say
from shardmill.cores import usable_cores
from shardmill.errors import ShardmillError, named
from shardmill.jobs.executors import LANES, ONE_THREAD, Event, Handler, Response, WorkerReady
from shardmill.storage.caches.home import worker_env

_PROGRAM = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from shardmill.jobs.executors.local import serve; serve(*map(int, sys.argv[2:]))"
)
_PR_SET_PDEATHSIG = 1


class LocalPool:
    """A `Pool` of processes. If one dies, the job stops with `WorkerDied`.

    With `gpus`, the workers take turns at those, and each sees only its own.
    """

    def __init__(self, handler: Handler, gpus: Sequence[str] = ()) -> None:
        self._handler, self._pickled, self._gpus = handler, b"", itertools.cycle(gpus)
        self.capacity = len(gpus) or usable_cores()
        self._processes: list[subprocess.Popen] = []
        self._links: list[Connection] = []

    def start(self, count: int) -> None:
        # Workers inherit this signal mask, so that Ctrl-C reaches only the driver.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            for _ in range(count):
                self._start_one()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        self._pickled = pickle.dumps(self._handler)

    def send(self, worker: int, lane: int, request: Any) -> None:
        try:
            self._links[worker].send((lane, pickle.dumps(request)))
        except OSError:
            raise self._died_error(worker) from None

    def events(self, timeout: float) -> list[Event]:
        ready = set(wait(self._links, timeout))
        return [self._receive(worker) for worker, link in enumerate(self._links) if link in ready]

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        for process, link in zip(self._processes, self._links, strict=True):
            process.wait()
            link.close()

    def _start_one(self) -> None:
        ours, theirs = Pipe()
        env = os.environ | ONE_THREAD | worker_env()
        if gpu := next(self._gpus, None):
            env["CUDA_VISIBLE_DEVICES"] = gpu
        with theirs:
            import_path = json.dumps([str(folder) for folder in sys.path])
            arguments = [import_path, str(theirs.fileno()), str(os.getpid())]
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=env,
            )
        self._processes.append(process)
        self._links.append(ours)

    def _receive(self, worker: int) -> Event:
        try:
            if (message := self._links[worker].recv()) is not None:
                return Response(worker, *message)
            self._links[worker].send_bytes(self._pickled)  # None asks for the handler
        except (EOFError, OSError):
            raise self._died_error(worker) from None
        return WorkerReady(worker)

    def _died_error(self, worker: int) -> ShardmillError:
        status = self._processes[worker].wait()
        cause = f"exit status {status}" if status >= 0 else signal.Signals(-status).name
        advice = f", with fewer {named('workers')} if memory ran out" if cause == "SIGKILL" else ""
        return WorkerDied(f"a worker died ({cause}). Run the same job again to carry on{advice}")


class WorkerDied(ShardmillError):
    """A worker was killed or crashed, which is no fault of the job's input or settings."""


def serve(descriptor: int, parent: int) -> None:
    """Run a worker process, which talks to the driver through the file `descriptor`."""
    # A worker exits when its link closes, but it cannot notice that during a long native call.
    # So on Linux, also ask the kernel to kill it when the driver dies.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
    link, sending = Connection(descriptor), threading.Lock()
    queues = [queue.SimpleQueue[bytes]() for _ in LANES]

    def listen() -> None:
        while True:
            lane, request = link.recv()
            queues[lane].put(request)

    def work(handler: Handler, lane: int) -> None:
        while True:
            result = handler.handle(pickle.loads(queues[lane].get()))
            with sending:
                link.send((lane, result))

    def main() -> None:
        link.send(None)  # asks for the handler
        pickled = link.recv_bytes()
        # Listen first: loading takes a while, and a large request would hold the driver up.
        threading.Thread(target=_run_or_exit, args=[listen], daemon=True).start()
        handler = pickle.loads(pickled)
        threading.Thread(target=_run_or_exit, args=[lambda: work(handler, 1)], daemon=True).start()
        work(handler, 0)

    _run_or_exit(main)


def _run_or_exit(body: Callable[[], None]) -> None:
    """Run a thread's body, then exit the process. Otherwise the driver would wait for ever."""
    try:
        body()
    except (EOFError, ConnectionError):
        pass  # the driver is gone
    except (ShardmillError, OSError) as error:
        say(f"error: {error}")
    except BaseException:
        say(traceback.format_exc().rstrip())
    os._exit(1)
