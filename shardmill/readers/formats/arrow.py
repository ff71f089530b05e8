"""Reads Arrow's stream and file formats, which `datasets.save_to_disk` and Feather write.

parquet.py also uses this module, to convert record batches to rows.
"""

import contextlib
import itertools
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.errors import ShardmillError
from shardmill.readers.content import HEAD_BYTES, FileContent, FileRange, as_file, clip
from shardmill.readers.fields.selector import Selector, choose_selector
from shardmill.readers.options import ReadOptions
from shardmill.readers.rows import BATCH_BYTES, DamagedFileError, RowBatch
from shardmill.readers.values import INVALID_TEXT, MAX_ROW_BYTES, TOO_LARGE, Skip, decode, record_of

_FILE_MAGIC = b"ARROW1\0\0"
_MESSAGES_PER_MAP = 8
_OFFSET_TYPES = {pa.string(): np.int32, pa.large_string(): np.int64}
_TEXT_TYPES = (*_OFFSET_TYPES, pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view())


def split(content: FileContent, options: ReadOptions, range_bytes: int) -> list[FileRange]:
    """Split a local file between record batches, unless they depend on a dictionary."""
    if content.file.is_remote:
        return []
    edges = [0]
    # After damage, the rest of the file goes to the last range, whose reader reports it.
    with contextlib.suppress(pa.ArrowException, OSError):
        for kind, start in _messages(content.file.path, _stream_start(content.head)):
            if kind == "dictionary":
                return []
            if start - edges[-1] >= range_bytes and kind == "record batch":
                edges.append(start)
    return [content.subrange(*ends) for ends in itertools.pairwise([*edges, content.file.size])]


def read(content: FileContent, options: ReadOptions) -> Iterator[RowBatch]:
    stream, done = as_file(_range_bytes(content)), 0
    try:
        stream.read(_stream_start(content.head))
        header = pa.ipc.read_message(stream).serialize()
        schema = pa.ipc.open_stream(header).schema
        select, fields = None, None
        with contextlib.suppress(ShardmillError):  # a file with no rows needs no text field
            select = selector_for(schema, options, content.file.path)
            fields = [schema.names.index(name) for name in _used_names(schema, select)]
        chunks = itertools.chain([header.to_pybytes()], iter(stream.read1, b""))
        # Unused columns, such as images, are not decompressed.
        reading = pa.ipc.IpcReadOptions(
            use_threads=False, included_fields=sorted(set(fields or ()))
        )
        for batch in pa.ipc.open_stream(as_file(chunks), options=reading):
            _validate(batch)
            select = select or selector_for(schema, options, content.file.path)
            yield from to_rows(batch, select, done, content.position())
            done += len(batch)
    # Python may close this generator at shutdown, when only built-in names still exist.
    except Exception as error:
        raise as_damage(error, "the Arrow data is truncated or damaged from here on") from None


def _validate(batch: pa.RecordBatch) -> None:
    """Check a batch. Arrow has no checksums, and a damaged offset would crash the process."""
    batch.validate()
    for column in batch.columns:
        try:
            column.validate(full=True)
        except pa.ArrowInvalid as error:
            if "UTF8" not in str(error):  # Arrow checks that last. We report it for each row
                raise


def _range_bytes(content: FileContent) -> Iterator[bytes]:
    """Yield the file's schema and then the range's batches, which together are a valid stream."""
    start, stop = content.range.start, content.range.stop
    if start:
        with contextlib.closing(FileContent(content.subrange(0, HEAD_BYTES))) as beginning:
            stream = beginning.decompress().as_file()
            stream.read(_stream_start(beginning.head))
            yield pa.ipc.read_message(stream).serialize().to_pybytes()
    yield from content.chunks if stop is None else clip(content.chunks, 0, stop - start)


def _stream_start(head: bytes) -> int:
    """Return where the stream begins. The file format puts a magic number before it."""
    if not head.startswith(_FILE_MAGIC):
        return 0
    return max(head.find(b"\xff\xff\xff\xff"), len(_FILE_MAGIC))


def _messages(path: str, start: int) -> Iterator[tuple[str, int]]:
    """Yield the kind and offset of each message. This reads only their headers."""
    while True:
        # Map the file anew now and then, to release the pages around the headers that were read.
        with pa.memory_map(os.fsencode(path)) as source:
            source.seek(start)
            for _ in range(_MESSAGES_PER_MAP):
                try:
                    kind = pa.ipc.read_message(source).type
                except EOFError:
                    return
                yield kind, start
                start = source.tell()


def selector_for(schema: pa.Schema, options: ReadOptions, path: str) -> Selector:
    """Build the selector from an example record that has the schema's types."""
    example = {field.name: _example(field.type) for field in schema}
    return replace(choose_selector([example], options, path), example=example)


def to_rows(
    batch: pa.RecordBatch, select: Selector, first: int, position: int
) -> Iterator[RowBatch]:
    """Convert a batch to rows numbered from `first`, in slices, as it may hold gigabytes."""
    slices = _selected(batch, select)
    if select.column is not None:
        column = batch.column(batch.schema.names.index(select.column))
        if column.type in _OFFSET_TYPES and len(column):
            slices = _texts(column)
    for values, utf8 in slices:
        end = first + len(values)
        numbers = np.arange(first, end, dtype=np.int64)
        yield RowBatch(
            values,
            numbers,
            end,
            position,
            utf8=utf8,
            text_field=select.text_field,
            example=select.example,
        )
        first = end


def as_damage(error: Exception, problem: str) -> DamagedFileError:
    """Convert an error that bad data caused. Raise any other, so a failing disk skips no rows."""
    is_from_data = isinstance(error, pa.ArrowException | OSError | UnicodeDecodeError | EOFError)
    if not is_from_data or isinstance(error, MemoryError) or getattr(error, "errno", None):
        raise error
    if "not enough memory" in str(error) or "bad_alloc" in str(error):
        raise MemoryError from None
    line = str(error).strip().partition("\n")[0].rstrip(". ")[:120]
    return DamagedFileError(f"{problem} ({line if line.isprintable() else ascii(line)})")


def _texts(column: pa.Array) -> Iterator[tuple[list[Any], Any]]:
    """Yield a string column's values in slices, each with its UTF-8 and offsets."""
    _, offset_buffer, data = column.buffers()
    count = column.offset + len(column) + 1
    offsets = np.frombuffer(offset_buffer, _OFFSET_TYPES[column.type], count).astype(np.int64)
    offsets = offsets[column.offset :]
    start = 0
    while start < len(column):
        stop = int(np.searchsorted(offsets, offsets[start] + 2 * BATCH_BYTES, "right")) - 1
        stop = max(stop, start + 1)
        if offsets[stop] - offsets[start] > MAX_ROW_BYTES:
            yield [TOO_LARGE], None
        else:
            utf8 = memoryview(data or b"").cast("B")[offsets[start] : offsets[stop]]
            values = _to_python(column.slice(start, stop - start))
            yield values, (utf8, offsets[start : stop + 1] - offsets[start])
        start = stop


def _selected(batch: pa.RecordBatch, select: Selector) -> Iterator[tuple[list[Any], None]]:
    """Yield what `select` takes of each row, in slices of about a megabyte."""
    names = _used_names(batch.schema, select)
    columns = [batch.column(batch.schema.names.index(name)) for name in names]
    row_bytes = sum(map(_expanded_bytes, columns)) // max(len(batch), 1)
    slice_rows = min(max(BATCH_BYTES // max(row_bytes, 1), 1), 8192)
    # A value that is stored once for many rows is copied for each. The mean row size hides that if
    # only some rows share a large value, so also limit the sum of such copies.
    ends = np.cumsum(sum(map(_shared_bytes, columns), np.zeros(len(batch), np.int64)))
    room = sum(column.nbytes for column in columns) + 16 * BATCH_BYTES
    start = 0
    while start < len(batch):
        fitting = int(ends.searchsorted(ends[start] + room, "right"))
        count = min(slice_rows - start % slice_rows, fitting - start)
        if row_bytes > MAX_ROW_BYTES:
            yield [TOO_LARGE], None
        else:
            cells = [_to_python(column.slice(start, count)) for column in columns]
            rows = zip(*cells, strict=True) if cells else [()] * count
            yield [select(record_of(names, row)) for row in rows], None
        start += count


def _used_names(schema: pa.Schema, select: Selector) -> list[str]:
    if select.paths is None:
        return schema.names
    return [name for name in schema.names if any(name == path[0] for path in select.paths)]


def _shared_bytes(column: pa.Array) -> np.ndarray | int:
    """Return each row's size if the column's rows can share one stored string, and else 0."""
    if column.type in (pa.string_view(), pa.binary_view()) and len(column):
        views = np.frombuffer(column.buffers()[1], np.uint32, 4 * (column.offset + len(column)))
        return views[4 * column.offset :: 4]  # a view begins with its length
    if pa.types.is_dictionary(column.type) and column.type.value_type in _OFFSET_TYPES:
        import pyarrow.compute as pc

        return pc.binary_length(column.dictionary).take(column.indices).fill_null(0).to_numpy()
    return 0


def _expanded_bytes(column: pa.Array) -> int:
    """Estimate a column's size once each row has its own copy of its value."""
    if pa.types.is_dictionary(column.type):
        return column.dictionary.nbytes * len(column) // max(len(column.dictionary), 1)
    return column.nbytes


def _to_python(column: pa.Array) -> list[Any]:
    try:
        return column.to_pylist(maps_as_pydicts="lossy" if column.type.num_fields else None)
    # pyarrow does not check the UTF-8 of Parquet's strings, and its dates go beyond Python's.
    except (UnicodeDecodeError, OverflowError):
        return [_one_value(scalar) for scalar in column]


def _one_value(scalar: pa.Scalar) -> Any:
    try:
        return scalar.as_py(maps_as_pydicts="lossy")
    except OverflowError:
        return Skip("malformed", "a date lies outside the years 1 to 9999")
    except UnicodeDecodeError as error:
        value = decode(error.object)
        if isinstance(value, Skip) or not scalar.type.num_fields:
            return value
        return Skip(INVALID_TEXT, f"{INVALID_TEXT} (a surrogate in a nested field)")


def _example(kind: pa.DataType) -> Any:
    """Make up a value of a column's type, so that the text field is chosen as it is for JSON."""
    if pa.types.is_dictionary(kind):
        return _example(kind.value_type)
    if isinstance(kind, pa.BaseExtensionType):
        return _example(kind.storage_type)
    if pa.types.is_struct(kind):
        return {field.name: _example(field.type) for field in kind}
    if pa.types.is_null(kind):
        return None
    if kind.num_fields:
        return []
    return "" if kind in _TEXT_TYPES else 0
