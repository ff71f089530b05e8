"""Runs passes on a job's workers, and keeps their results in a journal.

A resumed job asks for the same passes by name, and gets the stored results of the finished tasks.
"""

import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from shardmill.console import Progress
from shardmill.errors import ShardmillError
from shardmill.jobs.calls import CallRequest
from shardmill.jobs.executors import LANES, MOST_TRIES, Pool, Response, WorkerLost, WorkerReady
from shardmill.jobs.journal import Journal, PassResult, read_journal
from shardmill.jobs.passes.scratch import Scratch

# Results are returned in order, so those behind a slow task wait in memory. This limits them.
_TASKS_AHEAD_PER_WORKER = 8


class TaskRunner:
    """Calls a function for each of many tasks, on the workers of a pool that has been started."""

    def __init__(self, pool: Pool, on_tick: Callable[[], None] = lambda: None) -> None:
        self._pool, self._on_tick = pool, on_tick
        self.idle: deque[int] = deque()  # between two calls of `map`, every worker that is ready

    def map(self, function: Callable[..., Any], tasks: Iterable[tuple]) -> Iterator[Any]:
        """Yield `function(context, *task)` for each task, in order. Each worker has the context."""
        unsent = enumerate(CallRequest(function, task) for task in tasks)
        waiting = deque(itertools.islice(unsent, 1))  # the next task, and any to try again
        running: dict[int, tuple[int, CallRequest]] = {}  # by worker, with the task's number
        results: dict[int, Any] = {}
        tries: Counter[int] = Counter()
        next_to_yield = 0
        while waiting or running:
            limit = next_to_yield + _TASKS_AHEAD_PER_WORKER * (len(self.idle) + len(running))
            while self.idle and waiting and waiting[0][0] < limit:
                worker = self.idle.popleft()
                number, request = running[worker] = waiting.popleft()
                self._pool.send(worker, LANES[0], request)
                if not waiting:
                    waiting.extend(itertools.islice(unsent, 1))

            for event in self._pool.events(timeout=1):
                match event:
                    case WorkerReady(worker):
                        self.idle.append(worker)
                    case Response(worker, _, result):
                        number, _ = running.pop(worker)
                        results[number] = result
                        self.idle.append(worker)
                    case WorkerLost(worker) if worker in running:
                        number, request = running.pop(worker)
                        waiting = deque(sorted([*waiting, (number, request)]))
                        tries[number] += 1
                        if tries[number] >= MOST_TRIES:
                            raise ShardmillError(
                                "a task keeps killing its worker. Check memory and storage, then "
                                "run the job again"
                            )
                    case WorkerLost(worker):
                        self.idle.remove(worker)
            self._on_tick()

            while next_to_yield in results:
                result = results.pop(next_to_yield)
                if isinstance(result, Exception):
                    raise result
                next_to_yield += 1
                yield result


class Passes:
    """Runs the passes of one job. It skips the tasks that an earlier run has finished."""

    def __init__(self, runner: TaskRunner, scratch: Scratch, journal: Journal) -> None:
        self.runner, self._scratch, self._journal = runner, scratch, journal
        self._done: dict[str, list[Any]] = defaultdict(list)  # each pass's first results
        for record in read_journal(scratch.folder):
            if isinstance(record, PassResult) and record.task == len(self._done[record.name]):
                self._done[record.name].append(record.value)
        self.is_resumed = bool(self._done)

    def run(self, name: str, function: Callable[..., Any], tasks: Sequence[tuple]) -> list[Any]:
        """Return `function(context, *task)` for each task. Each result must survive as JSON.

        No other pass of the job may have this `name`. The progress bar shows it up to any " #".
        """
        results = self._done.pop(name, [])
        if len(results) < len(tasks):
            with Progress(name.partition(" #")[0], len(tasks), "tasks", len(results)) as progress:
                for value in self.runner.map(function, tasks[len(results) :]):
                    self._journal.add(PassResult(name, len(results), value))
                    self._journal.upload_if_due()
                    results.append(value)
                    progress.advance(1)
            self._journal.upload()  # now, since the files that this pass read may be deleted next
        return results

    def discard(self, folder: str) -> None:
        """Delete a folder of scratch files that no later pass reads."""
        (self._scratch.folder / folder).remove_tree()
