"""Run an iterator ahead of its consumer."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_END = object()


class Prefetcher(Generic[T]):
    """Keeps `depth` items ready. An error is raised in the consumer, at the place of its item."""

    def __init__(self, items: Iterator[T], depth: int) -> None:
        self._items, self._depth = items, depth
        self._ahead: deque[Future[Any]] = deque()
        self._worker: ThreadPoolExecutor | None = None

    def __iter__(self) -> "Prefetcher[T]":
        return self

    def __next__(self) -> T:
        if self._depth == 0:
            return next(self._items)
        if self._worker is None:
            # The thread of an executor also ends when the executor is collected.
            self._worker = ThreadPoolExecutor(1, "shardmill-prefetch")
        while len(self._ahead) <= self._depth:
            self._ahead.append(self._worker.submit(next, self._items, _END))
        item = self._ahead.popleft().result()
        if item is _END:
            raise StopIteration
        return item

    def pause(self) -> None:
        """End the thread once its present item is made. Nothing is lost, and `next` goes on."""
        worker, self._worker = self._worker, None
        if worker is None:
            return
        # Newest first: the thread works from the oldest, so what is left has no gaps.
        while self._ahead and self._ahead[-1].cancel():
            self._ahead.pop()
        with suppress(RuntimeError):  # the collector may call this in the very thread it would join
            worker.shutdown()
