"""A job from start to finish."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass

from shardmill.errors import ShardmillError
from shardmill.io.console import plural, say, short
from shardmill.io.lock import locked
from shardmill.jobs.driver import Driver
from shardmill.jobs.executors.local import LocalPool, WorkerDied
from shardmill.jobs.executors.pool import Pool
from shardmill.jobs.job import PAST_THE_LIMIT, Job
from shardmill.jobs.journal import Journal, read_journal
from shardmill.jobs.ledger import Ledger
from shardmill.jobs.orders import PARTS, Step
from shardmill.jobs.output import Output
from shardmill.jobs.schedule import Schedule
from shardmill.jobs.watch import Watch
from shardmill.jobs.worker import Worker
from shardmill.shards.manifest import INDEX_DIR, Manifest, ShardEntry

_INPUT_WORTH_A_WORKER = 2 << 20  # on less, loading the tokenizer takes longer than the work


@dataclass(frozen=True)
class Outcome:
    manifest: Manifest
    workers: int = 0  # 0 if the job had been finished before
    seconds: float = 0
    text_bytes: int = 0  # in this run


class _Pointless(ShardmillError):
    """The job can never give a dataset, so there is nothing to resume."""


def run_job(
    job: Job,
    *,
    workers: int | None = None,
    ray: str | None = None,
    overwrite: bool = False,
    engine: str = "auto",
) -> Outcome:
    started, work, output = time.monotonic(), job.writer.work, Output(job, overwrite, engine)
    if (manifest := output.finished()) and not any(work.listing()):
        return Outcome(manifest)
    output.check_is_ours()
    with ExitStack() as cleanup, locked(work, job.writer.path) as check_lock:
        cleanup.callback(output.tidy)
        # Again, now that nobody else can be at work.
        if manifest := output.finished():
            work.remove_tree()
            return Outcome(manifest)
        output.begin()
        try:
            ledger = _resume(job)
            before = ledger.tally["text_bytes"]
            workers = _write_shards(job, ledger, workers, ray, check_lock)
        except _Pointless:
            output.abandon()
            raise
        except ShardmillError as error:
            if not isinstance(error, WorkerDied):
                with suppress(OSError, ShardmillError):
                    output.note_failure()
            raise
        except KeyboardInterrupt:
            raise KeyboardInterrupt("run the same command to carry on") from None
        manifest = _write_manifest(job, ledger)
        work.remove_tree()
    seconds = time.monotonic() - started
    return Outcome(manifest, workers, seconds, ledger.tally["text_bytes"] - before)


def _resume(job: Job) -> Ledger:
    writer, ledger = job.writer, Ledger(job)
    files, sidecars = writer.folder.listing()[0], (writer.meta_dir / INDEX_DIR).listing()[0]

    def is_still_true(fact: Step | ShardEntry) -> bool:
        return isinstance(fact, Step) or (
            fact.file in files
            and files[fact.file].size == fact.bytes
            and all(name in files for name in fact.companions)
            and all(f"{fact.file}.{kind}" in sidecars for kind in fact.sidecars)
        )

    ledger.replay(filter(is_still_true, read_journal(writer.work)))
    parts = {f"{PARTS}/{name}" for name in (writer.work / PARTS).listing()[0]}
    writer.work.remove(parts - ledger.needed_parts())
    if ledger.tokens_seen:
        done = f"{short(ledger.tokens_seen)} tokens and {plural(len(ledger.shards), 'shard')}"
        say(f"resuming {writer.path}, with {done} done")
    return ledger


def _write_shards(
    job: Job, ledger: Ledger, workers: int | None, ray: str | None, check_lock: Callable[[], None]
) -> int:
    """Returns how many workers it took."""
    schedule, watch = Schedule(job, ledger), Watch(job, ledger)

    def look() -> None:
        check_lock()
        watch.look()
        if ledger.is_complete:
            _check_worthwhile(job, ledger)

    with closing(_pool(job, ray)) as pool, Journal(job.writer.work) as journal, watch.progress:
        workers = workers or min(pool.capacity, 1 + job.input_size // _INPUT_WORTH_A_WORKER)
        workers = max(schedule.count_tasks(workers), min(workers, len(ledger.unwritten)), 1)
        pool.start(workers)
        Driver(ledger, schedule, journal, pool).run(look)
        look()
    return workers


def _pool(job: Job, ray: str | None) -> Pool:
    worker = Worker(job.encoder, job.writer, job.step_bytes)
    if ray is None:
        return LocalPool(worker)
    from shardmill.jobs.executors.ray import RayPool

    return RayPool(worker, ray, job.worker_env)


def _check_worthwhile(job: Job, ledger: Ledger) -> None:
    if not ledger.tally["tokens"] and ledger.tally[PAST_THE_LIMIT]:
        raise _Pointless("the first document alone has more tokens than --max-tokens: raise it")
    if not ledger.tally["tokens"]:
        skipped = ", ".join(f"{n:,} {why}" for why, n in ledger.counts()["skipped"].items())
        first, more = job.inputs[0]["path"], len(job.inputs) - 1
        inputs = f"{first} or {plural(more, 'other input')}" if more else first
        raise _Pointless(f"no documents in {inputs}" + (f" (skipped: {skipped})" * bool(skipped)))
    if job.no_train_advice and not ledger.cutters["train"].tokens:
        advice = job.no_train_advice(ledger.cutters["val"].tokens)
        raise _Pointless(f"{job.writer.path} was not made: {advice}")


def _write_manifest(job: Job, ledger: Ledger) -> Manifest:
    writer = job.writer
    files = writer.write_tokenizer(job.tokenizer) if job.tokenizer else {}
    if ledger.problems:
        files |= writer.write_report(_report(job))
    return writer.write_manifest(
        command=job.command,
        settings=job.settings,
        counts=ledger.counts(),
        shards=ledger.shards_in_order(),
        files=files,
        inputs=job.inputs,
        origin_files=job.origin_files,
    )


def _report(job: Job) -> Iterator[bytes]:
    """From the journal, since there may be more problems than fit in memory."""
    ledger = Ledger(job)
    for fact in read_journal(job.writer.work):
        for problem in ledger.add_step(fact) if isinstance(fact, Step) else ():
            place = {"file": job.inputs[problem.input]["path"], problem.unit: problem.number}
            line = json.dumps(place | {"problem": problem.text}, ensure_ascii=False)
            yield line.encode(errors="backslashreplace") + b"\n"
