"""One file of tokens, in whichever format its content shows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.io.folder import Folder, Stat, shown
from shardmill.shards.formats import bare, datatrove, llmc, megatron, npy
from shardmill.shards.manifest import Manifest, ShardEntry

HEAD_BYTES = 1 << 13


class Index(Protocol):
    """Where a shard's documents begin."""

    @property
    def documents(self) -> int: ...

    def read(self, first: int, stop: int) -> np.ndarray:
        """The starts of these documents, in tokens from the start of the shard."""


@dataclass(frozen=True)
class Record:
    """What a manifest says of a shard. It is also that shard's index."""

    meta_dir: Folder
    manifest: Manifest
    entry: ShardEntry
    first_token: int  # in its split, from whose start the stored index counts

    @property
    def documents(self) -> int:
        return self.entry.documents

    def read(self, first: int, stop: int) -> np.ndarray:
        return self.read_sidecar("starts", np.dtype("<i8"), first, stop) - self.first_token

    def runs_on(self) -> bool | None:
        """Whether its last document goes on in the next shard. None if that is not known."""
        shards = self.manifest.shards
        for entry in shards[shards.index(self.entry) + 1 :][:1]:
            before = self.first_token + self.entry.tokens if entry.split == self.entry.split else 0
            following = Record(self.meta_dir, self.manifest, entry, before)
            return not entry.documents or bool(following.read(0, 1)[0])
        return None if self.manifest.counts.get("fragments") else False

    def read_sidecar(self, kind: str, dtype: np.dtype, first: int, stop: int) -> np.ndarray:
        name, width = self.entry.sidecar(kind), dtype.itemsize
        data = self.meta_dir.read(name, first * width, stop * width)
        if len(data) != (stop - first) * width:
            raise ShardmillError(f"{shown(self.meta_dir.path(name))} is truncated. Copy it again")
        return np.frombuffer(data, dtype)


@dataclass(frozen=True)
class Shard:
    name: str
    stat: Stat
    format: str  # llmc, npy, raw, megatron or datatrove
    dtype: np.dtype
    tokens: int
    offset: int = 0
    split: str = "train"
    index: Index | None = None
    record: Record | None = None
    stamp: llmc.Stamp | None = None
    tokenizer_name: str | None = None  # from datatrove's metadata


def recorded_shard(folder: Folder, record: Record, stat: Stat | None) -> Shard:
    entry, manifest = record.entry, record.manifest
    place = shown(folder.path(entry.file))
    if stat is None:
        raise ShardmillError(f"{place} is missing: the manifest lists it. Copy or make it again")
    if stat.size != entry.bytes:
        fault = "too long" if stat.size > entry.bytes else "truncated" if stat.size else "empty"
        raise ShardmillError(
            f"{place} is {fault}: it has {stat.size:,} bytes, and the manifest says "
            f"{entry.bytes:,}. Copy or make it again"
        )
    dtype = np.dtype(manifest.dtype)
    offset = entry.bytes - entry.tokens * dtype.itemsize
    shape = (manifest.shard_format, dtype, entry.tokens, offset, entry.split)
    return Shard(entry.file, stat, *shape, index=record, record=record)


def inspect_shard(
    folder: Folder, name: str, files: Mapping[str, Stat], dtype: np.dtype | None
) -> Shard:
    """Tell a file's format from its content and its companions among `files`."""
    stat, place = files[name], shown(folder.path(name))
    if stat.size == 0:
        raise ShardmillError(f"{place} is empty. Copy it again, or remove it")
    head = folder.read(name, 0, min(HEAD_BYTES, stat.size))
    if parsed := llmc.parse(head, stat.size, place):
        return Shard(name, stat, "llmc", *parsed[:2], llmc.HEADER_BYTES, stamp=parsed[2])
    if array := npy.parse(head, stat.size, place):
        return Shard(name, stat, "npy", *array)
    if (index_name := megatron.index_name(name)) in files:
        pair = megatron.MegatronIndex.open(folder, index_name, files[index_name].size, stat.size)
        return Shard(
            name, stat, "megatron", pair.dtype, stat.size // pair.dtype.itemsize, index=pair
        )

    tokenizer_name = stated = index = None
    if f"{name}.metadata" in files:
        metadata = folder.read(f"{name}.metadata")
        tokenizer_name, stated = datatrove.parse_metadata(metadata, stat.size, place)
    elif other := bare.other_format(head):
        raise ShardmillError(
            f"{place} holds {other}, not tokens. Text goes through `python -m prep`. "
            "If it should be a shard, fetch it again or unpack it"
        )
    dtype = bare.token_type(head, stat.size, dtype, place) if stated is None else stated
    tokens = stat.size // dtype.itemsize
    if (index_name := f"{name}.index") in files:
        index = datatrove.DatatroveIndex.open(folder, index_name, files[index_name].size, tokens)
    kind = "datatrove" if index or stated is not None else "raw"
    return Shard(name, stat, kind, dtype, tokens, index=index, tokenizer_name=tokenizer_name)


def companion_names(name: str) -> tuple[str, ...]:
    return megatron.index_name(name), f"{name}.index", f"{name}.metadata"
