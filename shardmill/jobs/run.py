"""Runs a job: it locks the output, resumes, writes the shards, and writes the manifest last."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from shardmill.console import Progress, plural, say, short
from shardmill.errors import ShardmillError
from shardmill.jobs.calls import CallWorker
from shardmill.jobs.driver import Driver, JobProgress
from shardmill.jobs.executors import Pool
from shardmill.jobs.executors.local import LocalPool, WorkerDied
from shardmill.jobs.executors.ray import RayPool
from shardmill.jobs.job import Job, NoDataset, Plan, PlanByPasses, check_not_empty
from shardmill.jobs.journal import PARTS, PASSES, Journal, read_journal
from shardmill.jobs.output.existing import Output
from shardmill.jobs.output.own_files import relative_name
from shardmill.jobs.passes.runner import Passes, TaskRunner
from shardmill.jobs.passes.scratch import LostScratch, Scratch
from shardmill.jobs.schedule import Scheduler
from shardmill.jobs.state import JobState
from shardmill.jobs.worker import Worker
from shardmill.option_groups import JobOptions
from shardmill.shards.manifest.manifest import JOB_FILE, SKIPPED_FILE, Manifest, ShardEntry
from shardmill.storage.folder import Folder, is_remote, shown
from shardmill.storage.lock import locked

_INPUT_WORTH_A_WORKER = 2 << 20  # on fewer bytes, starting a worker takes longer than its work

LockCheck = Callable[[], None]  # raises if this run has lost its lock on the output


@dataclass(frozen=True)
class JobResult:
    """The finished dataset's manifest, and what this run did towards it."""

    manifest: Manifest
    workers: int = 0  # 0 if the job was already finished
    text_bytes: int = 0
    seconds: float = 0


def run_job(job: Job, options: JobOptions) -> JobResult:
    """Run a job, or resume it, or find it finished."""
    started, work = time.monotonic(), job.writer.work
    output = Output(job, options.overwrite)
    if (manifest := output.finished()) and not any(work.listing()):
        return JobResult(manifest)
    output.check_may_write()
    with ExitStack() as cleanup, locked(work, job.writer.path) as check_lock:
        cleanup.callback(output.remove_empty_folders)
        # Look again, since another run may have finished before this one got the lock.
        if manifest := output.recover(check_lock):
            return JobResult(manifest)
        job = replace(job, writer=output.begin())
        try:
            result = _run_to_manifest(job, options, check_lock)
        except (ShardmillError, OSError) as error:
            check_lock()  # a lost lock is the real cause, and then the folder is not ours to tidy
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
def passes_alone(
    context: Any, work: Folder, input_size: int, options: JobOptions
) -> Iterator[Passes]:
    """Run passes with no job after them, as a dry run does. They never resume.

    Their scratch files go in `work / PASSES`, and all of `work` is deleted afterwards.
    """
    with locked(work, shown(work.location)) as check_lock, ExitStack() as stack:
        stack.callback(work.remove_tree)
        (work / PASSES).remove_tree()
        check_lock = throttled(check_lock, work)
        workers = partial(workers_for_size, input_size)
        runner = stack.enter_context(task_runner(context, work, options, workers, check_lock))
        try:
            yield stack.enter_context(journaled_passes(runner, work / PASSES, check_lock))
        except LostScratch as lost:
            raise ShardmillError(f"the scratch file {lost} is gone or damaged: try again") from None


@contextmanager
def task_runner(
    context: Any,
    work: Folder,
    options: JobOptions,
    default_workers: Callable[[Pool], int],
    check_lock: LockCheck,
) -> Iterator[TaskRunner]:
    """Start workers that only run passes. Each gets a copy of `context`, and must see `work`."""
    work.write(JOB_FILE, b"{}")  # workers look for this file, to check that they see the folder
    with closing(_new_pool(CallWorker(context, work), options.ray, {})) as pool:
        pool.start(options.workers or default_workers(pool))
        yield TaskRunner(pool, check_lock)


@contextmanager
def journaled_passes(runner: TaskRunner, folder: Folder, check_lock: LockCheck) -> Iterator[Passes]:
    """Run passes that keep their journal and scratch files in `folder`, and resume from there."""
    with Journal(folder, check_lock) as journal:
        yield Passes(runner, Scratch(folder), journal)


def _run_to_manifest(job: Job, options: JobOptions, check_lock: LockCheck) -> JobResult:
    """Carry on from where the journals end. If a pass's scratch file is lost, try once more."""
    work = job.writer.work
    for _ in range(2):
        try:
            state = _resume(job)
            bytes_before = state.tally["text_bytes"]
            plan, workers = _write_shards(job, state, options, throttled(check_lock, work))
            check_lock()
            _check_shards_whole(job, state)
            if job.writer.columns:
                _settle_columns(job, state, check_lock)
            manifest = _write_manifest(job, plan, state)
            return JobResult(manifest, workers, state.tally["text_bytes"] - bytes_before)
        except LostScratch as lost:
            # The passes will give the same results again, so the finished shards can stay.
            check_lock()
            (work / PASSES).remove_tree()
            say(f"the scratch file {lost} is gone or damaged: the passes must start again")
    raise ShardmillError("scratch files keep getting lost. Check the storage, then run it again")


def _resume(job: Job) -> JobState:
    """Replay the journal, apart from shards that have since gone. Delete parts that none needs."""
    writer, state = job.writer, JobState(job.writer, job.limits)
    is_whole, records = writer.whole_shards(), read_journal(writer.work)
    state.replay(each for each in records if not isinstance(each, ShardEntry) or is_whole(each))
    parts = {f"{PARTS}/{name}" for name in (writer.work / PARTS).listing()[0]}
    writer.work.remove(parts - state.needed_parts())
    if state.tokens_seen:
        done = f"{short(state.tokens_seen)} tokens and {plural(len(state.shards), 'shard')}"
        say(f"resuming {writer.path}, with {done} done")
    return state


def _write_shards(
    job: Job, state: JobState, options: JobOptions, check_lock: LockCheck
) -> tuple[Plan, int]:
    """Run the passes, if any, and then the tasks. Return the plan and the number of workers."""

    def on_tick() -> None:
        check_lock()
        progress.update()
        job.check_totals(state.totals)
        if state.is_encoded:
            check_not_empty(job.inputs, state.tally)

    pool = _new_pool(Worker(job), options.ray, job.inputs.worker_env)
    with closing(pool), Journal(job.writer.work, check_lock) as journal:
        workers = options.workers or workers_for_size(job.inputs.size, pool)
        if isinstance(job.plan, PlanByPasses):
            pool.start(workers)
            runner = TaskRunner(pool, check_lock)
            with journaled_passes(runner, job.writer.work / PASSES, check_lock) as passes:
                if passes.is_resumed and not state.tokens_seen:
                    say(f"resuming {job.writer.path}")
                plan, ready = job.plan.make(passes), list(passes.runner.idle)
        else:
            plan, ready = job.plan, []
        scheduler, progress = Scheduler(job, plan, state), JobProgress(job, state)
        with progress.bar:
            if isinstance(job.plan, Plan):  # start no more workers than there is work for
                workers = max(scheduler.count_tasks(workers), min(workers, len(state.unwritten)), 1)
                pool.start(workers)
            Driver(state, scheduler, journal, pool).run(on_tick, ready)
    return plan, workers


def _check_shards_whole(job: Job, state: JobState) -> None:
    writer = job.writer
    is_whole = writer.whole_shards()
    for shard in state.shards_in_order():
        if not is_whole(shard):
            raise ShardmillError(
                f"{shown(writer.folder.path(shard.file))} or its index was deleted or changed "
                "while the job ran. Run the same job again to make it anew"
            )


def _settle_columns(job: Job, state: JobState, check_lock: LockCheck) -> None:
    """Give all files of columns one schema, and remove those that the manifest will not list.

    A file goes only once the journal has its successor, so a kill here loses nothing.
    """
    from shardmill.shards.columns import with_one_schema

    writer, shards = job.writer, state.shards_in_order()
    with Journal(writer.work, check_lock) as journal, Progress("columns", None, "files") as bar:
        for shard in with_one_schema(writer.meta_dir, shards, writer.drafts):
            journal.add(shard)
            journal.upload_if_due()
            state.add(shard)
            bar.advance(1)
    listed = {writer.meta_dir.path(shard.columns_name) for shard in state.shards.values()}
    stale = writer.column_files(writer.file_pattern) - listed
    check_lock()
    writer.folder.remove(relative_name(writer, location) for location in stale)


def _write_manifest(job: Job, plan: Plan, state: JobState) -> Manifest:
    files = {**job.extra_files(), **plan.reports}
    if state.has_problems:
        files[SKIPPED_FILE] = _skipped_row_lines(job)
    return job.writer.finish(
        files,
        command=job.command,
        settings=job.settings,
        counts={**state.counts(), **plan.counts},
        shards=state.shards_in_order(),
        inputs=state.with_checksums(job.inputs),
        origin_files=job.inputs.origin_files,
    )


def _skipped_row_lines(job: Job) -> Iterator[bytes]:
    """Yield the lines of skipped.jsonl. They may not fit in memory, so replay the journal."""
    state = JobState(job.writer, job.limits)
    for record in read_journal(job.writer.work):
        for problem in state.add(record):
            path = job.inputs.entries[problem.input]["path"]
            row = {"file": path, problem.unit: problem.number, "problem": problem.text}
            yield json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def _new_pool(worker: CallWorker, ray: str | None, env: dict[str, str]) -> Pool:
    return LocalPool(worker) if ray is None else RayPool(worker, ray, env)


def workers_for_size(input_size: int, pool: Pool) -> int:
    if not input_size:  # it is not known
        return pool.capacity
    return min(pool.capacity, 1 + input_size // _INPUT_WORTH_A_WORKER)


def throttled(check_lock: LockCheck, work: Folder) -> LockCheck:
    """In an object store, check the lock at most once a second, since that takes two requests."""
    if not is_remote(work.location):
        return check_lock
    last_checked = 0.0

    def check() -> None:
        nonlocal last_checked
        # Unlike the monotonic clock, this one also runs while a laptop sleeps.
        if not 0 <= time.time() - last_checked < 1:
            check_lock()
            last_checked = time.time()

    return check
