"""From the plans of steps to one rank's batches."""

import operator
import os
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import get_worker_info

from shardmill.console import say_once
from shardmill.errors import SettingError
from shardmill.loader.batch import IGNORE_INDEX, Batch, Segment
from shardmill.loader.mixing import BatchPlan, LoaderState, RowSource, row_ids

Batches = Iterator[tuple[Batch, LoaderState]]


def check_int(keyword: str, value: Any, least: int) -> int:
    """An argument as a Python int, which JSON can hold where NumPy's cannot."""
    if not hasattr(value, "__index__") or value < least:
        raise SettingError(f"{keyword} is {value!r}: give a whole number, {least} or more")
    return operator.index(value)


class BatchShape:
    """The size of a step, and which rows of it are one rank's."""

    def __init__(
        self, seq_len: int, batch_size: int, rank: int = 0, world_size: int | None = 1
    ) -> None:
        """With no `world_size` it is one process's, until a framework says otherwise."""
        self.has_rank, world_size = world_size is not None, 1 if world_size is None else world_size
        self.seq_len = check_int("seq_len", seq_len, 1)
        self.batch_size = check_int("batch_size", batch_size, 1)
        self.rank = check_int("rank", rank, 0)
        self.world_size = check_int("world_size", world_size, 1)
        if rank >= world_size:
            raise SettingError(f"rank {rank} must be below world_size, which is {world_size}")
        if batch_size < world_size:
            raise SettingError(
                f"batch_size {batch_size} leaves some of {world_size} ranks without a row. "
                f"It counts the rows of all ranks: make it at least {world_size}"
            )
        self.local = slice(rank * batch_size // world_size, (rank + 1) * batch_size // world_size)
        self.local_rows = self.local.stop - self.local.start

    def joined(self, rank: int, world_size: int, framework: str) -> "BatchShape":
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
        """Refuse to guess whether several processes share each step, or each read all of it."""
        if self.has_rank:
            return
        is_joined = dist.is_available() and dist.is_initialized()
        count = dist.get_world_size() if is_joined else os.environ.get("WORLD_SIZE", 1)
        if (worker := get_worker_info()) and worker.num_workers > 1:
            count = worker.num_workers
        if str(count) != "1":
            raise SettingError(
                f"the Loader has no rank, so all {count} processes would read the same rows. Give "
                "it rank= and world_size=, or world_size=1 if that is what you want"
            )


def local_plans(
    sources: Sequence[RowSource], plans: Iterator[BatchPlan], shape: BatchShape, ahead: int
) -> Iterator[BatchPlan]:
    """One rank's part of each plan. The sources hear of its rows `ahead` steps early."""
    coming: deque[BatchPlan] = deque()
    for source in sources:
        source.forget_read_ahead()
    for plan in plans:
        coming.append(plan if shape.world_size == 1 else plan.select(shape.local))
        for number, rows in coming[-1].rows.items():
            sources[number].read_ahead(rows)
        if len(coming) > ahead:
            yield coming.popleft()
    yield from coming


def read_batches(
    sources: Sequence[RowSource],
    plans: Iterator[BatchPlan],
    shape: BatchShape,
    position: bool,
    pin_device: int | None,
) -> Batches:
    for plan in plans:
        batch = _read_batch(sources, plan, (shape.local_rows, shape.seq_len))
        if position:
            _ = batch.position  # it is kept once made
        if pin_device is not None:
            # A new thread starts on GPU 0, where pinning would make a context for every rank.
            with torch.cuda.device(pin_device):
                batch.pin_memory()
        yield batch, plan.state


def _read_batch(sources: Sequence[RowSource], plan: BatchPlan, size: tuple[int, int]) -> Batch:
    x, y, count = np.empty(size, np.int64), np.empty(size, np.int64), len(plan.sources)
    if count < len(x):  # the step is short, and empty rows fill the batch
        x[count:], y[count:] = 0, IGNORE_INDEX
    is_mixed = len(plan.rows) > 1
    for number, rows in plan.rows.items():
        indices = np.flatnonzero(np.equal(plan.sources, number)) if is_mixed else np.arange(count)
        sources[number].read(rows, indices, x, y)
    ids = {number: iter(row_ids(rows)) for number, rows in plan.rows.items()}
    in_order = [next(ids[number]) for number in plan.sources]
    return Batch(x, y, plan.sources, in_order, partial(_segments, sources, plan))


def _segments(sources: Sequence[RowSource], plan: BatchPlan) -> list[list[Segment]]:
    found = {number: iter(sources[number].documents(rows)) for number, rows in plan.rows.items()}
    return [
        [Segment(length, document, number) for length, document in next(found[number])]
        for number in plan.sources
    ]
