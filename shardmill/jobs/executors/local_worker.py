"""The program of a local worker process."""

import ctypes
import os
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection

from shardmill.errors import ShardmillError
from shardmill.jobs.orders import Encode, Order
from shardmill.jobs.worker import Worker

_PR_SET_PDEATHSIG = 1


def serve(descriptor: int, parent: int) -> None:
    _end_with(parent)
    link, sending = Connection(descriptor), threading.Lock()
    queues: dict[bool, queue.SimpleQueue[Order]] = {
        True: queue.SimpleQueue(),
        False: queue.SimpleQueue(),
    }

    def listen() -> None:
        while True:
            order = link.recv()
            queues[isinstance(order, Encode)].put(order)

    def work(worker: Worker, is_encode: bool) -> None:
        while True:
            answer = worker.answer(queues[is_encode].get())
            with sending:
                link.send((is_encode, answer))

    def main() -> None:
        link.send(None)
        worker = link.recv()
        for job in (listen, lambda: work(worker, False)):
            threading.Thread(target=_run_or_exit, args=[job], daemon=True).start()
        work(worker, True)

    _run_or_exit(main)


def _run_or_exit(job: Callable[[], None]) -> None:
    """A thread that ended alone would leave the driver waiting."""
    try:
        job()
    except (EOFError, ConnectionError):
        pass  # the driver is gone
    except (ShardmillError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _end_with(parent: int) -> None:
    """The closed link ends a worker anywhere. Linux can also end one inside a long native call."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
