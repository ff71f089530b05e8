"""`ShardRecord`, which reads the sidecars of one shard that a manifest lists."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from shardmill.shards.manifest.manifest import ORIGIN, Manifest, ShardEntry, read_manifest
from shardmill.shards.stream import Extent
from shardmill.storage.checksums import size_of_sums
from shardmill.storage.folder import Folder, is_remote
from shardmill.storage.listed import ListedFile

START = np.dtype("<i8")
# The `blocks` sidecar holds the shard's block sums, and then those of these sidecars in order.
SUMMED_SIDECARS = ("starts", "origins", "mask")
SIDECAR_ENDING = rf"\.({'|'.join(SUMMED_SIDECARS)}|blocks)"  # a regular expression


@dataclass(frozen=True)
class ShardRecord:
    """A shard's entry with the manifest that it came from. It is the shard's `DocumentIndex`."""

    meta_dir: Folder
    manifest: Manifest
    entry: ShardEntry
    first_token: int  # the shard's position in its split, from whose start the stored starts count
    verify: bool = True

    @property
    def documents(self) -> int:
        return self.entry.documents

    @cached_property
    def sidecars(self) -> dict[str, ListedFile]:
        """The sidecars by kind, each with the place of its block sums."""
        entry, sizes = self.entry, sidecar_sizes(self.entry)
        files = {
            kind: ListedFile(self.meta_dir, entry.sidecar(kind), size, entry.sidecars[kind])
            for kind, size in sizes.items()
        }
        is_local = not is_remote(self.meta_dir.location)
        if "blocks" in files and is_local and not self.meta_dir.stat(files["blocks"].name):
            del files["blocks"]  # it was not copied along, so the sums will be computed
        offset = size_of_sums(entry.bytes)
        for kind in SUMMED_SIDECARS:
            if kind in files:
                files[kind] = self._with_sums(files[kind], files.get("blocks"), offset)
                offset += size_of_sums(sizes[kind])
        return files

    def shard_file(self, folder: Folder, name: str) -> ListedFile:
        """Return the shard's own file. It takes a `name`, since a single file may be renamed."""
        file = ListedFile(folder, name, self.entry.bytes, self.entry.xxh3)
        return self._with_sums(file, self.sidecars.get("blocks"), 0)

    def sidecar_extent(self, kind: str, items: int) -> Extent:
        listed = self.sidecars[kind]
        return Extent(self.meta_dir.file(listed.name, listed.size), 0, items, listed)

    def read(self, first: int, stop: int) -> np.ndarray:
        """Return the offsets in the shard at which documents `first` up to `stop` begin."""
        return self.read_sidecar("starts", START, first, stop) - self.first_token

    def read_sidecar(self, kind: str, dtype: np.dtype, first: int, stop: int) -> np.ndarray:
        if first == stop:
            return np.zeros(0, dtype)
        data = self.sidecars[kind].read(first * dtype.itemsize, stop * dtype.itemsize)
        return np.frombuffer(data, dtype)

    def continues_in_next_shard(self) -> bool | None:
        """Whether its last document goes on in the next shard. None if that is not known."""
        shards = self.manifest.shards
        next_number = shards.index(self.entry) + 1
        if next_number == len(shards):
            return None if self.manifest.counts.get("fragments") else False
        entry = shards[next_number]
        first_token = self.first_token + self.entry.tokens if entry.split == self.entry.split else 0
        following = replace(self, entry=entry, first_token=first_token)
        return not entry.documents or bool(following.read(0, 1)[0] != 0)

    def _with_sums(self, file: ListedFile, sidecar: ListedFile | None, offset: int) -> ListedFile:
        offset = offset if sidecar else 0
        return replace(file, sidecar=sidecar, sums_offset=offset, verify=self.verify)


def read_records(meta_dir: Folder) -> list[ShardRecord]:
    """Return a record for each shard that a folder's manifest lists, or [] if it has none."""
    if (manifest := read_manifest(meta_dir)) is None:
        return []
    records, tokens_before = [], Counter[str]()
    for entry in manifest.shards:
        records.append(ShardRecord(meta_dir, manifest, entry, tokens_before[entry.split]))
        tokens_before[entry.split] += entry.tokens
    return records


def sidecar_sizes(entry: ShardEntry) -> dict[str, int]:
    """Return the size in bytes of each of a shard's sidecars, by kind."""
    sizes = {
        "starts": START.itemsize * entry.documents,
        "origins": ORIGIN.itemsize * entry.documents,
        "mask": entry.tokens,
    }
    sizes = {kind: size for kind, size in sizes.items() if kind in entry.sidecars}
    if entry.has_block_sums:
        sizes["blocks"] = sum(map(size_of_sums, [entry.bytes, *sizes.values()]))
    return sizes
