"""A cache for answers that cost a request, shared by the threads that read ahead."""

import os
import threading
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class Memo(Generic[Key, Value]):
    """Like `lru_cache`, but threads that miss together make one call between them."""

    def __init__(self, compute: Callable[[Key], Value], size: int) -> None:
        self._compute, self._size = compute, size
        self.clear()
        os.register_at_fork(after_in_child=self.clear)  # a lock's holder does not come along

    def __call__(self, key: Key) -> Value:
        lock, found = self._slot(key)
        with lock:
            if not found:
                found.append(self._compute(key))
            return found[0]

    def offer(self, key: Key, value: Value) -> None:
        """Take an answer from elsewhere, unless there is one here or one is on its way."""
        lock, found = self._slot(key)
        if lock.acquire(blocking=False):
            found[:] = found or [value]
            lock.release()

    def forget(self, key: Key, stale: Value) -> None:
        """Drop an answer, unless another thread has replaced it already."""
        lock, found = self._slot(key)
        with lock:
            if found and found[0] is stale:
                found.clear()

    def clear(self) -> None:
        self._lock = threading.Lock()
        self._slots = lru_cache(self._size)(lambda _: (threading.Lock(), list[Value]()))

    def _slot(self, key: Key) -> tuple[threading.Lock, list[Value]]:
        with self._lock:
            return self._slots(key)
