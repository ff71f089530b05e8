"""Lets the ranks of several machines share the Hub's download links, through torch's own store."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from shardmill.storage.stores import hub_links


@contextlib.contextmanager
def sharing_hub_links(store: dist.Store) -> Iterator[None]:
    """Have one rank ask the Hub for each link, and the others take it from `store`."""
    with contextlib.closing(_RankBoard(store)) as board, hub_links.shared_through(board):
        yield


class _RankBoard:
    """Keeps the links in torch's store. The loader's threads may call it after it is closed."""

    def __init__(self, store: dist.Store) -> None:
        self._store: dist.Store | None = dist.PrefixStore("hub-links", store)
        self._lock = threading.Lock()

    def get(self, key: str) -> str:
        return self._call("get", key).decode() if self._call("check", [key]) else ""

    def put(self, key: str, link: str) -> None:
        self._call("set", key, link)

    @contextlib.contextmanager
    def claim(self, key: str) -> Iterator[None]:
        if self._call("add", f"{key}.claims", 1) > 1:
            raise BlockingIOError
        try:
            yield
        finally:
            self._call("delete_key", f"{key}.claims")

    def close(self) -> None:
        with self._lock:
            self._store = None

    def _call(self, method: str, *arguments: Any) -> Any:
        with self._lock, contextlib.suppress(RuntimeError):
            if self._store is not None:
                return getattr(self._store, method)(*arguments)
        raise ConnectionError("the other ranks have left")
