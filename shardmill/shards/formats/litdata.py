"""litData's chunks of tokens: a count, each item's offset and the end, and then the items.

The index.json beside them says what the items are.
"""

import functools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.shards.formats.base import Candidate, Format, Shard, check_length
from shardmill.shards.formats.foreign import EXPORT_ADVICE
from shardmill.storage.folder import Folder, Stat, shown

_INDEX = "index.json"
_CHUNK = re.compile(r"chunk-.*\.bin")
# The dtypes for litData's codes of torch and NumPy types. An int32 id has the bytes of a uint32.
_TORCH = {11: "u1", 13: "<i2", 14: "<i2", 15: "<u4", 16: "<u4", 17: "<i8", 18: "<i8", 20: "<u2"}
_NUMPY = {1: "<i2", 2: "<u4", 3: "<i8", 4: "u1", 5: "<u2", 6: "<u4"}
_TYPES = {f"no_header_tensor:{code}": dtype for code, dtype in _TORCH.items()}
_TYPES |= {f"no_header_numpy:{code}": dtype for code, dtype in _NUMPY.items()}


@dataclass(frozen=True)
class LitDataIndex:
    folder: Folder
    name: str
    width: int
    documents: int

    def read(self, first: int, stop: int) -> np.ndarray:
        offsets = np.frombuffer(self.folder.read(self.name, 4 + 4 * first, 4 + 4 * stop), "<u4")
        return (offsets.astype(np.int64) - _header_bytes(self.documents)) // self.width


def index_names(name: str) -> list[str]:
    return [_INDEX] if _CHUNK.fullmatch(name) else []


def first_missing(folder: Folder, files: Mapping[str, Stat]) -> str | None:
    """Return the first chunk that index.json lists and that is not among `files`, if any."""
    chunks, _ = _read_index(folder, files[_INDEX])
    return next((name for name in chunks if name not in files), None)


def _detect(file: Candidate) -> Shard | None:
    if not (used := file.stats(*index_names(file.name))):
        return None
    chunks, config = _read_index(file.folder, used[_INDEX])
    if (chunk := chunks.get(file.name)) is None:
        return None
    kinds = ", ".join(map(str, config.get("data_format") or ()))
    if fault := next(filter(config.get, ("compression", "encryption")), None):
        raise ShardmillError(f"{file.path} is a litData chunk with {fault}. {EXPORT_ADVICE}")
    not_tokens = ShardmillError(
        f"{file.path} is a litData chunk of {kinds}, and not of bare ids as its TokensLoader "
        f"writes them. {EXPORT_ADVICE}"
    )
    if kinds not in _TYPES or config.get("item_loader", "TokensLoader") != "TokensLoader":
        raise not_tokens
    dtype, documents = np.dtype(_TYPES[kinds]), int.from_bytes(file.head[:4], "little")
    offset = _header_bytes(documents)
    if int.from_bytes(file.head[4:8], "little") != offset or not chunk.get("dim"):
        raise not_tokens
    check_length(file.path, (file.size - offset) / dtype.itemsize, chunk["dim"], _INDEX)
    index = LitDataIndex(file.folder, file.name, dtype.itemsize, documents)
    return file.as_shard("litdata", dtype, offset, index=index, side_files=used)


def _header_bytes(items: int) -> int:
    return 4 * (items + 2)


@functools.lru_cache(maxsize=1)
def _read_index(folder: Folder, stat: Stat) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return index.json's chunks by name, and its settings. Both are empty if it is not litData's.

    `stat` is only part of the cache's key, so that a changed file is read again.
    """
    try:
        index = json.loads(folder.read(_INDEX))
    except ValueError:
        raise ShardmillError(f"{shown(folder.path(_INDEX))} is damaged. Copy it again") from None
    try:
        return {chunk["filename"]: chunk for chunk in index["chunks"]}, dict(index["config"])
    except (LookupError, TypeError, ValueError):
        return {}, {}


FORMAT = Format("litdata", ".bin", _detect, is_writable=False)
