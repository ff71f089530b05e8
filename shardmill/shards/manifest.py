"""The file that says what a dataset holds. It is written last, so it also says "finished"."""

import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.io.folder import Folder, shown

NAME = "manifest.json"
WORK = ".shardmill"  # the folder of a job that has not finished
JOB = "job.json"  # in that folder: its settings and inputs
INDEX = "index"
META_DIR_SUFFIX = ".shardmill"  # X.shardmill/ holds the manifest and sidecars of a lone file X
TOKENIZER = "tokenizer"
REPORT = "skipped.jsonl"

# Where a document came from: a file of `origin_files`, and a place in it, counted from 1.
ORIGIN = np.dtype([("file", "<u4"), ("unit", "u1"), ("number", "<u8")])
UNITS = ("row", "line", "token")

_FORMAT, _VERSION = "shardmill dataset", 1


@dataclass(frozen=True)
class ShardEntry:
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
    files: dict[str, str]  # the checksums of the tokenizer's files and the report
    inputs: list[dict[str, Any]]
    origin_files: list[str] | None = None  # None: the inputs

    def origin_paths(self) -> list[str]:
        return self.origin_files or [entry["path"] for entry in self.inputs]

    def to_bytes(self) -> bytes:
        fields = vars(self) | {"shards": [vars(shard) for shard in self.shards]}
        text = json.dumps(
            {"format": _FORMAT, "version": _VERSION} | fields, indent=1, ensure_ascii=False
        )
        # A file name that is not UTF-8 holds lone surrogates, which this turns into JSON's escapes.
        return text.encode(errors="backslashreplace") + b"\n"


def sidecar_name(file: str, kind: str) -> str:
    return f"{INDEX}/{file}.{kind}"


def read_manifest(meta_dir: Folder) -> Manifest | None:
    """None if there is none, or only some other tool's file of that name."""
    data, place = meta_dir.read_if_present(NAME), shown(meta_dir.path(NAME))
    if data is None or (
        _FORMAT.encode() not in data and not meta_dir.stat(f"{TOKENIZER}/vocabulary.json")
    ):
        return None
    try:
        fields = json.loads(data)
        if fields.pop("format") != _FORMAT:
            return None
        if fields.pop("version") > _VERSION:
            raise ShardmillError(f"{place} was written by a newer shardmill: upgrade to read it")
        manifest = Manifest(**fields | {"shards": [ShardEntry(**s) for s in fields["shards"]]})
        _check_names(manifest)
    except ShardmillError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ShardmillError(f"{place} is damaged ({error!r}). Copy or make it again") from None
    return manifest


def _check_names(manifest: Manifest) -> None:
    """--overwrite deletes what a manifest lists, so no name may lead out of its folder."""
    names = list(manifest.files)
    for shard in manifest.shards:
        names += [shard.file, *shard.companions, *map(shard.sidecar, shard.sidecars)]
    for name in names:
        if name.startswith("/") or ".." in name.split("/"):
            raise ValueError(f"{name} lies outside the dataset")
