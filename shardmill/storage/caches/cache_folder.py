"""A folder of copies that stays under a size, for all the processes of a machine.

Copies lie in groups, and each has its block checksums beside it. Room is made by removing copies
from the groups that nobody reads, the longest unused first.

A ledger has the bytes in use, so that an addition need not list the folder. Files may be deleted
from outside at any time, which only makes the ledger too high. So the folder is surveyed, and the
ledger set right, when there seems to be no room.
"""

import contextlib
import os
import shutil
import time
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

from shardmill.errors import ShardmillError
from shardmill.storage.atomic import DRAFT_SUFFIX
from shardmill.storage.checksums import (
    SUM,
    Summer,
    blocks_of,
    read_checked,
    salt_of,
    size_of_sums,
)
from shardmill.storage.lock import file_lock

_PREFIX = "shardmill-v1-"  # nothing else in the user's folder is ever touched
_SUMS_SUFFIX = ".blocks"
_SURVEY_SHARE = 0.01  # of the time, at most, while the cache is full


class NoRoom(Exception):
    """The groups in use leave too little."""


class Claimed(Exception):
    """Another process or thread is writing that copy."""


class DamagedCopy(Exception):
    """A copy is not what was written."""


class CacheFolder:
    """The folder at `root`. With no `size`, it takes half of the room that the disk has for it.

    A copy is named by a path in its group's folder. The name must be a hexadecimal digest.
    """

    def __init__(self, root: Path, size: int | None) -> None:
        self.root, self.size = root, size
        self._spare: deque[Path] = deque()  # the copies to remove next, by the last survey
        self._next_survey = 0.0

    def group(self, name: str) -> Path:
        return self.root / f"{_PREFIX}{name}"

    @contextlib.contextmanager
    def reading(self, group: Path) -> Iterator[None]:
        """Keep a group's copies from being removed to make room."""
        with contextlib.ExitStack() as stack:
            try:
                group.mkdir(parents=True, exist_ok=True)
                stack.enter_context(self._marked(f"{group.name}.reader-{os.urandom(8).hex()}"))
                os.utime(group)
            except OSError as error:
                if not isinstance(error, PermissionError) or not group.is_dir():  # another user's
                    raise ShardmillError(
                        f"{self.root} cannot hold a cache ({error.strerror}): name a folder on a "
                        "local disk"
                    ) from None
            yield

    def one_at_a_time(self, group: Path) -> contextlib.AbstractContextManager[None]:
        """Wait until no other process does this for the group."""
        return file_lock(self.root / f".{group.name}.turn")

    def has(self, path: Path) -> bool:
        return path.exists() and sums_of(path).exists()

    def add(
        self, path: Path, size: int, chunks: Iterable[bytes | memoryview], is_vital: bool = False
    ) -> None:
        """Write a copy, unless it is there. It appears only if `chunks` end without an error.

        Even the other copies of its own group give way to one that `is_vital`.
        """
        draft, summer = _draft_of(path), Summer()
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(self._marked(f"{path.parent.name}.{path.name}"))
            except BlockingIOError:
                raise Claimed from None
            if self.has(path):
                return
            self._reserve(path, size, is_vital)
            try:
                # Nothing is synced: what a power cut spoils fails its checksums.
                with draft.open("r+b") as file:
                    for chunk in chunks:
                        summer.update(chunk)
                        file.write(chunk)
                with sums_of(path).open("r+b") as file:
                    file.writelines(summer.sums(salt_of(path.name)))
                with self._counting():  # or a survey could miss both names
                    draft.replace(path)
            except BaseException:
                with contextlib.suppress(OSError), self._counting():
                    self._free(path)
                raise

    def read(self, path: Path, size: int, start: int, stop: int) -> memoryview | None:
        """Return a checked range of a copy of this size, or None if there is no such copy."""
        ((first, last),) = blocks_of([(start, stop)])
        try:  # opened for each read, so that a copy may come and go at any moment
            with path.open("rb", buffering=0) as copy, sums_of(path).open("rb", 0) as file:
                sums = os.pread(file.fileno(), (last - first) * SUM.itemsize, first * SUM.itemsize)
                found = read_checked(
                    lambda low, high: os.pread(copy.fileno(), high - low, low),
                    size,
                    [(start, stop)],
                    sums,
                    salt_of(path.name),
                )
        except OSError:
            return None
        if found is None:
            raise DamagedCopy
        return found[0]

    def discard(self, path: Path) -> None:
        """Remove a damaged copy, unless that was done and a new one is being written."""
        with contextlib.suppress(OSError), self._counting():
            if path.exists():
                self._free(path)

    def _free(self, path: Path) -> None:
        freed = _remove(path)
        if (used := self._read_ledger()) is not None:
            self._write_ledger(used - freed)

    def _reserve(self, path: Path, size: int, is_vital: bool) -> None:
        """Make room, and create a copy's files at their final sizes, so that they count at once."""
        needed = size + size_of_sums(size)
        path.parent.mkdir(parents=True, exist_ok=True)
        with self._counting():
            self._free(path)  # what a killed writer left of it
            if (used := self._read_ledger()) is None:
                used = self._survey()
            try:
                limit = self._limit(used)
                used = self._evict(used, needed, limit)
                if used + needed > limit and (is_vital or time.monotonic() >= self._next_survey):
                    used = self._survey(path.parent if is_vital else None)
                    limit = self._limit(used)
                    used = self._evict(used, needed, limit, path.parent if is_vital else None)
                if used + needed > limit:
                    raise NoRoom
                used += needed
            finally:
                self._write_ledger(used)
            for file, length in ((_draft_of(path), size), (sums_of(path), size_of_sums(size))):
                file.touch()
                os.truncate(file, length)

    def _limit(self, used: int) -> int:
        return self.size or (used + shutil.disk_usage(self.root).free) // 2

    def _evict(self, used: int, needed: int, limit: int, own: Path | None = None) -> int:
        """Remove spare copies until `needed` fits. Returns the bytes that are then in use."""
        is_read: dict[Path, bool] = {}
        while self._spare and needed <= limit < used + needed:
            path = self._spare.popleft()
            if (group := path.parent) not in is_read:
                is_read[group] = group != own and self._is_marked(f"{group.name}.reader-*")
            if not is_read[group]:
                used -= _remove(path)
        return used

    def _survey(self, own: Path | None = None) -> int:
        """Count the bytes in use, clear what killed writers left, and line up the spare copies."""
        started, used = time.monotonic(), 0
        self._spare.clear()
        groups = sorted(filter(Path.is_dir, self.root.glob(f"{_PREFIX}*")), key=os.path.getmtime)
        for group in sorted(groups, key=lambda group: group == own):
            is_spare = group == own or not self._is_marked(f"{group.name}.reader-*")
            for file in list(group.iterdir()):
                path = group / file.name.partition(".")[0]
                if file == path and is_spare:
                    self._spare.append(path)
                if not path.exists() and not self._is_marked(f"{group.name}.{path.name}"):
                    file.unlink(missing_ok=True)
                used += _size(file)
        self._next_survey = started + (time.monotonic() - started) / _SURVEY_SHARE
        return used

    def _counting(self) -> contextlib.AbstractContextManager[None]:
        """Lock the ledger, and the making of marks."""
        return file_lock(self.root / f".{_PREFIX}lock")

    def _read_ledger(self) -> int | None:
        try:
            return int((self.root / f".{_PREFIX}ledger").read_bytes())
        except (FileNotFoundError, ValueError):
            return None

    def _write_ledger(self, used: int) -> None:
        (self.root / f".{_PREFIX}ledger").write_text(str(max(used, 0)))

    @contextlib.contextmanager
    def _marked(self, name: str) -> Iterator[None]:
        """Hold a mark: a locked file that tells other processes what this one is doing."""
        path, owner = self.root / f".{name}", os.getpid()
        with contextlib.ExitStack() as stack:
            with self._counting():
                stack.enter_context(file_lock(path, wait=False))
            try:
                yield
            finally:
                if os.getpid() == owner:  # not a forked child
                    with contextlib.suppress(OSError):
                        path.unlink()

    def _is_marked(self, pattern: str) -> bool:
        """Whether anybody holds such a mark. Those of killed processes are removed."""
        for path in self.root.glob(f".{pattern}"):
            try:
                with file_lock(path, wait=False):
                    path.unlink(missing_ok=True)
            except OSError:  # it is locked, or another user's
                return True
        return False


def sums_of(path: Path) -> Path:
    return path.with_name(path.name + _SUMS_SUFFIX)


def _draft_of(path: Path) -> Path:
    return path.with_name(path.name + DRAFT_SUFFIX)


def _size(path: Path) -> int:
    with contextlib.suppress(FileNotFoundError):
        return path.stat().st_size
    return 0


def _remove(path: Path) -> int:
    """Remove a copy's files, and return the bytes that this frees."""
    files = [path, _draft_of(path), sums_of(path)]
    freed = sum(map(_size, files))
    for file in files:
        file.unlink(missing_ok=True)
    return freed
