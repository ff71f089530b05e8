"""A run's shards against their checksums, with the work shared among the ranks."""

import os
import random
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import xxhash

from shardmill.console import byte_size, say
from shardmill.shards import Dataset
from shardmill.shards.formats import FORMATS
from shardmill.shards.manifest import TOKENIZER_DIR
from shardmill.shards.shard_set import ShardSet, recorded_files
from shardmill.training.distributed import Ranks
from shardmill.training.mix import numbered

EAGER_BYTES = 256 << 20  # checked before the first step: about a second from a disk
GRACE_SECONDS = 10  # a short run on large data waits no longer than this for the rest
_READ_BYTES = 8 << 20


class DataFile(NamedTuple):
    size: int
    path: str
    xxh3: str | None  # its manifest's
    key: str = ""  # with no manifest: what the run knows it by, wherever it lies


def files_of(sources: Sequence[Dataset]) -> list[DataFile]:
    """Each once, and the smallest first. Remote ones are left to the cache."""
    files, keys = list[DataFile](), numbered([data.fingerprint for data in sources])
    for data, key in zip(sources, keys, strict=True):
        if not data.is_remote:
            files += _listed(data.shards)
            files += _unlisted(data.shards, key)
    return sorted({file.path: file for file in files}.values(), key=lambda file: file.size)


def _listed(shards: ShardSet) -> Iterator[DataFile]:
    """Tokens, masks, indexes and the tokenizer, where a manifest has their checksums."""
    files = [file for shard in shards.shards for file in recorded_files(shards.folder, shard)]
    for meta_dir, record in {
        s.record.meta_dir: s.record for s in shards.shards if s.record
    }.items():
        saved = record.manifest.files.items()
        files += [(meta_dir, name, xxh3) for name, xxh3 in saved if name.startswith(TOKENIZER_DIR)]
    for folder, name, xxh3 in files:
        stat = folder.stat(name)
        yield DataFile(stat.size if stat else 0, folder.path(name), xxh3)


def _unlisted(shards: ShardSet, source: str) -> Iterator[DataFile]:
    """The train split's other shards and their indexes. A val split may be replaced on the way."""
    train = shards if shards.is_single_file else shards.only("train")
    for number, shard in enumerate(train.shards):
        companions = FORMATS[shard.format].companion_names(shard.name)
        for name in () if shard.record else (shard.name, *companions):
            if stat := shards.folder.stat(name):
                key = f"{source}.{number}" + os.path.splitext(name)[1] * (name != shard.name)
                yield DataFile(stat.size, shards.folder.path(name), None, key)


class ShardCheck:
    """Checks the smallest files at once, and the rest in a thread. All ranks call it together.

    Shards with no manifest are compared with `known`: what the run found when it first read them.
    """

    def __init__(
        self, files: list[DataFile], known: Mapping[str, str], ranks: Ranks, seed: int
    ) -> None:
        self._known, self._ranks = known, ranks
        self._found: dict[str, str] = {}
        self._has_unlisted = any(file.key for file in files)
        self._done, self._cancelled = threading.Event(), threading.Event()
        self.fault: str | None = None  # this rank's
        eager, later, total = list[DataFile](), list[DataFile](), 0
        for file in files:
            (eager if (total := total + file.size) <= EAGER_BYTES else later).append(file)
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
            facts = (
                not self._done.wait(0.1),
                self.fault or must_stop() or time.monotonic() > deadline,
            )
            is_busy, is_over = self._ranks.sum(list(map(bool, facts))).tolist()
        checked = float(self._ranks.sum(self._checked_bytes))
        self._ranks.raise_together(self.fault)
        if checked < self._total and self._ranks.is_main:
            say(
                f"the run ended with {byte_size(checked)} of its {byte_size(self._total)} of data "
                "checked: `shardmill verify` checks all that has a manifest"
            )

    def checksums(self) -> dict[str, str]:
        """The `known` of the next start."""
        found = self._ranks.gather(self._found.copy()) if self._has_unlisted else []
        return {**self._known, **{key: xxh3 for own in found for key, xxh3 in own.items()}}

    def _check(self, files: Sequence[DataFile]) -> None:
        """Up to the first fault."""
        for file in files:
            try:
                if (xxh3 := self._checksum(file.path)) is None:
                    return
            except OSError as error:
                problem = f"cannot be read ({error.strerror})"
            else:
                if xxh3 == (file.xxh3 or self._known.get(file.key, xxh3)):
                    self._found |= {file.key: xxh3} if file.key else {}
                    self._checked_bytes += file.size
                    continue
                problem = "is damaged: its checksum is not the manifest's"
                if not file.xxh3:
                    problem = "has changed since this run first read it"
            self.fault = (
                f"{file.path} {problem}. Copy or make it again, then run the same command. "
                "To train on it as it is, give --no-verify"
            )
            return

    def _checksum(self, path: str) -> str | None:
        """None if the run is over."""
        hasher = xxhash.xxh3_64()
        with open(path, "rb", buffering=0) as file:
            while chunk := file.read(_READ_BYTES):
                if self._cancelled.is_set():
                    return None
                hasher.update(chunk)
        return hasher.hexdigest()
