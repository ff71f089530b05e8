"""What becomes of whatever is already at a job's output: it is resumed, refused or replaced."""

import json
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from shardmill import __version__
from shardmill.console import say
from shardmill.errors import ShardmillError, named
from shardmill.jobs.job import Job
from shardmill.jobs.journal import (
    JOURNAL,
    MAY_WRITE,
    PARTS,
    PASSES,
    InputsTouched,
    Journal,
    read_journal,
)
from shardmill.jobs.output import own_files, swap
from shardmill.jobs.output.changes import changes, file_id
from shardmill.jobs.state import JobState
from shardmill.shards.detect.discover import find_shards
from shardmill.shards.formats import SHARD_ENDINGS
from shardmill.shards.manifest import manifest
from shardmill.shards.manifest.manifest import (
    INDEX_DIR,
    JOB_FILE,
    MANIFEST_FILE,
    REPLACING,
    Manifest,
    ShardEntry,
)
from shardmill.shards.writer import Writer, matching_files
from shardmill.storage.atomic import DRAFT_SUFFIX
from shardmill.storage.folder import Folder, shown

_FAILED, _DRAFTS = "failed", "drafts-"


class Output:
    """A job's output folder or file, and the work folder that an unfinished job keeps there."""

    def __init__(self, job: Job, overwrite: bool, engine: str) -> None:
        self._job, self._writer, self._work = job, job.writer, job.writer.work
        self._overwrite, self._engine = overwrite, engine

    def finished(self) -> Manifest | None:
        """This job's manifest, if it has run already. It needs no right to write."""
        writer = self._writer
        if self._overwrite or (written := manifest.read_manifest(writer.meta_dir)) is None:
            return None
        names = [writer.name] if writer.is_single_file else [s.file for s in written.shards]
        if not any(writer.folder.stat(name) for name in names):
            return None  # someone deleted the shards to start again
        if found := changes(self._job, vars(written)):
            raise self._refusal("holds another dataset", found)
        try:
            find_shards(writer.address)
        except ShardmillError as error:
            raise ShardmillError(f"{error}, with {named('overwrite', True)}") from None
        present = {f"{INDEX_DIR}/{name}" for name in (writer.meta_dir / INDEX_DIR).listing()[0]}
        present.update(filter(writer.meta_dir.stat, written.files))
        if missing := sorted(set(written.meta_files()) - present):
            path = shown(writer.meta_dir.path(missing[0]))
            raise ShardmillError(
                f"{path} is missing. Copy it again, or add {named('overwrite', True)}"
            )
        return written

    def check_is_ours(self) -> None:
        """Refuse to write over a file that no job of ours wrote, or that this job reads."""
        writer = self._writer
        if not writer.is_single_file and os.path.isfile(writer.folder.location):
            raise ShardmillError(f"{writer.path} is a file, and the output must be a folder")
        own_files.check_no_links(writer)
        ours = own_files.dataset_files(writer) | self._unfinished_files()
        if incoming := swap.committed(writer):
            ours |= own_files.listed_files(writer, incoming)
        wanted = writer.existing_files(writer.file_pattern)
        if outputs := sorted(wanted | ours):
            reads = [*(entry["path"] for entry in self._job.inputs), *self._job.also_reads]
            inputs = set(map(file_id, reads))
            if both := [path for path in outputs if file_id(path) in inputs]:
                raise ShardmillError(f"{shown(both[0])} is an input of this job: write elsewhere")
        others = set() if writer.is_single_file else matching_files(writer.folder, ".*")
        shards = sorted(path for path in others - wanted - ours if path.endswith(SHARD_ENDINGS))
        if shards and not (self._overwrite or ours or self._work.stat(JOB_FILE)):
            raise ShardmillError(
                f"{shown(shards[0])} may be a shard, which the new dataset would hide. Write to "
                f"another folder, or add {named('overwrite', True)} to write beside it"
            )
        for path in sorted(wanted - ours):
            if not writer.is_single_file:
                raise ShardmillError(
                    f"{shown(path)} is in the way, and shardmill did not write it. "
                    "Move it, or write to another folder"
                )
            if not self._overwrite:
                raise ShardmillError(
                    f"{shown(path)} exists. To replace it, add {named('overwrite', True)}"
                )

    def settle(self, check_lock: Callable[[], None]) -> Manifest | None:
        """Complete a swap that a kill cut short. Returns this job's manifest, if it is finished.

        This and the methods below need the lock.
        """
        written = swap.committed(self._writer)
        is_old_whole = written and self._writer.meta_dir.stat(MANIFEST_FILE)
        if written and is_old_whole and not self._overwrite and changes(self._job, vars(written)):
            written = None  # this job has no leave to delete the old dataset
        if written:
            swap.finish(self._writer, written, check_lock)
            written = manifest.read_manifest(self._writer.meta_dir)
        if not written or changes(self._job, vars(written)):
            written = self.finished()
        if written and self._work.stat(REPLACING):
            say(
                f"{shown(self._work.location)} holds an unfinished job that was to replace this "
                "dataset. Run its command again to carry on, or delete that folder"
            )
        elif written:
            self._work.remove_tree()
        return written

    def begin(self) -> Job:
        """Keep what the same job left unfinished, or else clear it. Returns the job to run.

        If a dataset stands at the output, that job writes to the work folder instead.
        """
        old, job = self._resumable_job(), self._job
        name = old["name"] if old else job.writer.name
        self._writer = writer = replace(job.writer, name=name, drafts=self._open_drafts())
        self._job = replace(job, writer=writer)
        if old is None:
            self._clear_unfinished()
            if writer.existing_files(writer.file_pattern):
                self._work.write(REPLACING, b"")
        elif job.hashed and old["inputs"] != job.inputs:
            with Journal(self._work) as journal:
                journal.add(InputsTouched())
        self._write_job_file()
        names = self._work.listing()[0]
        self._work.remove([_FAILED, *(name for name in names if name.endswith(DRAFT_SUFFIX))])
        return replace(job, writer=self._writer_in_use())

    def end(self, written: Manifest, check_lock: Callable[[], None]) -> None:
        """Put the complete dataset in its place, if it is not there, and remove the work folder."""
        check_lock()
        if self._work.stat(REPLACING):
            swap.commit(self._writer, written)
            swap.finish(self._writer, written, check_lock)
        self._work.remove_tree()

    def note_failure(self) -> None:
        """The user will now change something, which is no reason to refuse the next try."""
        self._work.write(_FAILED, b"")
        if not self._has_progress():
            self.abandon()

    def abandon(self) -> None:
        self._clear_unfinished()
        self._work.remove_tree()

    def remove_empty_folders(self) -> None:
        meta_dir = self._writer.meta_dir
        for name in (manifest.WORK_DIR, INDEX_DIR, manifest.TOKENIZER_DIR):
            (meta_dir / name).remove_if_empty()
        meta_dir.remove_if_empty()

    def _open_drafts(self) -> Folder:
        """Each run has its own, made once. A run that has lost it can name no more files."""
        for name in self._work.listing()[1]:
            if name.startswith(_DRAFTS):
                (self._work / name).remove_tree()
        drafts = self._work / f"{_DRAFTS}{os.urandom(4).hex()}"
        drafts.create_exclusively(MAY_WRITE, b"")
        return drafts

    def _resumable_job(self) -> dict[str, Any] | None:
        old = self._unfinished_job()
        if old is None or self._work.stat(own_files.DOOMED):
            return None
        if old.get("version") != __version__:  # it may have read its input in other batches
            say(f"{self._writer.path} was begun by another version of shardmill: starting again")
            return None
        if self._writer.is_single_file and old["name"] != self._writer.name:
            return None
        if not (found := self._changes_from(old)):
            return None if self._overwrite and old["engine"] != self._engine else old
        if self._has_progress() and not self._overwrite:
            has_shards = bool(matching_files(self._writer_in_use().folder, old["file_pattern"]))
            if has_shards or not self._work.stat(_FAILED):
                raise self._refusal("holds an unfinished job", found)
            say(f"the last try failed before its first shard: starting again ({found[0]})")
        return None

    def _changes_from(self, old: dict[str, Any]) -> list[str]:
        """An unfinished job has the checksums of its inputs in its journal."""
        if old["hashed"] and old["inputs"] != self._job.inputs:
            state = JobState(replace(self._job, inputs=old["inputs"], hashed=set(old["hashed"])))
            state.replay(read_journal(self._work))
            old = old | {"inputs": state.inputs()}
        return changes(self._job, old)

    def _writer_in_use(self) -> Writer:
        return self._writer.staged() if self._work.stat(REPLACING) else self._writer

    def _unfinished_job(self) -> dict[str, Any] | None:
        """Return its job.json. One beside a manifest has finished, unless it is to replace that."""
        if self._writer.meta_dir.stat(MANIFEST_FILE) and not self._work.stat(REPLACING):
            return None
        return own_files.read_job_file(self._writer)

    def _unfinished_files(self) -> set[str]:
        """Return what an unfinished job has written outside its work folder."""
        writer, old = self._writer, self._unfinished_job()
        if old is None or self._work.stat(REPLACING):
            return set()
        found = writer.existing_files(old["file_pattern"])
        if writer.is_single_file and not self._may_have_written(old):
            found -= matching_files(writer.folder, old["file_pattern"])
        return own_files.only_possible(writer, found)

    def _clear_unfinished(self) -> None:
        """Delete all that an unfinished job left. A finished dataset stays."""
        writer, stale = self._writer, self._unfinished_files()
        if not writer.meta_dir.stat(MANIFEST_FILE):
            stale |= own_files.dataset_files(writer)
        own_files.delete(writer, stale)
        for name in (JOURNAL, PARTS, PASSES, manifest.STAGE_DIR):
            (self._work / name).remove_tree()
        # In this order, or the job would seem to have written the dataset that it was to replace.
        self._work.remove(filter(self._work.stat, (JOB_FILE, REPLACING, own_files.DOOMED)))

    def _may_have_written(self, old: dict[str, Any]) -> bool:
        """A single file stands among the user's own, so its name alone does not make it ours."""
        if old.get("version") != __version__:  # only that version can read its journal
            return False
        if not self._work.stat(_FAILED) and not self._changes_from(old):
            return True
        stat, records = self._writer.folder.stat(self._writer.name), read_journal(self._work)
        sizes = [record.bytes for record in records if isinstance(record, ShardEntry)]
        return stat is not None and stat.size in sizes

    def _has_progress(self) -> bool:
        return any((work / JOURNAL).listing()[0] for work in (self._work, self._work / PASSES))

    def _write_job_file(self) -> None:
        fields = {
            "version": __version__,
            "name": self._writer.name,
            "command": self._job.command,
            "engine": self._engine,
            "file_pattern": self._writer.file_pattern,
            "settings": self._job.settings,
            "inputs": self._job.inputs,
            "hashed": sorted(self._job.hashed),
        }
        self._work.write(JOB_FILE, json.dumps(fields).encode())

    def _refusal(self, fault: str, found: list[str]) -> ShardmillError:
        return ShardmillError(
            f"{self._writer.path} {fault}: {'; '.join(found)}. Write somewhere else, or add "
            f"{named('overwrite', True)} to replace it"
        )
