"""What becomes of whatever is already at a job's output: it is resumed, refused or cleared."""

import json
import os
from dataclasses import replace
from typing import Any

from shardmill import __version__
from shardmill.console import say
from shardmill.errors import ShardmillError
from shardmill.jobs.changes import changes, file_id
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
from shardmill.jobs.state import JobState
from shardmill.shards import manifest
from shardmill.shards.discover import find_shards
from shardmill.shards.formats import SHARD_ENDINGS
from shardmill.shards.manifest import INDEX_DIR, JOB_FILE, MANIFEST_FILE, Manifest, ShardEntry
from shardmill.shards.writer import matching_files
from shardmill.storage.atomic import DRAFT_SUFFIX
from shardmill.storage.folder import Folder, shown

_DELETING = "doomed.json"  # what is being deleted, so that a kill midway leaves no orphan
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
            find_shards(writer.folder.path(writer.name) if writer.is_single_file else writer.path)
        except ShardmillError as error:
            raise ShardmillError(f"{error}, with --overwrite") from None
        present = {f"{INDEX_DIR}/{name}" for name in (writer.meta_dir / INDEX_DIR).listing()[0]}
        present.update(filter(writer.meta_dir.stat, written.files))
        if missing := sorted(set(written.meta_files()) - present):
            path = shown(writer.meta_dir.path(missing[0]))
            raise ShardmillError(f"{path} is missing. Copy it again, or add --overwrite")
        return written

    def check_is_ours(self) -> None:
        """Refuse to write over a file that no job of ours wrote, or that this job reads."""
        writer, ours = self._writer, self._old_files()
        if not writer.is_single_file and os.path.isfile(writer.folder.location):
            raise ShardmillError(f"{writer.path} is a file, and the output must be a folder")
        wanted = writer.existing_files(writer.file_pattern)
        if outputs := sorted(wanted | ours):
            reads = [*(entry["path"] for entry in self._job.inputs), *self._job.also_reads]
            inputs = set(map(file_id, reads))
            if both := [path for path in outputs if file_id(path) in inputs]:
                raise ShardmillError(f"{shown(both[0])} is an input of this job: write elsewhere")
        others = set() if writer.is_single_file else matching_files(writer.folder, ".*")
        shards = sorted(path for path in others - wanted - ours if path.endswith(SHARD_ENDINGS))
        if shards and not (self._overwrite or ours or self._old_job()):
            raise ShardmillError(
                f"{shown(shards[0])} may be a shard, which the new dataset would hide. "
                "Write to another folder, or add --overwrite to write beside it"
            )
        for path in sorted(wanted - ours):
            if not writer.is_single_file:
                raise ShardmillError(
                    f"{shown(path)} is in the way, and shardmill did not write it. "
                    "Move it, or write to another folder"
                )
            if not self._overwrite:
                raise ShardmillError(f"{shown(path)} exists. To replace it, add --overwrite")

    def begin(self) -> Job:
        """Keep what the same job left unfinished, and clear away anything else. Needs the lock.

        Returns the job as it is to be run.
        """
        old, job = self._resumable_job(), self._job
        name = old["name"] if old else job.writer.name
        self._writer = replace(job.writer, name=name, drafts=self._open_drafts())
        self._job = replace(job, writer=self._writer)
        if old is None:
            self._clear()
        elif job.hashed and old["inputs"] != job.inputs:
            with Journal(self._work) as journal:
                journal.add(InputsTouched())
        self._write_job_file()
        names = self._work.listing()[0]
        self._work.remove([_FAILED, *(name for name in names if name.endswith(DRAFT_SUFFIX))])
        return self._job

    def note_failure(self) -> None:
        """The user will now change something, which is no reason to refuse the next try."""
        self._work.write(_FAILED, b"")
        if not self._has_progress():
            self.abandon()

    def abandon(self) -> None:
        self._clear()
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
        old = self._old_job()
        if old is None or self._writer.meta_dir.stat(MANIFEST_FILE) or self._work.stat(_DELETING):
            return None
        if old.get("version") != __version__:  # it may have read its input in other batches
            say(f"{self._writer.path} was begun by another version of shardmill: starting again")
            return None
        if not (found := self._changes_from(old)):
            return None if self._overwrite and old["engine"] != self._engine else old
        if self._has_progress() and not self._overwrite:
            has_shards = bool(matching_files(self._writer.folder, old["file_pattern"]))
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

    def _clear(self) -> None:
        writer, stale = self._writer, self._old_files()
        if writer.is_single_file:
            stale.discard(writer.folder.path(writer.name))  # it stays until the new one is done
        names = sorted(path.removeprefix(writer.folder.path("")) for path in stale)
        self._work.write(_DELETING, json.dumps(names).encode())
        for name in (JOURNAL, PARTS, PASSES):
            (self._work / name).remove_tree()
        self._write_job_file()
        writer.meta_dir.remove([MANIFEST_FILE])
        writer.folder.remove(names)
        self._work.remove([_DELETING])

    def _old_files(self) -> set[str]:
        """Where earlier jobs wrote at this output."""
        writer = self._writer
        deleting = json.loads(self._work.read_if_present(_DELETING) or b"[]")
        found = {writer.folder.path(name) for name in deleting if not manifest.leaves_folder(name)}
        if old := self._old_job():
            found |= writer.existing_files(old["file_pattern"])
            if writer.is_single_file and not self._may_have_written(old):
                found -= matching_files(writer.folder, old["file_pattern"])
        try:
            written = manifest.read_manifest(writer.meta_dir)
        except ShardmillError:
            if not self._overwrite:
                raise
            return found | writer.existing_files(writer.file_pattern)
        if written:
            found.update(map(writer.meta_dir.path, [MANIFEST_FILE, *written.meta_files()]))
            found.update(map(writer.folder.path, written.data_files()))
        return found

    def _may_have_written(self, old: dict[str, Any]) -> bool:
        """A single file stands among the user's own, so its name alone does not make it ours."""
        if old["version"] != __version__:  # only that version can read its journal
            return False
        if not self._work.stat(_FAILED) and not self._changes_from(old):
            return True
        stat, records = self._writer.folder.stat(self._writer.name), read_journal(self._work)
        sizes = [record.bytes for record in records if isinstance(record, ShardEntry)]
        return stat is not None and stat.size in sizes

    def _has_progress(self) -> bool:
        return any((work / JOURNAL).listing()[0] for work in (self._work, self._work / PASSES))

    def _old_job(self) -> dict[str, Any] | None:
        try:
            return json.loads(self._work.read_if_present(JOB_FILE) or b"null")
        except ValueError:
            return None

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
            f"{self._writer.path} {fault}: {'; '.join(found)}. "
            "Write somewhere else, or add --overwrite to replace it"
        )
