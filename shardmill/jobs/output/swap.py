"""Puts a new dataset in the place of an old one, only once the new one is complete.

A job that replaces a dataset writes to `Writer.staged()`, in its work folder. `commit` then moves
the new manifest to the top of the work folder. Until that moment nothing has touched the old
dataset. After it, the next job runs `finish`, as often as kills make it. While the old manifest
stands, only the same job or one that may overwrite does so.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat

from shardmill.errors import ShardmillError
from shardmill.jobs.output import own_files
from shardmill.shards.manifest.manifest import MANIFEST_FILE, REPLACING, Manifest, read_manifest
from shardmill.shards.writer import Writer
from shardmill.storage.folder import is_remote, shown

_COPIES_AT_ONCE = 16


def commit(writer: Writer, written: Manifest) -> None:
    """Decide on the swap. A store that cannot move a file fails here, and keeps the old dataset."""
    own_files.check_no_links(writer)
    for path in own_files.listed_files(writer, written):
        for blocked, is_wrong in ((path, os.path.isdir), (os.path.dirname(path), os.path.isfile)):
            if is_wrong(blocked):
                raise ShardmillError(
                    f"{shown(blocked)} is in the way. Move it, then run the same command again"
                )
    writer.staged().meta_dir.move(MANIFEST_FILE, writer.work)


def committed(writer: Writer) -> Manifest | None:
    """Return the manifest of the dataset that is being swapped in, if there is one."""
    return read_manifest(writer.work)


def finish(writer: Writer, written: Manifest, check_lock: Callable[[], None]) -> None:
    """Delete the old dataset, and move the new one in with its manifest last."""
    work, staged = writer.work, writer.staged().folder
    files = own_files.listed_files(writer, written) - {writer.meta_dir.path(MANIFEST_FILE)}
    names = sorted(own_files.name_at(writer, location) for location in files)
    waiting = list(filter(staged.stat, names))
    check_lock()
    work.remove([REPLACING])
    if waiting == names:  # nothing has moved in yet, so whatever is here is the old dataset's
        # Files of the same names are replaced at one stroke. The job may need the tokenizer's.
        own_files.delete(writer, own_files.dataset_files(writer) - files)
    if not writer.meta_dir.stat(MANIFEST_FILE):
        with ThreadPoolExecutor(_COPIES_AT_ONCE) as threads:
            each = threads.map if is_remote(work.location) else map
            list(each(staged.move, waiting, repeat(writer.folder)))
        check_lock()
        work.move(MANIFEST_FILE, writer.meta_dir)
    work.remove([MANIFEST_FILE])
