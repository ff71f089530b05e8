"""Lets a download go on while its earlier batches are being tokenized."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")

_BATCHES_AHEAD = 8


def read_ahead(items: Iterator[Item]) -> Iterator[Item]:
    reader = ThreadPoolExecutor(1)

    def fetch() -> Item | None:
        return next(items, None)

    try:
        coming = deque(reader.submit(fetch) for _ in range(_BATCHES_AHEAD))
        while (item := coming.popleft().result()) is not None:
            coming.append(reader.submit(fetch))
            yield item
    finally:
        reader.shutdown(cancel_futures=True)
