"""dolma's index: X.csv.gz beside X.npy, with a row `start,end,...` for each document."""

import functools
import re
import zlib
from dataclasses import dataclass, replace

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.shards.formats.base import Candidate, Shard
from shardmill.storage.folder import Folder, Stat, shown

_FIRST_ROW = re.compile(rb"\d+,\d+[,\r\n]")
_HEAD_BYTES = 4096


@dataclass(frozen=True)
class DolmaIndex:
    """One shard's index. It is parsed only when needed, since a folder may have thousands."""

    folder: Folder
    name: str
    stat: Stat
    tokens: int

    @property
    def documents(self) -> int:
        return len(_starts(self))

    def read(self, first: int, stop: int) -> np.ndarray:
        return _starts(self)[first:stop]

    def error(self, fault: str) -> ShardmillError:
        return ShardmillError(
            f"{shown(self.folder.path(self.name))} {fault}. Copy it and its shard again, or move "
            "it away to find the documents by their delimiters"
        )


def sidecar_names(name: str) -> list[str]:
    return [name.removesuffix(".npy") + ".csv.gz"] if name.endswith(".npy") else []


def with_sidecar(file: Candidate, shard: Shard) -> Shard:
    """Return the shard with dolma's index, if one lies beside it and it has no other."""
    used = file.stats(*sidecar_names(file.name))
    if shard.index or not used:
        return shard
    ((name, stat),) = used.items()
    index = DolmaIndex(file.folder, name, stat, shard.tokens)
    try:
        head = file.folder.read(name, 0, min(_HEAD_BYTES, stat.size))
        text = zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(head, _HEAD_BYTES)
    except zlib.error:
        raise index.error("is not gzip") from None
    if text and not _FIRST_ROW.match(text):
        return shard  # it is some other table, such as the text that the shard was made from
    return replace(shard, index=index, side_files={**shard.side_files, **used})


@functools.lru_cache(maxsize=2)
def _starts(index: DolmaIndex) -> np.ndarray:
    import pyarrow as pa
    from pyarrow import csv

    columns = dict.fromkeys(("f0", "f1"), pa.int64())
    try:
        # Stream it, so that the ids and paths in the other columns are never all in memory.
        table = csv.open_csv(
            pa.CompressedInputStream(pa.BufferReader(index.folder.read(index.name)), "gzip"),
            csv.ReadOptions(autogenerate_column_names=True, use_threads=False),
            csv.ParseOptions(newlines_in_values=True),
            csv.ConvertOptions(column_types=columns, include_columns=[*columns], null_values=[]),
        ).read_all()
    except (pa.ArrowException, OSError) as error:
        raise index.error(f"is damaged ({str(error)[:80]!r})") from None
    starts, ends = (column.to_numpy() for column in table.columns)
    wrong = np.flatnonzero((starts != np.append(0, ends[:-1])) | (ends < starts))
    if len(wrong):
        raise index.error(f"has a gap or an overlap at row {wrong[0] + 1:,}")
    if ends[-1] != index.tokens:
        raise index.error(f"ends at token {ends[-1]:,}, and its shard holds {index.tokens:,}")
    return starts
