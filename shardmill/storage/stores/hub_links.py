"""Shares the Hub's download links between processes, so that each is asked for only once.

The Hub rate-limits requests for links, and every rank of a run reads every shard. So processes post
their links on a *board*. Anyone who has a link can read its file for an hour, so a board must be
hidden from other users.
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
from shardmill.storage.file_lock import file_lock

_LINK_SECONDS = 3600
_LONGEST_WAIT = 5  # seconds to wait for another process's link, since it may be suspended


class Board(Protocol):
    """A place where processes leave links for each other. Its methods fail with OSError."""

    def get(self, key: str) -> str:
        """Return the link, or "" if there is none."""

    def put(self, key: str, link: str) -> None: ...

    def claim(self, key: str) -> AbstractContextManager[None]:
        """Claim the job of asking for this link, or raise BlockingIOError if another has it."""


_boards: dict[int, Board] = {}  # by process id, so that a forked child does not use its parent's


@contextlib.contextmanager
def shared_through(board: Board) -> Iterator[None]:
    """Use this board instead of the machine's own, to share links between machines."""
    _boards[os.getpid()] = board
    try:
        yield
    finally:
        del _boards[os.getpid()]


def shared_link(key: str, resolve: Callable[[], str]) -> str:
    """Return the link that is on the board, or else call `resolve` and post its result."""
    link, deadline = "", time.monotonic() + _LONGEST_WAIT
    with contextlib.suppress(OSError):  # without a board, each process asks for its own
        board = _board()
        while not (link := board.get(key)) and time.monotonic() < deadline:
            try:
                with board.claim(key):
                    if not board.get(key):
                        link = resolve()
                        board.put(key, link)
                        return link
            except BlockingIOError:
                time.sleep(0.02)
        if not link:
            link = resolve()
            board.put(key, link)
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
        self._check_is_private()  # the lock would re-create a deleted folder, readable by all
        return file_lock(self._folder / f"{key}.lock", wait=False)

    def _check_is_private(self) -> None:
        status = self._folder.lstat()
        if status.st_uid != os.getuid() or stat.S_IMODE(status.st_mode) & 0o077:
            raise PermissionError(f"{self._folder} is not private")


_machine_board = functools.cache(_PrivateFolder)
