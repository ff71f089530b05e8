"""What a user hears while a job runs: progress, and whether the output will fit."""

import shutil

from shardmill.io.console import Progress, byte_size, say, short
from shardmill.io.folder import is_remote
from shardmill.jobs.job import Job
from shardmill.jobs.ledger import Ledger


class Watch:
    def __init__(self, job: Job, ledger: Ledger) -> None:
        self._job, self._ledger, self._input_size = job, ledger, job.input_size
        self._has_checked_disk = is_remote(job.writer.folder.location)
        self._done = self._done_now()
        total, unit = job.cuts.max_tokens or self._input_size, "tokens" if ledger.budget else "B"
        self.progress = Progress(job.command, total or None, unit, self._done)

    def look(self) -> None:
        writer, tokens = self._job.writer, self._ledger.tokens_seen
        done, before = self._done_now(), self._done
        self._done = done
        self.progress.advance(done - before, f"{short(tokens)} tokens")
        if writer.is_single_file:
            advice = "give folders as SRC and DST, or use --to raw"
            writer.check_shard_size(tokens, advice)
        if not self._has_checked_disk and tokens and self._ledger.input_seen:
            self._has_checked_disk = True
            self._check_disk()

    def _done_now(self) -> int:
        limit = self._job.cuts.max_tokens
        return min(self._ledger.tokens_seen, limit) if limit else self._ledger.input_seen

    def _check_disk(self) -> None:
        job, ledger = self._job, self._ledger
        tokens = ledger.tokens_seen * self._input_size / ledger.input_seen
        tokens = min(tokens, job.cuts.max_tokens or tokens)
        # A shard and its parts exist side by side for a moment.
        to_come = tokens - ledger.tokens_seen + min(tokens, job.cuts.shard_size or tokens)
        needed = to_come * (job.writer.vocabulary.dtype.itemsize + job.writer.has_mask)
        if needed > (free := shutil.disk_usage(job.writer.folder.location).free):
            say(
                f"warning: {job.writer.path} will need about {byte_size(needed)} more, and its "
                f"disk has {byte_size(free)} free. If it fills, make room and run the same command"
            )
