"""A shard that a manifest lists, and its sidecars."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.shards.manifest import Manifest, ShardEntry
from shardmill.shards.stream import Extent
from shardmill.storage.folder import Folder, shown


@dataclass(frozen=True)
class ShardRecord:
    """A shard's entry in a manifest that was read. It also serves as the shard's index."""

    meta_dir: Folder
    manifest: Manifest
    entry: ShardEntry
    first_token: int  # in its split, from whose start the stored index counts

    @property
    def documents(self) -> int:
        return self.entry.documents

    def path(self, kind: str) -> str:
        return self.meta_dir.path(self.entry.sidecar(kind))

    def sidecar_extent(self, kind: str, items: int, width: int) -> Extent:
        name, xxh3 = self.entry.sidecar(kind), self.entry.sidecars.get(kind)
        return Extent(self.meta_dir.file(name, items * width, xxh3), 0, items)

    def read(self, first: int, stop: int) -> np.ndarray:
        return self.read_sidecar("starts", np.dtype("<i8"), first, stop) - self.first_token

    def continues_in_next_shard(self) -> bool | None:
        """Whether its last document goes on in the next shard. None if that is not known."""
        shards = self.manifest.shards
        for entry in shards[shards.index(self.entry) + 1 :][:1]:
            before = self.first_token + self.entry.tokens if entry.split == self.entry.split else 0
            following = ShardRecord(self.meta_dir, self.manifest, entry, before)
            return not entry.documents or bool(following.read(0, 1)[0])
        return None if self.manifest.counts.get("fragments") else False

    def read_sidecar(self, kind: str, dtype: np.dtype, first: int, stop: int) -> np.ndarray:
        width = dtype.itemsize
        data = self.meta_dir.read(self.entry.sidecar(kind), first * width, stop * width)
        if len(data) != (stop - first) * width:
            raise ShardmillError(f"{shown(self.path(kind))} is truncated. Copy it again")
        return np.frombuffer(data, dtype)


def records_of(manifest: Manifest, meta_dir: Folder) -> Iterator[ShardRecord]:
    tokens_before: Counter[str] = Counter()
    for entry in manifest.shards:
        yield ShardRecord(meta_dir, manifest, entry, tokens_before[entry.split])
        tokens_before[entry.split] += entry.tokens
