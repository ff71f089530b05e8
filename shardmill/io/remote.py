"""Downloading a file, or part of one, so that a dropped connection costs only a moment."""

import math
from collections.abc import Generator, Iterator

from shardmill.io import storage
from shardmill.io.files import InputFile
from shardmill.io.retries import Refused, Retries, Transient, retried

_SMALLEST_REQUEST = 1 << 10
_FIRST_REQUEST = 1 << 18
_LARGEST_REQUEST = 64 << 20
_OVERRUN = 1 << 15  # a piece's last line ends past its stop, and this usually spares a request


def download(
    file: InputFile, start: int = 0, stop: int | None = None, likely_stop: int | None = None
) -> Generator[bytes, None, None]:
    """Stream the bytes from `start` on.

    Most readers find out where to stop only as they read. So requests reach to `likely_stop`,
    and from there on begin small and double, and little is fetched in vain. With neither stop,
    a reader that gets past the first small request is taken to want the rest.
    """
    end = min(file.size or math.inf, math.inf if stop is None else stop)
    goal = stop or (likely_stop + _OVERRUN if likely_stop else start)
    has_goal = bool(stop or likely_stop)
    retries, largest = Retries(file.path), _LARGEST_REQUEST
    while start < end:
        before = start
        until = int(min(start + min(max(abs(goal - start), _FIRST_REQUEST), largest), end))
        try:
            for chunk in _fetch(file, start, until):
                wanted = chunk[: int(min(end - start, len(chunk)))]
                start += len(wanted)
                retries.note_progress()
                yield wanted
                if len(wanted) < len(chunk):
                    return
            if not file.size:
                return
            if start == before:
                raise Transient("the server sent nothing")
            largest, goal = min(2 * largest, _LARGEST_REQUEST), goal if has_goal else file.size
        except Transient as failure:
            # The client discards what it had buffered, so only a smaller request may get through.
            if not isinstance(failure, Refused):
                largest = max((until - before) // 8, _SMALLEST_REQUEST)
            retries.wait_after(failure)


def serves_ranges(file: InputFile) -> bool:
    if not file.is_on_web:
        return True
    from shardmill.io import web

    return file.size > 0 and retried(lambda: web.serves_ranges(file), file.path)


def _fetch(file: InputFile, start: int, stop: int) -> Iterator[bytes]:
    if not file.is_on_web:
        return storage.fetch(file, start, min(stop, file.size))
    from shardmill.io import web

    return web.fetch(file, start, stop if file.size else None)
