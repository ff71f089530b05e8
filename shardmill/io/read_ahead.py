"""Lets downloads go on while earlier text is being tokenized."""

import threading
import weakref
from collections.abc import Iterator
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")


class ReadAhead(Generic[Item]):
    """Starts on an iterator at once, in a thread that stays up to `depth` items ahead.

    An error is raised at the place of its item. Nothing ever waits for the thread to end, since
    it may be waiting out a rate limit: it stops by itself once this is dropped.
    """

    def __init__(self, items: Iterator[Item], depth: int) -> None:
        self._results: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
        self._room, dropped = threading.Semaphore(depth), threading.Event()
        work = items, self._results, self._room, dropped
        threading.Thread(target=_work, args=work, daemon=True).start()
        weakref.finalize(self, _dismiss, self._room, dropped).atexit = False

    @property
    def is_ready(self) -> bool:
        """Whether `next` would return without waiting."""
        return not self._results.empty()

    def __iter__(self) -> "ReadAhead[Item]":
        return self

    def __next__(self) -> Item:
        item, error = self._results.get()
        if error is not None:
            self._results.put((None, StopIteration()))
            raise error
        self._room.release()
        return item


def _work(
    items: Iterator[Any], results: SimpleQueue, room: threading.Semaphore, dropped: threading.Event
) -> None:
    try:
        while room.acquire() and not dropped.is_set():
            results.put((next(items), None))
    except StopIteration:
        results.put((None, StopIteration()))  # a new one, whose traceback holds no buffers
    except BaseException as error:
        results.put((None, error))


def _dismiss(room: threading.Semaphore, dropped: threading.Event) -> None:
    dropped.set()
    room.release()
