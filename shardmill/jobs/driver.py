"""The driver's loop: it keeps the workers busy until every shard is written, and shows progress."""

import shutil
from collections import Counter, deque
from collections.abc import Callable, Iterable

from shardmill.console import Progress, byte_size, say, say_once, short
from shardmill.errors import ShardmillError, named
from shardmill.jobs.executors import LANES, MOST_TRIES, Pool, Response, WorkerLost, WorkerReady
from shardmill.jobs.job import Job
from shardmill.jobs.journal import Journal, PartSlice, StepResult
from shardmill.jobs.schedule import POLL_SECONDS, Scheduler
from shardmill.jobs.state import JobState
from shardmill.jobs.worker import AssembleRequest, DeleteRequest, EncodeRequest, LostParts, Request
from shardmill.shards.manifest.manifest import ShardEntry
from shardmill.storage.folder import is_remote

_ENCODE_LANE, _STORAGE_LANE = LANES  # a worker encodes while it assembles or deletes
_SHARDS_BEHIND = 2  # for each worker, before encoding waits for the storage


class Driver:
    """Sends requests to idle workers, and records their results."""

    def __init__(self, state: JobState, scheduler: Scheduler, journal: Journal, pool: Pool) -> None:
        self._state, self._scheduler, self._journal, self._pool = state, scheduler, journal, pool
        self._workers = 0
        self._idle = {lane: deque[int]() for lane in LANES}
        self._pending: dict[tuple[int, int], Request] = {}  # by worker and lane
        self._lost: dict[tuple[int, int], PartSlice] = {}  # by step, until it is encoded again
        self._tries: Counter[object] = Counter()

    def run(self, on_tick: Callable[[], None], ready: Iterable[int] = ()) -> None:
        """`on_tick` is called at least once a second, and after every change.

        The pool has reported the workers in `ready` already.
        """
        for worker in ready:
            self._on_worker_ready(worker)
        while not self._state.is_finished:
            self._send_encodes()
            on_tick()
            self._send_storage_requests()
            self._journal.upload_if_due()
            if self._state.is_finished:
                break
            is_starved = self._idle[_ENCODE_LANE] and self._scheduler.is_planning
            for event in self._pool.events(timeout=POLL_SECONDS if is_starved else 1):
                match event:
                    case WorkerReady(worker):
                        self._on_worker_ready(worker)
                    case Response(worker, lane, result):
                        self._idle[lane].append(worker)
                        self._on_result(worker, self._pending.pop((worker, lane)), result)
                    case WorkerLost(worker):
                        self._on_worker_lost(worker)
        on_tick()

    def _send_encodes(self) -> None:
        is_behind = len(self._state.unwritten) > _SHARDS_BEHIND * self._workers
        under_way = {r.step.key for r in self._pending.values() if isinstance(r, EncodeRequest)}
        repairs = (segment.step for key, segment in self._lost.items() if key not in under_way)
        for worker in list(self._idle[_ENCODE_LANE]):
            if step := next(repairs, None):
                self._scheduler.release(worker)
                self._send(worker, _ENCODE_LANE, self._scheduler.repeat(step))
            elif not is_behind and (request := self._scheduler.next_request(worker, self._workers)):
                self._send(worker, _ENCODE_LANE, request)

    def _send_storage_requests(self) -> None:
        state, idle = self._state, self._idle[_STORAGE_LANE]
        if idle and state.to_delete and not state.is_encoded:
            names, state.to_delete = state.to_delete, []
            self._send(idle[0], _STORAGE_LANE, DeleteRequest(names))
        under_way = set(self._pending.values())
        waiting = (request for request in state.unwritten.values() if request not in under_way)
        while idle and not self._lost and (request := next(waiting, None)):
            self._send(idle[0], _STORAGE_LANE, request)

    def _send(self, worker: int, lane: int, request: Request) -> None:
        self._idle[lane].remove(worker)
        self._pending[worker, lane] = request
        self._pool.send(worker, lane, request)

    def _on_result(self, worker: int, request: Request, result: object) -> None:
        match result:
            case LostParts(args=segments):
                for segment in segments:
                    if segment.step.key not in self._lost:
                        fault = f"the scratch file {segment.name} keeps getting lost"
                        self._count_try(segment.name, fault)
                        self._lost[segment.step.key] = segment
            case Exception():
                if not (isinstance(request, EncodeRequest) and self._may_be_past_the_end(request)):
                    raise result
                self._scheduler.step_failed(request.step.task)
            case StepResult() if lost := self._lost.pop(result.id.key, None):
                if result.parts.get(lost.split) != lost.part:
                    raise ShardmillError(
                        "an input gives other tokens than it did earlier in this job. "
                        "Delete the output folder, and start again"
                    )
            case StepResult():
                if result.note:
                    say_once(result.note)
                self._journal.add(result)
                self._state.add_step(result)
                self._scheduler.step_done(worker, result)
            case ShardEntry():
                self._journal.add(result)
                self._state.add_shard(result)

    def _may_be_past_the_end(self, request: EncodeRequest) -> bool:
        """Under --max-tokens, a fault in input that the job never reaches must not stop it."""
        is_repair = request.step.key in self._lost
        return self._state.budget is not None and request.step.budget is None and not is_repair

    def _on_worker_ready(self, worker: int) -> None:
        self._workers += 1
        for idle in self._idle.values():
            idle.append(worker)

    def _on_worker_lost(self, worker: int) -> None:
        self._workers -= 1
        self._scheduler.release(worker)
        for lane, idle in self._idle.items():
            match self._pending.pop((worker, lane), None):
                case None:
                    idle.remove(worker)
                case EncodeRequest(step):
                    self._count_try(step.key, f"input {step.input + 1} keeps killing its worker")
                    if step.key not in self._lost:
                        self._scheduler.step_lost(step.task)
                case AssembleRequest(split, number):
                    self._count_try((split, number), f"a {split} shard keeps killing its worker")
                case DeleteRequest(names):
                    self._state.to_delete += names

    def _count_try(self, what: object, fault: str) -> None:
        self._tries[what] += 1
        if self._tries[what] >= MOST_TRIES:
            raise ShardmillError(f"{fault}. Check memory and storage, then run the job again")


class JobProgress:
    """Shows the progress bar, and tells early if the output will not fit."""

    def __init__(self, job: Job, state: JobState) -> None:
        self._job, self._state, self._input_size = job, state, job.input_size
        self._has_checked_disk = is_remote(job.writer.folder.location)
        self._done = self._done_now()
        total, unit = job.limits.max_tokens or self._input_size, "tokens" if state.budget else "B"
        self.bar = Progress(job.command, total or None, unit, self._done)

    def update(self) -> None:
        writer, tokens = self._job.writer, self._state.tokens_seen
        before, self._done = self._done, self._done_now()
        self.bar.advance(self._done - before, f"{short(tokens)} tokens")
        if writer.is_single_file:
            writer.check_shard_size(
                tokens, f"give folders as SRC and DST, or use {named('to', 'raw')}"
            )
        if not self._has_checked_disk and tokens and self._state.input_seen:
            self._has_checked_disk = True
            self._check_disk()

    def _done_now(self) -> int:
        limit = self._job.limits.max_tokens
        return min(self._state.tokens_seen, limit) if limit else self._state.input_seen

    def _check_disk(self) -> None:
        job, state = self._job, self._state
        tokens = state.tokens_seen * self._input_size / state.input_seen
        tokens = min(tokens, job.limits.max_tokens or tokens)
        # A shard and its parts exist side by side for a moment.
        to_come = tokens - state.tokens_seen + min(tokens, job.limits.shard_size or tokens)
        needed = to_come * (job.writer.vocabulary.dtype.itemsize + job.writer.has_mask)
        if needed > (free := shutil.disk_usage(job.writer.work.location).free):
            say(
                f"warning: {job.writer.path} will need about {byte_size(needed)} more, and its "
                f"disk has {byte_size(free)} free. If it fills, make room and run the job again"
            )
