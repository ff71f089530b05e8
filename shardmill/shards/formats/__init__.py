"""Shard formats. To add one, write a module with a `Format`, and list it in `FORMATS`."""

from collections.abc import Mapping

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.shards.formats import datatrove, dolma, litdata, llmc, masks, megatron, npy, raw
from shardmill.shards.formats.base import Candidate, Shard
from shardmill.storage.folder import Folder, Stat

# In the order in which they are tried. The last takes any file.
FORMATS = {m.FORMAT.name: m.FORMAT for m in (llmc, npy, megatron, datatrove, litdata, raw)}
# A file with such an ending is a shard, or else an error.
SHARD_ENDINGS = tuple(dict.fromkeys(format.suffix for format in FORMATS.values()))
_HEAD_BYTES = 1 << 13


def detect_shard(
    folder: Folder, name: str, files: Mapping[str, Stat], dtype: np.dtype | None
) -> Shard:
    """Tell a file's format from its content, and from its companions among `files`."""
    head = folder.read(name, 0, min(_HEAD_BYTES, files[name].size))
    file = Candidate(folder, name, files, head, dtype)
    if not head:
        raise ShardmillError(f"{file.path} is empty. Copy it again, or remove it")
    shard = next(filter(None, (format.detect(file) for format in FORMATS.values())))
    return masks.with_mask(file, dolma.with_sidecar(file, shard))


def companion_names(name: str) -> list[str]:
    """The files that any format may keep beside a shard."""
    return [other for format in FORMATS.values() for other in format.companion_names(name)]


def side_file_names(name: str) -> list[str]:
    """Those, and all others that may decide how a shard reads."""
    others = [*dolma.sidecar_names(name), *litdata.index_names(name), *masks.mask_names(name)]
    return [*companion_names(name), *others]
