"""From Arrow's record batches to rows: what the Parquet and Arrow readers share."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.readers.fields import Selector, TextField, choose_selector
from shardmill.readers.options import ReadOptions
from shardmill.readers.rows import (
    BATCH_BYTES,
    MAX_ROW_BYTES,
    TOO_LARGE,
    Rows,
    Skip,
    Unclean,
    decode,
)

_OFFSET_TYPES = {pa.string(): np.int32, pa.large_string(): np.int64}
_STRINGS = (pa.string(), pa.large_string(), pa.string_view())
_BINARIES = (pa.binary(), pa.large_binary(), pa.binary_view())


def selector_for(schema: pa.Schema, options: ReadOptions | None, place: str) -> Selector:
    return choose_selector([{field.name: _example(field.type) for field in schema}], options, place)


def to_rows(batch: pa.RecordBatch, select: Selector, first: int, position: int) -> Iterator[Rows]:
    """Convert a slice at a time, since one batch may hold gigabytes."""
    column = None
    if isinstance(select, TextField) and len(select.path) == 1:
        column = batch.column(batch.schema.names.index(select.path[0]))
    if column is not None and column.type in _OFFSET_TYPES and len(column):
        slices = _texts(column)
    else:
        slices = _selected(batch, select)
    for values, utf8 in slices:
        end = first + len(values)
        yield Rows(values, np.arange(first, end, dtype=np.int64), end, position, utf8=utf8)
        first = end


def lost_rows(skip: Skip, first: int, position: int) -> Rows:
    return Rows([skip], np.array([first], np.int64), first + skip.rows, position)


def first_line(error: Exception) -> str:
    line = str(error).strip().partition("\n")[0].rstrip(". ")
    return line[:120] if line.isprintable() else ascii(line[:120])


def raise_if_not_damage(error: Exception) -> None:
    """A failing disk or a lack of memory is no reason to skip rows."""
    is_of_data = isinstance(error, pa.ArrowException | OSError | UnicodeDecodeError | EOFError)
    if not is_of_data or isinstance(error, MemoryError) or getattr(error, "errno", None):
        raise error


def _texts(column: pa.Array) -> Iterator[tuple[list[Any], Any]]:
    _, offset_buffer, data = column.buffers()
    offsets = np.frombuffer(
        offset_buffer, _OFFSET_TYPES[column.type], len(column) + 1 + column.offset
    )
    offsets = offsets[column.offset :].astype(np.int64)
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
    names = batch.schema.names
    if select.paths is not None:
        names = [name for name in names if any(name == path[0] for path in select.paths)]
    columns = [batch.column(batch.schema.names.index(name)) for name in names]
    row_bytes = sum(map(_expanded_bytes, columns)) // max(len(batch), 1)
    step = min(max(BATCH_BYTES // max(row_bytes, 1), 1), 8192)
    for start in range(0, len(batch), step):
        if row_bytes > MAX_ROW_BYTES:
            yield [TOO_LARGE], None
            continue
        cells = [_to_python(column.slice(start, step)) for column in columns]
        rows = zip(*cells, strict=True) if cells else [()] * min(step, len(batch) - start)
        yield [select(_record(names, row)) for row in rows], None


def _expanded_bytes(column: pa.Array) -> int:
    if pa.types.is_dictionary(column.type):
        return column.dictionary.nbytes * len(column) // max(len(column.dictionary), 1)
    return column.nbytes


def _record(names: list[str], row: tuple[Any, ...]) -> Any:
    record, clean = dict(zip(names, row, strict=True)), True
    for name, value in record.items():
        if type(value) is Skip:
            return value
        if type(value) is Unclean:
            record[name], clean = value.value, False
    return record if clean else Unclean(record)


def _to_python(column: pa.Array) -> list[Any]:
    try:
        return column.to_pylist(maps_as_pydicts="lossy" if column.type.num_fields else None)
    except UnicodeDecodeError:  # Parquet readers take a writer's word that strings are UTF-8
        return [_one_value(scalar) for scalar in column]


def _one_value(scalar: pa.Scalar) -> Any:
    try:
        return scalar.as_py(maps_as_pydicts="lossy")
    except UnicodeDecodeError as error:
        value = decode(error.object)
        if isinstance(value, Skip) or not scalar.type.num_fields:
            return value
        return Skip("invalid UTF-8", "invalid UTF-8 (a surrogate in a nested field)")


def _example(kind: pa.DataType) -> Any:
    """A value of a column's type, by which the text field is chosen as it is for JSON."""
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
    return "" if kind in _STRINGS or kind in _BINARIES else 0
