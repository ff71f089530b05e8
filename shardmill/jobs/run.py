"""A job from start to finish."""

import itertools
import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass

from shardmill.errors import ShardmillError
from shardmill.io.console import plural, say, short
from shardmill.io.folder import is_remote, shown
from shardmill.io.lock import locked
from shardmill.jobs.driver import Driver, JobProgress
from shardmill.jobs.executors.local import LocalPool, WorkerDied
from shardmill.jobs.executors.ray import RayPool
from shardmill.jobs.job import PAST_THE_LIMIT, Job
from shardmill.jobs.journal import PARTS, Journal, read_journal
from shardmill.jobs.output import Output
from shardmill.jobs.schedule import Scheduler
from shardmill.jobs.state import JobState
from shardmill.jobs.worker import Worker
from shardmill.shards.manifest import Manifest, ShardEntry

_INPUT_WORTH_A_WORKER = 2 << 20  # on less, starting its encoder takes longer than the work


@dataclass(frozen=True)
class JobResult:
    manifest: Manifest
    workers: int = 0  # 0 if the job had been finished before
    seconds: float = 0
    text_bytes: int = 0  # in this run


class _EmptyDataset(ShardmillError):
    """The job can never give a dataset, so there is nothing to resume."""


def run_job(
    job: Job,
    *,
    workers: int | None = None,
    ray: str | None = None,
    overwrite: bool = False,
    engine: str = "auto",
) -> JobResult:
    """Run a job, or resume it, or find it finished.

    `engine` is only recorded: with `overwrite`, a job begun on another engine starts afresh.
    """
    started, work, output = time.monotonic(), job.writer.work, Output(job, overwrite, engine)
    if (manifest := output.finished()) and not any(work.listing()):
        return JobResult(manifest)
    output.check_is_ours()
    with ExitStack() as cleanup, locked(work, job.writer.path) as check_lock:
        cleanup.callback(output.remove_empty_folders)
        # Again, now that nobody else can be at work.
        if manifest := output.finished():
            work.remove_tree()
            return JobResult(manifest)
        job = output.begin()
        try:
            state = _resume(job)
            before = state.tally["text_bytes"]
            workers = _write_shards(job, state, workers, ray, _sparing(check_lock, job))
            check_lock()
            manifest = _finish(job, state)
        except (ShardmillError, OSError) as error:
            check_lock()  # the cause, if it is lost; and then the folder is not ours to tidy
            if isinstance(error, _EmptyDataset):
                output.abandon()
            elif not isinstance(error, WorkerDied | OSError):
                with suppress(OSError, ShardmillError):
                    output.note_failure()
            raise
        except KeyboardInterrupt:
            raise KeyboardInterrupt("run the same job again to carry on") from None
        check_lock()
        work.remove_tree()
    seconds = time.monotonic() - started
    return JobResult(manifest, workers, seconds, state.tally["text_bytes"] - before)


def _sparing(check_lock: Callable[[], None], job: Job) -> Callable[[], None]:
    """In an object store a check takes two requests, so it is made once a second at most."""
    checked = 0.0

    def check() -> None:
        nonlocal checked
        if not 0 <= time.time() - checked < 1:  # this clock also runs while a laptop sleeps
            check_lock()
            checked = time.time()

    return check if is_remote(job.writer.work.location) else check_lock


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
    job: Job, state: JobState, workers: int | None, ray: str | None, check_lock: Callable[[], None]
) -> int:
    """Returns how many workers it took."""
    scheduler, progress = Scheduler(job, state), JobProgress(job, state)

    def on_tick() -> None:
        check_lock()
        progress.update()
        if state.is_encoded:
            _check_not_empty(job, state)

    worker = Worker(job.encoder, job.writer, job.step_bytes)
    pool = LocalPool(worker) if ray is None else RayPool(worker, ray, job.worker_env)
    with closing(pool), Journal(job.writer.work, check_lock) as journal, progress.bar:
        size = job.input_size or sys.maxsize  # 0 if it is not known
        workers = workers or min(pool.capacity, 1 + size // _INPUT_WORTH_A_WORKER)
        workers = max(scheduler.count_tasks(workers), min(workers, len(state.unwritten)), 1)
        pool.start(workers)
        Driver(state, scheduler, journal, pool).run(on_tick)
    return workers


def _finish(job: Job, state: JobState) -> Manifest:
    writer, shards = job.writer, state.shards_in_order()
    for shard in itertools.filterfalse(writer.whole_shards(), shards):
        raise ShardmillError(
            f"{shown(writer.folder.path(shard.file))} or its index was deleted or changed while "
            "the job ran. Run the same job again to make it anew"
        )
    return writer.finish(
        job.tokenizer,
        _report(job) if state.has_problems else None,
        command=job.command,
        settings=job.settings,
        counts=state.counts(),
        shards=shards,
        inputs=state.inputs(),
        origin_files=job.origin_files,
    )


def _check_not_empty(job: Job, state: JobState) -> None:
    if not state.tally["tokens"] and state.tally[PAST_THE_LIMIT]:
        raise _EmptyDataset("the first document alone has more tokens than --max-tokens: raise it")
    if not state.tally["tokens"]:
        skipped = ", ".join(f"{n:,} {why}" for why, n in state.counts()["skipped"].items())
        first, more = job.inputs[0]["path"], len(job.inputs) - 1
        inputs = f"{first} or {plural(more, 'other input')}" if more else first
        reasons = f" (skipped: {skipped})" if skipped else ""
        raise _EmptyDataset(f"no documents in {inputs}{reasons}")
    if job.no_train_advice and not state.planners["train"].tokens:
        advice = job.no_train_advice(state.planners["val"].tokens)
        raise _EmptyDataset(f"{job.writer.path} was not made: {advice}")


def _report(job: Job) -> Iterator[bytes]:
    """From the journal, since there may be more problems than fit in memory."""
    state = JobState(job)
    for record in read_journal(job.writer.work):
        for problem in state.add(record):
            where = {"file": job.inputs[problem.input]["path"], problem.unit: problem.number}
            line = json.dumps(where | {"problem": problem.text}, ensure_ascii=False)
            yield line.encode(errors="backslashreplace") + b"\n"
