"""Decides which segment is encoded next, and by which worker."""

import itertools
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from shardmill.jobs.input_checksums import HashPlanner, HashShare
from shardmill.jobs.job import Job, Plan
from shardmill.jobs.journal import SegmentId, SegmentResult
from shardmill.jobs.state import JobState
from shardmill.jobs.tasks import Task
from shardmill.jobs.worker import EncodeRequest

POLL_SECONDS = 0.01  # how often to ask for a task that is being planned in the background

# How many tasks each worker may run ahead of the oldest unfinished one. This bounds scratch space.
_TASKS_AHEAD = 4
# Downloading a task takes longer than encoding it, so each worker downloads several at once.
_MOST_UPCOMING, _UPCOMING_BYTES = 12, 48 << 20


class Scheduler:
    """Hands out segments in input order, and keeps a task with the worker that has it open.

    Tasks are known by their numbers. One that is *active* is either queued for any worker,
    upcoming for one worker, being encoded, held by its worker between two segments, or done.
    """

    def __init__(self, job: Job, plan: Plan, state: JobState) -> None:
        self._job, self._plan, self._state = job, plan, state
        self._hash_planner = HashPlanner(job.inputs)
        self._hash_shares: dict[int, HashShare] = {}
        self._unplanned = self._unfinished_tasks()
        self._planned: deque[tuple[int, Task]] = deque()  # known, and not yet active
        self._active: dict[int, Task] = {}  # their `size` is what is left to encode
        self._queue: set[int] = set()
        self._upcoming: dict[int, list[int]] = {}  # by worker: the tasks that it is downloading
        self._encoding: dict[int, int] = {}  # by task: the bytes that its segment may read
        self._held: dict[int, int] = {}  # by worker: the task that it has open
        self.is_planning = False  # whether the next task is still being worked out

    def count_tasks(self, at_most: int) -> int:
        """Return how many tasks are left, up to `at_most`, so that no worker is started in vain."""
        while len(self._planned) < at_most and (self._plan_one() or self.is_planning):
            if self.is_planning:
                if len(self._job.inputs.entries) >= at_most:
                    return at_most  # there will be enough, so the workers can start meanwhile
                time.sleep(POLL_SECONDS)
        return len(self._planned)

    def next_request(self, worker: int, workers: int) -> EncodeRequest | None:
        """Return the next segment for an idle worker, or None if it should wait."""
        state = self._state
        if state.is_encoded or (number := self._next_task(worker, workers)) is None:
            return None
        task, batch = self._active[number], state.next_batch(number)
        assert batch is not None
        budget = state.budget if (number, batch) == state.head else None
        self._encoding[number] = min(task.size, self._job.segment_bytes)
        hashed_to = state.hashed_before(number, batch)
        return EncodeRequest(
            segment=SegmentId(number, batch, task.input, task.piece, budget),
            work=task.work,
            upcoming=self._reserve_upcoming(worker, workers, task),
            hashing=self._hash_planner.request(self._hash_shares[number], hashed_to),
        )

    def repeat_request(self, segment: SegmentId) -> EncodeRequest:
        """Return the request that encodes a segment again, whose part was lost."""
        for task in self._plan.tasks(segment.input):
            if task is None:
                time.sleep(POLL_SECONDS)
            elif task.piece == segment.piece:
                return EncodeRequest(segment, task.work)
        raise AssertionError(f"{segment} was never planned")

    def segment_done(self, worker: int, result: SegmentResult) -> None:
        number = result.id.task
        del self._encoding[number]
        if self._state.next_batch(number) is not None:
            task = self._active[number]
            self._active[number] = task._replace(size=max(task.size - result.input_size, 0))
            self._held[worker] = number
        head = self._state.head_task
        for done in list(itertools.takewhile(lambda other: other < head, self._active)):
            del self._active[done], self._hash_shares[done]

    def segment_failed(self, task: int) -> None:
        """Leave the task out of the queue. It is tried again only if it becomes the oldest."""
        del self._encoding[task]

    def segment_lost(self, task: int) -> None:
        """Queue the task again, because its worker was lost."""
        del self._encoding[task]
        self._queue.add(task)

    def release(self, worker: int) -> None:
        """Put the tasks that were kept for a worker back in the queue."""
        self._queue.update(self._upcoming.pop(worker, ()))
        if worker in self._held:
            self._queue.add(self._held.pop(worker))

    def _next_task(self, worker: int, workers: int) -> int | None:
        head = self._state.head_task
        if self._will_reach_limit():  # then only the oldest task is worth encoding
            if worker in self._held:
                self._queue.add(self._held.pop(worker))
            if self._is_free(head) or self._activate_next(before=head + 1):
                return self._take(head)
            return None
        if worker in self._held:
            return self._held.pop(worker)
        reserved = [number for tasks in self._upcoming.values() for number in tasks]
        if self._is_free(head) and head not in reserved:
            return self._take(head)
        if own := self._upcoming.get(worker):
            return own.pop(0)
        if self._queue or self._activate_next(before=head + _TASKS_AHEAD * workers + len(reserved)):
            return self._take(min(self._queue))
        # Rather than stand idle, take another worker's last upcoming task, and download it again.
        return self._take(max(reserved)) if reserved and not self.is_planning else None

    def _reserve_upcoming(self, worker: int, workers: int, current: Task) -> dict[int, Any]:
        """Set a worker's next tasks aside for it to download meanwhile. Return their work."""
        own = self._upcoming.setdefault(worker, [])
        most = min(_UPCOMING_BYTES // self._job.task_bytes, _MOST_UPCOMING)
        limit = self._state.head_task + (_TASKS_AHEAD + most) * workers
        while (
            current.prefetch
            and len(own) < most
            and current.size + sum(self._active[number].size for number in own) < _UPCOMING_BYTES
            and not self._will_reach_limit(count_upcoming=True)
            and (self._queue or self._activate_next(before=limit))
        ):
            number = min(self._queue)
            if not self._active[number].prefetch or self._state.next_batch(number):
                break
            own.append(self._take(number))
        return {number: self._active[number].work for number in own}

    def _is_free(self, task: int) -> bool:
        is_taken = task in self._encoding or task in self._held.values()
        return task in self._active and not is_taken

    def _take(self, task: int) -> int:
        self._queue.discard(task)
        for tasks in self._upcoming.values():
            if task in tasks:
                tasks.remove(task)
        return task

    def _plan_one(self) -> bool:
        """Ask the plan for one more task. Return whether it had one ready."""
        planned = next(self._unplanned, ())  # empty if no task is left, and None if none is ready
        self.is_planning = planned is None
        if planned:
            self._planned.append(planned)
        return bool(planned)

    def _activate_next(self, before: int) -> bool:
        """Queue the next unfinished task, if its number is below `before`. Return whether so."""
        while (self._planned or self._plan_one()) and self._planned[0][0] < before:
            number, task = self._planned.popleft()
            self._active[number] = task
            if self._state.next_batch(number) is not None:
                self._queue.add(number)
                return True
        return False

    def _will_reach_limit(self, count_upcoming: bool = False) -> bool:
        """Estimate whether the work under way reaches --max-tokens, so as to fetch little more."""
        state, limit = self._state, self._job.limits.max_tokens
        if limit is None:
            return False
        size = sum(self._encoding.values())
        if count_upcoming:
            size += sum(self._active[n].size for tasks in self._upcoming.values() for n in tasks)
        tokens_per_byte = state.tokens_seen / state.input_seen if state.input_seen else 1
        return state.tokens_seen + tokens_per_byte * size >= limit

    def _unfinished_tasks(self) -> Iterator[tuple[int, Task] | None]:
        """Yield the tasks that are left, with their numbers, or None while one is being planned."""
        if self._state.is_encoded:
            return
        # A resumed job plans again from the start of the input that it stopped in.
        last = self._state.last_committed or SegmentId(task=0, batch=0, input=0, piece=0)
        number = last.task - last.piece
        for task in self._plan.tasks(last.input):
            if task is None:
                yield None
                continue
            share = self._hash_planner.share_of(task)
            if number >= self._state.head_task:
                self._hash_shares[number] = share
                yield number, task
            number += 1
        self._state.set_task_count(number)
