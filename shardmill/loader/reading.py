"""Reading turns the plans of whole batches into the `Batch` objects of one rank."""

from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch

from shardmill.loader.batch import IGNORE_INDEX, Batch, Segment
from shardmill.loader.mixing import BatchPlan
from shardmill.loader.rows.source import RowSource, row_ids
from shardmill.loader.settings import BatchShape
from shardmill.loader.state import LoaderState


def read_batches(
    sources: Sequence[RowSource],
    plans: Iterator[BatchPlan],
    shape: BatchShape,
    *,
    read_ahead: int,
    with_position: bool,
    pin_for_gpu: int | None,
) -> Iterator[tuple[Batch, LoaderState]]:
    """Yield this rank's batch of each plan, and the loader's state after it."""
    for plan in _local_plans(sources, plans, shape, read_ahead):
        batch = _read_batch(sources, plan, (shape.local_rows, shape.seq_len))
        if with_position:
            _ = batch.position  # the batch caches it
        if pin_for_gpu is not None:
            # A new thread starts on GPU 0, where pinning would make a CUDA context for every rank.
            with torch.cuda.device(pin_for_gpu):
                batch.pin_memory()
        yield batch, plan.state


def _local_plans(
    sources: Sequence[RowSource], plans: Iterator[BatchPlan], shape: BatchShape, read_ahead: int
) -> Iterator[BatchPlan]:
    """Yield this rank's part of each plan, and start to fetch it `read_ahead` batches earlier."""
    coming: deque[BatchPlan] = deque()
    for source in sources:
        source.cancel_read_ahead()
    for plan in plans:
        local = plan if shape.world_size == 1 else plan.select(shape.local)
        for number, rows in local.rows.items():
            sources[number].read_ahead(rows)
        coming.append(local)
        if len(coming) > read_ahead:
            yield coming.popleft()
    yield from coming


def _read_batch(sources: Sequence[RowSource], plan: BatchPlan, size: tuple[int, int]) -> Batch:
    x, y = np.empty(size, np.int64), np.empty(size, np.int64)
    count = len(plan.sources)
    if count < len(x):  # the data has run out, so empty rows fill the batch
        x[count:], y[count:] = 0, IGNORE_INDEX
    is_mixed = len(plan.rows) > 1
    for number, rows in plan.rows.items():
        indices = np.flatnonzero(np.equal(plan.sources, number)) if is_mixed else np.arange(count)
        sources[number].read(rows, indices, x, y)
    ids_by_source = {number: iter(row_ids(rows)) for number, rows in plan.rows.items()}
    ids = [next(ids_by_source[number]) for number in plan.sources]
    return Batch(x, y, plan.sources, ids, partial(_segments, sources, plan))


def _segments(sources: Sequence[RowSource], plan: BatchPlan) -> list[list[Segment]]:
    """Look up which documents each row of a batch holds."""
    by_source = {n: iter(sources[n].documents(rows)) for n, rows in plan.rows.items()}
    return [
        [Segment(length, document, number) for length, document in next(by_source[number])]
        for number in plan.sources
    ]
