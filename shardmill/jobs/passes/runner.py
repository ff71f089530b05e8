"""Passes: a function called for each of many tasks, on a job's workers, before it encodes.

A pass leaves its bulk in `Scratch`, and returns only a little JSON for each task. That goes into a
journal, so a resumed job asks for the same passes and gets the results that it had.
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

_CALLS_AHEAD = 8  # for each worker, of the oldest whose result has not been handed on


class Caller:
    """Calls functions on the workers of a pool that has been started."""

    def __init__(self, pool: Pool, on_tick: Callable[[], None] = lambda: None) -> None:
        self._pool, self._on_tick = pool, on_tick
        self.idle: deque[int] = deque()  # between two maps, every worker that is ready

    def map(self, function: Callable[..., Any], arguments: Iterable[tuple]) -> Iterator[Any]:
        """The results of `function(context, *each)`, in order. The workers have the context."""
        fresh = enumerate(CallRequest(function, each) for each in arguments)
        waiting = deque(itertools.islice(fresh, 1))
        running: dict[int, tuple[int, CallRequest]] = {}  # by worker
        results, tries, head = dict[int, Any](), Counter[int](), 0
        while waiting or running:
            limit = head + _CALLS_AHEAD * (len(self.idle) + len(running))
            while self.idle and waiting and waiting[0][0] < limit:
                worker = self.idle.popleft()
                running[worker] = waiting.popleft()
                self._pool.send(worker, LANES[0], running[worker][1])
                waiting.extend(itertools.islice(fresh, not waiting))
            for event in self._pool.events(timeout=1):
                match event:
                    case WorkerReady(worker):
                        self.idle.append(worker)
                    case Response(worker, _, result):
                        results[running.pop(worker)[0]] = result
                        self.idle.append(worker)
                    case WorkerLost(worker) if worker in running:
                        waiting = deque(sorted([*waiting, lost := running.pop(worker)]))
                        tries[lost[0]] += 1
                        if tries[lost[0]] >= MOST_TRIES:
                            raise ShardmillError(
                                "a task keeps killing its worker. Check memory and storage, then "
                                "run the job again"
                            )
                    case WorkerLost(worker):
                        self.idle.remove(worker)
            self._on_tick()
            while head in results:
                if isinstance(result := results.pop(head), Exception):
                    raise result
                head += 1
                yield result


class Passes:
    """Runs the passes of one job, or finds them done."""

    def __init__(self, caller: Caller, scratch: Scratch, journal: Journal) -> None:
        self.caller, self._scratch, self._journal = caller, scratch, journal
        self._done: dict[str, list[Any]] = defaultdict(list)
        for record in read_journal(scratch.folder):
            if isinstance(record, PassResult) and record.task == len(self._done[record.name]):
                self._done[record.name].append(record.value)
        self.is_resumed = bool(self._done)

    def run(self, name: str, function: Callable[..., Any], tasks: Sequence[tuple]) -> list[Any]:
        """For each task, the result of `function(context, *task)`. It must be the same as JSON.

        The progress bar shows `name` up to any " #".
        """
        results = self._done.pop(name, [])
        if len(results) < len(tasks):
            with Progress(name.partition(" #")[0], len(tasks), "tasks", len(results)) as progress:
                for value in self.caller.map(function, tasks[len(results) :]):
                    self._journal.add(PassResult(name, len(results), value))
                    self._journal.upload_if_due()
                    results.append(value)
                    progress.advance(1)
            self._journal.upload()  # before anything that it has read is discarded
        return results

    def discard(self, folder: str) -> None:
        """Delete scratch files that every pass is done with."""
        (self._scratch.folder / folder).remove_tree()
