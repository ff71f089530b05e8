"""The job that convert and retokenize share: its output, its inputs and its tasks."""

import functools
import os
from collections.abc import Iterator
from typing import Any

from shardmill.errors import ShardmillError, named
from shardmill.jobs.job import InputEntry, Inputs, Job, Plan, ShardLimits
from shardmill.jobs.tasks import Task, task_bytes_for
from shardmill.ops.convert.encoder import ShardEncoder
from shardmill.ops.from_shards import (
    check_whole,
    name_of,
    ranges_of_shard,
    shard_size_of,
    with_columns,
)
from shardmill.shards.formats import SHARD_ENDINGS
from shardmill.shards.formats.base import Shard
from shardmill.shards.shard_set import ShardSet
from shardmill.shards.writer import Vocabulary, Writer, tokenizer_files
from shardmill.storage.checksums import file_checksum
from shardmill.storage.folder import folder_at, is_remote, parent_and_name
from shardmill.tokenizer import Tokenizer


def writer_for(
    shards: ShardSet, dst: str, vocabulary: Vocabulary, format: str, has_mask: bool = False
) -> Writer:
    """Return a writer of one file if the source is one file, and otherwise of a folder."""
    if not dst:
        raise ShardmillError(f"{named('dst')} is empty: name a file or a folder")
    location = folder_at(dst).location
    if shards.lies_at(location):
        raise ShardmillError(f"{dst} is the source itself: write somewhere else")
    check_whole(shards)
    parent, name = parent_and_name(dst)
    kept = {"format": format, "has_mask": has_mask, "columns": shards.columns}
    if shards.is_single_file:
        if dst.endswith("/") or not name or os.path.isdir(location):
            raise ShardmillError(f"{shards.path} is a file, so {dst} must name a file too")
        if format == "megatron" and not name.endswith(".bin"):
            raise ShardmillError(f"Megatron reads X.bin beside X.idx: write {dst}.bin")
        return Writer.to_file(dst, vocabulary, **kept)
    if (name and parent.stat(name)) or name.endswith(SHARD_ENDINGS):
        raise ShardmillError(f"{shards.path} is a folder, so {dst} must be a folder too")
    return Writer.to_folder(dst, name_of(shards), vocabulary, **kept)


def rewriting_job(
    command: str,
    encoder: ShardEncoder,
    tokenizer: Tokenizer | None,
    settings: dict[str, Any],
    *,
    shard_size: int | None,
    engine: str = "auto",
) -> Job:
    """Return the job that runs `encoder` over all of its shards, and saves `tokenizer` too."""
    shards, writer = encoder.reader.shards, encoder.writer
    if writer.is_single_file and shard_size:
        raise ShardmillError(f"{named('shard_size')} is for folders: a file gives one file")
    if not writer.is_single_file:
        shard_size = shard_size or shard_size_of(shards, writer)
        writer.check_shard_size(shard_size, f"lower {named('shard_size')}")
    task_bytes = task_bytes_for(shards.edges[-1] * shards.dtype.itemsize)
    # A token decodes to about twice its own size in text, so a task reads half as many bytes.
    task_tokens = task_bytes // 2 // shards.dtype.itemsize
    return Job(
        command=command,
        settings={"to": writer.format, **settings, "shard_size": shard_size},
        inputs=_inputs(shards, writer.has_mask),
        plan=Plan(functools.partial(_tasks, shards, task_tokens)),
        task_bytes=task_bytes,
        encoder=encoder,
        engine=engine,
        writer=writer,
        limits=ShardLimits(shard_size),
        extra_files=functools.partial(tokenizer_files, tokenizer),
    )


def _tasks(shards: ShardSet, task_tokens: int, first_shard: int) -> Iterator[Task]:
    """Yield a task for each range of each shard. A task takes the documents that begin there."""
    for number in range(first_shard, len(shards.shards)):
        for piece, (start, stop) in enumerate(ranges_of_shard(shards, number, task_tokens)):
            size = (stop - start) * shards.dtype.itemsize
            yield Task(input=number, piece=piece, size=size, work=(start, stop))


def _inputs(shards: ShardSet, with_masks: bool) -> Inputs:
    """List the shards, then their side files. The job hashes local shards that have no manifest."""
    entries = [
        {
            "path": shards.folder.path(shard.name),
            "size": shard.tokens * shard.dtype.itemsize,
            "version": _version(shard, with_masks),
        }
        for shard in shards.shards
    ]
    is_local = not is_remote(shards.location)
    return Inputs(
        entries + _side_files(shards, with_masks),
        hashed={n for n, shard in enumerate(shards.shards) if is_local and not shard.record},
        also_reads=shards.paths(),
        origin_files=shards.manifest.origin_paths() if shards.manifest else None,
    )


def _version(shard: Shard, with_mask: bool) -> str:
    """Return a shard's checksum from its manifest, or else its modification time or ETag."""
    if shard.record is None:
        return shard.stat.version
    entry = shard.record.entry
    mask = entry.sidecars["mask"] if with_mask else ""
    return with_columns(entry.xxh3 + mask, entry)


def _side_files(shards: ShardSet, with_masks: bool) -> list[InputEntry]:
    """List the indexes and masks beside the shards. Local ones are hashed here, in full."""
    stats = {
        shards.folder.path(name): stat
        for shard in shards.shards
        for name, stat in shard.side_files.items()
        if with_masks or name != shard.mask_file
    }
    return [
        {
            "path": path,
            "size": 0,
            "version": stat.version if is_remote(path) else file_checksum(path),
        }
        for path, stat in stats.items()
    ]
