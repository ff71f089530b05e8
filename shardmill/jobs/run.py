"""A job from start to finish."""

import itertools
import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from shardmill.console import plural, say, short
from shardmill.errors import ShardmillError, named
from shardmill.jobs.driver import Driver, JobProgress
from shardmill.jobs.executors import Pool
from shardmill.jobs.executors.local import LocalPool, WorkerDied
from shardmill.jobs.executors.ray import RayPool
from shardmill.jobs.job import PAST_THE_LIMIT, Job, NoDataset
from shardmill.jobs.journal import PARTS, PASSES, Journal, read_journal
from shardmill.jobs.output.existing import Output
from shardmill.jobs.passes.runner import Caller, Passes
from shardmill.jobs.passes.scratch import LostScratch, Scratch
from shardmill.jobs.schedule import Scheduler
from shardmill.jobs.state import JobState
from shardmill.jobs.worker import Worker
from shardmill.readers.splits import ignore_splits_advice
from shardmill.shards.manifest.manifest import JOB_FILE, REPORT, Manifest, ShardEntry
from shardmill.storage.folder import is_remote, shown
from shardmill.storage.lock import locked

_INPUT_WORTH_A_WORKER = 2 << 20  # on less, starting its encoder takes longer than the work


@dataclass(frozen=True)
class JobResult:
    manifest: Manifest
    workers: int = 0  # 0 if the job had been finished before
    seconds: float = 0
    text_bytes: int = 0  # in this run


Planner = Callable[[Passes], dict[str, Any]]  # runs passes, and gives the job's remaining fields


def run_job(
    job: Job,
    *,
    workers: int | None = None,
    ray: str | None = None,
    overwrite: bool = False,
    engine: str = "auto",
    planner: Planner | None = None,
) -> JobResult:
    """Run a job, or resume it, or find it finished.

    `engine` is only recorded: with `overwrite`, a job begun on another engine starts afresh.
    With a `planner`, the job has its tasks only once that has run.
    """
    started, work, output = time.monotonic(), job.writer.work, Output(job, overwrite, engine)
    if (manifest := output.finished()) and not any(work.listing()):
        return JobResult(manifest)
    output.check_is_ours()
    with ExitStack() as cleanup, locked(work, job.writer.path) as check_lock:
        cleanup.callback(output.remove_empty_folders)
        # Again, now that nobody else can be at work.
        if manifest := output.settle(check_lock):
            return JobResult(manifest)
        job = output.begin()
        try:
            result = _carry_on(job, workers, ray, check_lock, planner)
        except (ShardmillError, OSError) as error:
            check_lock()  # the cause, if it is lost; and then the folder is not ours to tidy
            if isinstance(error, NoDataset):
                output.abandon()
            elif not isinstance(error, WorkerDied | OSError):
                with suppress(OSError, ShardmillError):
                    output.note_failure()
            raise
        except KeyboardInterrupt:
            raise KeyboardInterrupt("run the same job again to carry on") from None
        output.end(result.manifest, check_lock)
    return replace(result, seconds=time.monotonic() - started)


@contextmanager
def passes_alone(job: Job, workers: int | None, ray: str | None) -> Iterator[Passes]:
    """For a dry run: passes that start afresh, and leave nothing in the job's work folder."""
    work = job.writer.work
    with locked(work, job.writer.path) as check_lock, ExitStack() as stack:
        stack.callback(work.remove_tree)
        (work / PASSES).remove_tree()
        work.write(JOB_FILE, b"{}")  # by which workers tell that they see the folder
        pool = stack.enter_context(closing(_pool_for(job, ray)))
        workers = workers or _workers_for(job, pool)
        try:
            yield stack.enter_context(_passes_on(pool, workers, job, _sparing(check_lock, job)))
        except LostScratch as lost:
            raise ShardmillError(f"the scratch file {lost} is gone or damaged: try again") from None


def _workers_for(job: Job, pool: Pool) -> int:
    size = job.input_size or sys.maxsize  # 0 if it is not known
    return min(pool.capacity, 1 + size // _INPUT_WORTH_A_WORKER)


def _sparing(check_lock: Callable[[], None], job: Job) -> Callable[[], None]:
    """In an object store a check takes two requests, so it is made once a second at most."""
    checked = 0.0

    def check() -> None:
        nonlocal checked
        if not 0 <= time.time() - checked < 1:  # this clock also runs while a laptop sleeps
            check_lock()
            checked = time.time()

    return check if is_remote(job.writer.work.location) else check_lock


def _carry_on(
    job: Job,
    workers: int | None,
    ray: str | None,
    check_lock: Callable[[], None],
    planner: Planner | None,
) -> JobResult:
    """From wherever the journals end."""
    for _ in range(2):
        try:
            state = _resume(job)
            before, check = state.tally["text_bytes"], _sparing(check_lock, job)
            planned, count = _write_shards(job, state, workers, ray, check, planner)
            check_lock()
            return JobResult(_finish(planned, state), count, 0, state.tally["text_bytes"] - before)
        except LostScratch as lost:
            # The passes give the same again, so the shards that were written stay.
            check_lock()
            (job.writer.work / PASSES).remove_tree()
            say(f"the scratch file {lost} is gone or damaged: the passes must start again")
    raise ShardmillError("scratch files keep getting lost. Check the storage, then run it again")


def _resume(job: Job) -> JobState:
    writer, state = job.writer, JobState(job)
    is_whole, records = writer.whole_shards(), read_journal(writer.work)
    state.replay(r for r in records if not isinstance(r, ShardEntry) or is_whole(r))
    parts = {f"{PARTS}/{name}" for name in (writer.work / PARTS).listing()[0]}
    writer.work.remove(parts - state.needed_parts())
    if state.tokens_seen:
        done = f"{short(state.tokens_seen)} tokens and {plural(len(state.shards), 'shard')}"
        say(f"resuming {writer.path}, with {done} done")
    return state


def _write_shards(
    job: Job,
    state: JobState,
    workers: int | None,
    ray: str | None,
    check_lock: Callable[[], None],
    planner: Planner | None,
) -> tuple[Job, int]:
    """Returns the job with all its fields, and how many workers it took."""

    def on_tick() -> None:
        check_lock()
        progress.update()
        job.check_tally(state.tally, state.is_encoded)
        if state.is_encoded:
            _check_not_empty(job, state)

    with closing(_pool_for(job, ray)) as pool, Journal(job.writer.work, check_lock) as journal:
        workers, ready = workers or _workers_for(job, pool), []
        if planner:
            with _passes_on(pool, workers, job, check_lock) as passes:
                if passes.is_resumed and not state.tokens_seen:
                    say(f"resuming {job.writer.path}")
                job, ready = replace(job, **planner(passes)), list(passes.caller.idle)
        scheduler, progress = Scheduler(job, state), JobProgress(job, state)
        with progress.bar:
            if not planner:
                workers = max(scheduler.count_tasks(workers), min(workers, len(state.unwritten)), 1)
                pool.start(workers)
            Driver(state, scheduler, journal, pool).run(on_tick, ready)
    return job, workers


def _pool_for(job: Job, ray: str | None) -> Pool:
    return LocalPool(Worker(job)) if ray is None else RayPool(Worker(job), ray, job.worker_env)


@contextmanager
def _passes_on(
    pool: Pool, workers: int, job: Job, check_lock: Callable[[], None]
) -> Iterator[Passes]:
    pool.start(workers)
    with Journal(folder := job.writer.work / PASSES, check_lock) as journal:
        yield Passes(Caller(pool, check_lock), Scratch(folder), journal)


def _finish(job: Job, state: JobState) -> Manifest:
    writer, shards = job.writer, state.shards_in_order()
    for shard in itertools.filterfalse(writer.whole_shards(), shards):
        raise ShardmillError(
            f"{shown(writer.folder.path(shard.file))} or its index was deleted or changed while "
            "the job ran. Run the same job again to make it anew"
        )
    return writer.finish(
        job.tokenizer,
        {REPORT: _report(job)} if state.has_problems else job.reports,
        command=job.command,
        settings=job.settings,
        counts={**state.counts(), **job.counts},
        shards=shards,
        inputs=state.inputs(),
        origin_files=job.origin_files,
    )


def _check_not_empty(job: Job, state: JobState) -> None:
    if not state.tally["tokens"] and state.tally[PAST_THE_LIMIT]:
        raise NoDataset(
            f"the first document alone has more tokens than {named('max_tokens')}: raise it"
        )
    if not state.tally["tokens"]:
        skipped = ", ".join(f"{n:,} {why}" for why, n in state.counts()["skipped"].items())
        first, more = job.inputs[0]["path"], len(job.inputs) - 1
        inputs = f"{first} or {plural(more, 'other input')}" if more else first
        reasons = f" (skipped: {skipped})" if skipped else ""
        advice = f". {ignore_splits_advice()}" if "in the test split" in skipped else ""
        raise NoDataset(f"no documents in {inputs}{reasons}{advice}")
    if job.no_train_advice and not state.planners["train"].tokens:
        advice = job.no_train_advice(state.planners["val"].tokens)
        raise NoDataset(f"{job.writer.path} was not made: {advice}")


def _report(job: Job) -> Iterator[bytes]:
    """From the journal, since there may be more problems than fit in memory."""
    state = JobState(job)
    for record in read_journal(job.writer.work):
        for problem in state.add(record):
            where = {"file": job.inputs[problem.input]["path"], problem.unit: problem.number}
            line = json.dumps(where | {"problem": problem.text}, ensure_ascii=False)
            yield line.encode(errors="backslashreplace") + b"\n"
