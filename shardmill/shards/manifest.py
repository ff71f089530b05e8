"""The manifest: a dataset's files and their checksums. Written last, it also says "finished"."""

import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.storage.folder import Folder, shown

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

    def to_bytes(self) -> bytes:
        fields = vars(self) | {"shards": [vars(shard) for shard in self.shards]}
        fields = {"format": _FORMAT, "version": _VERSION} | fields
        text = json.dumps(fields, indent=1, ensure_ascii=False)
        # A file name that is not UTF-8 holds lone surrogates, which this turns into JSON's escapes.
        return text.encode(errors="backslashreplace") + b"\n"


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
