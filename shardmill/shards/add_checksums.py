"""Adds block checksums to a dataset that has none, in place. Its shards stay as they are."""

from dataclasses import replace

from shardmill.errors import ShardmillError, named
from shardmill.shards.manifest.manifest import (
    INDEX_DIR,
    JOB_FILE,
    MANIFEST_FILE,
    WORK_DIR,
    ShardEntry,
    read_manifest,
)
from shardmill.shards.manifest.record import SUMMED_SIDECARS, ShardRecord
from shardmill.shards.shard_set import ShardSet
from shardmill.storage.checksums import ChecksumWriter
from shardmill.storage.folder import Folder, folder_at
from shardmill.storage.links import refuse_links, refuse_links_below
from shardmill.storage.lock import locked


def add_block_checksums(shards: ShardSet) -> bool:
    """Write each shard's sums, and then the manifest. Returns False if there was nothing to add.

    Until the manifest is replaced, the dataset is what it was, so a kill does no harm.
    """
    manifest, first = shards.manifest, shards.shards[0].record
    if manifest is None or first is None or len(manifest.shards) != len(shards.shards):
        raise ShardmillError(
            f"{named('upgrade')} needs a whole dataset that has a manifest, and {shards.path} is "
            "none. `shardmill convert` gives other programs' shards a manifest"
        )
    if all("blocks" in entry.sidecars for entry in manifest.shards):
        return False
    meta_dir = folder_at(first.meta_dir.address())
    refuse_links(meta_dir, [INDEX_DIR])
    refuse_links_below(meta_dir, WORK_DIR)
    work = meta_dir / WORK_DIR
    with locked(work, shards.path) as check_lock:
        if read_manifest(meta_dir) != manifest:
            raise ShardmillError(f"{shards.path} was replaced meanwhile. Run the command again")
        records = [(shard.name, shard.record) for shard in shards.shards if shard.record]
        entries = [_write_sums(shards.folder, *each, meta_dir) for each in records]
        check_lock()
        meta_dir.write(MANIFEST_FILE, replace(manifest, shards=entries).to_bytes())
        if not work.stat(JOB_FILE):  # of a job that is to replace this dataset
            work.remove_tree()
    return True


def _write_sums(folder: Folder, name: str, record: ShardRecord, meta_dir: Folder) -> ShardEntry:
    entry, sidecars = record.entry, record.sidecars
    files = [record.shard_file(folder, name)]
    files += [sidecars[kind] for kind in SUMMED_SIDECARS if kind in sidecars]
    with meta_dir.create(entry.sidecar("blocks")) as file:
        writer = ChecksumWriter(file)
        for listed in files:
            for chunk in listed.work_out_sums():
                writer.write(chunk)
    return replace(entry, sidecars=entry.sidecars | {"blocks": writer.checksum})
