"""Shares the Hub's download links between processes, so that each is asked for only once.

The Hub limits how often it is asked, and every rank of a run reads every shard. A link lets its
holder read one file for an hour, so it is kept only where no other user can see it.
"""

import contextlib
import functools
import os
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from shardmill.storage.caches.home import writable_cache
from shardmill.storage.lock import file_lock

_LINK_SECONDS = 3600
_LONGEST_WAIT = 5  # for another process's answer, since that process may be suspended


class Board(Protocol):
    """A place where processes leave links for each other. It fails with an OSError."""

    def get(self, key: str) -> str:
        """Return the link, or "" if there is none."""

    def put(self, key: str, link: str) -> None: ...

    def claim(self, key: str) -> AbstractContextManager[None]:
        """Be the one who asks for a link, or raise BlockingIOError."""


_boards: dict[int, Board] = {}  # by process id, so that a forked child does not use its parent's


@contextlib.contextmanager
def shared_through(board: Board) -> Iterator[None]:
    """Use this board in place of the machine's own, as the ranks of several machines do."""
    _boards[os.getpid()] = board
    try:
        yield
    finally:
        del _boards[os.getpid()]


def shared_link(key: str, resolve: Callable[[], str]) -> str:
    """Return the link that another process has, or else resolve it for all."""
    link, deadline = "", time.monotonic() + _LONGEST_WAIT
    with contextlib.suppress(OSError):  # without a board, each process asks for its own
        board = _board()
        while not (link := board.get(key)) and time.monotonic() < deadline:
            try:
                with board.claim(key):
                    if not board.get(key):
                        board.put(key, link := resolve())
                        return link
            except BlockingIOError:
                time.sleep(0.02)
        if not link:
            board.put(key, link := resolve())
    return link or resolve()


def withdraw(key: str, link: str) -> None:
    """Take a refused link off the board, unless it has been replaced already."""
    with contextlib.suppress(OSError):
        board = _board()
        with board.claim(key):
            if board.get(key) == link:
                board.put(key, "")


def _board() -> Board:
    if board := _boards.get(os.getpid()):
        return board
    return _machine_board(writable_cache("") / f"hub-links-{os.getuid()}")


class _PrivateFolder:
    """The board of a machine: a folder of the cache that only its owner can enter."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(0o700, parents=True, exist_ok=True)
        self._check_is_private()
        for path in folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if time.time() - path.stat().st_mtime > _LINK_SECONDS:
                    path.unlink()

    def get(self, key: str) -> str:
        try:
            return (self._folder / key).read_text(errors="replace")
        except FileNotFoundError:
            return ""

    def put(self, key: str, link: str) -> None:
        self._check_is_private()
        draft = self._folder / f"{key}.{os.urandom(4).hex()}"
        draft.touch(0o600)
        draft.write_text(link)
        draft.replace(self._folder / key)

    def claim(self, key: str) -> AbstractContextManager[None]:
        self._check_is_private()  # the lock would make a deleted folder again, for all to read
        return file_lock(self._folder / f"{key}.lock", wait=False)

    def _check_is_private(self) -> None:
        status = self._folder.lstat()
        if status.st_uid != os.getuid() or stat.S_IMODE(status.st_mode) & 0o077:
            raise PermissionError(f"{self._folder} is not private")


_machine_board = functools.cache(_PrivateFolder)
