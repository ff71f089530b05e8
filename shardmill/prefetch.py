"""Run an iterator ahead of its consumer, in a thread."""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_Results = SimpleQueue[tuple[Any, BaseException | None]]  # an item, or an error


class Prefetcher(Generic[T]):
    """Starts on `items` at once, and keeps `depth` of them ready. A depth of 0 uses no thread.

    An error in the thread is raised to the consumer, after the items that came before it.

    When this is closed or dropped, the thread stops after its present item. With `join`, closing
    and the interpreter's exit wait for that, because a thread left inside native code could crash.
    Pass `join=False` for downloads, whose thread may be waiting out a rate limit.

    This uses two plain queues and not `concurrent.futures`, whose cost for each item is about half
    that of making a batch.
    """

    def __init__(self, items: Iterator[T], depth: int, *, join: bool = True) -> None:
        self._items, self._depth, self._pid = items, depth, os.getpid()
        self._requests: SimpleQueue[bool] = SimpleQueue()  # True for one more item, False to stop
        self._results: _Results = SimpleQueue()
        if depth == 0:
            return
        for _ in range(depth):
            self._requests.put(True)
        # The thread must not refer to `self`, or dropping this object would never stop it.
        # It gets the caller's context, so that its errors spell settings in the same way.
        work = partial(copy_context().run, _work, items, self._requests, self._results)
        thread = threading.Thread(target=work, name="shardmill-prefetch", daemon=True)
        thread.start()
        self._stop = weakref.finalize(self, _stop, self._requests, thread if join else None)

    def __iter__(self) -> "Prefetcher[T]":
        return self

    def __next__(self) -> T:
        if self._depth == 0:
            return next(self._items)
        self._requests.put(True)
        item, error = self._results.get()
        if error is not None:
            self.close()
            raise error
        return item

    @property
    def is_ready(self) -> bool:
        """Whether `next` would return without waiting for the thread."""
        return self._depth == 0 or not self._results.empty()

    @property
    def was_forked(self) -> bool:
        """Whether this is a copy in a child process, where there is no thread to wait for."""
        return os.getpid() != self._pid

    def close(self) -> None:
        """Stop the thread. No more items come after this."""
        has_thread = self._depth > 0
        self._depth, self._items = 0, iter(())
        if has_thread:
            self._stop()


def _work(items: Iterator[Any], requests: SimpleQueue[bool], results: _Results) -> None:
    try:
        while requests.get():
            results.put((next(items), None))
    except StopIteration:
        results.put((None, StopIteration()))  # a new one, whose traceback holds no buffers
    except BaseException as error:
        results.put((None, error))


def _stop(requests: SimpleQueue[bool], to_join: threading.Thread | None) -> None:
    """Withdraw the requests that are waiting, and tell the thread to stop."""
    with suppress(Empty):
        while True:
            requests.get_nowait()
    requests.put(False)
    # The garbage collector may call this in any thread, and a thread cannot wait for itself.
    if to_join and to_join is not threading.current_thread():
        to_join.join()
