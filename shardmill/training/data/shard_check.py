"""Checks a run's shards for damage, beyond the loader's check of each read.

Small datasets are checked whole before the first step, so that a run does not begin in vain. Shards
with no manifest have no checksums, so a run works out its own, and compares them when it resumes.
"""

import os
import random
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from shardmill.console import byte_size, say
from shardmill.errors import ShardmillError, named
from shardmill.shards import Dataset
from shardmill.shards.formats import FORMATS
from shardmill.shards.shard_set import recorded_files
from shardmill.storage.checksums import cancellable_checksum
from shardmill.storage.listed import check_file
from shardmill.training.config.mix import numbered
from shardmill.training.distributed import Ranks

EAGER_BYTES = 256 << 20  # checked before the first step: about a second from a disk
GRACE_SECONDS = 10  # a short run on large data waits no longer than this for the rest


class DataFile(NamedTuple):
    """A local file that no manifest lists."""

    size: int
    path: str
    key: str  # identifies it in checkpoints, even after it has moved


def check_small_datasets(sources: Sequence[Dataset]) -> None:
    """Compare local datasets with their manifests, the smallest first, up to `EAGER_BYTES`."""
    total, local = 0, [data.shards for data in sources if not data.is_remote]
    for shards in sorted(local, key=lambda shards: shards.edges[-1]):
        total += shards.edges[-1] * shards.dtype.itemsize
        if total > EAGER_BYTES:
            return
        for file in (file for s in shards.shards for file in recorded_files(shards.folder, s)):
            try:
                check_file(*file)
            except ShardmillError as error:
                raise ShardmillError(f"{error}{_advice()}") from None


def unlisted_files(sources: Sequence[Dataset]) -> list[DataFile]:
    """Return the train shards that have no manifest and their indexes, the smallest first.

    Val shards are left out, since they may be replaced during the run.
    """
    files = {}
    for data, source in zip(sources, numbered([d.fingerprint for d in sources]), strict=True):
        if data.is_remote:
            continue
        shards = data.shards if data.shards.is_single_file else data.shards.only("train")
        for number, shard in enumerate(shards.shards):
            if shard.record:
                continue
            companions = FORMATS[shard.format].companion_names(shard.name)
            for name in (shard.name, *companions):
                if stat := shards.folder.stat(name):
                    suffix = "" if name == shard.name else os.path.splitext(name)[1]
                    path = shards.folder.path(name)
                    files[path] = DataFile(stat.size, path, f"{source}.{number}{suffix}")
    return sorted(files.values())


class ShardCheck:
    """Compares files with `known`, the checksums that the run found when it first read them.

    The smallest are read at once, and the rest in a thread. All ranks call it, and share the work.
    """

    def __init__(
        self, files: list[DataFile], known: Mapping[str, str], ranks: Ranks, seed: int
    ) -> None:
        self._known, self._ranks = known, ranks
        self._found: dict[str, str] = {}
        self._has_unlisted = bool(files)
        self._done, self._cancelled = threading.Event(), threading.Event()
        self.fault: str | None = None  # what this rank has found
        eager, later, total = list[DataFile](), list[DataFile](), 0
        for file in files:
            total += file.size
            (eager if total <= EAGER_BYTES else later).append(file)
        # A run that is often cut short should not check the same files at every start.
        random.Random(seed).shuffle(later)
        self._later, self._total = later[ranks.rank :: ranks.world_size], total
        self._checked_bytes = 0
        self._check(eager[ranks.rank :: ranks.world_size])
        ranks.raise_together(self.fault)

    @contextmanager
    def in_background(self) -> Iterator[None]:
        def work() -> None:
            self._check(self._later)
            self._done.set()

        threading.Thread(target=work, name="shardmill-verify", daemon=True).start()
        try:
            yield
        finally:
            self._cancelled.set()

    def finish(self, must_stop: Callable[[], bool]) -> None:
        """Give the thread a little more time, and say what it did not reach."""
        deadline, is_busy, is_over = time.monotonic() + GRACE_SECONDS, 1.0, 0.0
        while is_busy and not is_over:
            is_working = not self._done.wait(0.1)
            must_end = bool(self.fault) or must_stop() or time.monotonic() > deadline
            is_busy, is_over = self._ranks.sum([is_working, must_end]).tolist()
        checked = float(self._ranks.sum(self._checked_bytes))
        self._ranks.raise_together(self.fault)
        if checked < self._total and self._ranks.is_main:
            say(
                f"the run ended with {byte_size(checked)} of its {byte_size(self._total)} of data "
                "with no manifest checksummed, so a resume will not notice a change in the rest"
            )

    def checksums(self) -> dict[str, str]:
        """Return the checksums to store in the checkpoint."""
        found = self._ranks.gather(self._found.copy()) if self._has_unlisted else []
        return {**self._known, **{key: xxh3 for own in found for key, xxh3 in own.items()}}

    def _check(self, files: Sequence[DataFile]) -> None:
        """Check the files, and stop at the first fault."""
        for file in files:
            try:
                if (xxh3 := cancellable_checksum(file.path, self._cancelled.is_set)) is None:
                    return
            except OSError as error:
                problem = f"cannot be read ({error.strerror})"
            else:
                if xxh3 == self._known.get(file.key, xxh3):
                    self._found[file.key] = xxh3
                    self._checked_bytes += file.size
                    continue
                problem = "has changed since this run first read it"
            self.fault = f"{file.path} {problem}. Copy or make it again{_advice()}"
            return


def _advice() -> str:
    return f", then run the same command. To train on it as it is, give {named('verify', False)}"
