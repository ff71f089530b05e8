"""Finds the shards that a manifest of ours lists, and refuses a dataset that is unfinished."""

from dataclasses import replace

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.shards.formats import FORMATS, SHARD_ENDINGS
from shardmill.shards.formats.base import Shard, check_length
from shardmill.shards.manifest.manifest import (
    JOB_FILE,
    MANIFEST_FILE,
    META_DIR_SUFFIX,
    REPLACING,
    WORK_DIR,
)
from shardmill.shards.manifest.record import ShardRecord, read_records
from shardmill.shards.shard_set import ShardSet
from shardmill.storage.folder import Folder, Stat, is_remote, shown
from shardmill.storage.listed import missing_error


def from_remote_manifest(folder: Folder, lazily: bool) -> ShardSet | None:
    """Take a remote dataset's shards from its manifest alone, without listing the folder.

    Returns None if there is no manifest, or if the folder can be listed and `lazily` is false.
    """
    if not is_remote(folder.location) or (folder.can_list and not lazily):
        return None
    if folder.location.endswith(SHARD_ENDINGS) or not (records := read_records(folder)):
        return None
    shards = [recorded_shard(folder, r, Stat(r.entry.bytes, version="")) for r in records]
    return ShardSet(folder.location, folder, shards)


def with_own_manifest(folder: Folder, name: str, stat: Stat) -> Shard | None:
    """Return a single-file dataset, whose manifest is in NAME.shardmill/, or else None."""
    meta_dir = folder / f"{name}{META_DIR_SUFFIX}"
    if records := read_records(meta_dir):
        return replace(recorded_shard(folder, records[0], stat), name=name)
    refuse_unfinished(meta_dir)
    return None


def recorded_shard(folder: Folder, record: ShardRecord, stat: Stat | None) -> Shard:
    """Return the shard that `record` describes. `stat` is its file's, or None if it is missing."""
    entry, manifest = record.entry, record.manifest
    path = shown(folder.path(entry.file))
    if manifest.shard_format not in FORMATS:
        raise ShardmillError(
            f"{shown(record.meta_dir.path(MANIFEST_FILE))} was written by a newer shardmill, by "
            "its shard_format: upgrade to read it"
        )
    if stat is None:
        raise missing_error(path)
    check_length(path, stat.size, entry.bytes, "the manifest", "bytes")
    dtype = np.dtype(manifest.dtype)
    return Shard(
        name=entry.file,
        stat=stat,
        format=manifest.shard_format,
        dtype=dtype,
        tokens=entry.tokens,
        offset=entry.bytes - entry.tokens * dtype.itemsize,
        split=entry.split,
        index=record,
        record=record,
    )


def refuse_unfinished(meta_dir: Folder) -> None:
    """Refuse a folder that a job has begun to write, and that has no manifest yet."""
    work = meta_dir / WORK_DIR
    is_writing_here = work.stat(JOB_FILE) and not work.stat(REPLACING)
    if is_writing_here and not meta_dir.stat(MANIFEST_FILE):
        path = shown(meta_dir.location)
        raise ShardmillError(
            f"{path.removesuffix(META_DIR_SUFFIX)} is unfinished: its job is running, or "
            f"was stopped. Run the same job again to finish it, or delete {path} to give it up"
        )
