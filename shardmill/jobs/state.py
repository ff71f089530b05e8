"""The state of a job, as a pure function of the segments and shards reported so far.

Results may come in any order and more than once, so a resumed job simply replays them all.
A segment is *committed* once every segment before it is in. Only then are its tokens given a place
in a shard, and its counts added to the totals.
"""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from shardmill.jobs.input_checksums import with_checksums
from shardmill.jobs.job import InputEntry, Inputs, ShardLimits, Totals
from shardmill.jobs.journal import Record, SegmentId, SegmentKey, SegmentResult
from shardmill.jobs.parts import PartSlice
from shardmill.jobs.tasks import SKIPPED, UNUSED_INPUT, Problem, skipped_rows
from shardmill.jobs.worker import AssembleRequest
from shardmill.shards.manifest.manifest import ShardEntry
from shardmill.shards.writer import Writer


class ShardPlanner:
    """Takes one split's slices of parts in order, and yields each shard as soon as it is full.

    With `keep_documents_whole`, a shard ends where a part ends, so it may exceed `shard_size`.
    """

    def __init__(self, split: str, shard_size: int | None, keep_documents_whole: bool) -> None:
        self._shard_size = shard_size or sys.maxsize
        self._keep_documents_whole = keep_documents_whole
        self._shard = AssembleRequest(split, number=0, first_token=0, slices=[])
        self.tokens = 0

    def add(self, part_slice: PartSlice) -> Iterator[AssembleRequest]:
        start, end = part_slice.start, part_slice.stop
        while start < end:
            room = self._shard.first_token + self._shard_size - self.tokens
            stop = end if self._keep_documents_whole else min(end, start + room)
            self._shard.slices.append(part_slice._replace(start=start, stop=stop))
            self.tokens += stop - start
            if stop - start >= room:
                yield from self.close()
            start = stop

    def close(self) -> Iterator[AssembleRequest]:
        """Yield the current shard, unless it is empty, and begin the next."""
        shard = self._shard
        if shard.slices:
            self._shard = AssembleRequest(shard.split, shard.number + 1, self.tokens, [])
            yield shard


class JobState:
    """Puts the segments in input order, and works out which slices of parts make each shard."""

    def __init__(self, writer: Writer, limits: ShardLimits) -> None:
        self._writer, self._limits = writer, limits
        self._planners = {
            split: ShardPlanner(split, limits.shard_size, writer.keeps_documents_whole)
            for split in ("val", "train")
        }
        self._task_count: int | None = None  # unknown until the last task has been planned
        self.is_encoded = False  # whether every token has its place in a shard

        # All segments that have been reported, committed or not.
        self.tokens_seen = self.input_seen = 0
        self._uncommitted: dict[SegmentKey, SegmentResult] = {}
        self._next_batch: dict[int, int | None] = {}  # by task: its first batch not yet encoded
        self._hashed_before: dict[tuple[int, int | None], int] = {}  # by the segment that follows

        # The committed segments.
        self.head: SegmentKey = (0, 0)  # the segment to commit next
        self.last_committed: SegmentId | None = None
        self.tally: Counter[str] = Counter()
        self.has_problems = False
        self._checksums: Counter[str] = Counter()  # by input number
        self._hashed_to = self._input_used = 0
        self._rows_before = self._rows_in_task = 0  # in the current file

        # Shards by file name, and parts by name.
        self.shards: dict[str, ShardEntry] = {}
        self.unwritten: dict[str, AssembleRequest] = {}
        self.parts_to_delete: list[str] = []
        self._unassembled_tokens: Counter[str] = Counter()

    @property
    def budget(self) -> int | None:
        """The tokens that are left under --max-tokens."""
        limit = self._limits.max_tokens
        return None if limit is None else limit - self.tally["tokens"]

    @property
    def head_task(self) -> int:
        """The oldest task that is not finished."""
        return self.head[0]

    @property
    def is_finished(self) -> bool:
        return self.is_encoded and not self.unwritten

    @property
    def totals(self) -> Totals:
        return Totals(self.tally, self._planners["train"].tokens, is_complete=self.is_encoded)

    def next_batch(self, task: int) -> int | None:
        """Return the batch at which a task must continue, or None if the task is done."""
        return None if task < self.head_task else self._next_batch.get(task, 0)

    def hashed_before(self, task: int, batch: int) -> int:
        """Return the position up to which a task's earlier segments have hashed the inputs."""
        return self._hashed_before.get((task, batch), self._hashed_to)

    def needed_parts(self) -> set[str]:
        """Return the names of the parts that still hold tokens for a shard."""
        results = self._uncommitted.values()
        uncommitted = {result.id.part_name(split) for result in results for split in result.parts}
        return uncommitted.union(self._unassembled_tokens)

    def replay(self, records: Iterable[Record]) -> None:
        for record in records:
            self.add(record)
            self.parts_to_delete.clear()

    def add(self, record: Record) -> list[Problem]:
        """Take in a record. Return the bad rows of the segments that it lets the job commit."""
        if isinstance(record, SegmentResult):
            return self._add_segment(record)
        if isinstance(record, ShardEntry):
            self._add_shard(record)
        else:  # InputsTouched
            self._drop_uncommitted()
        return []

    def set_task_count(self, task_count: int) -> None:
        self._task_count = task_count
        if self.head_task >= task_count:
            self._end_encoding()

    def shards_in_order(self) -> list[ShardEntry]:
        """Return val's shards and then train's, each by number."""
        return sorted(self.shards.values(), key=lambda s: (s.split != "val", len(s.file), s.file))

    def with_checksums(self, inputs: Inputs) -> list[InputEntry]:
        """Return the inputs' entries, with the checksums that the committed segments add up to."""
        return with_checksums(inputs, self._hashed_to, self._checksums)

    def counts(self) -> dict[str, Any]:
        """Return the tally as the manifest stores it."""
        counts: dict[str, Any] = {"documents": 0, "tokens": 0, "text_bytes": 0}
        counts |= {key: n for key, n in sorted(self.tally.items()) if not key.startswith(SKIPPED)}
        if unused := counts.pop(UNUSED_INPUT, 0):
            counts["input_bytes"] = max(self._input_used - unused, 0)
        return counts | {"skipped": skipped_rows(self.tally)}

    def _add_segment(self, result: SegmentResult) -> list[Problem]:
        key, task = result.id.key, result.id.task
        if self.is_encoded or key < self.head:
            return []
        if key not in self._uncommitted:
            self.tokens_seen += result.tokens
            self.input_seen += result.input_size
        self._uncommitted[key] = result
        self._hashed_before[task, result.next_batch] = result.hashed_to
        batch = self.next_batch(task)
        while batch is not None and (task, batch) in self._uncommitted:
            batch = self._next_batch[task] = self._uncommitted[task, batch].next_batch

        problems = []
        while not self.is_encoded and (ready := self._uncommitted.pop(self.head, None)):
            if self.budget is not None and ready.tokens > self.budget:
                # It crosses --max-tokens. Encode it again, now that its exact budget is known.
                self._next_batch[ready.id.task] = ready.id.batch
                break
            problems += self._commit(ready)
        return problems

    def _add_shard(self, entry: ShardEntry) -> None:
        self.shards[entry.file] = entry
        if request := self.unwritten.pop(entry.file, None):
            self._release_parts(request)

    def _drop_uncommitted(self) -> None:
        self.tokens_seen, self.input_seen = self.tally["tokens"], self._input_used
        self._uncommitted, self._hashed_before = {}, {}
        task, batch = self.head
        self._next_batch = {task: batch}

    def _commit(self, result: SegmentResult) -> list[Problem]:
        """Add the head segment to the totals and the shards. Return its bad rows, renumbered."""
        segment = result.id
        if segment.batch == 0:
            self._rows_before = self._rows_before + self._rows_in_task if segment.piece else 0
            self._rows_in_task = 0
        self._rows_in_task += result.row_span
        self.tally.update(result.tally)
        self._checksums.update(result.checksums)
        self._hashed_to = max(self._hashed_to, result.hashed_to)
        del self._hashed_before[segment.task, result.next_batch]
        self._input_used += result.input_size
        self.has_problems |= bool(result.problems)
        for split, part in result.parts.items():
            self._assign(PartSlice(segment, split, part, 0, part.tokens, self._rows_before))

        self.last_committed = segment
        if result.next_batch is None:
            self.head = (segment.task + 1, 0)
            self._next_batch.pop(segment.task, None)
        else:
            self.head = (segment.task, result.next_batch)
        if result.spent_budget or self.head_task == self._task_count:
            self._end_encoding()
        return [row._replace(number=row.number + self._rows_before) for row in result.problems]

    def _assign(self, whole: PartSlice) -> None:
        """Give a whole part's tokens their places in shards. --val-tokens takes the first ones."""
        self._unassembled_tokens[whole.name] = whole.stop
        val = self._planners["val"]
        for_val = min(max(self._limits.val_tokens - val.tokens, 0), whole.stop)
        self._queue_shards(val.add(whole._replace(stop=for_val)))
        self._queue_shards(self._planners[whole.split].add(whole._replace(start=for_val)))

    def _end_encoding(self) -> None:
        self.is_encoded = True
        for planner in self._planners.values():
            self._queue_shards(planner.close())

    def _queue_shards(self, requests: Iterable[AssembleRequest]) -> None:
        for request in requests:
            name = self._writer.file_name(request.split, request.number)
            if name in self.shards:  # an earlier run wrote it
                self._release_parts(request)
            else:
                self.unwritten[name] = request

    def _release_parts(self, written: AssembleRequest) -> None:
        for each in written.slices:
            self._unassembled_tokens[each.name] -= each.stop - each.start
            if not self._unassembled_tokens[each.name]:
                del self._unassembled_tokens[each.name]
                self.parts_to_delete.append(each.name)
