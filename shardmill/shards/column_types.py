"""Gives each column a type that holds all its values, however late an odd one comes.

Whole numbers and fractions give fractions. Lists have one type of item, and dicts that all have the
same keys are a struct. Any other mixture gives text. Rows are typed batch by batch, so a field's
metadata carries what its type does not say:

- A *wide* field has whole numbers that a float would round, so it cannot join fractions.
- A *pending* field has cells that so far all spell one type, such as a CSV file's numbers. They
  stay text until the last row has come, so that 1.10 is still whole if a later cell says "beta".
"""

import datetime
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa

from shardmill.readers.fields.kept import EXACT_IN_A_FLOAT, Cell, as_text, cell_value

_WIDE, _PENDING = b"shardmill.wide", b"shardmill.pending"
_CELL_TYPES = (pa.null(), pa.bool_(), pa.int64(), pa.float64())
_TYPES = {bool: pa.bool_(), str: pa.string(), bytes: pa.binary(), datetime.date: pa.date32()}
_MOST_LEVELS, _MOST_KEYS = 8, 256  # a deeper or larger value becomes JSON text


def table_of(names: Sequence[str], rows: Sequence[Sequence[Any]]) -> pa.Table:
    """Make a table of rows of `plain` values."""
    fields, columns = [], []
    for number, name in enumerate(names):
        values = [row[number] for row in rows]
        if Cell in map(type, values):
            meant = [cell_value(value) if type(value) is Cell else value for value in values]
            field = _pending(_field_of(name, meant) or _text(name))
        else:
            field = _field_of(name, values) or _text(name)
        fields.append(field)
        columns.append(_array(values, field.type))
    return pa.table(columns, schema=pa.schema(fields))


def common_schema(schemas: Iterable[pa.Schema]) -> pa.Schema:
    """Return a schema that has every column of these, with a type that holds all its values."""
    fields: dict[str, pa.Field] = {}
    for field in itertools.chain(*schemas):
        known = fields.get(field.name, field)
        both = _common(_meant(known), _meant(field)) or _text(field.name)
        is_pending = _has(known, _PENDING) or _has(field, _PENDING)
        fields[field.name] = _pending(both) if is_pending else both
    return pa.schema(fields.values())


def settled(schema: pa.Schema) -> pa.Schema:
    """Give each pending field its type. Cells that all spell null, such as NA, stay text."""
    return pa.schema(
        _text(field.name) if _meant(field).type == pa.null() != field.type else _meant(field)
        for field in schema
    )


def conformed(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Return a table with a schema from `common_schema`. A column that it lacks is null."""
    columns = [
        _converted(table[field.name], field.type)
        if field.name in table.column_names
        else pa.nulls(len(table), field.type)
        for field in schema
    ]
    return pa.table(columns, schema=schema)


def _converted(column: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray | pa.Array:
    if column.type == kind:
        return column
    if _is_number(column.type) and _is_number(kind):
        return column.cast(kind, safe=False)
    values = column.to_pylist()
    if column.type == pa.string():  # it was pending
        values = [cell_value(cell or "") for cell in values]
    return _array(values, kind)


def _array(values: list[Any], kind: pa.DataType) -> pa.Array:
    return pa.array(list(map(as_text, values)) if kind == pa.string() else values, kind)


def _field_of(name: str, values: Iterable[Any], level: int = 0) -> pa.Field | None:
    """Return a field that holds these values as they are, or None if only text does."""
    values = [value for value in values if value is not None]
    kinds = set(map(type, values))
    if not kinds:
        return pa.field(name, pa.null())
    if kinds <= {int, float}:
        largest = max((abs(value) for value in values if type(value) is int), default=0)
        if largest <= EXACT_IN_A_FLOAT:
            return pa.field(name, pa.float64() if float in kinds else pa.int64())
        fits = float not in kinds and largest < 2**63
        return pa.field(name, pa.int64(), metadata={_WIDE: ""}) if fits else None
    if len(kinds) > 1 or level > _MOST_LEVELS:
        return None
    if kinds == {list}:
        return _list(name, _field_of("element", itertools.chain(*values), level + 1))
    if kinds == {dict}:
        keys = values[0].keys()
        if not 0 < len(keys) <= _MOST_KEYS or any(value.keys() != keys for value in values):
            return None
        parts = {key: [value[key] for value in values] for key in keys}
        return _struct(name, [_field_of(key, parts[key], level + 1) for key in keys])
    if kinds == {datetime.datetime}:
        zones = {"UTC" if value.tzinfo else None for value in values}
        return pa.field(name, pa.timestamp("us", *zones)) if len(zones) == 1 else None
    return pa.field(name, _TYPES.get(kinds.pop(), pa.string()))


def _common(first: pa.Field, second: pa.Field) -> pa.Field | None:
    """Return a field that holds the values of both, or None if only text does."""
    name, kinds = first.name, (first.type, second.type)
    if pa.null() in kinds:
        return second if first.type == pa.null() else first
    if all(map(pa.types.is_list, kinds)):
        return _list(name, _common(first.type.value_field, second.type.value_field))
    if all(map(pa.types.is_struct, kinds)):
        if set(first.type.names) != set(second.type.names):
            return None
        return _struct(name, [_common(part, second.type.field(part.name)) for part in first.type])
    wide = next((field for field in (first, second) if _has(field, _WIDE)), None)
    if first.type == second.type:
        return wide or first
    if all(map(pa.types.is_signed_integer, kinds)):
        return wide or pa.field(name, pa.int64())
    return pa.field(name, pa.float64()) if all(map(_is_number, kinds)) and not wide else None


def _pending(field: pa.Field) -> pa.Field:
    """Return the field of cells that spell the values of `field`."""
    if field.type not in _CELL_TYPES:
        return _text(field.name)
    return _text(field.name).with_metadata({**(field.metadata or {}), _PENDING: str(field.type)})


def _meant(field: pa.Field) -> pa.Field:
    """Undo `_pending`."""
    if not _has(field, _PENDING):
        return field
    metadata = dict(field.metadata)
    kind = pa.type_for_alias(metadata.pop(_PENDING).decode())
    return pa.field(field.name, kind, metadata=metadata or None)


def _text(name: str) -> pa.Field:
    return pa.field(name, pa.string())


def _list(name: str, item: pa.Field | None) -> pa.Field | None:
    return pa.field(name, pa.list_(item)) if item else None


def _struct(name: str, parts: list[pa.Field | None]) -> pa.Field | None:
    return pa.field(name, pa.struct(parts)) if all(parts) else None


def _has(field: pa.Field, mark: bytes) -> bool:
    return mark in (field.metadata or ())


def _is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind)
