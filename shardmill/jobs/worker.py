"""What a job's worker does: encode a segment into parts, assemble a shard, or delete parts."""

import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.jobs.calls import CallRequest, CallWorker
from shardmill.jobs.input_checksums import HashRequest
from shardmill.jobs.job import Job, PlanByPasses
from shardmill.jobs.journal import MAY_WRITE, Part, SegmentId, SegmentKey, SegmentResult
from shardmill.jobs.parts import LostParts, PartSlice, PartWriter, cut_part, read_part
from shardmill.jobs.tasks import (
    PAST_THE_LIMIT,
    SKIPPED,
    STOPPED_IN,
    UNUSED_INPUT,
    EncodedBatch,
    Problem,
)
from shardmill.shards.manifest.manifest import ShardEntry
from shardmill.shards.writer import Chunk


@dataclass(eq=False)
class EncodeRequest:
    """Encode one segment of a task. The result is a `SegmentResult`."""

    segment: SegmentId
    work: Any
    upcoming: dict[int, Any] = field(default_factory=dict)  # work to start downloading, by task
    hashing: HashRequest | None = None


@dataclass(eq=False)
class AssembleRequest:
    """Write one shard from slices of parts. The result is a `ShardEntry`, or `LostParts`."""

    split: str
    number: int
    first_token: int  # the shard's position in its split
    slices: list[PartSlice]


@dataclass(eq=False)
class DeleteRequest:
    """Delete parts whose tokens are all in finished shards."""

    names: list[str]


Request = EncodeRequest | AssembleRequest | DeleteRequest


class Worker(CallWorker):
    """Answers a job's requests. One thread may encode while another assembles and deletes."""

    def __init__(self, job: Job) -> None:
        context = job.plan.context if isinstance(job.plan, PlanByPasses) else None
        super().__init__(context, job.writer.work)
        self._encoder, self._writer = job.encoder, job.writer
        self._segment_bytes = job.segment_bytes
        self._open_tasks: dict[SegmentKey, Iterator[Any]] = {}  # their batches, by next segment
        self._last_part: dict[Part, Chunk] = {}  # kept in memory if the next shard begins in it

    def _answer(self, request: Request | CallRequest) -> Any:
        if isinstance(request, EncodeRequest):
            return self._encode(request)
        if isinstance(request, AssembleRequest):
            return self._assemble(request)
        if isinstance(request, DeleteRequest):
            return self._writer.work.remove(request.names)
        return super()._answer(request)

    def _encode(self, request: EncodeRequest) -> SegmentResult:
        """Encode batches until the task ends, the segment is full, or the budget is spent."""
        segment, batches = request.segment, self._open(request)
        note = self._encoder.start()
        tally: Counter[str] = Counter()
        problems: list[Problem] = []
        writers: dict[str, PartWriter] = {}
        input_size = row_span = 0
        next_batch, spent_budget = None, False
        with ExitStack() as files:
            for number, batch in enumerate(batches, start=segment.batch):
                encoded = self._encoder.encode(batch)
                fits = _count_batch(encoded, segment.budget, tally)
                in_split = {"val": encoded.is_val & fits, "train": ~encoded.is_val & fits}
                for split, chosen in in_split.items():
                    if chosen.any():
                        if split not in writers:
                            file = self._writer.work.create_scratch(segment.part_name(split))
                            writers[split] = PartWriter(files.enter_context(file))
                        writers[split].add(encoded, chosen)
                problems += encoded.problems
                input_size += encoded.input_size
                row_span += encoded.row_span
                if spent_budget := not fits.all():
                    break
                if max(tally["text_bytes"], input_size) >= self._segment_bytes:
                    next_batch = number + 1
                    self._open_tasks[segment.task, next_batch] = batches
                    break
            parts = {split: writer.finish() for split, writer in writers.items()}

        is_last = next_batch is None and not spent_budget
        hashing = request.hashing
        hashed_to, checksums = hashing.run(input_size, is_last) if hashing else (0, {})
        return SegmentResult(
            id=segment,
            next_batch=next_batch,
            spent_budget=spent_budget,
            parts={split: part for split, part in parts.items() if part.tokens},
            input_size=input_size,
            row_span=row_span,
            tally={key: count for key, count in tally.items() if count > 0},
            problems=problems,
            note=note,
            hashed_to=hashed_to,
            checksums=checksums,
        )

    def _open(self, request: EncodeRequest) -> Iterator[Any]:
        """Return a segment's batches. Start reading the upcoming tasks, and drop all others."""
        segment, was_open = request.segment, self._open_tasks
        batches = was_open.get(segment.key)
        if batches is None:
            batches = itertools.islice(self._encoder.read(request.work), segment.batch, None)
        self._open_tasks = {
            (task, 0): was_open.get((task, 0)) or self._encoder.read(work)
            for task, work in request.upcoming.items()
        }
        return batches

    def _assemble(self, request: AssembleRequest) -> ShardEntry:
        tokens = sum(each.stop - each.start for each in request.slices)
        chunks = self._read_slices(request.slices)
        return self._writer.write_shard(
            request.split, request.number, request.first_token, tokens, chunks
        )

    def _read_slices(self, slices: list[PartSlice]) -> Iterator[Chunk]:
        writer = self._writer
        for part_slice in slices:
            whole = self._last_part.get(part_slice.part)
            self._last_part.clear()
            if whole is None:
                whole = read_part(writer, part_slice)
            if whole is None:
                raise LostParts(*(each for each in slices if read_part(writer, each) is None))
            if part_slice.stop < part_slice.part.tokens:
                self._last_part[part_slice.part] = whole
            yield cut_part(whole, part_slice)
        # A run that has lost the lock must not publish its shard. On a disk, renaming the draft
        # would fail. An object store does not rename, so check here, just before the upload ends.
        if writer.drafts and not writer.drafts.stat(MAY_WRITE):
            raise ShardmillError(f"{writer.drafts.location} is gone. Run the same job again")


def _count_batch(encoded: EncodedBatch, budget: int | None, tally: Counter[str]) -> np.ndarray:
    """Add a batch to its segment's tally. Return which of its documents fit in the budget."""
    ends = encoded.tokens.offsets[1:]
    fits = np.ones(len(ends), bool) if budget is None else ends <= budget - tally["tokens"]
    tally.update(encoded.tally)
    tally["tokens"] += int(ends[fits].max(initial=0))
    tally["documents"] += int(encoded.begins[fits].sum())
    tally["text_bytes"] += int(encoded.text_bytes[fits].sum())
    if not fits.all():
        unused_share = encoded.text_bytes[~fits].sum() / max(encoded.text_bytes.sum(), 1)
        tally[SKIPPED + PAST_THE_LIMIT] += int(np.sum(~fits))
        tally[UNUSED_INPUT] = max(round(encoded.input_size * unused_share), 1)
        tally[STOPPED_IN] = int(encoded.origins["file"][~fits][0]) + 1
    return fits
