"""The manifest: a dataset's files and their checksums. Written last, it also says "finished"."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import numpy as np
import xxhash

from shardmill.errors import ShardmillError
from shardmill.io.folder import Folder, shown
from shardmill.shards.stream import Extent

MANIFEST_FILE = "manifest.json"
WORK_DIR = ".shardmill"  # the folder of a job that has not finished
JOB_FILE = "job.json"  # in that folder: its settings and inputs
INDEX_DIR = "index"
META_DIR_SUFFIX = ".shardmill"  # X.shardmill/ holds the manifest and sidecars of a single file X
TOKENIZER_DIR = "tokenizer"
REPORT, REMOVED, BOILERPLATE = "skipped.jsonl", "removed.jsonl", "boilerplate.jsonl"

# Where a document came from: a file of `origin_files`, and a position in it, counted from 1.
ORIGIN = np.dtype([("file", "<u4"), ("unit", "u1"), ("number", "<u8")])
UNITS = ("row", "line", "token")

_FORMAT, _VERSION = "shardmill dataset", 2
_READ_BYTES = 4 << 20

checksum = xxhash.xxh3_64_hexdigest


@dataclass(frozen=True)
class ShardEntry:
    """A shard as the manifest stores it."""

    file: str
    split: str
    tokens: int
    documents: int  # that begin in it
    bytes: int
    xxh3: str
    sidecars: dict[str, str]  # their checksums, by kind
    companions: dict[str, str] = field(default_factory=dict)  # another format's index, by name

    def sidecar(self, kind: str) -> str:
        return sidecar_name(self.file, kind)


@dataclass(frozen=True)
class Manifest:
    """The fields are the keys of manifest.json."""

    name: str
    command: str
    shard_format: str
    dtype: str
    tokenizer: dict[str, Any]  # name, fingerprint and vocab_size, each null if unknown
    delimiter: int | None
    delimiter_side: str
    settings: dict[str, Any]
    counts: dict[str, Any]
    shards: list[ShardEntry]
    files: dict[str, str]  # the checksums of the tokenizer's files and the reports
    inputs: list[dict[str, Any]]
    origin_files: list[str] | None = None  # None: the inputs

    def origin_paths(self) -> list[str]:
        return self.origin_files or [entry["path"] for entry in self.inputs]

    def data_files(self) -> list[str]:
        """The shards and their companions."""
        return [name for shard in self.shards for name in (shard.file, *shard.companions)]

    def meta_files(self) -> list[str]:
        """The other files that it lists, which lie in its own folder."""
        sidecars = (shard.sidecar(kind) for shard in self.shards for kind in shard.sidecars)
        return [*self.files, *sidecars]

    def records(self, meta_dir: Folder) -> Iterator["ShardRecord"]:
        tokens_before: Counter[str] = Counter()
        for entry in self.shards:
            yield ShardRecord(meta_dir, self, entry, tokens_before[entry.split])
            tokens_before[entry.split] += entry.tokens

    def to_bytes(self) -> bytes:
        fields = vars(self) | {"shards": [vars(shard) for shard in self.shards]}
        fields = {"format": _FORMAT, "version": _VERSION} | fields
        text = json.dumps(fields, indent=1, ensure_ascii=False)
        # A file name that is not UTF-8 holds lone surrogates, which this turns into JSON's escapes.
        return text.encode(errors="backslashreplace") + b"\n"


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


def sidecar_name(file: str, kind: str) -> str:
    return f"{INDEX_DIR}/{file}.{kind}"


def read_manifest(meta_dir: Folder) -> Manifest | None:
    """None if there is none, or only some other tool's file of that name."""
    data, path = meta_dir.read_if_present(MANIFEST_FILE), shown(meta_dir.path(MANIFEST_FILE))
    if data is None or (
        _FORMAT.encode() not in data and not meta_dir.stat(f"{TOKENIZER_DIR}/vocabulary.json")
    ):
        return None
    try:
        fields = json.loads(data)
        if fields.pop("format") != _FORMAT:
            return None
        if fields.pop("version") <= _VERSION:
            entries = [ShardEntry(**entry) for entry in fields.pop("shards")]
            manifest = Manifest(shards=entries, **fields)
            for name in filter(leaves_folder, manifest.data_files() + manifest.meta_files()):
                raise ValueError(f"{name} lies outside the dataset")
            return manifest
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ShardmillError(f"{path} is damaged ({error!r}). Copy or make it again") from None
    raise ShardmillError(f"{path} was written by a newer shardmill: upgrade to read it")


def leaves_folder(name: str) -> bool:
    """--overwrite deletes the files that we have listed, so no such name may lead elsewhere."""
    return name.startswith("/") or ".." in name.split("/")


class ChecksumWriter:
    """A file, and the checksum of what was written to it."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._hasher, self.size = file, xxhash.xxh3_64(), 0

    def write(self, data: bytes | np.ndarray) -> None:
        view = data if isinstance(data, bytes) else data.view(np.uint8).data
        self._file.write(view)
        self._hasher.update(view)
        self.size += len(view)

    @property
    def checksum(self) -> str:
        return self._hasher.hexdigest()


def file_checksum(path: str | os.PathLike[str]) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


def check_file(folder: Folder, name: str, expected: str) -> None:
    """Compare a file with the checksum that the manifest has for it."""
    path, hasher = shown(folder.path(name)), xxhash.xxh3_64()
    if (stat := folder.stat(name)) is None:
        raise ShardmillError(f"{path} is missing: the manifest lists it. Copy or make it again")
    for start in range(0, stat.size, _READ_BYTES):
        hasher.update(folder.read(name, start, min(start + _READ_BYTES, stat.size)))
    if hasher.hexdigest() != expected:
        raise ShardmillError(
            f"{path} is damaged: its checksum is not the manifest's. Copy or make it again"
        )
