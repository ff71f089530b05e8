"""The file formats of shards. To add one, write a module with a `Format` and list it in `FORMATS`.

base.py has the types. llmc, npy, megatron, datatrove, litdata and raw are the formats. A format's
*companions* are its own files beside a shard, such as Megatron's .idx. dolma.py and masks.py read
the indexes and loss masks that other programs put beside shards of any format, and foreign.py
recognizes files that are not tokens at all.
"""

from collections.abc import Mapping

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.shards.formats import datatrove, dolma, litdata, llmc, masks, megatron, npy, raw
from shardmill.shards.formats.base import Candidate, Shard
from shardmill.storage.folder import Folder, Stat

# The formats are tried in this order. The last accepts any file.
FORMATS = {m.FORMAT.name: m.FORMAT for m in (llmc, npy, megatron, datatrove, litdata, raw)}
# A file with one of these endings is never skipped: if it is not a shard, that is an error.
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
    """Return the names of the companions that a shard would have in any format."""
    return [other for format in FORMATS.values() for other in format.companion_names(name)]


def side_file_names(name: str) -> list[str]:
    """Return the names of all files that may affect how a shard is read, companions included."""
    others = [*dolma.sidecar_names(name), *litdata.index_names(name), *masks.mask_names(name)]
    return [*companion_names(name), *others]
