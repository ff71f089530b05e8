"""Workers as processes on this machine.

They are fresh interpreters, not forks, and unlike multiprocessing's they never import the
program that started them.
"""

import json
import os
import pickle
import signal
import socket
import subprocess
import sys
from multiprocessing.connection import Connection, wait

from shardmill.errors import ShardmillError
from shardmill.jobs.cores import usable_cores
from shardmill.jobs.executors.pool import ONE_THREAD, Answered, Event, Ready
from shardmill.jobs.orders import Order
from shardmill.jobs.worker import Worker

_PROGRAM = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from shardmill.jobs.executors.local_worker import serve; serve(*map(int, sys.argv[2:]))"
)


class LocalPool:
    def __init__(self, worker: Worker) -> None:
        self._worker, self._pickled = worker, b""
        self._processes: list[subprocess.Popen] = []
        self._links: list[Connection] = []
        self._numbers: dict[object, int] = {}

    @property
    def capacity(self) -> int:
        return usable_cores()

    def start(self, count: int) -> None:
        # Workers inherit the block, so that Ctrl-C reaches the driver alone.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            for _ in range(count):
                self._start_one()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        self._pickled = pickle.dumps(self._worker)

    def send(self, worker: int, order: Order) -> None:
        try:
            self._links[worker].send(order)
        except OSError:
            raise self._death(worker) from None

    def events(self, timeout: float) -> list[Event]:
        return [self._receive(self._numbers[link]) for link in wait(self._links, timeout)]

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        for process, link in zip(self._processes, self._links, strict=True):
            process.wait()
            link.close()

    def _start_one(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            arguments = [json.dumps(list(map(str, sys.path))), theirs.fileno(), os.getpid()]
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | ONE_THREAD,
            )
        self._processes.append(process)
        self._links.append(Connection(ours.detach()))
        self._numbers[self._links[-1]] = len(self._links) - 1

    def _receive(self, worker: int) -> Event:
        try:
            if (message := self._links[worker].recv()) is not None:
                return Answered(worker, *message)
            self._links[worker].send_bytes(self._pickled)
        except (EOFError, OSError):
            raise self._death(worker) from None
        return Ready(worker)

    def _death(self, worker: int) -> ShardmillError:
        status = self._processes[worker].wait()
        cause = f"exit status {status}" if status >= 0 else signal.Signals(-status).name
        advice = ", with fewer --workers if memory ran out" if cause == "SIGKILL" else ""
        return WorkerDied(f"a worker died ({cause}). Run the same command to carry on{advice}")


class WorkerDied(ShardmillError):
    pass
