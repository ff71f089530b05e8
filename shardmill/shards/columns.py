"""Columns: what is known about each document besides its text, such as its URL or a score.

Each shard has one Parquet file under columns/, with a row for each document that begins in the
shard. All of a dataset's files have the same schema, so pandas and DuckDB read them as one table.
A file's name holds its checksum. So new files can be written beside the old ones, and replacing
the manifest then changes all of them at once.

Importing this imports pyarrow, so a dataset without columns never imports it.
"""

import bisect
import itertools
import json
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.shards.manifest.manifest import ColumnsFile, ShardEntry, columns_name
from shardmill.shards.manifest.record import ShardRecord
from shardmill.storage.checksums import checksum_of_chunks
from shardmill.storage.folder import Folder
from shardmill.storage.listed import checked_copy

_ROW_GROUP = 1 << 13  # rows. It is fixed, so a file's bytes depend only on its table.
_COPY_BYTES = 1 << 20


class ColumnReader:
    """Reads the columns of consecutive shards, by the documents' numbers."""

    def __init__(self, records: Sequence[ShardRecord]) -> None:
        self._records = records
        self._firsts = [0, *itertools.accumulate(record.documents for record in records)]
        self._open: tuple[int, pq.ParquetFile] | None = None  # the file that was read last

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
            group, offset = divmod(first - self._firsts[number], _ROW_GROUP)
            table = self._file(number).read_row_group(group, names, use_threads=False)
            # Parquet takes "a" to mean "a.b" too, so the names are selected again.
            table = (table if names is None else table.select(names)).slice(offset, stop - first)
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

    def _file(self, number: int) -> pq.ParquetFile:
        if self._open is None or self._open[0] != number:
            record = self._records[number]
            self._open = number, open_columns(record.meta_dir, record.entry)
        return self._open[1]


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
    return pq.ParquetFile(checked_copy(meta_dir, shard.columns_name, shard.columns["xxh3"]))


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
            for group in row_groups(conformed(table, schema) for table in tables):
                parquet.write_table(group)
        size, xxh3 = local.tell(), checksum_of_chunks(_pieces(local))
        with meta_dir.create(columns_name(shard_file, xxh3), drafts) as file:
            for piece in _pieces(local):
                file.write(piece)
    return ColumnsFile(bytes=size, xxh3=xxh3, types=types_of(schema))


def row_groups(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Yield the same rows in groups of `_ROW_GROUP`, however they were divided."""
    held: list[pa.Table] = []
    for table in tables:
        held.append(table)
        while sum(map(len, held)) >= _ROW_GROUP:
            rows = pa.concat_tables(held)
            yield rows.slice(0, _ROW_GROUP).combine_chunks()
            held = [rows.slice(_ROW_GROUP)]
    if sum(map(len, held)):
        yield pa.concat_tables(held).combine_chunks()


def types_of(schema: pa.Schema) -> str:
    """Return a checksum of a schema, by which two files can be compared without reading them."""
    return checksum_of_chunks([repr([(each.name, str(each.type)) for each in schema]).encode()])


def common_schema(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """Return a schema that has every column of these, with a type that holds all its values.

    Whole numbers and fractions give fractions. Types that have nothing in common give text.
    """
    types: dict[str, pa.DataType] = {}
    for field in itertools.chain(*schemas):
        known = pa.schema({field.name: types.get(field.name, pa.null())})
        try:
            both = pa.unify_schemas([known, pa.schema([field])], promote_options="permissive")
            types[field.name] = both.types[0]
        except (pa.ArrowTypeError, pa.ArrowInvalid):
            types[field.name] = pa.string()
    return pa.schema(types)


def conformed(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Return a table with a schema from `common_schema`. A column that it lacks is null."""
    columns = []
    for field in schema:
        if field.name not in table.column_names:
            columns.append(pa.nulls(len(table), field.type))
        elif field.type == pa.string() and table[field.name].type != pa.string():
            columns.append(pa.array(map(_as_text, table[field.name].to_pylist()), pa.string()))
        else:
            columns.append(table[field.name].cast(field.type))
    return pa.table(columns, schema=schema)


def joined(tables: Sequence[pa.Table]) -> pa.Table:
    """Put tables end to end, whatever their schemas."""
    schema = common_schema(table.schema for table in tables)
    return pa.concat_tables(conformed(table, schema) for table in tables)


def to_bytes(table: pa.Table) -> bytes:
    """Serialize a table for a scratch file."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as stream:
        stream.write_table(table)
    return sink.getvalue().to_pybytes()


def from_bytes(data: bytes | memoryview) -> pa.Table:
    return pa.ipc.open_stream(data).read_all()


def _as_text(value: Any) -> str | None:
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return None if value is None else str(value)


def _pieces(file: IO[bytes]) -> Iterator[bytes]:
    file.seek(0)
    return iter(partial(file.read, _COPY_BYTES), b"")
