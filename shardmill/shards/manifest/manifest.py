"""Reads and writes manifest.json, and names the other files of a dataset.

The manifest is written last, so a dataset that has one is finished. Only `upgrade` knows how its
earlier versions differ.
"""

import json
from dataclasses import dataclass, field
from typing import Any, TypedDict

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.shards.manifest.keys import check_keys
from shardmill.shards.manifest.schema import BadKey, parse_json
from shardmill.storage.checksums import checksum
from shardmill.storage.folder import Folder, shown
from shardmill.storage.listed import MANIFEST_FILE, MANIFEST_FORMAT

INDEX_DIR = "index"  # holds the sidecars
COLUMNS_DIR = "columns"
TOKENIZER_DIR = "tokenizer"
SKIPPED_FILE, REMOVED_FILE, EDITED_FILE = "skipped.jsonl", "removed.jsonl", "edited.jsonl"
BOILERPLATE_FILE = "boilerplate.jsonl"
META_DIR_SUFFIX = ".shardmill"  # X.shardmill/ holds all of the above for a single file X

WORK_DIR = ".shardmill"  # the folder of a job that has not finished. It holds:
JOB_FILE = "job.json"  # the job's settings and inputs
STAGE_DIR = "new"  # the new dataset, while an old one is still at the output
REPLACING = "replacing"  # a file whose presence says that the job writes to STAGE_DIR
SCORE_DIR = "score"  # the work of an unfinished `score`, which other commands leave alone

# Where a document came from: a file of `origin_files`, and a position in it, counted from 1.
ORIGIN = np.dtype([("file", "<u4"), ("unit", "u1"), ("number", "<u8")])
UNITS = ("row", "line", "token", "record")

COLUMNS_ENDING = r"\.[0-9a-f]{8}\.parquet"  # a regular expression for what `columns_name` adds

# prep has this setting if its --val-fraction equals the default and yet was given, since the share
# is then also taken from rows marked train. It is "unknown" in a manifest from before version 4.
VAL_FRACTION_GIVEN = "val_fraction_given"

_VERSION = 4
_MARKS = (b'"shardmill dataset"', b'"delimiter_side"')  # in all of ours: damage may hide one


class TokenizerEntry(TypedDict):
    """The vocabulary as the manifest stores it. A field is None if it is not known."""

    name: str | None
    fingerprint: str | None
    vocab_size: int | None


class ColumnEntry(TypedDict, total=False):
    """Where a column came from. It is empty for a field that prep kept."""

    scorer: dict[str, str]  # the name and the digest of what `score` ran
    before_edits: bool  # curate has edited some documents since they were scored


class ColumnsFile(TypedDict):
    """One shard's Parquet file of columns."""

    bytes: int
    xxh3: str
    types: str  # a checksum of its schema


@dataclass(frozen=True)
class ShardEntry:
    """A shard as the manifest stores it."""

    file: str
    split: str
    tokens: int
    documents: int  # how many begin in this shard
    bytes: int
    xxh3: str
    sidecars: dict[str, str]  # the checksum of each sidecar, by its kind
    companions: dict[str, str] = field(default_factory=dict)  # the format's own files' checksums
    columns: ColumnsFile | None = None

    @property
    def columns_name(self) -> str:
        """The name of its file of columns, from the manifest's folder."""
        assert self.columns is not None
        return columns_name(self.file, self.columns["xxh3"])

    @property
    def has_block_sums(self) -> bool:
        return "blocks" in self.sidecars

    def sidecar(self, kind: str) -> str:
        """Return the name of a sidecar, from the manifest's folder."""
        return sidecar_name(self.file, kind)


@dataclass(frozen=True)
class Manifest:
    """A dataset's description. The fields are the keys of manifest.json, in their order."""

    name: str
    command: str  # the command that wrote it
    shard_format: str
    dtype: str
    tokenizer: TokenizerEntry
    delimiter: int | None
    delimiter_side: str
    settings: dict[str, Any]  # those that decide the output. Each command has its own keys
    counts: dict[str, Any]  # documents, tokens, text_bytes, skipped, and the command's own
    shards: list[ShardEntry]
    files: dict[str, str]  # the checksums of the tokenizer's files and the reports
    inputs: list[dict[str, Any]]  # each has a path, a size, a version and perhaps a checksum
    origin_files: list[str] | None = None  # the files that origins refer to, if not the inputs
    columns: dict[str, ColumnEntry] = field(default_factory=dict)  # by name, in the files' order

    def origin_paths(self) -> list[str]:
        """Return the files that an origin's `file` number refers to."""
        return self.origin_files or [entry["path"] for entry in self.inputs]

    def data_files(self) -> list[str]:
        """Return the names of the shards and their companions."""
        return [name for shard in self.shards for name in (shard.file, *shard.companions)]

    def meta_files(self) -> list[str]:
        """Return the names of the other files that it lists, which lie in its own folder."""
        sidecars = (shard.sidecar(kind) for shard in self.shards for kind in shard.sidecars)
        columns = (shard.columns_name for shard in self.shards if shard.columns)
        return [*self.files, *sidecars, *columns]

    def to_bytes(self) -> bytes:
        fields = vars(self) | {"shards": [vars(shard) for shard in self.shards]}
        fields = {"format": MANIFEST_FORMAT, "version": _VERSION} | fields
        text = json.dumps(fields | {"checksum": _checksum_of(fields)}, indent=1, ensure_ascii=False)
        # A file name that is not UTF-8 holds lone surrogates, which this turns into JSON's escapes.
        return text.encode(errors="backslashreplace") + b"\n"


def sidecar_name(file: str, kind: str) -> str:
    return f"{INDEX_DIR}/{file}.{kind}"


def columns_name(file: str, xxh3: str) -> str:
    return f"{COLUMNS_DIR}/{file}.{xxh3[:8]}.parquet"


def read_manifest(meta_dir: Folder) -> Manifest | None:
    """Read and check a manifest. Return None if there is none, or only another tool's."""
    data = meta_dir.read_if_present(MANIFEST_FILE)
    path = shown(meta_dir.path(MANIFEST_FILE))
    if data is None or not _is_ours(data, meta_dir):
        return None
    try:
        fields = parse_json(data)
        if _is_newer(fields):
            raise ShardmillError(
                f"{path} was written by a newer shardmill, by its version: upgrade to read it"
            )
        check_keys(fields, lambda file: bool(meta_dir.stat(sidecar_name(file, "starts"))))
        if fields["format"] != MANIFEST_FORMAT:
            raise BadKey(f'is not "{MANIFEST_FORMAT}"', "format")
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
    """Bring the checked fields of any version up to date, in place.

    Versions 1 and 2 have no block sums, and those before 4 have no columns. That needs nothing
    here, since both are optional.
    """
    counts = fields["counts"]
    counts.setdefault("text_bytes", 0)
    skipped = counts.setdefault("skipped", {})
    if fields["command"] == "prep":
        counts.setdefault("rows", counts["documents"] + sum(skipped.values()))
    if fields["version"] == 1:
        fields["settings"].pop("reading", None)  # it was internal, and never a user's setting
    if fields["version"] < 4 and "rules" in fields["settings"]:  # now that is curate's --rules
        fields["settings"]["rules_version"] = fields["settings"].pop("rules")
    if fields["version"] < 4 and counts.get("with_stated_split"):
        fields["settings"][VAL_FRACTION_GIVEN] = "unknown"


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
    """Escape control characters in names and reasons, which are only used in messages."""

    def escaped(label: str) -> str:
        return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in label)

    for labelled in (fields["tokenizer"], *fields["settings"].values()):
        if isinstance(labelled, dict) and labelled["name"]:
            labelled["name"] = escaped(labelled["name"])
    counts = fields["counts"]
    for key in counts.keys() & {"skipped", "removed", "removed_tokens", "edited", "cut_tokens"}:
        counts[key] = {escaped(reason): number for reason, number in counts[key].items()}
