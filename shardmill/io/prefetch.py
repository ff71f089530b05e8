"""Run an iterator ahead of its consumer."""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

T = TypeVar("T")

Result = tuple[Any, BaseException | None]


class Prefetcher(Generic[T]):
    """Keeps `depth` items ready. An error is raised in the consumer, at the place of its item.

    The thread makes one item for each order that it gets. An executor would do the same, at a
    cost for each item that is half that of making a batch.
    """

    def __init__(self, items: Iterator[T], depth: int) -> None:
        self._items, self._depth, self._process = items, depth, os.getpid()
        self._orders: SimpleQueue[bool] = SimpleQueue()
        self._results: SimpleQueue[Result] = SimpleQueue()
        if depth == 0:
            return
        for _ in range(depth):
            self._orders.put(True)
        work = items, self._orders, self._results
        thread = threading.Thread(target=_work, args=work, name="shardmill-prefetch", daemon=True)
        thread.start()
        # Also when this is collected, and at exit: a thread left inside native code could crash.
        self._dismiss = weakref.finalize(self, _dismiss, thread, self._orders)

    def __iter__(self) -> "Prefetcher[T]":
        return self

    def __next__(self) -> T:
        if self._depth == 0:
            return next(self._items)
        self._orders.put(True)
        item, error = self._results.get()
        if error is not None:
            self.close()
            raise error
        return item

    @property
    def was_forked(self) -> bool:
        """Whether this is a copy in a child process, where there is no thread to wait for."""
        return os.getpid() != self._process

    def close(self) -> None:
        """End the thread once its present item is made. No more items come after this."""
        depth, self._depth, self._items = self._depth, 0, iter(())
        if depth:
            self._dismiss()


def _work(items: Iterator[Any], orders: SimpleQueue[bool], results: SimpleQueue[Result]) -> None:
    try:
        while orders.get():
            results.put((next(items), None))
    except BaseException as error:  # StopIteration too
        results.put((None, error))


def _dismiss(thread: threading.Thread, orders: SimpleQueue[bool]) -> None:
    with suppress(Empty):
        while True:
            orders.get_nowait()
    orders.put(False)
    if thread is not threading.current_thread():  # the collector may run in any thread
        thread.join()
