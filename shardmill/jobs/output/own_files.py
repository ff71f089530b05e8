"""Which files at an output are shardmill's own. Only those are ever deleted.

A manifest, job.json and doomed.json each name such files. Any of the three may be damaged or come
from elsewhere, so a name counts only if a dataset at this output could have a file of that name.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from shardmill import __version__
from shardmill.errors import ShardmillError
from shardmill.shards.formats import FORMATS
from shardmill.shards.manifest import keys as manifest_keys
from shardmill.shards.manifest import manifest
from shardmill.shards.manifest.manifest import (
    COLUMNS_DIR,
    COLUMNS_ENDING,
    INDEX_DIR,
    JOB_FILE,
    MANIFEST_FILE,
    TOKENIZER_DIR,
    Manifest,
)
from shardmill.shards.manifest.record import SIDECAR_ENDING
from shardmill.shards.manifest.schema import BadKey, Check, list_of, parse_json, record, text
from shardmill.shards.writer import TOKENIZER_FILES, Writer
from shardmill.storage.folder import shown
from shardmill.storage.links import refuse_links, refuse_links_below

DOOMED = "doomed.json"  # lists the files being deleted, so that a kill midway leaves no orphan

_FIXED_NAMES = {
    MANIFEST_FILE,
    manifest.SKIPPED_FILE,
    manifest.REMOVED_FILE,
    manifest.EDITED_FILE,
    manifest.BOILERPLATE_FILE,
}
_FIXED_NAMES |= {f"{TOKENIZER_DIR}/{name}" for name in TOKENIZER_FILES}
_SIDECAR = re.compile(rf"{INDEX_DIR}/[^/]+{SIDECAR_ENDING}|{COLUMNS_DIR}/[^/]+{COLUMNS_ENDING}")
_NUMBERED = re.compile(r"[^/]+_(val|train)_\d{6,}\.[^/]+")

# job.json's `file_pattern` must have the form that `Writer.file_pattern` gives: escaped text, then
# the split and number, then the endings. A looser pattern could match the user's own files.
_ESCAPED = r"(\\[^\w/]|[^][\\.^$*+?{}()|/])*"
_PATTERN = rf"{_ESCAPED}(\(val\|train\)_\\d\{{6,\}})?\({_ESCAPED}(\|{_ESCAPED})*\)"
_KEYS_OF_ANY_VERSION = {"file_pattern": text("a pattern of shards' names", _PATTERN)}
_KEYS_OF_THIS_VERSION = {
    "name": manifest_keys.FILE_NAME,
    "command": manifest_keys.WORD,
    "engine": manifest_keys.WORD,
    "settings": manifest_keys.SETTINGS,
    "inputs": manifest_keys.INPUTS,
    "hashed": list_of(manifest_keys.COUNT),
}


def check_no_links(writer: Writer) -> None:
    """Refuse an output in which a write or a delete could follow a link."""
    if writer.is_single_file:
        refuse_links(writer.folder, [f"{writer.name}{manifest.META_DIR_SUFFIX}"])
    refuse_links(writer.meta_dir, [INDEX_DIR, COLUMNS_DIR, TOKENIZER_DIR])
    refuse_links_below(writer.meta_dir, manifest.WORK_DIR)


def read_job_file(writer: Writer) -> dict[str, Any] | None:
    """Read the last job's job.json. Of another version's, only `file_pattern` can be relied on."""

    def check(fields: Any) -> None:
        keys = _KEYS_OF_ANY_VERSION
        if isinstance(fields, dict) and fields.get("version") == __version__:
            keys = keys | _KEYS_OF_THIS_VERSION
        record(keys, others=lambda _: None)(fields)

    return _read(writer, JOB_FILE, check)


def listed_files(writer: Writer, written: Manifest) -> set[str]:
    """Return the locations of a dataset's files, with its manifest."""
    meta_files = map(writer.meta_dir.path, [MANIFEST_FILE, *written.meta_files()])
    return only_dataset_names(writer, [*meta_files, *map(writer.folder.path, written.data_files())])


def dataset_files(writer: Writer) -> set[str]:
    """Return the files of the finished dataset here, or what a kill left while deleting one."""
    if not writer.meta_dir.stat(MANIFEST_FILE):
        doomed = _read(writer, DOOMED, list_of(manifest_keys.INNER_PATH)) or []
        return only_dataset_names(writer, map(writer.folder.path, doomed))
    try:
        written = manifest.read_manifest(writer.meta_dir)
    except ShardmillError:  # it is damaged, so only the names are left to go by
        return writer.existing_files(writer.file_pattern)
    if written is None:
        return set()
    # A `score` that was killed may have left files of columns that the manifest does not list.
    shards = "|".join(re.escape(shard.file) for shard in written.shards)
    return listed_files(writer, written) | writer.column_files(f"({shards})")


def only_dataset_names(writer: Writer, locations: Iterable[str]) -> set[str]:
    """Return those of the locations that a dataset at this output could have, in any format."""
    names = [replace(writer, format=format).file_pattern for format in FORMATS]
    shards = re.compile("|".join(names)) if writer.is_single_file else _NUMBERED

    def is_possible(location: str) -> bool:
        in_meta_dir = location.removeprefix(writer.meta_dir.path(""))
        is_meta_file = in_meta_dir in _FIXED_NAMES or _SIDECAR.fullmatch(in_meta_dir)
        return bool(is_meta_file or shards.fullmatch(relative_name(writer, location)))

    return set(filter(is_possible, locations))


def delete(writer: Writer, locations: set[str]) -> None:
    """Delete these files. A manifest among them goes first, so that the rest looks unfinished."""
    if not locations:
        return
    names = sorted(relative_name(writer, location) for location in locations)
    writer.work.write(DOOMED, json.dumps(names).encode())
    if writer.meta_dir.path(MANIFEST_FILE) in locations:
        writer.meta_dir.remove([MANIFEST_FILE])
    writer.folder.remove(names)
    writer.work.remove([DOOMED])


def relative_name(writer: Writer, location: str) -> str:
    """Return a file's path relative to the folder of the shards."""
    return location.removeprefix(writer.folder.path(""))


def _read(writer: Writer, name: str, check: Check) -> Any:
    if (data := writer.work.read_if_present(name)) is None:
        return None
    try:
        check(found := parse_json(data))
    except BadKey as error:
        raise ShardmillError(
            f"{shown(writer.work.path(name))} is damaged: {error}. To start again, delete "
            f"{shown(writer.work.location)} and any shards that its job wrote"
        ) from None
    return found
