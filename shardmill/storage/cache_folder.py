"""A folder of copies that stays under a size, for all the processes of a machine.

Files lie in groups, which their readers keep locked. Room is made by removing files of the groups
that nobody reads, the longest unused first. A draft has its final size from the start, so it
counts, and its writer locks it, so what a killed one left can be told.
"""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from shardmill.errors import ShardmillError
from shardmill.storage.atomic import DRAFT_SUFFIX

_GROUP_PREFIX = "shardmill-v1-"  # nothing else in the user's folder is ever touched


class NoRoom(Exception):
    """The groups in use leave too little."""


class Claimed(Exception):
    """Another process or thread is writing that file, or has just written it."""


@dataclass(frozen=True)
class CacheFolder:
    root: Path
    size: int | None  # None: half of the room that the disk has for it

    def group(self, name: str) -> Path:
        return self.root / f"{_GROUP_PREFIX}{name}"

    def hold(self, group: Path) -> int:
        """Keep a group's files from removal, until the descriptor is closed."""
        try:
            group.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(group, os.O_RDONLY)
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        except OSError as error:
            raise ShardmillError(
                f"{self.root} cannot hold a cache ({error.strerror}): name a folder on a local disk"
            ) from None
        with contextlib.suppress(OSError):  # it may be another user's
            os.utime(group)
        return descriptor

    def add(
        self, path: Path, size: int, chunks: Iterable[bytes | memoryview], is_dear: bool = False
    ) -> None:
        """Write a file of a group, which appears only if `chunks` end without an error.

        Files with no suffix give way to one that `is_dear`, even in its own group.
        """
        draft = path.with_name(path.name + DRAFT_SUFFIX)
        with contextlib.ExitStack() as stack:
            with self._counting():
                files = self._files()
                if draft in files or path in files:
                    raise Claimed
                spare = [f for f in files if is_dear and f.parent == path.parent and not f.suffix]
                self._make_room(files, size, spare)
                stack.enter_context(one_at_a_time(draft))
                os.truncate(draft, size)
            try:
                with draft.open("r+b") as file:
                    file.writelines(chunks)
                    file.flush()
                    os.fsync(file.fileno())
                with self._counting():  # or a count could miss both names
                    draft.replace(path)
            except BaseException:
                draft.unlink(missing_ok=True)
                raise

    def _counting(self) -> contextlib.AbstractContextManager[None]:
        return one_at_a_time(self.root / f".{_GROUP_PREFIX}lock")

    def _files(self) -> dict[Path, int]:
        """With their sizes, after removing the drafts of killed processes."""
        files = {}
        for path in self.root.glob(f"{_GROUP_PREFIX}*/*"):
            with contextlib.suppress(FileNotFoundError):
                if path.suffix == DRAFT_SUFFIX:
                    with _if_free(path) as is_free:
                        if is_free:
                            path.unlink()
                files[path] = path.stat().st_size
        return files

    def _make_room(self, files: dict[Path, int], size: int, spare: list[Path]) -> None:
        held = sum(files.values())
        limit = self.size or (held + shutil.disk_usage(self.root).free) // 2

        def remove(candidates: Iterable[Path]) -> None:
            nonlocal held
            for file in candidates:
                if size <= limit < held + size:
                    file.unlink(missing_ok=True)
                    held -= files[file]

        for group in sorted({file.parent for file in files}, key=os.path.getmtime):
            with _if_free(group) as is_free:
                remove(file for file in files if is_free and file.parent == group)
        remove(spare)
        if held + size > limit:
            raise NoRoom


@contextlib.contextmanager
def one_at_a_time(path: Path) -> Iterator[None]:
    """Wait for the lock on a file, which is made if it is not there."""
    with path.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # closing would leave it to a forked child


@contextlib.contextmanager
def _if_free(path: Path) -> Iterator[bool]:
    """Whether nobody holds a lock on a file or a folder. If so, nobody gets one meanwhile."""
    descriptor, is_free = os.open(path, os.O_RDONLY), False
    try:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_free = True
        yield is_free
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
