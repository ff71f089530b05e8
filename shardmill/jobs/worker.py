"""Carries out orders, in a local process or a Ray actor."""

import itertools
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.jobs.job import PAST_THE_LIMIT, Encoded, Encoder, Problem
from shardmill.jobs.orders import Assemble, Discard, Encode, Lost, Order, Part, Segment, Step
from shardmill.jobs.parts import PartWriter, cut_out, read_part
from shardmill.shards.manifest import ShardEntry
from shardmill.shards.writer import Chunk, Writer


class _PartLost(Exception):
    pass


class Worker:
    """One thread may encode while another assembles and discards."""

    def __init__(self, encoder: Encoder, writer: Writer, step_bytes: int) -> None:
        self.writer = writer
        self._encoder, self._step_bytes = encoder, step_bytes
        self._readers: dict[tuple[int, int], Iterator[Any]] = {}  # by task and next batch
        self._last_part: dict[Part, Chunk] = {}

    def answer(self, order: Order) -> Step | ShardEntry | Lost | Exception | None:
        """An error is an answer too, so that the driver never waits in vain."""
        try:
            if isinstance(order, Discard):
                return self.writer.work.remove(order.names)
            return self._encode(order) if isinstance(order, Encode) else self._assemble(order)
        except ShardmillError as error:
            return ShardmillError(str(error))
        except OSError as error:
            return OSError(error.errno, error.strerror or str(error), error.filename)
        except MemoryError:
            return ShardmillError("a worker ran out of memory. Carry on with fewer --workers")
        except BaseException:  # a panic in Rust is not an Exception
            return RuntimeError(f"a worker failed:\n{traceback.format_exc()}")

    def _encode(self, order: Encode) -> Step:
        step, batches = order.step, self._open(order)
        note = self._encoder.start()
        tally: Counter[str] = Counter()
        problems: list[Problem] = []
        parts: dict[str, PartWriter] = {}
        input_size = row_span = 0
        next_batch, spent_budget = None, False
        with ExitStack() as files:
            for number, batch in enumerate(batches, start=step.batch):
                encoded = self._encoder.encode(batch)
                room = None if step.budget is None else step.budget - tally["tokens"]
                fits = _account(encoded, room, tally)
                for split, chosen in (("val", encoded.is_val), ("train", ~encoded.is_val)):
                    if np.any(chosen := chosen & fits):
                        if split not in parts:
                            file = self.writer.work.create_scratch(step.part_name(split))
                            parts[split] = PartWriter(files.enter_context(file))
                        parts[split].add(encoded, chosen)
                problems += encoded.problems
                input_size, row_span = input_size + encoded.input_size, row_span + encoded.row_span
                if spent_budget := not fits.all():
                    break
                if max(tally["text_bytes"], input_size) >= self._step_bytes:
                    next_batch = number + 1
                    self._readers[step.task, next_batch] = batches
                    break
            written = {split: part.finish() for split, part in parts.items()}
        written = {split: part for split, part in written.items() if part.tokens}
        account = (input_size, row_span, dict(+tally), problems)
        return Step(step, next_batch, spent_budget, written, *account, note)

    def _open(self, order: Encode) -> Iterator[Any]:
        """The batches of a step. Starts to read the upcoming tasks, and drops any other."""
        step, read, before = order.step, self._encoder.read, self._readers
        batches = before.get(step.key) or itertools.islice(read(order.work), step.batch, None)
        self._readers = {
            (task, 0): before.get((task, 0)) or read(work) for task, work in order.upcoming.items()
        }
        return batches

    def _assemble(self, order: Assemble) -> ShardEntry | Lost:
        place = (order.split, order.number, order.first_token, order.tokens)
        try:
            return self.writer.write_shard(*place, map(self._chunk, order.segments))
        except _PartLost:
            return Lost([s for s in order.segments if read_part(self.writer, s) is None])

    def _chunk(self, segment: Segment) -> Chunk:
        part = self._last_part.get(segment.part)
        self._last_part.clear()
        if part is None and (part := read_part(self.writer, segment)) is None:
            raise _PartLost
        if segment.stop < segment.part.tokens:  # the next shard begins in it
            self._last_part[segment.part] = part
        return cut_out(part, segment)


def _account(encoded: Encoded, room: int | None, tally: Counter[str]) -> np.ndarray:
    """Add a batch to the tally. Returns which of its documents fit in `room` tokens."""
    ends = encoded.tokens.offsets[1:]
    fits = np.ones(len(ends), bool) if room is None else ends <= room
    tally.update(encoded.tally)
    tally["tokens"] += int(ends[fits].max(initial=0))
    tally["documents"] += int(encoded.begins[fits].sum())
    tally["text_bytes"] += int(encoded.text_bytes[fits].sum())
    tally[PAST_THE_LIMIT] += int(np.sum(~fits))
    return fits
