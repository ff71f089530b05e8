"""The state of a job, as a pure function of the steps and shards reported so far.

Reports may come in any order and more than once, so a resumed job simply hears them all again.
"""

from collections import Counter, deque
from collections.abc import Iterable
from typing import Any

from shardmill.jobs.cutter import Cutter
from shardmill.jobs.job import SKIPPED, Job, Problem
from shardmill.jobs.orders import Assemble, Segment, Step, StepId
from shardmill.shards.manifest import ShardEntry

SPLITS = ("val", "train")


class Ledger:
    def __init__(self, job: Job) -> None:
        self._cuts, self._writer = job.cuts, job.writer
        whole = job.writer.keeps_documents_whole
        self.cutters = {split: Cutter(split, job.cuts.shard_size, whole) for split in SPLITS}
        self.head = (0, 0)  # the task and batch whose tokens come next
        self.last_step: StepId | None = None
        self.is_complete = False  # every token has its place
        self.tally: Counter[str] = Counter()
        self.problems = 0
        self.tokens_seen = self.input_seen = 0  # of all steps, in line yet or not
        self.shards: dict[str, ShardEntry] = {}
        self.unwritten: dict[str, Assemble] = {}
        self.to_assemble: deque[Assemble] = deque()
        self.to_discard: list[str] = []
        self._unassembled: Counter[str] = Counter()  # tokens, by part
        self._early: dict[tuple[int, int], Step] = {}
        self._next_batch: dict[int, int | None] = {}
        self._rows_before = self._rows_in_task = 0
        self._task_count: int | None = None

    @property
    def budget(self) -> int | None:
        limit = self._cuts.max_tokens
        return None if limit is None else limit - self.tally["tokens"]

    def next_batch(self, task: int) -> int | None:
        """Where a task must go on. None if it is done."""
        return None if task < self.head[0] else self._next_batch.get(task, 0)

    def needed_parts(self) -> set[str]:
        early = {step.id.part_name(split) for step in self._early.values() for split in step.parts}
        return early.union(self._unassembled)

    def add_step(self, step: Step) -> list[Problem]:
        """Returns the problems of the steps that this brings in line, with their final places."""
        if self.is_complete or step.id.key < self.head:
            return []
        if step.id.key not in self._early:
            self.tokens_seen += step.tokens
            self.input_seen += step.input_size
        self._early[step.id.key] = step
        task, batch = step.id.task, self.next_batch(step.id.task)
        while batch is not None and (task, batch) in self._early:
            batch = self._next_batch[task] = self._early[task, batch].next_batch

        problems = []
        while not self.is_complete and (ready := self._early.pop(self.head, None)):
            if self.budget is not None and ready.tokens > self.budget:
                self._next_batch[ready.id.task] = ready.id.batch  # again, now with its budget
                break
            problems += self._take(ready)
        return problems

    def add_shard(self, entry: ShardEntry) -> None:
        self.shards[entry.file] = entry
        if order := self.unwritten.pop(entry.file, None):
            self._release(order)

    def add_end(self, task_count: int) -> None:
        self._task_count = task_count
        if self.head[0] >= task_count:
            self._complete()

    def shards_in_order(self) -> list[ShardEntry]:
        return sorted(self.shards.values(), key=lambda s: (s.split != "val", len(s.file), s.file))

    def counts(self) -> dict[str, Any]:
        tally = sorted(self.tally.items())
        skipped = {key.removeprefix(SKIPPED): n for key, n in tally if key.startswith(SKIPPED)}
        others = {key: n for key, n in tally if not key.startswith(SKIPPED)}
        return {"documents": 0, "tokens": 0, "text_bytes": 0} | others | {"skipped": skipped}

    def _take(self, step: Step) -> list[Problem]:
        if step.id.batch == 0:
            self._rows_before = self._rows_before + self._rows_in_task if step.id.piece else 0
            self._rows_in_task = 0
        self._rows_in_task += step.row_span
        self.tally.update(step.tally)
        self.problems += len(step.problems)
        for split, part in step.parts.items():
            self._place(Segment(step.id, split, part, 0, part.tokens, self._rows_before))

        self.last_step = step.id
        if step.next_batch is None:
            self.head = (step.id.task + 1, 0)
            self._next_batch.pop(step.id.task, None)
        else:
            self.head = (step.id.task, step.next_batch)
        if step.spent_budget or self.head[0] == self._task_count:
            self._complete()
        return [p._replace(number=p.number + self._rows_before) for p in step.problems]

    def _place(self, segment: Segment) -> None:
        self._unassembled[segment.name] = segment.stop
        val = self.cutters["val"]
        if (missing := self._cuts.val_tokens - val.tokens) > 0:
            self._plan(val.add(segment._replace(stop=min(missing, segment.stop))))
            segment = segment._replace(start=missing)
        self._plan(self.cutters[segment.split].add(segment))

    def _complete(self) -> None:
        self.is_complete = True
        for cutter in self.cutters.values():
            self._plan(cutter.close())

    def _plan(self, orders: Iterable[Assemble]) -> None:
        for order in orders:
            name = self._writer.file_name(order.split, order.number)
            if name in self.shards:
                self._release(order)
            else:
                self.unwritten[name] = order
                self.to_assemble.append(order)

    def _release(self, order: Assemble) -> None:
        for segment in order.segments:
            self._unassembled[segment.name] -= segment.stop - segment.start
            if not self._unassembled[segment.name]:
                del self._unassembled[segment.name]
                self.to_discard.append(segment.name)

    def replay(self, facts: Iterable[Step | ShardEntry]) -> None:
        for fact in facts:
            if isinstance(fact, Step):
                self.add_step(fact)
            else:
                self.add_shard(fact)
            self.to_assemble.clear()
            self.to_discard.clear()
        self.to_assemble.extend(self.unwritten.values())
