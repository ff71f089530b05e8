"""What a worker does: encode a step into parts, or assemble a shard from parts.

A part is a scratch file of tokens, then mask, starts and origins. It is checksummed and never
synced: making a lost one again is cheaper than syncing them all.
"""

import itertools
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import numpy as np

from shardmill.errors import ShardmillError, call_spelling, current_spelling, named
from shardmill.jobs.job import (
    PAST_THE_LIMIT,
    STOPPED_IN,
    UNUSED_INPUT,
    EncodedBatch,
    Job,
    Problem,
)
from shardmill.jobs.journal import MAY_WRITE, Part, PartSlice, StepId, StepResult
from shardmill.jobs.output.input_checksums import HashRequest
from shardmill.jobs.passes.runner import CallRequest
from shardmill.jobs.passes.scratch import LostScratch
from shardmill.shards.manifest.manifest import JOB_FILE, ORIGIN
from shardmill.shards.writer import Chunk, Writer
from shardmill.storage.checksums import ChecksumWriter, checksum


@dataclass(eq=False)
class EncodeRequest:
    """Encode one step of a task."""

    step: StepId
    work: Any
    upcoming: dict[int, Any] = field(default_factory=dict)  # the work of its next tasks, by task
    hashing: HashRequest | None = None


@dataclass(eq=False)
class AssembleRequest:
    """Write one shard. The result is a `ShardEntry`, or `LostParts`."""

    split: str
    number: int
    first_token: int
    segments: list[PartSlice]


@dataclass(eq=False)
class DeleteRequest:
    """Delete parts that every shard is done with."""

    names: list[str]


class LostParts(Exception):
    """The parts of these segments are gone or damaged, as after a power cut."""


Request = EncodeRequest | AssembleRequest | DeleteRequest


class CallWorker:
    """Answers a `CallRequest`."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._spelling = current_spelling()  # the driver's, for the messages of errors

    def handle(self, request: Any) -> Any:
        """An error is a result too, so that the driver never waits in vain."""
        with call_spelling(self._spelling):
            return self._result(request)

    def _result(self, request: Any) -> Any:
        try:
            return self._answer(request)
        except (LostParts, LostScratch) as lost:
            return lost
        except ShardmillError as error:
            return ShardmillError(str(error))
        except OSError as error:
            return OSError(error.errno, error.strerror or str(error), error.filename)
        except MemoryError:
            return ShardmillError(
                f"a worker ran out of memory. Carry on with fewer {named('workers')}"
            )
        except BaseException:  # a panic in Rust is not an Exception
            return RuntimeError(f"a worker failed:\n{traceback.format_exc()}")

    def check_node(self) -> str | None:
        return None

    def _answer(self, request: Any) -> Any:
        return request.function(self._context, *request.arguments)


class Worker(CallWorker):
    """One thread may encode while another assembles and deletes."""

    def __init__(self, job: Job) -> None:
        super().__init__(job.context)
        self._encoder, self._writer, self._step_bytes = job.encoder, job.writer, job.step_bytes
        self._readers: dict[tuple[int, int], Iterator[Any]] = {}  # by task and next batch
        self._last_part: dict[Part, Chunk] = {}

    def check_node(self) -> str | None:
        is_shared = self._writer.work.stat(JOB_FILE) is not None
        return None if is_shared else f"it does not see {self._writer.path}. Use shared storage"

    def _answer(self, request: Request | CallRequest) -> Any:
        if isinstance(request, EncodeRequest):
            return self._encode(request)
        if isinstance(request, AssembleRequest):
            tokens = sum(segment.stop - segment.start for segment in request.segments)
            shard = (request.split, request.number, request.first_token, tokens)
            return self._writer.write_shard(*shard, self._chunks(request.segments))
        if isinstance(request, DeleteRequest):
            return self._writer.work.remove(request.names)
        return super()._answer(request)

    def _encode(self, request: EncodeRequest) -> StepResult:
        step, batches = request.step, self._open(request)
        note = self._encoder.start()
        tally: Counter[str] = Counter()
        problems: list[Problem] = []
        parts: dict[str, _PartWriter] = {}
        input_size = row_span = 0
        next_batch, spent_budget = None, False
        with ExitStack() as files:
            for number, batch in enumerate(batches, start=step.batch):
                encoded = self._encoder.encode(batch)
                room = None if step.budget is None else step.budget - tally["tokens"]
                fits = _count(encoded, room, tally)
                for split, chosen in (("val", encoded.is_val), ("train", ~encoded.is_val)):
                    if np.any(chosen := chosen & fits):
                        if split not in parts:
                            file = self._writer.work.create_scratch(step.part_name(split))
                            parts[split] = _PartWriter(files.enter_context(file))
                        parts[split].add(encoded, chosen)
                problems += encoded.problems
                input_size, row_span = input_size + encoded.input_size, row_span + encoded.row_span
                if spent_budget := not fits.all():
                    unused = encoded.text_bytes[~fits].sum() / max(encoded.text_bytes.sum(), 1)
                    tally[UNUSED_INPUT] = max(round(encoded.input_size * unused), 1)
                    tally[STOPPED_IN] = int(encoded.origins["file"][~fits][0]) + 1
                    break
                if max(tally["text_bytes"], input_size) >= self._step_bytes:
                    next_batch = number + 1
                    self._readers[step.task, next_batch] = batches
                    break
            written = {split: part.finish() for split, part in parts.items()}
        written = {split: part for split, part in written.items() if part.tokens}
        counts = (input_size, row_span, dict(+tally), problems)
        is_last = next_batch is None and not spent_budget
        hashed = request.hashing.run(input_size, is_last) if request.hashing else (0, {})
        return StepResult(step, next_batch, spent_budget, written, *counts, note, *hashed)

    def _open(self, request: EncodeRequest) -> Iterator[Any]:
        """The batches of a step. Starts to read the upcoming tasks, and drops any other."""
        step, read, before = request.step, self._encoder.read, self._readers
        batches = before.get(step.key) or itertools.islice(read(request.work), step.batch, None)
        self._readers = {
            (task, 0): before.get((task, 0)) or read(work)
            for task, work in request.upcoming.items()
        }
        return batches

    def _chunks(self, segments: list[PartSlice]) -> Iterator[Chunk]:
        for segment in segments:
            part = self._last_part.get(segment.part)
            self._last_part.clear()
            if part is None and (part := _read_part(self._writer, segment)) is None:
                raise LostParts(*(s for s in segments if _read_part(self._writer, s) is None))
            if segment.stop < segment.part.tokens:  # the next shard begins in it
                self._last_part[segment.part] = part
            tokens = slice(segment.start, segment.stop)
            documents = slice(*part.starts.searchsorted([segment.start, segment.stop]))
            origins = part.origins[documents].copy()
            origins["number"] += segment.rows_before
            mask = None if part.mask is None else part.mask[tokens]
            yield Chunk(part.tokens[tokens], part.starts[documents] - segment.start, origins, mask)
        # On a disk the rename would fail, but an object store has none.
        if (drafts := self._writer.drafts) and not drafts.stat(MAY_WRITE):
            raise ShardmillError(f"{drafts.location} is gone. Run the same job again")


def _count(encoded: EncodedBatch, room: int | None, tally: Counter[str]) -> np.ndarray:
    """Add a batch to the tally. Returns which of its documents fit in `room` tokens."""
    ends = encoded.tokens.offsets[1:]
    fits = np.ones(len(ends), bool) if room is None else ends <= room
    tally.update(encoded.tally)
    tally["tokens"] += int(ends[fits].max(initial=0))
    tally["documents"] += int(encoded.begins[fits].sum())
    tally["text_bytes"] += int(encoded.text_bytes[fits].sum())
    tally[PAST_THE_LIMIT] += int(np.sum(~fits))
    return fits


class _PartWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._tokens = ChecksumWriter(file), 0
        self._masks: list[np.ndarray] = []
        self._starts: list[np.ndarray] = []
        self._origins: list[np.ndarray] = []

    def add(self, encoded: EncodedBatch, chosen: np.ndarray) -> None:
        batch = encoded.tokens
        edges = np.flatnonzero(np.diff(chosen, prepend=False, append=False))
        for start, stop in batch.offsets[edges].reshape(-1, 2).tolist():
            self._file.write(batch.tokens[start:stop])
            if batch.mask is not None:
                self._masks.append(batch.mask[start:stop])
        lengths = np.diff(batch.offsets)[chosen]
        starts = self._tokens + np.cumsum(lengths) - lengths
        self._starts.append(starts[encoded.begins[chosen]].astype("<i8"))
        self._origins.append(encoded.origins[chosen & encoded.begins])
        self._tokens += int(lengths.sum())

    def finish(self) -> Part:
        for array in (*self._masks, *self._starts, *self._origins):
            self._file.write(array)
        return Part(self._tokens, sum(map(len, self._starts)), self._file.checksum)


def _read_part(writer: Writer, segment: PartSlice) -> Chunk | None:
    """The whole part that a segment lies in, or None if it is gone or damaged."""
    part, data = segment.part, writer.work.read_if_present(segment.name)
    if data is None or checksum(data) != part.xxh3:
        return None
    layout = [
        (writer.vocabulary.dtype, part.tokens),
        (np.dtype("u1"), part.tokens * writer.has_mask),
        (np.dtype("<i8"), part.documents),
        (ORIGIN, part.documents),
    ]
    arrays, offset = [], 0
    for dtype, count in layout:
        arrays.append(np.frombuffer(data, dtype, count, offset))
        offset += arrays[-1].nbytes
    tokens, mask, starts, origins = arrays
    return Chunk(tokens, starts, origins, mask if writer.has_mask else None)
