"""Puts a new dataset in the place of an old one, only once the new one is complete.

A job that replaces a dataset writes to `Writer.staged()`, in its work folder. `commit` then moves
the new manifest to the top of the work folder. Until that moment the old dataset is untouched.
After it, `finish` deletes the old files and moves the new ones in. If a kill interrupts that, the
next job runs `finish` again.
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


def commit(writer: Writer, incoming: Manifest) -> None:
    """Commit to the swap. A store that cannot move files fails here, and keeps the old dataset."""
    own_files.check_no_links(writer)
    for path in own_files.listed_files(writer, incoming):
        folder = os.path.dirname(path)
        if os.path.isdir(path) or os.path.isfile(folder):
            obstacle = shown(path if os.path.isdir(path) else folder)
            raise ShardmillError(
                f"{obstacle} is in the way. Move it, then run the same command again"
            )
    writer.staged().meta_dir.move(MANIFEST_FILE, writer.work)


def committed(writer: Writer) -> Manifest | None:
    """Return the manifest of the dataset that is being swapped in, if there is one."""
    return read_manifest(writer.work)


def finish(writer: Writer, incoming: Manifest, check_lock: Callable[[], None]) -> None:
    """Delete the old dataset, and move the new one in with its manifest last."""
    work, staged = writer.work, writer.staged().folder
    files = own_files.listed_files(writer, incoming) - {writer.meta_dir.path(MANIFEST_FILE)}
    names = sorted(own_files.relative_name(writer, location) for location in files)
    waiting = list(filter(staged.stat, names))
    check_lock()
    work.remove([REPLACING])
    if waiting == names:  # nothing has moved in yet, so whatever is here is the old dataset's
        # Files that have a successor are not deleted but replaced, so that they are never absent.
        # The command that completes an interrupted swap may load its tokenizer from here.
        own_files.delete(writer, own_files.dataset_files(writer) - files)
    if not writer.meta_dir.stat(MANIFEST_FILE):
        with ThreadPoolExecutor(_COPIES_AT_ONCE) as threads:
            # In an object store, a move is a copy, which is slow enough to need threads.
            map_over = threads.map if is_remote(work.location) else map
            list(map_over(staged.move, waiting, repeat(writer.folder)))
        check_lock()
        work.move(MANIFEST_FILE, writer.meta_dir)
    work.remove([MANIFEST_FILE])
