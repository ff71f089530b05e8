"""Run an iterator ahead of its consumer, in a thread."""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_Results = SimpleQueue[tuple[Any, BaseException | None]]


class Prefetcher(Generic[T]):
    """Starts on `items` at once and keeps `depth` of them ready. Errors are raised in their turn.

    The thread stops after its present item when this is closed or dropped. With `join`, that and
    the interpreter's exit wait for it, since a thread left inside native code could crash. Pass
    `join=False` for downloads, whose thread may be sitting out a rate limit.

    The thread makes one item for each request on a queue. An executor would do the same, at a
    cost for each item that is half that of making a batch.
    """

    def __init__(self, items: Iterator[T], depth: int, *, join: bool = True) -> None:
        self._items, self._depth, self._pid = items, depth, os.getpid()
        self._requests: SimpleQueue[bool] = SimpleQueue()
        self._results: _Results = SimpleQueue()
        if depth == 0:
            return
        for _ in range(depth):
            self._requests.put(True)
        work = items, self._requests, self._results
        thread = threading.Thread(target=_work, args=work, name="shardmill-prefetch", daemon=True)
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
        depth, self._depth, self._items = self._depth, 0, iter(())
        if depth:
            self._stop()


def _work(items: Iterator[Any], requests: SimpleQueue[bool], results: _Results) -> None:
    try:
        while requests.get():
            results.put((next(items), None))
    except StopIteration:
        results.put((None, StopIteration()))  # a new one, whose traceback holds no buffers
    except BaseException as error:
        results.put((None, error))


def _stop(requests: SimpleQueue[bool], joined: threading.Thread | None) -> None:
    with suppress(Empty):
        while True:
            requests.get_nowait()
    requests.put(False)
    if joined and joined is not threading.current_thread():  # the collector runs in any thread
        joined.join()
