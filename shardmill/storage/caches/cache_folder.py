"""A folder of copies that stays under a size limit, shared by all the processes of a machine.

Each *copy* has its block sums beside it, and lies in a *group*: a subfolder for one dataset. To
make room, copies are evicted from the groups that no process is reading, least recently used first.

A *ledger* file holds the bytes in use, so that adding a copy need not list the folder. Others may
delete files at any time, which only makes the ledger too high. So when there seems to be no room,
a *survey* lists the folder and corrects the ledger.

A *mark* is a locked file that tells other processes that this one is reading a group or writing a
copy. The system releases it if the process is killed.
"""

import contextlib
import os
import shutil
import time
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from shardmill.errors import ShardmillError
from shardmill.storage.atomic import DRAFT_SUFFIX
from shardmill.storage.checksums import BlockHasher, ReadRange, read_checked, salt_of, size_of_sums
from shardmill.storage.file_lock import file_lock

_PREFIX = "shardmill-v1-"  # nothing else in the user's folder is ever touched
_SUMS_SUFFIX = ".blocks"
_SURVEY_SHARE = 0.01  # the most of its time that a process spends surveying a full cache


class NoRoom(Exception):
    """The groups that are being read leave too little room for the copy."""


class Claimed(Exception):
    """Another process or thread is writing that copy."""


class DamagedCopy(Exception):
    """A copy is not what was written."""


class WrongChecksum(Exception):
    """The bytes that were given for a copy do not have the expected checksum."""


class CacheFolder:
    """The cache at `root`. With no `size`, it uses up to half of the disk space open to it.

    A copy is named by a path in its group's folder. The name must be a hexadecimal digest.
    """

    def __init__(self, root: Path, size: int | None) -> None:
        self.root, self.size = root, size
        self._ledger = root / f".{_PREFIX}ledger"
        self._evictable: deque[Path] = deque()  # in order, as of the last survey
        self._next_survey = 0.0

    def group(self, name: str) -> Path:
        return self.root / f"{_PREFIX}{name}"

    @contextlib.contextmanager
    def reading(self, group: Path) -> Iterator[None]:
        """Protect a group's copies from eviction while this process reads them."""
        with contextlib.ExitStack() as stack:
            try:
                group.mkdir(parents=True, exist_ok=True)
                stack.enter_context(self._marked(f"{group.name}.reader-{os.urandom(8).hex()}"))
                os.utime(group)
            except OSError as error:
                is_another_users = isinstance(error, PermissionError) and group.is_dir()
                if not is_another_users:
                    raise ShardmillError(
                        f"{self.root} cannot hold a cache ({error.strerror}): name a folder on a "
                        "local disk"
                    ) from None
            yield

    def one_at_a_time(self, group: Path) -> contextlib.AbstractContextManager[None]:
        """Return a lock on the group, for work that only one process should do."""
        return file_lock(self.root / f".{group.name}.turn")

    def has(self, path: Path) -> bool:
        return os.path.exists(path) and os.path.exists(f"{path}{_SUMS_SUFFIX}")

    def lacking(self, path: Path, size: int) -> int:
        """Estimate how many bytes of a copy are still to be written, by whichever process."""
        with contextlib.suppress(OSError):  # a draft is sparse, so its blocks show what it holds
            return max(size - _draft_of(path).stat().st_blocks * 512, 1)
        return 0 if self.has(path) else size

    def add(
        self,
        path: Path,
        size: int,
        chunks: Iterable[bytes | memoryview],
        *,
        xxh3: str | None = None,
        has_priority: bool = False,
    ) -> None:
        """Write a copy, unless it is there already.

        It appears only if `chunks` end without an error, and have the checksum `xxh3` if one is
        given. A copy that `has_priority` may evict even the other copies of its own group.
        """
        draft, hasher = _draft_of(path), BlockHasher()
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(self._marked(f"{path.parent.name}.{path.name}"))
            except BlockingIOError:
                raise Claimed from None
            if self.has(path):
                return
            self._reserve(path, size, has_priority)
            try:
                # There is no fsync: a copy that a power cut spoils fails its checksums later.
                with draft.open("r+b") as file:
                    for chunk in chunks:
                        hasher.update(chunk)
                        file.write(chunk)
                if xxh3 is not None and hasher.hexdigest() != xxh3:
                    raise WrongChecksum
                with sums_of(path).open("r+b") as file:
                    file.writelines(hasher.sums(salt_of(path.name)))
                with self._ledger_lock():  # or a survey could miss it under both names
                    draft.replace(path)
            except BaseException:
                with contextlib.suppress(OSError), self._ledger_lock():
                    self._free(path)
                raise

    def read(self, path: Path, size: int, start: int, stop: int) -> memoryview | None:
        """Return a checked range of a copy of `size` bytes, or None if there is no such copy."""
        try:  # it is opened for each read, since a copy may appear or vanish at any moment
            with path.open("rb", buffering=0) as copy, sums_of(path).open("rb", 0) as sums:
                salt = salt_of(path.name)
                found = read_checked(_reader(copy), size, [(start, stop)], _reader(sums), salt)
        except OSError:
            return None
        if found is None:
            raise DamagedCopy
        return found[0]

    def discard(self, path: Path) -> None:
        """Remove a damaged copy, unless it is gone already and a new one is being written."""
        with contextlib.suppress(OSError), self._ledger_lock():
            if path.exists():
                self._free(path)

    def _free(self, path: Path) -> None:
        """Remove a copy's files and update the ledger, whose lock the caller holds."""
        freed = _remove(path)
        if (used := self._read_ledger()) is not None:
            self._ledger.write_text(str(max(used - freed, 0)))

    def _reserve(self, path: Path, size: int, has_priority: bool) -> None:
        """Make room, and create a copy's files at their final sizes, so that they count at once."""
        needed = size + size_of_sums(size)
        path.parent.mkdir(parents=True, exist_ok=True)
        with self._ledger_lock():
            self._free(path)  # what a killed writer left of it
            if (used := self._read_ledger()) is None:
                used = self._survey()
            try:
                limit = self._limit(used)
                used = self._evict(used, needed, limit)
                may_survey = has_priority or time.monotonic() >= self._next_survey
                if used + needed > limit and may_survey:
                    own_group = path.parent if has_priority else None
                    used = self._survey(own_group)
                    limit = self._limit(used)
                    used = self._evict(used, needed, limit, own_group)
                if used + needed > limit:
                    raise NoRoom
                used += needed
            finally:
                self._ledger.write_text(str(max(used, 0)))
            for file, length in ((_draft_of(path), size), (sums_of(path), size_of_sums(size))):
                file.touch()
                os.truncate(file, length)

    def _limit(self, used: int) -> int:
        return self.size or (used + shutil.disk_usage(self.root).free) // 2

    def _evict(self, used: int, needed: int, limit: int, own_group: Path | None = None) -> int:
        """Evict copies until `needed` more bytes fit, and return the bytes that are then in use."""
        is_protected: dict[Path, bool] = {}
        while self._evictable and needed <= limit < used + needed:
            path = self._evictable.popleft()
            group = path.parent
            if group not in is_protected:
                is_protected[group] = group != own_group and self._has_readers(group)
            if not is_protected[group]:
                used -= _remove(path)
        return used

    def _has_readers(self, group: Path) -> bool:
        return self._is_marked(f"{group.name}.reader-*")

    def _survey(self, own_group: Path | None = None) -> int:
        """Return the bytes in use, clear what killed writers left, and list the evictable copies.

        Those of `own_group` count as evictable although it is being read, and come last.
        """
        started, used = time.monotonic(), 0
        self._evictable.clear()
        groups = sorted(filter(Path.is_dir, self.root.glob(f"{_PREFIX}*")), key=os.path.getmtime)
        for group in sorted(groups, key=lambda group: group == own_group):
            is_evictable = group == own_group or not self._has_readers(group)
            for file in list(group.iterdir()):
                path = group / file.name.partition(".")[0]
                if file == path and is_evictable:
                    self._evictable.append(path)
                if not path.exists() and not self._is_marked(f"{group.name}.{path.name}"):
                    file.unlink(missing_ok=True)
                used += _size(file)
        self._next_survey = started + (time.monotonic() - started) / _SURVEY_SHARE
        return used

    def _ledger_lock(self) -> contextlib.AbstractContextManager[None]:
        """Return the lock that guards the ledger and the creation of marks."""
        return file_lock(self.root / f".{_PREFIX}lock")

    def _read_ledger(self) -> int | None:
        try:
            return int(self._ledger.read_bytes())
        except (FileNotFoundError, ValueError):
            return None

    @contextlib.contextmanager
    def _marked(self, name: str) -> Iterator[None]:
        """Hold the mark of this name, or raise BlockingIOError if another holds it."""
        path, owner = self.root / f".{name}", os.getpid()
        with contextlib.ExitStack() as stack:
            with self._ledger_lock():
                stack.enter_context(file_lock(path, wait=False))
            try:
                yield
            finally:
                if os.getpid() == owner:  # not a forked child
                    with contextlib.suppress(OSError):
                        path.unlink()

    def _is_marked(self, pattern: str) -> bool:
        """Whether any process holds a matching mark. Those of killed processes are removed."""
        for path in self.root.glob(f".{pattern}"):
            try:
                with file_lock(path, wait=False):
                    path.unlink(missing_ok=True)
            except OSError:  # it is locked, or another user's
                return True
        return False


def sums_of(path: Path) -> Path:
    """Return the path of a copy's block sums."""
    return path.with_name(path.name + _SUMS_SUFFIX)


def _draft_of(path: Path) -> Path:
    return path.with_name(path.name + DRAFT_SUFFIX)


def _reader(file: BinaryIO) -> ReadRange:
    return lambda start, stop: os.pread(file.fileno(), stop - start, start)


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
