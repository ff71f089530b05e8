"""Many requests at once, since each spends its time waiting for a server.

The threads are daemons, which an executor's are not: one may be sitting out a rate limit when the
program ends. A task must not wait for another task.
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


class _Pool:
    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self._tasks: SimpleQueue[tuple[Future, Callable[..., Any], tuple]] = SimpleQueue()
        self._idle, self._unstarted = threading.Semaphore(0), threading.Semaphore(REQUESTS_AT_ONCE)

    def submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        future: Future[T] = Future()
        self._tasks.put((future, function, arguments))
        if not self._idle.acquire(blocking=False) and self._unstarted.acquire(blocking=False):
            threading.Thread(target=self._work, name="shardmill-request", daemon=True).start()
        return future

    def _work(self) -> None:
        while True:
            _run(*self._tasks.get())
            self._idle.release()


def _run(future: Future, function: Callable[..., Any], arguments: tuple) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)


def map_in_threads(
    function: Callable[[T], U], items: Iterable[T], ahead: int = REQUESTS_AT_ONCE
) -> Iterator[U]:
    """Like `map`, with up to `ahead` calls under way."""
    coming: deque[Future[U]] = deque()
    try:
        for item in items:
            coming.append(submit(function, item))
            if len(coming) >= ahead:
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()
    finally:
        for future in coming:
            future.cancel()


submit = _Pool().submit
