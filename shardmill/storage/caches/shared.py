"""A cache of a function's results that threads share."""

import os
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from functools import lru_cache
from typing import Any, Generic, TypeVar

from shardmill.storage.threads import run_into_future

T = TypeVar("T")
Key = TypeVar("Key", bound=Hashable)


class SharedCache(Generic[Key, T]):
    """Caches a function's results like `lru_cache`, but makes only one call for each key at a time.

    Threads that miss together wait for that call, and share its result or its exception. An
    exception is not cached: the next miss calls again.
    """

    def __init__(self, compute: Callable[..., T], size: int) -> None:
        self._compute, self._size = compute, size
        self.clear()
        os.register_at_fork(after_in_child=self.clear)  # a pending call would never end there

    def __call__(self, key: Key, *arguments: Any) -> T:
        """Return the result for `key`. On a miss, the function also gets `arguments`."""
        future, is_new = self._future_for(key)
        if is_new:
            run_into_future(future, self._compute, (key, *arguments))
        return future.result()

    def offer(self, key: Key, value: T) -> None:
        """Store a result that came from elsewhere, unless the key has one or a call is pending."""
        future, is_new = self._future_for(key)
        if is_new:
            future.set_result(value)

    def forget(self, key: Key, stale: T) -> None:
        """Drop the result `stale`, unless another thread has replaced it already."""
        with self._lock:
            slot = self._slots(key)
            if slot and slot[0].done() and not slot[0].exception() and slot[0].result() == stale:
                slot.clear()

    def clear(self) -> None:
        self._lock = threading.Lock()
        # Each key's slot is a list that holds one future, or none.
        self._slots = lru_cache(self._size)(lambda _: list[Future[T]]())

    def _future_for(self, key: Key) -> tuple[Future[T], bool]:
        """Return the key's future, and whether it is new, so that the caller must complete it."""
        with self._lock:
            slot = self._slots(key)
            is_new = not slot or (slot[0].done() and slot[0].exception() is not None)
            if is_new:
                slot[:] = [Future()]
            return slot[0], is_new
