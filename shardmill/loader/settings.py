"""A loader's checked settings: those that decide its rows, and the shape of its batches."""

import os
from dataclasses import dataclass
from typing import Any, ClassVar

import torch.distributed as dist
from torch.utils.data import get_worker_info

from shardmill.checks import as_count
from shardmill.console import say_once
from shardmill.errors import SettingError


@dataclass(frozen=True, kw_only=True)
class ShardSettings:
    """What decides a `Loader`'s rows. A saved state has these keys, and resumes only with them."""

    kind: ClassVar[str] = "Loader"  # what a saved state calls this loader

    seq_len: int
    packing: str
    seed: int
    shuffle: bool
    continue_conversations: bool = False  # best-fit gives a long conversation all its rows


@dataclass(frozen=True, kw_only=True)
class TextSettings:
    """What decides the rows of one rank's `TextLoader`. A saved state has these keys too."""

    kind: ClassVar[str] = "TextLoader"

    world_size: int
    rank: int
    seq_len: int
    packing: str
    continue_conversations: bool = False
    seed: int
    split: str
    val_fraction: float | None  # None if the user gave none, which differs from giving the default
    legacy_split: bool = False  # `LegacySplitter` chooses the val documents
    vocabulary: str  # the tokenizer's fingerprint
    delimiter: int
    reading: dict[str, Any]  # the `ReadOptions` that differ from their defaults


RowSettings = ShardSettings | TextSettings


def cuts_conversations(settings: RowSettings) -> bool:
    """Return whether a conversation that is longer than a row gives only its first row."""
    return settings.packing != "concat" and not settings.continue_conversations


class BatchShape:
    """The size of a batch over all ranks, and which of its rows this rank reads."""

    def __init__(
        self, seq_len: int, batch_size: int, rank: int = 0, world_size: int | None = 1
    ) -> None:
        """A `world_size` of None counts as 1, until a framework supplies its own."""
        self.has_rank = world_size is not None
        self.seq_len = as_count("seq_len", seq_len)
        self.batch_size = batch_size = as_count("batch_size", batch_size)
        self.rank = rank = as_count("rank", rank, least=0)
        self.world_size = world_size = as_count("world_size", world_size) if self.has_rank else 1
        if rank >= world_size:
            raise SettingError(
                f"rank {rank} must be below world_size, which is {world_size}", "rank"
            )
        if batch_size < world_size:
            raise SettingError(
                f"batch_size {batch_size} leaves some of {world_size} ranks without a row. "
                f"It counts the rows of all ranks: make it at least {world_size}",
                "batch_size",
            )
        self.local = slice(rank * batch_size // world_size, (rank + 1) * batch_size // world_size)
        self.local_rows = self.local.stop - self.local.start

    def with_rank(self, rank: int, world_size: int, framework: str) -> "BatchShape":
        """Return the shape for a framework's rank. A rank that the user gave takes precedence."""
        if not self.has_rank:
            if world_size > 1 and rank == 0:
                say_once(f"{framework}'s {world_size} ranks share each {self.batch_size} rows")
            return BatchShape(self.seq_len, self.batch_size, rank, world_size)
        if (self.rank, self.world_size) != (rank, world_size):
            say_once(
                f"the Loader has rank={self.rank} and world_size={self.world_size}, but "
                f"{framework} runs this as rank {rank} of {world_size}, so rows may be repeated or "
                f"left out. Give it neither, and it takes those of {framework}"
            )
        return self

    def require_rank(self) -> None:
        """Refuse to guess whether several processes share each batch, or each read all of it."""
        if self.has_rank:
            return
        is_distributed = dist.is_available() and dist.is_initialized()
        processes = dist.get_world_size() if is_distributed else os.environ.get("WORLD_SIZE", 1)
        worker = get_worker_info()
        if worker and worker.num_workers > 1:
            processes = worker.num_workers
        if str(processes) != "1":
            raise SettingError(
                f"the Loader has no rank, so all {processes} processes would read the same rows. "
                "Give it rank= and world_size=, or world_size=1 if that is what you want",
                "world_size",
            )
