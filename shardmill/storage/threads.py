"""Runs many requests at once, since each spends most of its time waiting for a server.

The threads are daemons, and only the `Future` is the library's, because neither of its pools fits:

- Python joins the threads of a `ThreadPoolExecutor` at exit. A request that is stalled, or waiting
  out a rate limit, would hold up Ctrl-C and the end of a program for minutes.
- Creating a `multiprocessing.pool.ThreadPool` fixes the program's start method, so a user's later
  `set_start_method("spawn")` fails. It also costs more CPU time for each request.

The whole process shares the threads, so a task must never wait for another task.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
U = TypeVar("U")

REQUESTS_AT_ONCE = 64


class _DaemonPool:
    def __init__(self) -> None:
        self._reset()
        # A forked child, such as a DataLoader worker, has none of its parent's threads.
        os.register_at_fork(after_in_child=self._reset)

    def submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        """Queue a call, and start a thread for it if none is idle and the limit allows."""
        future: Future[T] = Future()
        self._tasks.put((future, function, arguments))
        if not self._idle.acquire(blocking=False) and self._unstarted.acquire(blocking=False):
            threading.Thread(target=self._work, name="shardmill-request", daemon=True).start()
        return future

    def _reset(self) -> None:
        self._tasks: SimpleQueue[tuple[Future, Callable[..., Any], tuple]] = SimpleQueue()
        self._idle = threading.Semaphore(0)
        self._unstarted = threading.Semaphore(REQUESTS_AT_ONCE)

    def _work(self) -> None:
        while True:
            run_into_future(*self._tasks.get())
            self._idle.release()


submit = _DaemonPool().submit


def run_into_future(future: Future, function: Callable[..., Any], arguments: tuple) -> None:
    """Make a call unless `future` was cancelled, and store its result or its exception there."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)


def map_in_threads(
    function: Callable[[T], U], items: Iterable[T], at_once: int = REQUESTS_AT_ONCE
) -> Iterator[U]:
    """Yield what `map` would, in order, with up to `at_once` calls under way."""
    pending: deque[Future[U]] = deque()
    try:
        for item in items:
            pending.append(submit(function, item))
            if len(pending) >= at_once:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()
