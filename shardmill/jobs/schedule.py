"""Decides which step is encoded next, and by whom."""

import itertools
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from shardmill.jobs.job import Job, Task
from shardmill.jobs.journal import StepId, StepResult
from shardmill.jobs.output.input_checksums import HashPlanner, HashShare
from shardmill.jobs.state import JobState
from shardmill.jobs.worker import EncodeRequest

POLL_SECONDS = 0.01  # between polls of a task that is being planned

_TASKS_AHEAD = 4  # for each worker, of the oldest unfinished one: this bounds the scratch space
# A download takes longer than encoding it, so each worker needs several under way.
_MOST_UPCOMING, _UPCOMING_BYTES = 12, 48 << 20


class Scheduler:
    """Hands out steps in input order, and keeps a task with the worker that has it open."""

    def __init__(self, job: Job, state: JobState) -> None:
        self._job, self._state = job, state
        self._hash_planner, self._shares = HashPlanner(job), dict[int, HashShare]()
        self._plan = self._unfinished_tasks()
        self._planned: deque[tuple[int, Task]] = deque()
        self._begun: dict[int, Task] = {}  # each with the size that is left of it
        self._queue: set[int] = set()  # begun tasks that wait for any worker
        self._held: dict[int, int] = {}  # by worker, the task that it has open
        self._upcoming: dict[int, list[int]] = {}  # by worker, the tasks that it is downloading
        self._running: dict[int, int] = {}  # by task, the input that its step may read
        self.is_planning = False  # whether the next task is not known yet

    def count_tasks(self, at_most: int) -> int:
        while len(self._planned) < at_most and (self._plan_one() or self.is_planning):
            if self.is_planning and len(self._job.inputs) >= at_most:
                return at_most  # there will be enough, so the workers can start meanwhile
            time.sleep(POLL_SECONDS * self.is_planning)
        return len(self._planned)

    def next_request(self, worker: int, workers: int) -> EncodeRequest | None:
        if self._state.is_encoded or (number := self._next_task(worker, workers)) is None:
            return None
        state, task = self._state, self._begun[number]
        batch = state.next_batch(number)
        assert batch is not None
        budget = state.budget if (number, batch) == state.head else None
        self._running[number] = min(task.size, self._job.step_bytes)
        step = StepId(number, batch, task.input, task.piece, budget)
        hashed = state.hashed_before(number, batch)
        hashing = self._hash_planner.request(self._shares[number], hashed)
        return EncodeRequest(step, task.work, self._look_ahead(worker, workers, task), hashing)

    def step_done(self, worker: int, step: StepResult) -> None:
        number = step.id.task
        del self._running[number]
        if self._state.next_batch(number) is not None:
            self._held[worker], task = number, self._begun[number]
            self._begun[number] = task._replace(size=max(task.size - step.input_size, 0))
        for done in list(itertools.takewhile(lambda n: n < self._state.head[0], self._begun)):
            del self._begun[done], self._shares[done]

    def step_failed(self, task: int) -> None:
        """It is tried again once it comes next, if the job gets that far."""
        del self._running[task]

    def step_lost(self, task: int) -> None:
        del self._running[task]
        self._queue.add(task)

    def release(self, worker: int) -> None:
        self._queue.update(self._upcoming.pop(worker, ()))
        if worker in self._held:
            self._queue.add(self._held.pop(worker))

    def repeat(self, step: StepId) -> EncodeRequest:
        for task in self._job.tasks(step.input):
            if task is None:
                time.sleep(POLL_SECONDS)
            elif task.piece == step.piece:
                return EncodeRequest(step, task.work)
        raise AssertionError(f"{step} was never planned")

    def _next_task(self, worker: int, workers: int) -> int | None:
        head = self._state.head[0]
        if self._is_enough_under_way():
            if worker in self._held:
                self._queue.add(self._held.pop(worker))
            if not self._is_waiting(head) and not self._begin_next(before=head + 1):
                return None
            return self._take(head)
        if worker in self._held:
            return self._held.pop(worker)
        others = [number for tasks in self._upcoming.values() for number in tasks]
        if self._is_waiting(head) and head not in others:
            return self._take(head)
        if own := self._upcoming.get(worker):
            return own.pop(0)
        if self._queue or self._begin_next(before=head + _TASKS_AHEAD * workers + len(others)):
            return self._take(min(self._queue))
        # Sooner than stand idle, download again the task that another would reach last.
        return self._take(max(others)) if others and not self.is_planning else None

    def _look_ahead(self, worker: int, workers: int, current: Task) -> dict[int, Any]:
        """Set a worker's next tasks aside for it, so that it can download them meanwhile."""
        own = self._upcoming.setdefault(worker, [])
        most = min(_UPCOMING_BYTES // self._job.task_bytes, _MOST_UPCOMING)
        limit = self._state.head[0] + (_TASKS_AHEAD + most) * workers
        while (
            current.prefetch
            and len(own) < most
            and current.size + sum(self._begun[number].size for number in own) < _UPCOMING_BYTES
            and not self._is_enough_under_way(count_upcoming=True)
            and (self._queue or self._begin_next(before=limit))
        ):
            number = min(self._queue)
            if not self._begun[number].prefetch or self._state.next_batch(number):
                break
            own.append(self._take(number))
        return {number: self._begun[number].work for number in own}

    def _is_waiting(self, task: int) -> bool:
        is_taken = task in self._running or task in self._held.values()
        return task in self._begun and not is_taken

    def _take(self, task: int) -> int:
        self._queue.discard(task)
        for tasks in self._upcoming.values():
            if task in tasks:
                tasks.remove(task)
        return task

    def _plan_one(self) -> bool:
        planned = next(self._plan, ())
        self.is_planning = planned is None
        if planned:
            self._planned.append(planned)
        return bool(planned)

    def _begin_next(self, before: int) -> bool:
        while (self._planned or self._plan_one()) and self._planned[0][0] < before:
            number, task = self._planned.popleft()
            self._begun[number] = task
            if self._state.next_batch(number) is not None:
                self._queue.add(number)
                return True
        return False

    def _is_enough_under_way(self, count_upcoming: bool = False) -> bool:
        """Under --max-tokens, so that little is fetched in vain."""
        state, limit = self._state, self._job.limits.max_tokens
        if limit is None:
            return False
        size = sum(self._running.values())
        if count_upcoming:
            size += sum(self._begun[n].size for tasks in self._upcoming.values() for n in tasks)
        tokens_per_byte = state.tokens_seen / state.input_seen if state.input_seen else 1
        return state.tokens_seen + tokens_per_byte * size >= limit

    def _unfinished_tasks(self) -> Iterator[tuple[int, Task] | None]:
        if self._state.is_encoded:
            return
        last = self._state.last_step or StepId(0, 0, 0, 0)
        number = last.task - last.piece
        for task in self._job.tasks(last.input):
            if task is None:
                yield None
                continue
            share = self._hash_planner.share_of(task)
            if number >= self._state.head[0]:
                self._shares[number] = share
                yield number, task
            number += 1
        self._state.add_end(number)
