"""Decides which step is encoded next, and by whom."""

import heapq
import itertools
from collections import deque
from collections.abc import Iterator

from shardmill.jobs.job import Job, Task
from shardmill.jobs.ledger import Ledger
from shardmill.jobs.orders import Encode, StepId

_TASKS_AHEAD = 4  # for each worker, of the oldest unfinished one: this bounds the scratch space


class Schedule:
    def __init__(self, job: Job, ledger: Ledger) -> None:
        self._job, self._ledger = job, ledger
        self._plan = self._unfinished_tasks()
        self._planned: deque[tuple[int, Task]] = deque()
        self._begun: dict[int, Task] = {}
        self._queue: list[int] = []  # a heap of begun tasks that wait for any worker
        self._held: dict[int, int] = {}  # by worker, the task that it has open
        self._running: dict[int, int] = {}  # by task, the input that its step may read

    def count_tasks(self, at_most: int) -> int:
        self._planned.extend(itertools.islice(self._plan, max(at_most - len(self._planned), 0)))
        return len(self._planned)

    def next_order(self, worker: int, workers: int) -> Encode | None:
        ledger = self._ledger
        if ledger.is_complete:
            return None
        head = ledger.head[0]
        if self._is_enough_under_way():
            self.release(worker)
            if not self._is_waiting(head) and not self._begin_next(before=head + 1):
                return None
            return self._order(self._take(head))
        if worker in self._held:
            return self._order(self._held.pop(worker))
        if self._is_waiting(head):
            return self._order(self._take(head))
        if self._queue or self._begin_next(before=head + _TASKS_AHEAD * workers):
            return self._order(heapq.heappop(self._queue))
        return None

    def step_done(self, worker: int, task: int) -> None:
        del self._running[task]
        if self._ledger.next_batch(task) is not None:
            self._held[worker] = task
        for number in list(itertools.takewhile(lambda n: n < self._ledger.head[0], self._begun)):
            del self._begun[number]

    def step_failed(self, task: int) -> None:
        """It is tried again once it is next in line, if the job gets that far."""
        del self._running[task]

    def step_lost(self, task: int) -> None:
        del self._running[task]
        heapq.heappush(self._queue, task)

    def release(self, worker: int) -> None:
        if worker in self._held:
            heapq.heappush(self._queue, self._held.pop(worker))

    def repeat(self, step: StepId) -> Encode:
        task = next(itertools.islice(self._job.tasks(step.input), step.piece, None))
        return Encode(step, task.work)

    def _is_waiting(self, task: int) -> bool:
        is_taken = task in self._running or task in self._held.values()
        return task in self._begun and not is_taken

    def _take(self, task: int) -> int:
        if task in self._queue:
            self._queue.remove(task)
            heapq.heapify(self._queue)
        return task

    def _order(self, number: int) -> Encode:
        ledger, task = self._ledger, self._begun[number]
        batch = ledger.next_batch(number)
        assert batch is not None
        budget = ledger.budget if (number, batch) == ledger.head else None
        self._running[number] = min(task.size, self._job.step_bytes)
        return Encode(StepId(number, batch, task.input, task.piece, budget), task.work)

    def _begin_next(self, before: int) -> bool:
        while self.count_tasks(1) and self._planned[0][0] < before:
            number, task = self._planned.popleft()
            self._begun[number] = task
            if self._ledger.next_batch(number) is not None:
                heapq.heappush(self._queue, number)
                return True
        return False

    def _is_enough_under_way(self) -> bool:
        """Under --max-tokens, so that little is fetched in vain."""
        ledger, limit = self._ledger, self._job.cuts.max_tokens
        tokens_per_byte = ledger.tokens_seen / ledger.input_seen if ledger.input_seen else 1
        return limit is not None and (
            ledger.tokens_seen + tokens_per_byte * sum(self._running.values()) >= limit
        )

    def _unfinished_tasks(self) -> Iterator[tuple[int, Task]]:
        if self._ledger.is_complete:
            return
        last = self._ledger.last_step or StepId(0, 0, 0, 0)
        number = last.task - last.piece
        for task in self._job.tasks(last.input):
            if number >= self._ledger.head[0]:
                yield number, task
            number += 1
        self._ledger.add_end(number)
