"""Tells shards from files of text, for the settings that take either."""

import glob
import os
import re

from shardmill.errors import ShardmillError
from shardmill.readers.finding.walk import is_shard_folder
from shardmill.readers.formats import format_by_name
from shardmill.shards.formats import SHARD_ENDINGS
from shardmill.shards.manifest.manifest import MANIFEST_FILE
from shardmill.storage.folder import folders_to_read, is_remote, shown

_NAMES_A_SPLIT = re.compile(r"(?<![a-z])(train|val|valid|validation|test)(?![a-z])", re.IGNORECASE)


def holds_shards(path: str) -> bool:
    """Tell whether a path is a shard or a folder of shards, and not files of text."""
    names = [path]
    if os.path.isdir(path):
        names = os.listdir(path)
    elif is_remote(path) and not (
        path.endswith(SHARD_ENDINGS) or format_by_name(path) or glob.has_magic(path)
    ):
        folder = folders_to_read(path)[0]
        names = list(folder.listing()[0]) if folder.can_list else []
    shards = [name for name in names if name.endswith(SHARD_ENDINGS)]
    rows = [name for name in names if format_by_name(name) in ("jsonl", "parquet", "arrow")]
    if not shards:
        return False
    if not rows or MANIFEST_FILE in names or is_shard_folder(names):
        return True
    if splits := list(filter(_NAMES_A_SPLIT.search, shards)):
        raise ShardmillError(
            f"{shown(path)} has both shards ({min(splits)}) and rows of text ({min(rows)}). "
            "Say which to read by naming them, or with a glob in quotes"
        )
    return False  # such a file is often a model's weights
