"""Columns: what is known about each document besides its text, such as its URL or a score.

Each shard has one Parquet file under columns/, with a row for each document that begins in the
shard. All of a dataset's files have the same schema, so pandas and DuckDB read them as one table.
A file's name holds its checksum. So new files can be written beside the old ones, and replacing
the manifest then changes all of them at once.

Importing this imports pyarrow, so a dataset without columns never imports it.
"""

import bisect
import itertools
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.shards.column_types import common_schema, conformed, settled
from shardmill.shards.manifest.manifest import ColumnsFile, ShardEntry, columns_name
from shardmill.shards.manifest.record import ShardRecord
from shardmill.storage.checksums import checksum_of_chunks
from shardmill.storage.folder import Folder
from shardmill.storage.listed import checked_copy

_GROUP_ROWS, _GROUP_BYTES = 1 << 13, 16 << 20  # the limits of a row group, which is read whole
_COPY_BYTES = 1 << 20
_OPEN_FILES = 4  # for all readers together, so that memory does not grow with a mix's sources


class ColumnReader:
    """Reads the columns of consecutive shards, by the documents' numbers."""

    def __init__(self, records: Sequence[ShardRecord]) -> None:
        self._records = records
        self._firsts = [0, *itertools.accumulate(record.documents for record in records)]

    def __reduce__(self) -> tuple:
        return ColumnReader, (self._records,)

    def __len__(self) -> int:
        return self._firsts[-1]

    @cached_property
    def schema(self) -> pa.Schema:
        return open_columns(self._records[0].meta_dir, self._records[0].entry).schema_arrow

    def read(self, first: int, stop: int, names: Sequence[str] | None = None) -> pa.Table:
        """Return the rows of documents `first` up to `stop`, with all columns or only `names`."""
        if tables := list(self.batches(first, stop, names)):
            return pa.concat_tables(tables)
        return self.schema.empty_table().select(self.schema.names if names is None else names)

    def batches(
        self, first: int = 0, stop: int | None = None, names: Sequence[str] | None = None
    ) -> Iterator[pa.Table]:
        """Yield the same rows as `read`, a few thousand at a time, so that memory stays flat."""
        stop = len(self) if stop is None else min(stop, len(self))
        while first < stop:
            number = bisect.bisect(self._firsts, first) - 1
            file, group_firsts = self._file(number)
            group = bisect.bisect(group_firsts, first) - 1
            table = file.read_row_group(group, names, use_threads=False)
            table = table.slice(first - group_firsts[group], stop - first)
            # Parquet takes "a" to mean "a.b" too, so the names are selected again.
            table = table if names is None else table.select(names)
            first += len(table)
            yield table

    def picked(
        self, numbers: Sequence[int], names: Sequence[str] | None = None
    ) -> Iterator[pa.Table]:
        """Yield the rows of the documents with these sorted numbers, in batches."""
        start = 0
        while start < len(numbers):
            first = numbers[start]
            table = next(self.batches(first, names=names))
            stop = bisect.bisect_left(numbers, first + len(table), start)
            yield table.take([number - first for number in numbers[start:stop]])
            start = stop

    @lru_cache(_OPEN_FILES)  # noqa: B019
    def _file(self, number: int) -> tuple[pq.ParquetFile, list[int]]:
        """Return a shard's file, and the first document of each of its row groups."""
        record = self._records[number]
        file = open_columns(record.meta_dir, record.entry)
        rows = (file.metadata.row_group(n).num_rows for n in range(file.num_row_groups))
        return file, list(itertools.accumulate(rows, initial=self._firsts[number]))


class ColumnSpool:
    """Holds tables in a temporary file until the last has come, which settles their types."""

    def __init__(self, names: Iterable[str], files: ExitStack) -> None:
        self._file = files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._sizes: list[int] = []
        self.schema = pa.schema(dict.fromkeys(names, pa.null()))

    def add(self, table: pa.Table) -> None:
        self.schema = common_schema([self.schema, table.schema])
        self._sizes.append(self._file.write(to_bytes(table)))

    def __iter__(self) -> Iterator[pa.Table]:
        self._file.seek(0)
        return (from_bytes(self._file.read(size)) for size in self._sizes)


def open_columns(meta_dir: Folder, shard: ShardEntry) -> pq.ParquetFile:
    """Open a shard's columns, after checking the whole file against the manifest."""
    assert shard.columns is not None
    copy = checked_copy(meta_dir, shard.columns_name, shard.columns["xxh3"])
    # Arrow would read ahead in a thread, which aborts the process if Python exits before it ends.
    return pq.ParquetFile(copy, pre_buffer=False)


def stored_tables(meta_dir: Folder, shard: ShardEntry) -> Iterator[pa.Table]:
    """Yield all of a shard's rows, a few thousand at a time."""
    file = open_columns(meta_dir, shard)
    return (file.read_row_group(n, use_threads=False) for n in range(file.num_row_groups))


def write_columns(
    meta_dir: Folder,
    shard_file: str,
    tables: Iterable[pa.Table],
    schema: pa.Schema,
    drafts: Folder | None = None,
) -> ColumnsFile:
    """Write a shard's rows with this schema, and return the file's entry for the manifest."""
    with tempfile.TemporaryFile() as local:  # its name is known only once it is complete
        with pq.ParquetWriter(local, schema, compression="zstd") as parquet:
            for group in _row_groups(conformed(table, schema) for table in tables):
                parquet.write_table(group)
        size, xxh3 = local.tell(), checksum_of_chunks(_pieces(local))
        with meta_dir.create(columns_name(shard_file, xxh3), drafts) as file:
            for piece in _pieces(local):
                file.write(piece)
    return ColumnsFile(bytes=size, xxh3=xxh3, types=types_of(schema))


def _row_groups(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Yield the same rows in groups of `_GROUP_ROWS`, or of fewer where their values are large."""
    held: pa.Table = None
    for table in tables:
        held = table if held is None else pa.concat_tables([held, table])
        while len(held) >= _GROUP_ROWS or (len(held) and held.nbytes > _GROUP_BYTES):
            rows = _GROUP_ROWS
            while rows > 1 and held[:rows].nbytes > _GROUP_BYTES:
                rows //= 2
            yield held[:rows].combine_chunks()
            held = held[rows:]
    if held:
        yield held.combine_chunks()


def with_one_schema(
    meta_dir: Folder, shards: Sequence[ShardEntry], drafts: Folder | None
) -> Iterator[ShardEntry]:
    """Write new files for the shards whose types are not those of the whole dataset.

    Yield each such shard's new entry. Its old file stays, for the caller to remove.
    """
    schemas: dict[str, pa.Schema] = {}
    types = [shard.columns["types"] for shard in shards if shard.columns]
    for shard, own in zip(shards, types, strict=True):
        if own not in schemas:
            schemas[own] = open_columns(meta_dir, shard).schema_arrow
    schema = settled(common_schema(schemas.values()))
    for shard, own in zip(shards, types, strict=True):
        if not schemas[own].equals(schema, check_metadata=True):
            tables = stored_tables(meta_dir, shard)
            yield replace(
                shard, columns=write_columns(meta_dir, shard.file, tables, schema, drafts)
            )


def types_of(schema: pa.Schema) -> str:
    """Return a checksum of a schema, by which two files can be compared without reading them."""
    return checksum_of_chunks([schema.serialize().to_pybytes()])


def joined(tables: Sequence[pa.Table]) -> pa.Table:
    """Put tables end to end, whatever their schemas."""
    schema = common_schema(table.schema for table in tables)
    return pa.concat_tables(conformed(table, schema) for table in tables)


def side_by_side(sources: Sequence[Iterable[pa.Table]]) -> Iterator[pa.Table]:
    """Join the columns of the same rows, however each source divides them. A later name wins."""
    streams = [filter(len, source) for source in sources]
    held: list[pa.Table] = [next(stream, None) for stream in streams]
    while all(held):
        rows = min(map(len, held))
        yield pa.table({name: table[name][:rows] for table in held for name in table.column_names})
        pairs = zip(held, streams, strict=True)
        held = [table[rows:] or next(stream, None) for table, stream in pairs]
    assert not any(held)


def to_bytes(table: pa.Table) -> bytes:
    """Serialize a table for a scratch file."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as stream:
        stream.write_table(table)
    return sink.getvalue().to_pybytes()


def from_bytes(data: bytes | memoryview) -> pa.Table:
    return pa.ipc.open_stream(data).read_all()


def _pieces(file: IO[bytes]) -> Iterator[bytes]:
    file.seek(0)
    return iter(partial(file.read, _COPY_BYTES), b"")
