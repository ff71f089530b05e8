"""Decides what becomes of whatever is already at a job's output."""

import json
import os
from typing import Any

from shardmill.errors import ShardmillError
from shardmill.io.atomic import DRAFT_SUFFIX
from shardmill.io.console import say
from shardmill.io.folder import is_remote, shown
from shardmill.jobs.changes import changes
from shardmill.jobs.job import Job
from shardmill.jobs.journal import JOURNAL, read_journal
from shardmill.jobs.orders import PARTS
from shardmill.shards.discover import find_shards
from shardmill.shards.formats import SHARD_ENDINGS
from shardmill.shards.manifest import (
    INDEX_DIR,
    JOB_FILE,
    MANIFEST_FILE,
    TOKENIZER_DIR,
    Manifest,
    ShardEntry,
    leaves_folder,
    read_manifest,
)
from shardmill.shards.writer import matching_files

_VERSION = 1
_DOOMED = "doomed.json"  # what is being deleted, so that a kill midway leaves nothing unowned
_FAILED = "failed"


class Output:
    def __init__(self, job: Job, overwrite: bool, engine: str) -> None:
        self._job, self._writer, self._work = job, job.writer, job.writer.work
        self._overwrite, self._engine = overwrite, engine

    def finished(self) -> Manifest | None:
        """This job's manifest, if it has run already. It needs no right to write."""
        writer = self._writer
        if self._overwrite or (manifest := read_manifest(writer.meta_dir)) is None:
            return None
        names = (
            [writer.name] if writer.is_single_file else [shard.file for shard in manifest.shards]
        )
        if not any(writer.folder.stat(name) for name in names):
            return None  # someone deleted the shards to start again
        if found := changes(self._job, manifest.command, manifest.settings, manifest.inputs):
            raise self._refusal("holds another dataset", found)
        try:
            find_shards(writer.folder.path(writer.name) if writer.is_single_file else writer.path)
        except ShardmillError as error:
            raise ShardmillError(f"{error}, with --overwrite") from None
        present = {f"{INDEX_DIR}/{name}" for name in (writer.meta_dir / INDEX_DIR).listing()[0]}
        present.update(filter(writer.meta_dir.stat, manifest.files))
        if missing := sorted(set(manifest.meta_files()) - present):
            place = shown(writer.meta_dir.path(missing[0]))
            raise ShardmillError(f"{place} is missing. Copy it again, or add --overwrite")
        return manifest

    def check_is_ours(self) -> None:
        """Refuse to write over a file that no job of ours wrote, or that this job reads."""
        writer, ours = self._writer, self._old_files()
        if not writer.is_single_file and os.path.isfile(writer.folder.location):
            raise ShardmillError(f"{writer.path} is a file, and the output must be a folder")
        wanted = writer.existing_files(writer.file_pattern)
        self._check_not_inputs(wanted | ours)
        others = (
            set() if writer.is_single_file else matching_files(writer.folder, ".*") - wanted - ours
        )
        if shards := sorted(place for place in others if place.endswith(SHARD_ENDINGS)):
            say(f"warning: {shown(shards[0])} stays, but this folder will open as the new dataset")
        for place in sorted(wanted - ours):
            if not writer.is_single_file:
                raise ShardmillError(
                    f"{shown(place)} is in the way, and shardmill did not write it. "
                    "Move it, or write to another folder"
                )
            if not self._overwrite:
                raise ShardmillError(f"{shown(place)} exists. To replace it, add --overwrite")

    def begin(self) -> None:
        """Keep what the same job left unfinished, and clear away anything else. Needs the lock."""
        if not self._can_resume():
            self._clear()
        self._work.write(JOB_FILE, self._description())
        names = self._work.listing()[0]
        self._work.remove([_FAILED, *(name for name in names if name.endswith(DRAFT_SUFFIX))])

    def note_failure(self) -> None:
        """The user will now change something, which is no reason to refuse the next try."""
        self._work.write(_FAILED, b"")
        if not self._has_progress():
            self.abandon()

    def abandon(self) -> None:
        self._clear()
        self._work.remove_tree()

    def tidy(self) -> None:
        meta_dir = self._writer.meta_dir
        for folder in (self._work, meta_dir / INDEX_DIR, meta_dir / TOKENIZER_DIR, meta_dir):
            folder.remove_if_empty()

    def _can_resume(self) -> bool:
        old = self._old_job()
        if old is None or self._writer.meta_dir.stat(MANIFEST_FILE) or self._work.stat(_DOOMED):
            return False
        found = changes(self._job, old["command"], old["settings"], old["inputs"])
        plan = (old["version"], old["piece_bytes"], old["file_pattern"])
        if not found and plan != (_VERSION, self._job.piece_bytes, self._writer.file_pattern):
            found = ["it was begun by another version of shardmill"]
        if not found:
            return not (self._overwrite and old["engine"] != self._engine)
        if self._has_progress() and not self._overwrite:
            has_shards = bool(matching_files(self._writer.folder, old["file_pattern"]))
            if has_shards or not self._work.stat(_FAILED):
                raise self._refusal("holds an unfinished job", found)
            say(f"the last try failed before its first shard: starting again ({found[0]})")
        return False

    def _clear(self) -> None:
        writer, doomed = self._writer, self._old_files()
        if writer.is_single_file:
            doomed.discard(writer.folder.path(writer.name))  # it stays until the new one is whole
        names = sorted(place.removeprefix(writer.folder.path("")) for place in doomed)
        self._work.write(_DOOMED, json.dumps(names).encode())
        for name in (JOURNAL, PARTS):
            (self._work / name).remove_tree()
        self._work.write(JOB_FILE, self._description())
        writer.meta_dir.remove([MANIFEST_FILE])
        writer.folder.remove(names)
        self._work.remove([_DOOMED])

    def _old_files(self) -> set[str]:
        """Where earlier jobs wrote at this output."""
        writer = self._writer
        doomed = json.loads(self._work.read_if_present(_DOOMED) or b"[]")
        found = {writer.folder.path(name) for name in doomed if not leaves_folder(name)}
        if old := self._old_job():
            found |= writer.existing_files(old["file_pattern"])
            if writer.is_single_file and not self._may_have_written(old):
                found -= matching_files(writer.folder, old["file_pattern"])
        try:
            manifest = read_manifest(writer.meta_dir)
        except ShardmillError:
            if not self._overwrite:
                raise
            return found | writer.existing_files(writer.file_pattern)
        if manifest:
            found.update(map(writer.meta_dir.path, [MANIFEST_FILE, *manifest.meta_files()]))
            found.update(map(writer.folder.path, manifest.data_files()))
        return found

    def _may_have_written(self, old: dict[str, Any]) -> bool:
        """A lone file stands among the user's own, so its name alone does not make it ours."""
        is_same = not changes(self._job, old["command"], old["settings"], old["inputs"])
        if is_same and not self._work.stat(_FAILED):
            return True
        stat, facts = self._writer.folder.stat(self._writer.name), read_journal(self._work)
        sizes = [fact.bytes for fact in facts if isinstance(fact, ShardEntry)]
        return stat is not None and stat.size in sizes

    def _has_progress(self) -> bool:
        return bool((self._work / JOURNAL).listing()[0])

    def _old_job(self) -> dict[str, Any] | None:
        try:
            return json.loads(self._work.read_if_present(JOB_FILE) or b"null")
        except ValueError:
            return None

    def _description(self) -> bytes:
        job = self._job
        fields = {
            "version": _VERSION,
            "command": job.command,
            "engine": self._engine,
            "piece_bytes": job.piece_bytes,
            "file_pattern": self._writer.file_pattern,
            "settings": job.settings,
            "inputs": job.inputs,
        }
        return json.dumps(fields).encode()

    def _check_not_inputs(self, places: set[str]) -> None:
        if not places:
            return
        paths = [*(entry["path"] for entry in self._job.inputs), *self._job.also_reads]
        inputs = set(map(_identity, paths))
        for place in sorted(places):
            if _identity(place) in inputs:
                raise ShardmillError(f"{shown(place)} is an input of this job: write elsewhere")

    def _refusal(self, fault: str, found: list[str]) -> ShardmillError:
        return ShardmillError(
            f"{self._writer.path} {fault}: {'; '.join(found)}. "
            "Write somewhere else, or add --overwrite to replace it"
        )


def _identity(place: str) -> str | tuple[int, int]:
    """The same for all of a file's links."""
    if is_remote(place) or not os.path.exists(place):
        return place
    status = os.stat(place)
    return status.st_dev, status.st_ino
