"""Where `score` keeps its work, and how it then changes a dataset's columns in one step.

It works in score/, inside the dataset's work folder:

    column-*/    one new column's journal and values. They stay until that column is added.
    new/         the next manifest and its files of columns. Each run writes them anew.
"""

import errno
import re
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from shardmill.errors import ShardmillError
from shardmill.jobs.run import LockCheck, throttled
from shardmill.shards.manifest.manifest import (
    COLUMNS_DIR,
    COLUMNS_ENDING,
    MANIFEST_FILE,
    SCORE_DIR,
    WORK_DIR,
    Manifest,
    read_manifest,
)
from shardmill.shards.shard_set import ShardSet
from shardmill.shards.writer import remove_unless_in_use
from shardmill.storage.checksums import checksum
from shardmill.storage.folder import Folder, folder_at, is_remote, store_of
from shardmill.storage.links import refuse_links, refuse_links_below
from shardmill.storage.lock import locked
from shardmill.storage.threads import map_in_threads


class Workplace:
    """The folders that `score` writes. Only `is_tidy` may be called without the lock."""

    def __init__(self, shards: ShardSet) -> None:
        first = shards.shards[0].record
        assert first is not None
        self._path, address = shards.path, first.meta_dir.address()
        if not store_of(address).can_write:
            raise self._read_only_error()
        self._meta_dir = folder_at(address)
        self._work = self._meta_dir / WORK_DIR
        self.new_files = self._work / SCORE_DIR / "new"

    def folder_of(self, column: str) -> Folder:
        return self._work / SCORE_DIR / f"column-{checksum(column.encode())}"

    def is_tidy(self) -> bool:
        return not any(self._work.listing()) and not self._unlisted_files()

    @contextmanager
    def locked(self) -> Iterator[LockCheck]:
        """Hold the dataset's lock. Remove what a killed run left, before and after the work."""
        refuse_links(self._meta_dir, [COLUMNS_DIR])
        refuse_links_below(self._meta_dir, WORK_DIR)
        in_use = f"another job is writing {self._path}. Wait for it"
        with ExitStack() as stack:
            try:
                check_lock = stack.enter_context(locked(self._work, self._path, in_use=in_use))
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
                    raise self._read_only_error() from None
                raise
            self._tidy()
            try:
                yield throttled(check_lock, self._work)
            except KeyboardInterrupt:
                raise KeyboardInterrupt("run the same job again to carry on") from None
            finally:
                check_lock()  # a lost lock is the real cause, and the folder is not ours to tidy
                self._tidy()
                (self._work / SCORE_DIR).remove_if_empty()
                remove_unless_in_use(self._work)

    def publish(self, manifest: Manifest, check_lock: LockCheck) -> None:
        """Move the new files in, replace the manifest, and remove the files that it had listed.

        All are complete by now, so old and new files lie side by side only while they are renamed.
        """
        self.new_files.write(MANIFEST_FILE, manifest.to_bytes())
        move = partial(self.new_files.move, target=self._meta_dir)
        map_over = map_in_threads if is_remote(self._meta_dir.location) else map
        check_lock()
        list(map_over(move, [shard.columns_name for shard in manifest.shards]))
        check_lock()
        move(MANIFEST_FILE)
        self._meta_dir.remove(self._unlisted_files())

    def discard(self, columns: Collection[str]) -> None:
        """Remove the work on these columns. An unfinished run's work on others stays."""
        for column in columns:
            self.folder_of(column).remove_tree()

    def _tidy(self) -> None:
        self._meta_dir.remove(self._unlisted_files())
        (self._meta_dir / COLUMNS_DIR).remove_if_empty()
        self.new_files.remove_tree()

    def _unlisted_files(self) -> set[str]:
        """Return the files of this dataset's columns that its manifest does not list."""
        if (manifest := read_manifest(self._meta_dir)) is None:
            return set()
        shards = {shard.file for shard in manifest.shards}
        names = (self._meta_dir / COLUMNS_DIR).listing()[0]
        found = (re.fullmatch(f"(.+){COLUMNS_ENDING}", name) for name in names)
        ours = {f"{COLUMNS_DIR}/{match[0]}" for match in found if match and match[1] in shards}
        return ours - set(manifest.meta_files())

    def _read_only_error(self) -> ShardmillError:
        return ShardmillError(
            f"{self._path} is read-only, and score writes beside its shards. Copy it with "
            "`shardmill convert SRC DST --to llmc`, and score the copy"
        )
