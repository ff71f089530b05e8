"""Adds block checksums to a dataset that has none, in place. Its shards stay as they are."""

from dataclasses import replace

from shardmill.errors import ShardmillError, named
from shardmill.shards.manifest.manifest import (
    INDEX_DIR,
    MANIFEST_FILE,
    WORK_DIR,
    ShardEntry,
    read_manifest,
)
from shardmill.shards.manifest.record import SUMMED_SIDECARS, ShardRecord
from shardmill.shards.shard_set import ShardSet
from shardmill.shards.writer import remove_unless_in_use, write_pieces
from shardmill.storage.folder import Folder, folder_at
from shardmill.storage.links import refuse_links, refuse_links_below
from shardmill.storage.lock import locked


def add_block_checksums(shards: ShardSet) -> bool:
    """Write each shard's block sums, and then the manifest. Return False if it has them already.

    A kill does no harm, since nothing reads the new files until the manifest is replaced.
    """
    manifest, first = shards.manifest, shards.shards[0].record
    if manifest is None or first is None or len(manifest.shards) != len(shards.shards):
        raise ShardmillError(
            f"{named('upgrade', True)} needs a whole dataset that has a manifest, and "
            f"{shards.path} is not one. `shardmill convert` gives other programs' shards a manifest"
        )
    if all(entry.has_block_sums for entry in manifest.shards):
        return False
    meta_dir = folder_at(first.meta_dir.address())
    refuse_links(meta_dir, [INDEX_DIR])
    refuse_links_below(meta_dir, WORK_DIR)
    work = meta_dir / WORK_DIR
    with locked(work, shards.path) as check_lock:
        if read_manifest(meta_dir) != manifest:
            raise ShardmillError(f"{shards.path} was replaced meanwhile. Run the command again")
        entries = [
            _write_sums(shards.folder, shard.name, shard.record, meta_dir)
            for shard in shards.shards
            if shard.record
        ]
        check_lock()
        meta_dir.write(MANIFEST_FILE, replace(manifest, shards=entries).to_bytes())
        remove_unless_in_use(work)
    return True


def _write_sums(folder: Folder, name: str, record: ShardRecord, meta_dir: Folder) -> ShardEntry:
    """Write one shard's `blocks` sidecar, and return its entry with that sidecar added."""
    entry, sidecars = record.entry, record.sidecars
    files = [record.shard_file(folder, name)]
    files += [sidecars[kind] for kind in SUMMED_SIDECARS if kind in sidecars]
    sums = (piece for listed in files for piece in listed.compute_sums())
    blocks = write_pieces(meta_dir, entry.sidecar("blocks"), sums)
    return replace(entry, sidecars=entry.sidecars | {"blocks": blocks})
