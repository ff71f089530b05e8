"""Many requests at once, since each spends its time waiting for a server.

The threads are daemons, which an executor's are not: one may be sitting out a rate limit when the
program ends. A task must not wait for another task.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future
from functools import lru_cache
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

T = TypeVar("T")
U = TypeVar("U")
Key = TypeVar("Key", bound=Hashable)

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


def side_by_side(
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


class SharedCache(Generic[Key, T]):
    """Like `lru_cache`, but threads that miss together share one call, and its failure too."""

    def __init__(self, compute: Callable[..., T], size: int) -> None:
        self._compute, self._size = compute, size
        self.clear()
        os.register_at_fork(after_in_child=self.clear)  # a call under way does not come along

    def __call__(self, key: Key, *arguments: Any) -> T:
        """`arguments` go to the call after the key, and are no part of it."""
        answer, is_new = self._answer(key)
        if is_new:
            _run(answer, self._compute, (key, *arguments))
        return answer.result()

    def offer(self, key: Key, value: T) -> None:
        """Take an answer from elsewhere, unless there is one here or one is on its way."""
        answer, is_new = self._answer(key)
        if is_new:
            answer.set_result(value)

    def forget(self, key: Key, stale: T) -> None:
        """Drop an answer, unless another thread has replaced it already."""
        with self._lock:
            slot = self._slots(key)
            if slot and slot[0].done() and not slot[0].exception() and slot[0].result() == stale:
                slot.clear()

    def clear(self) -> None:
        self._lock = threading.Lock()
        self._slots = lru_cache(self._size)(lambda _: list[Future[T]]())

    def _answer(self, key: Key) -> tuple[Future[T], bool]:
        """Return the answer to come, and whether it is for the caller to give."""
        with self._lock:
            slot = self._slots(key)
            if is_new := not slot or (slot[0].done() and slot[0].exception() is not None):
                slot[:] = [Future()]
            return slot[0], is_new


submit = _Pool().submit
