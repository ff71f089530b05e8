"""The manifest: a dataset's files and their checksums. Written last, it also says "finished"."""

import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.shards.manifest.keys import check_keys
from shardmill.shards.manifest.schema import BadKey, parse_json
from shardmill.storage.checksums import checksum
from shardmill.storage.folder import Folder, shown

MANIFEST_FILE = "manifest.json"
WORK_DIR = ".shardmill"  # the folder of a job that has not finished
JOB_FILE = "job.json"  # in that folder: its settings and inputs
STAGE_DIR = "new"  # in that folder: the new dataset, while an old one stands at the output
REPLACING = "replacing"  # in that folder: a mark that the job writes there
INDEX_DIR = "index"
META_DIR_SUFFIX = ".shardmill"  # X.shardmill/ holds the manifest and sidecars of a single file X
TOKENIZER_DIR = "tokenizer"
REPORT, REMOVED, BOILERPLATE = "skipped.jsonl", "removed.jsonl", "boilerplate.jsonl"

# Where a document came from: a file of `origin_files`, and a position in it, counted from 1.
ORIGIN = np.dtype([("file", "<u4"), ("unit", "u1"), ("number", "<u8")])
UNITS = ("row", "line", "token")

_FORMAT, _VERSION = "shardmill dataset", 3
_MARKS = (b'"shardmill dataset"', b'"delimiter_side"')  # one damaged byte cannot hide both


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
        text = json.dumps(fields | {"checksum": _checksum_of(fields)}, indent=1, ensure_ascii=False)
        # A file name that is not UTF-8 holds lone surrogates, which this turns into JSON's escapes.
        return text.encode(errors="backslashreplace") + b"\n"


def sidecar_name(file: str, kind: str) -> str:
    return f"{INDEX_DIR}/{file}.{kind}"


def read_manifest(meta_dir: Folder) -> Manifest | None:
    """Read and check a manifest. Returns None if there is none, or only another tool's."""
    data, path = meta_dir.read_if_present(MANIFEST_FILE), shown(meta_dir.path(MANIFEST_FILE))
    if data is None or not _is_ours(data, meta_dir):
        return None
    try:
        fields = parse_json(data)
        if _is_newer(fields):
            raise ShardmillError(
                f"{path} was written by a newer shardmill, by its version: upgrade to read it"
            )
        check_keys(fields, lambda file: bool(meta_dir.stat(sidecar_name(file, "starts"))))
        if fields["format"] != _FORMAT:
            raise BadKey(f'is not "{_FORMAT}"', "format")
    except BadKey as error:
        raise ShardmillError(f"{path} is damaged: {error}. Copy or make it again") from None
    if (stated := fields.pop("checksum", None)) and stated != _checksum_of(fields):
        raise ShardmillError(
            f"{path} is damaged or was edited: its checksum does not match. Copy or make it "
            'again. If you edited it on purpose, delete its "checksum" key'
        )
    upgrade(fields)
    _escape_labels(fields)
    del fields["format"], fields["version"]
    return Manifest(**fields | {"shards": [ShardEntry(**entry) for entry in fields["shards"]]})


def upgrade(fields: dict[str, Any]) -> None:
    """Bring the fields of an earlier version up to date in place, and add counts that it lacks."""
    counts = fields["counts"]
    counts.setdefault("text_bytes", 0)
    skipped = counts.setdefault("skipped", {})
    if fields["command"] == "prep":
        counts.setdefault("rows", counts["documents"] + sum(skipped.values()))
    if fields["version"] == 1:
        fields["settings"].pop("reading", None)  # it was no setting of the user's


def _is_ours(data: bytes, meta_dir: Folder) -> bool:
    """Tell a manifest of ours, however damaged, from another tool's file of that name."""
    if any(mark in data for mark in _MARKS) or meta_dir.stat(f"{TOKENIZER_DIR}/vocabulary.json"):
        return True
    sidecars = (meta_dir / INDEX_DIR).listing()[0] if meta_dir.can_list else ()
    return any(name.endswith(".origins") for name in sidecars)


def _is_newer(fields: Any) -> bool:
    version = fields.get("version") if isinstance(fields, dict) else None
    return type(version) is int and version > _VERSION


def _checksum_of(fields: dict[str, Any]) -> str:
    """Hash the content alone, so that indentation, line ends and the order of keys may change."""
    return checksum(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())


def _escape_labels(fields: dict[str, Any]) -> None:
    """Escape control characters in the names and reasons that are only ever shown."""

    def escaped(label: str) -> str:
        return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in label)

    for named in (fields["tokenizer"], *fields["settings"].values()):
        if isinstance(named, dict) and named["name"]:
            named["name"] = escaped(named["name"])
    counts = fields["counts"]
    for key in counts.keys() & {"skipped", "removed", "removed_tokens"}:
        counts[key] = {escaped(reason): number for reason, number in counts[key].items()}
