"""The state of a job, as a pure function of the steps and shards reported so far.

Reports may come in any order and more than once, so a resumed job simply replays them all.
"""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from shardmill.jobs.job import SKIPPED, UNUSED_INPUT, Job, Problem
from shardmill.jobs.journal import PartSlice, Record, StepId, StepResult
from shardmill.jobs.output.input_checksums import with_checksums
from shardmill.jobs.worker import AssembleRequest
from shardmill.shards.manifest.manifest import ShardEntry


class ShardPlanner:
    """Takes the segments of one split in order, and gives each shard as soon as it is full.

    Unless `is_exact`, a shard ends with a part, so that no document is cut.
    """

    def __init__(self, split: str, shard_size: int | None, is_exact: bool) -> None:
        self._shard_size, self._is_exact = shard_size or sys.maxsize, is_exact
        self._shard = AssembleRequest(split, 0, 0, [])
        self.tokens = 0

    def add(self, segment: PartSlice) -> Iterator[AssembleRequest]:
        while segment.start < segment.stop:
            room = self._shard.first_token + self._shard_size - self.tokens
            stop = min(segment.stop, segment.start + room) if self._is_exact else segment.stop
            self._shard.segments.append(segment._replace(stop=stop))
            self.tokens += stop - segment.start
            if stop - segment.start >= room:
                yield from self.close()
            segment = segment._replace(start=stop)

    def close(self) -> Iterator[AssembleRequest]:
        if (full := self._shard).segments:
            self._shard = AssembleRequest(full.split, full.number + 1, self.tokens, [])
            yield full


class JobState:
    """Puts the steps in input order, and works out which segments of parts make each shard."""

    def __init__(self, job: Job) -> None:
        self._job, self._limits, self._writer = job, job.limits, job.writer
        size, is_exact = job.limits.shard_size, not job.writer.keeps_documents_whole
        self.planners = {split: ShardPlanner(split, size, is_exact) for split in ("val", "train")}
        self.head = (0, 0)  # the task and batch whose tokens come next
        self.last_step: StepId | None = None
        self.is_encoded = False  # every token is assigned to a shard
        self.tally: Counter[str] = Counter()
        self.has_problems = False
        self.tokens_seen = self.input_seen = 0  # of all steps, in order yet or not
        self.shards: dict[str, ShardEntry] = {}
        self.unwritten: dict[str, AssembleRequest] = {}  # planned shards, in order
        self.to_delete: list[str] = []
        self._unassembled: Counter[str] = Counter()  # tokens, by part
        self._out_of_order: dict[tuple[int, int], StepResult] = {}
        self._next_batch: dict[int, int | None] = {}
        self._rows_before = self._rows_in_task = 0
        self._task_count: int | None = None
        self._checksums: Counter[str] = Counter()  # by input, of the steps that are in order
        self._hashed_to = self._input_used = 0  # by those steps
        self._hashed_before: dict[tuple[int, int | None], int] = {}  # a step, by those out of order

    @property
    def budget(self) -> int | None:
        limit = self._limits.max_tokens
        return None if limit is None else limit - self.tally["tokens"]

    @property
    def is_finished(self) -> bool:
        return self.is_encoded and not self.unwritten

    def next_batch(self, task: int) -> int | None:
        """Where a task must go on. None if it is done."""
        return None if task < self.head[0] else self._next_batch.get(task, 0)

    def needed_parts(self) -> set[str]:
        steps = self._out_of_order.values()
        return {s.id.part_name(split) for s in steps for split in s.parts}.union(self._unassembled)

    def hashed_before(self, task: int, batch: int) -> int:
        """How far the earlier steps of a task have hashed the inputs."""
        return self._hashed_before.get((task, batch), self._hashed_to)

    def inputs(self) -> list[dict[str, Any]]:
        return list(with_checksums(self._job, self._hashed_to, self._checksums))

    def replay(self, records: Iterable[Record]) -> None:
        for record in records:
            self.add(record)
            self.to_delete.clear()

    def add(self, record: Record) -> list[Problem]:
        if isinstance(record, StepResult):
            return self.add_step(record)
        if isinstance(record, ShardEntry):
            self.add_shard(record)
            return []
        self.tokens_seen, self.input_seen = self.tally["tokens"], self._input_used
        self._out_of_order, self._hashed_before, self._next_batch = {}, {}, dict([self.head])
        return []

    def add_step(self, step: StepResult) -> list[Problem]:
        """Returns the problems of the steps that are now in order, with their final row numbers."""
        if self.is_encoded or step.id.key < self.head:
            return []
        if step.id.key not in self._out_of_order:
            self.tokens_seen += step.tokens
            self.input_seen += step.input_size
        self._out_of_order[step.id.key] = step
        self._hashed_before[step.id.task, step.next_batch] = step.hashed_to
        task, batch = step.id.task, self.next_batch(step.id.task)
        while batch is not None and (task, batch) in self._out_of_order:
            batch = self._next_batch[task] = self._out_of_order[task, batch].next_batch

        problems = []
        while not self.is_encoded and (ready := self._out_of_order.pop(self.head, None)):
            if self.budget is not None and ready.tokens > self.budget:
                self._next_batch[ready.id.task] = ready.id.batch  # again, now with its budget
                break
            problems += self._commit(ready)
        return problems

    def add_shard(self, entry: ShardEntry) -> None:
        self.shards[entry.file] = entry
        if request := self.unwritten.pop(entry.file, None):
            self._release(request)

    def add_end(self, task_count: int) -> None:
        self._task_count = task_count
        if self.head[0] >= task_count:
            self._end_encoding()

    def shards_in_order(self) -> list[ShardEntry]:
        return sorted(self.shards.values(), key=lambda s: (s.split != "val", len(s.file), s.file))

    def counts(self) -> dict[str, Any]:
        tally = sorted(self.tally.items())
        skipped = {key.removeprefix(SKIPPED): n for key, n in tally if key.startswith(SKIPPED)}
        others = {key: n for key, n in tally if not key.startswith(SKIPPED)}
        if unused := others.pop(UNUSED_INPUT, 0):
            others["input_bytes"] = max(self._input_used - unused, 0)
        return {"documents": 0, "tokens": 0, "text_bytes": 0} | others | {"skipped": skipped}

    def _commit(self, step: StepResult) -> list[Problem]:
        if step.id.batch == 0:
            self._rows_before = self._rows_before + self._rows_in_task if step.id.piece else 0
            self._rows_in_task = 0
        self._rows_in_task += step.row_span
        self.tally.update(step.tally)
        self._checksums.update(step.checksums)
        self._hashed_to = max(self._hashed_to, step.hashed_to)
        del self._hashed_before[step.id.task, step.next_batch]
        self._input_used += step.input_size
        self.has_problems |= bool(step.problems)
        for split, part in step.parts.items():
            self._assign(PartSlice(step.id, split, part, 0, part.tokens, self._rows_before))

        self.last_step = step.id
        if step.next_batch is None:
            self.head = (step.id.task + 1, 0)
            self._next_batch.pop(step.id.task, None)
        else:
            self.head = (step.id.task, step.next_batch)
        if step.spent_budget or self.head[0] == self._task_count:
            self._end_encoding()
        return [p._replace(number=p.number + self._rows_before) for p in step.problems]

    def _assign(self, segment: PartSlice) -> None:
        self._unassembled[segment.name] = segment.stop
        val = self.planners["val"]
        if (missing := self._limits.val_tokens - val.tokens) > 0:
            self._plan(val.add(segment._replace(stop=min(missing, segment.stop))))
            segment = segment._replace(start=missing)
        self._plan(self.planners[segment.split].add(segment))

    def _end_encoding(self) -> None:
        self.is_encoded = True
        for planner in self.planners.values():
            self._plan(planner.close())

    def _plan(self, requests: Iterable[AssembleRequest]) -> None:
        for request in requests:
            name = self._writer.file_name(request.split, request.number)
            if name in self.shards:
                self._release(request)
            else:
                self.unwritten[name] = request

    def _release(self, request: AssembleRequest) -> None:
        for segment in request.segments:
            self._unassembled[segment.name] -= segment.stop - segment.start
            if not self._unassembled[segment.name]:
                del self._unassembled[segment.name]
                self.to_delete.append(segment.name)
