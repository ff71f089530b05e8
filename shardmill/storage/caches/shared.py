"""A cache of a function's results that threads share."""

import os
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from functools import lru_cache
from typing import Any, Generic, TypeVar

from shardmill.storage.threads import _run

T = TypeVar("T")
Key = TypeVar("Key", bound=Hashable)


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
