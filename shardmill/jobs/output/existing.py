"""Decides whether a job resumes, refuses or replaces what is at its output."""

import json
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from shardmill import __version__
from shardmill.console import say
from shardmill.errors import ShardmillError, named
from shardmill.jobs.job import Inputs, Job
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
from shardmill.jobs.output.changes import changes, file_id, refusal
from shardmill.jobs.output.own_files import DOOMED
from shardmill.jobs.state import JobState
from shardmill.shards.detect.discover import find_shards
from shardmill.shards.formats import SHARD_ENDINGS
from shardmill.shards.manifest.manifest import (
    COLUMNS_DIR,
    INDEX_DIR,
    JOB_FILE,
    MANIFEST_FILE,
    REPLACING,
    SCORE_DIR,
    STAGE_DIR,
    TOKENIZER_DIR,
    WORK_DIR,
    Manifest,
    ShardEntry,
    read_manifest,
)
from shardmill.shards.writer import Writer, matching_files
from shardmill.storage.atomic import DRAFT_SUFFIX
from shardmill.storage.folder import Folder, shown

_FAILED, _DRAFTS = "failed", "drafts-"  # in the work folder

JobFile = dict[str, Any]  # the fields of job.json


class Output:
    """A job's output folder or file, and the work folder that an unfinished job keeps there.

    Only `finished` and `check_may_write` may be called without holding the output's lock.
    """

    def __init__(self, job: Job, overwrite: bool) -> None:
        self._job, self._overwrite = job, overwrite
        self._writer, self._work = job.writer, job.writer.work

    def finished(self) -> Manifest | None:
        """Return this job's manifest if it is finished. Refuse another job's, or a damaged one.

        This only reads, so it also works on a read-only output.
        """
        writer = self._writer
        if self._overwrite or (manifest := read_manifest(writer.meta_dir)) is None:
            return None
        names = [writer.name] if writer.is_single_file else [s.file for s in manifest.shards]
        if not any(writer.folder.stat(name) for name in names):
            return None  # someone deleted the shards to start again
        if differences := changes(self._job, vars(manifest)):
            raise refusal(writer, "another dataset", differences)
        try:
            find_shards(writer.address)
        except ShardmillError as error:
            raise ShardmillError(f"{error}, with {named('overwrite', True)}") from None
        present = set(filter(writer.meta_dir.stat, manifest.files))
        for folder in (INDEX_DIR, COLUMNS_DIR):
            present.update(f"{folder}/{name}" for name in (writer.meta_dir / folder).listing()[0])
        if missing := sorted(set(manifest.meta_files()) - present):
            path = shown(writer.meta_dir.path(missing[0]))
            raise ShardmillError(
                f"{path} is missing. Copy it again, or add {named('overwrite', True)}"
            )
        return manifest

    def check_may_write(self) -> None:
        """Refuse to write over a file that shardmill did not write, or that this job reads."""
        writer = self._writer
        if not writer.is_single_file and os.path.isfile(writer.folder.location):
            raise ShardmillError(f"{writer.path} is a file, and the output must be a folder")
        own_files.check_no_links(writer)
        ours = own_files.dataset_files(writer) | self._unfinished_files()
        if incoming := swap.committed(writer):
            ours |= own_files.listed_files(writer, incoming)
        wanted = writer.existing_files(writer.file_pattern)  # files with names that this job needs
        self._check_not_inputs(wanted | ours)
        if not (writer.is_single_file or self._overwrite or ours or self._work.stat(JOB_FILE)):
            self._check_no_shards_among(matching_files(writer.folder, ".*") - wanted)
        if in_the_way := wanted - ours:
            path = shown(min(in_the_way))
            if not writer.is_single_file:
                raise ShardmillError(
                    f"{path} is in the way, and shardmill did not write it. "
                    "Move it, or write to another folder"
                )
            if not self._overwrite:
                raise ShardmillError(
                    f"{path} exists. To replace it, add {named('overwrite', True)}"
                )

    def recover(self, check_lock: Callable[[], None]) -> Manifest | None:
        """Complete a swap that a kill cut short. Return this job's manifest, if it is finished."""
        manifest = None
        incoming = swap.committed(self._writer)
        if incoming and self._may_finish_swap(incoming):
            swap.finish(self._writer, incoming, check_lock)
            manifest = read_manifest(self._writer.meta_dir)
        if not manifest or changes(self._job, vars(manifest)):
            manifest = self.finished()
        if manifest and self._work.stat(REPLACING):
            say(
                f"{shown(self._work.location)} holds an unfinished job that was to replace this "
                "dataset. Run its command again to carry on, or delete that folder"
            )
        elif manifest and (incoming or SCORE_DIR not in self._work.listing()[1]):
            self._work.remove_tree()
        return manifest

    def begin(self) -> Writer:
        """Keep what the same job left unfinished, and clear any other's. Return the writer to use.

        If a finished dataset stands at the output, that writer writes to the work folder instead.
        """
        old, inputs = self._resumable_job(), self._job.inputs
        name = old["name"] if old else self._writer.name  # a moved input would give another name
        self._writer = replace(self._writer, name=name, drafts=self._new_drafts_folder())
        if old is None:
            self._clear_unfinished()
            if self._writer.existing_files(self._writer.file_pattern):
                self._work.write(REPLACING, b"")
        elif inputs.hashed and old["inputs"] != inputs.entries:
            with Journal(self._work) as journal:
                journal.add(InputsTouched())
        self._write_job_file()
        stale_drafts = [name for name in self._work.listing()[0] if name.endswith(DRAFT_SUFFIX)]
        self._work.remove([_FAILED, *stale_drafts])
        return self._writer_in_use()

    def end(self, manifest: Manifest, check_lock: Callable[[], None]) -> None:
        """Move the new dataset into place if it replaces an old one, and remove the work folder."""
        check_lock()
        if self._work.stat(REPLACING):
            swap.commit(self._writer, manifest)
            swap.finish(self._writer, manifest, check_lock)
        self._work.remove_tree()

    def note_failure(self) -> None:
        """Mark the job as failed, so that the next try is not refused for the user's correction."""
        self._work.write(_FAILED, b"")
        if not self._has_progress():
            self.abandon()

    def abandon(self) -> None:
        """Delete all that this job has written."""
        self._clear_unfinished()
        self._work.remove_tree()

    def remove_empty_folders(self) -> None:
        meta_dir = self._writer.meta_dir
        for name in (WORK_DIR, INDEX_DIR, COLUMNS_DIR, TOKENIZER_DIR):
            (meta_dir / name).remove_if_empty()
        meta_dir.remove_if_empty()

    def _check_not_inputs(self, outputs: set[str]) -> None:
        if not outputs:
            return
        inputs = self._job.inputs
        paths = [*(entry["path"] for entry in inputs.entries), *inputs.also_reads]
        input_ids = set(map(file_id, paths))
        for path in sorted(outputs):
            if file_id(path) in input_ids:
                raise ShardmillError(f"{shown(path)} is an input of this job: write elsewhere")

    def _check_no_shards_among(self, paths: set[str]) -> None:
        if shards := [path for path in paths if path.endswith(SHARD_ENDINGS)]:
            raise ShardmillError(
                f"{shown(min(shards))} may be a shard, which the new dataset would hide. Write to "
                f"another folder, or add {named('overwrite', True)} to write beside it"
            )

    def _may_finish_swap(self, incoming: Manifest) -> bool:
        """While the old dataset is whole, only the swap's own job or --overwrite may delete it."""
        is_old_whole = self._writer.meta_dir.stat(MANIFEST_FILE)
        return not is_old_whole or self._overwrite or not changes(self._job, vars(incoming))

    def _new_drafts_folder(self) -> Folder:
        """Make this run's folder of drafts. Delete earlier runs', so that they can publish none."""
        for name in self._work.listing()[1]:
            if name.startswith(_DRAFTS):
                (self._work / name).remove_tree()
        drafts = self._work / f"{_DRAFTS}{os.urandom(4).hex()}"
        drafts.create_exclusively(MAY_WRITE, b"")
        return drafts

    def _resumable_job(self) -> JobFile | None:
        """Return the unfinished job to resume, or None to start again. Refuse to lose progress."""
        old = self._unfinished_job()
        if old is None or self._work.stat(DOOMED):
            return None
        if old.get("version") != __version__:  # it may have read its input in other batches
            say(f"{self._writer.path} was begun by another version of shardmill: starting again")
            return None
        if self._writer.is_single_file and old["name"] != self._writer.name:
            return None
        differences = self._changes_from(old)
        if not differences:
            wants_other_engine = self._overwrite and old["engine"] != self._job.engine
            return None if wants_other_engine else old
        if self._has_progress() and not self._overwrite:
            has_shards = bool(matching_files(self._writer_in_use().folder, old["file_pattern"]))
            if has_shards or not self._work.stat(_FAILED):
                raise refusal(self._writer, "an unfinished job", differences)
            say(f"the last try failed before its first shard: starting again ({differences[0]})")
        return None

    def _changes_from(self, old: JobFile) -> list[str]:
        """Compare with an unfinished job, whose inputs' checksums are still in its journal."""
        if old["hashed"] and old["inputs"] != self._job.inputs.entries:
            state = JobState(self._writer, self._job.limits)
            state.replay(read_journal(self._work))
            old_inputs = Inputs(old["inputs"], hashed=set(old["hashed"]))
            old = old | {"inputs": state.with_checksums(old_inputs)}
        return changes(self._job, old)

    def _writer_in_use(self) -> Writer:
        return self._writer.staged() if self._work.stat(REPLACING) else self._writer

    def _unfinished_job(self) -> JobFile | None:
        """Read job.json. Ignore one beside a manifest, unless its job is replacing that."""
        if self._writer.meta_dir.stat(MANIFEST_FILE) and not self._work.stat(REPLACING):
            return None
        return own_files.read_job_file(self._writer)

    def _unfinished_files(self) -> set[str]:
        """Return the files that an unfinished job has written outside its work folder."""
        writer, old = self._writer, self._unfinished_job()
        if old is None or self._work.stat(REPLACING):
            return set()
        found = writer.existing_files(old["file_pattern"])
        if writer.is_single_file and not self._may_have_written_file(old):
            found -= matching_files(writer.folder, old["file_pattern"])
        return own_files.only_dataset_names(writer, found)

    def _clear_unfinished(self) -> None:
        """Delete all that an unfinished job left. A finished dataset stays."""
        writer, stale = self._writer, self._unfinished_files()
        if not writer.meta_dir.stat(MANIFEST_FILE):
            stale |= own_files.dataset_files(writer)
        own_files.delete(writer, stale)
        for name in (JOURNAL, PARTS, PASSES, STAGE_DIR):
            (self._work / name).remove_tree()
        # job.json goes first. Without its mark, the job would seem to have written the old dataset.
        self._work.remove(filter(self._work.stat, (JOB_FILE, REPLACING, DOOMED)))

    def _may_have_written_file(self, old: JobFile) -> bool:
        """Whether the single output file is the unfinished job's, and not one of the user's."""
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
        job = self._job
        fields = {
            "version": __version__,
            "name": self._writer.name,
            "command": job.command,
            "engine": job.engine,
            "file_pattern": self._writer.file_pattern,
            "settings": job.settings,
            "inputs": job.inputs.entries,
            "hashed": sorted(job.inputs.hashed),
        }
        self._work.write(JOB_FILE, json.dumps(fields).encode())
