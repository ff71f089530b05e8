"""The driver keeps the workers busy until every shard is written, and shows their progress."""

import shutil
from collections import Counter, deque
from collections.abc import Callable, Iterable

from shardmill.console import Progress, byte_size, say, say_once, short
from shardmill.errors import ShardmillError, named
from shardmill.jobs.executors import LANES, MOST_TRIES, Pool, Response, WorkerLost, WorkerReady
from shardmill.jobs.job import Job
from shardmill.jobs.journal import Journal, SegmentKey, SegmentResult
from shardmill.jobs.parts import LostParts, PartSlice
from shardmill.jobs.schedule import POLL_SECONDS, Scheduler
from shardmill.jobs.state import JobState
from shardmill.jobs.worker import AssembleRequest, DeleteRequest, EncodeRequest, Request
from shardmill.shards.manifest.manifest import ShardEntry
from shardmill.storage.folder import is_remote

# A worker encodes on one lane, and assembles or deletes on the other.
_ENCODE_LANE, _STORAGE_LANE = LANES
_MOST_UNWRITTEN_SHARDS = 2  # for each worker. With more, encoding waits for assembly to catch up.


class Driver:
    """Sends requests to idle workers, and records their results."""

    def __init__(self, state: JobState, scheduler: Scheduler, journal: Journal, pool: Pool) -> None:
        self._state, self._scheduler, self._journal, self._pool = state, scheduler, journal, pool
        self._workers = 0
        self._idle = {lane: deque[int]() for lane in LANES}
        self._pending: dict[tuple[int, int], Request] = {}  # by worker and lane
        self._lost: dict[SegmentKey, PartSlice] = {}  # lost parts, until they are encoded again
        self._tries: Counter[object] = Counter()

    def run(self, on_tick: Callable[[], None], ready: Iterable[int] = ()) -> None:
        """Run the job to its end. Call `on_tick` after every change, and at least once a second.

        `ready` lists the workers that the pool has already announced, during the passes.
        """
        for worker in ready:
            self._on_worker_ready(worker)
        while not self._state.is_finished:
            self._send_encode_requests()
            on_tick()
            self._send_storage_requests()
            self._journal.upload_if_due()
            if self._state.is_finished:
                break
            is_waiting_for_task = self._idle[_ENCODE_LANE] and self._scheduler.is_planning
            for event in self._pool.events(timeout=POLL_SECONDS if is_waiting_for_task else 1):
                match event:
                    case WorkerReady(worker):
                        self._on_worker_ready(worker)
                    case Response(worker, lane, result):
                        self._idle[lane].append(worker)
                        self._on_result(worker, self._pending.pop((worker, lane)), result)
                    case WorkerLost(worker):
                        self._on_worker_lost(worker)
        on_tick()

    def _send_encode_requests(self) -> None:
        """Give each idle worker a segment. Those whose parts were lost come first."""
        is_behind = len(self._state.unwritten) > _MOST_UNWRITTEN_SHARDS * self._workers
        pending = self._pending.values()
        under_way = {each.segment.key for each in pending if isinstance(each, EncodeRequest)}
        to_repeat = (lost.segment for key, lost in self._lost.items() if key not in under_way)
        for worker in list(self._idle[_ENCODE_LANE]):
            if segment := next(to_repeat, None):
                self._scheduler.release(worker)
                self._send(worker, _ENCODE_LANE, self._scheduler.repeat_request(segment))
            elif not is_behind and (request := self._scheduler.next_request(worker, self._workers)):
                self._send(worker, _ENCODE_LANE, request)

    def _send_storage_requests(self) -> None:
        state, idle = self._state, self._idle[_STORAGE_LANE]
        # Once all is encoded, the last parts can go with the work folder.
        if idle and state.parts_to_delete and not state.is_encoded:
            self._send(idle[0], _STORAGE_LANE, DeleteRequest(state.parts_to_delete))
            state.parts_to_delete = []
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
            case LostParts(args=slices):
                for lost in slices:
                    if lost.segment.key not in self._lost:
                        fault = f"the scratch file {lost.name} keeps getting lost"
                        self._count_try(lost.name, fault)
                        self._lost[lost.segment.key] = lost
            case Exception():
                if not (isinstance(request, EncodeRequest) and self._may_be_past_limit(request)):
                    raise result
                self._scheduler.segment_failed(request.segment.task)
            case SegmentResult() if result.id.key in self._lost:
                lost = self._lost.pop(result.id.key)
                if result.parts.get(lost.split) != lost.part:
                    raise ShardmillError(
                        "an input gives other tokens than it did earlier in this job. "
                        "Delete the output folder, and start again"
                    )
            case SegmentResult():
                if result.note:
                    say_once(result.note)
                self._journal.add(result)
                self._state.add(result)
                self._scheduler.segment_done(worker, result)
            case ShardEntry():
                self._journal.add(result)
                self._state.add(result)

    def _may_be_past_limit(self, request: EncodeRequest) -> bool:
        """Whether --max-tokens may end the job before this segment. Its errors must then wait."""
        has_limit = self._state.budget is not None
        ran_ahead = request.segment.budget is None and request.segment.key not in self._lost
        return has_limit and ran_ahead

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
                case EncodeRequest(segment):
                    fault = f"input {segment.input + 1} keeps killing its worker"
                    self._count_try(segment.key, fault)
                    if segment.key not in self._lost:
                        self._scheduler.segment_lost(segment.task)
                case AssembleRequest(split, number):
                    self._count_try((split, number), f"a {split} shard keeps killing its worker")
                case DeleteRequest(names):
                    self._state.parts_to_delete += names

    def _count_try(self, what: object, fault: str) -> None:
        """Note that `what` went wrong once more, and give up if that keeps happening."""
        self._tries[what] += 1
        if self._tries[what] >= MOST_TRIES:
            raise ShardmillError(f"{fault}. Check memory and storage, then run the job again")


class JobProgress:
    """Shows the progress bar, and says early if the output will not fit its disk or its file."""

    def __init__(self, job: Job, state: JobState) -> None:
        self._job, self._state, self._input_size = job, state, job.inputs.size
        self._must_check_disk = not is_remote(job.writer.folder.location)
        self._done = self._done_now()
        total = job.limits.max_tokens or self._input_size or None
        self.bar = Progress(job.command, total, "tokens" if state.budget else "B", self._done)

    def update(self) -> None:
        writer, tokens = self._job.writer, self._state.tokens_seen
        before, self._done = self._done, self._done_now()
        self.bar.advance(self._done - before, f"{short(tokens)} tokens")
        if writer.is_single_file:
            advice = f"give folders as the source and the output, or use {named('to', 'raw')}"
            writer.check_shard_size(tokens, advice)
        if self._must_check_disk and tokens and self._state.input_seen:
            self._must_check_disk = False
            self._check_disk()

    def _done_now(self) -> int:
        limit = self._job.limits.max_tokens
        return min(self._state.tokens_seen, limit) if limit else self._state.input_seen

    def _check_disk(self) -> None:
        """Estimate the output's size from the tokens per byte so far, and warn if it won't fit."""
        writer, limits, state = self._job.writer, self._job.limits, self._state
        total = state.tokens_seen * self._input_size / state.input_seen
        total = min(total, limits.max_tokens or total)
        one_shard = min(total, limits.shard_size or total)  # its parts go only once it is written
        token_bytes = writer.vocabulary.dtype.itemsize + (1 if writer.has_mask else 0)
        needed = (total - state.tokens_seen + one_shard) * token_bytes
        free = shutil.disk_usage(writer.work.location).free
        if needed > free:
            say(
                f"warning: {writer.path} will need about {byte_size(needed)} more, and its "
                f"disk has {byte_size(free)} free. If it fills, make room and run the job again"
            )
