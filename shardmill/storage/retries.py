"""What every remote store needs: bounded retries, and a cache that spares repeated requests."""

import math
import os
import re
import threading
from collections.abc import Callable, Hashable, Mapping
from functools import lru_cache
from time import monotonic, sleep
from typing import Generic, TypeVar

from shardmill.console import say, say_once
from shardmill.errors import ShardmillError

T = TypeVar("T")
Key = TypeVar("Key", bound=Hashable)

RETRY_STATUSES = (408, 425, 429, 500, 502, 503, 504, 520, 521, 522, 524)
_WAITS = (0, 0, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30)  # seconds before each retry
_FIRST_CONTACT_RETRIES = 5  # a mistyped host should not take a minute to report
_LONGEST_WAIT = 300  # the Hub counts requests in windows of five minutes
_WAIT_WORTH_A_NOTE = 4
_HUB_ADVICE = "The Hub limits requests, and allows more with a token: set HF_TOKEN"


class TransientError(ShardmillError):
    """A failure that a retry may cure."""

    wait = 0  # seconds that the server asked us to stay away
    advice = ""


class StatusError(TransientError):
    """An HTTP status that is worth a retry. The size of the request was not at fault."""

    def __init__(self, status: int, headers: Mapping[str, str], by_hub: bool = False) -> None:
        super().__init__(f"HTTP {status}")
        # From Retry-After, or from the Hub's `RateLimit: "resolvers";r=0;t=55`.
        asked = re.fullmatch(r"(\d+)", headers.get("Retry-After", ""))
        asked = asked or re.search(r"r\s*=\s*0\s*;\s*t\s*=\s*(\d+)", headers.get("RateLimit", ""))
        self.wait = int(asked[1]) if asked else 0
        if by_hub and status == 429:
            self.advice = _HUB_ADVICE


class Retries:
    """Counts failures in a row, so that a long download may drop any number of times."""

    _noted = (-math.inf, 0.0)  # when, and of how long a wait. An outage meets many threads at once

    def __init__(self, path: str, first_contact: bool = False) -> None:
        self._path, self._limit = path, _FIRST_CONTACT_RETRIES if first_contact else len(_WAITS)
        self.failures = 0

    def wait_after(self, failure: TransientError) -> None:
        if self.failures == self._limit:
            raise ShardmillError(
                f"{self._path}: gave up after {self._limit + 1} attempts ({failure}). "
                f"{failure.advice or 'Check the address and the connection'}, "
                "then run the same command again"
            ) from None
        seconds = min(max(_WAITS[self.failures], failure.wait), _LONGEST_WAIT)
        self.failures += 1
        when, wait = Retries._noted
        if seconds >= _WAIT_WORTH_A_NOTE and (seconds > wait or monotonic() - when > wait):
            Retries._noted = monotonic(), seconds
            say(f"{self._path}: {failure}; trying again in {seconds:g} s")
        if failure.advice:
            say_once(f"{failure}. {failure.advice}")
        sleep(seconds)


def retried(action: Callable[[], T], path: str, first_contact: bool = False) -> T:
    retries = Retries(path, first_contact)
    while True:
        try:
            return action()
        except TransientError as failure:
            retries.wait_after(failure)


class SharedCache(Generic[Key, T]):
    """Like `lru_cache`, but threads that miss together make one call between them."""

    def __init__(self, compute: Callable[[Key], T], size: int) -> None:
        self._compute, self._size = compute, size
        self.clear()
        os.register_at_fork(after_in_child=self.clear)  # a lock's holder does not come along

    def __call__(self, key: Key) -> T:
        lock, found = self._slot(key)
        with lock:
            if not found:
                found.append(self._compute(key))
            return found[0]

    def offer(self, key: Key, value: T) -> None:
        """Take an answer from elsewhere, unless there is one here or one is on its way."""
        lock, found = self._slot(key)
        if lock.acquire(blocking=False):
            found[:] = found or [value]
            lock.release()

    def forget(self, key: Key, stale: T) -> None:
        """Drop an answer, unless another thread has replaced it already."""
        lock, found = self._slot(key)
        with lock:
            if found and found[0] is stale:
                found.clear()

    def clear(self) -> None:
        self._lock = threading.Lock()
        self._slots = lru_cache(self._size)(lambda _: (threading.Lock(), list[T]()))

    def _slot(self, key: Key) -> tuple[threading.Lock, list[T]]:
        with self._lock:
            return self._slots(key)
