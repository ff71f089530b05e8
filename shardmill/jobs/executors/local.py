"""Workers as processes on this machine. fork_server.py starts and ends them."""

import itertools
import os
import pickle
import queue
import signal
import threading
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

from shardmill.console import say
from shardmill.cores import usable_cores
from shardmill.errors import ShardmillError, named
from shardmill.jobs.executors import LANES, Event, Handler, Response, WorkerReady
from shardmill.jobs.executors.fork_server import next_server


class LocalPool:
    """A `Pool` of processes. If one dies, the job stops with `WorkerDied`.

    With `gpus`, the workers take turns at those, and each sees only its own.
    """

    def __init__(self, handler: Handler, gpus: Sequence[str] = ()) -> None:
        self._handler, self._pickled, self._gpus = handler, b"", itertools.cycle(gpus)
        self.capacity = len(gpus) or usable_cores()
        self._server = next_server()
        self._links: list[Connection] = []

    def start(self, count: int) -> None:
        for _ in range(count):
            gpu = next(self._gpus, None)
            self._links.append(
                self._server.fork(serve, {"CUDA_VISIBLE_DEVICES": gpu} if gpu else {})
            )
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
        self._server.close()
        for link in self._links:
            link.close()

    def _receive(self, worker: int) -> Event:
        try:
            if (message := self._links[worker].recv()) is not None:
                return Response(worker, *message)
            self._links[worker].send_bytes(self._pickled)  # None asks for the handler
        except (EOFError, OSError):
            raise self._died_error(worker) from None
        return WorkerReady(worker)

    def _died_error(self, worker: int) -> ShardmillError:
        status = self._server.wait(worker)
        cause = f"exit status {status}" if status >= 0 else signal.Signals(-status).name
        advice = f", with fewer {named('workers')} if memory ran out" if cause == "SIGKILL" else ""
        return WorkerDied(f"a worker died ({cause}). Run the same job again to carry on{advice}")


class WorkerDied(ShardmillError):
    """A worker was killed or crashed, which is no fault of the job's input or settings."""


def serve(link: Connection) -> None:
    """Run a worker process, which talks to the driver through `link`."""
    sending = threading.Lock()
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
