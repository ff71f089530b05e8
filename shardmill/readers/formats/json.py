"""Reads JSON Lines, JSON arrays, and tables that pandas' `to_json` wrote as one object.

Only JSON Lines can be cut into ranges. A line belongs to the range with start < offset <= stop,
where the offset is that of its first byte. The file's first line belongs to the first range.
"""

import functools
import itertools
import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from typing import Any

import orjson

from shardmill.readers.content import FileContent, FileRange, clip, suffix_of
from shardmill.readers.fields.selector import Selector, choose_selector, wanted_names
from shardmill.readers.formats.json_array import TOO_DEEP, read_elements
from shardmill.readers.formats.json_shortening import shortened
from shardmill.readers.options import ReadOptions
from shardmill.readers.rows import BATCH_BYTES, ParsedRow, RowBatch, in_batches, peek
from shardmill.readers.values import BLANK, TOO_LARGE, Skip, Unsanitized, decode, gather
from shardmill.storage.files import InputFile
from shardmill.storage.inputs import read_bytes

_SAMPLE_ROWS = 1000
_SAMPLE_BYTES = 1 << 18
_LINE_BYTES = 4 * BATCH_BYTES  # a longer line is gathered in parts
_NUMBERED_FIELD = re.compile(r"(^|[.{\[])\d")  # as in data.0 or {data[0]}
_OPENS_TABLE = re.compile(
    rb'\s*\{\s*("\d+"\s*:\s*\{|"[^"]*"\s*:\s*\{\s*"\d+"\s*:|"columns"\s*:\s*\[)'
)

Parser = Callable[[bytes | None], Any]


def split(content: FileContent, options: ReadOptions, range_bytes: int) -> list[FileRange]:
    is_one_line = b"\n" not in content.head
    if content.format != "jsonl" or (is_one_line and _may_be_table(content)):
        return []
    return content.split_evenly(range_bytes)


def read(content: FileContent, options: ReadOptions) -> Iterator[RowBatch]:
    may_be_table = content.range.format is None and _may_be_table(content)
    parse = _whole_parser(options) if may_be_table else _parser(options)
    if content.format == "json":
        rows, unit = read_elements(content.chunks, parse), "row"
    else:
        start, stop = content.range.start, content.range.stop
        rows, unit = _lines(content, start, stop, options, parse), "line"
    # A user who names a field by number means the object as it is, and not the table's rows.
    if may_be_table and not _NUMBERED_FIELD.search(options.text_field or options.template or ""):
        first, rest = peek(rows, lambda row: row[1] is not BLANK, 2)  # up to two values
        values = [value for _, value, _ in first if value is not BLANK]
        if len(values) == 1 and (table := _table_rows(values[0])):
            rows, unit = itertools.chain(table, rest), "row"
        else:
            rows = itertools.chain(iter(first), rest)
    if content.range.format is None:  # the range is the whole file
        select, rows = _choose_by_first(rows, options, content.file.path)
    else:
        select = _selector_of(content.file, options)
    return in_batches(rows, content.position, unit, select)


def rows_before(file_range: FileRange) -> int:
    """Count the lines before a range, which is much quicker than parsing them."""
    before = clip(read_bytes(file_range.file), 0, file_range.start)
    return 1 + sum(chunk.count(b"\n") for chunk in before)


def _may_be_table(content: FileContent) -> bool:
    return suffix_of(content.file.path) == ".json" and bool(_OPENS_TABLE.match(content.head))


def _table_rows(value: Any) -> list[ParsedRow]:
    """Return the rows of a table in pandas' orient `columns`, `index` or `split`, or else []."""
    is_unsanitized = isinstance(value, Unsanitized)
    table = value.value if is_unsanitized else value
    if not isinstance(table, dict):
        return []
    parts, records = list(table.values()), []
    if set(table) - {"index"} == {"columns", "data"}:  # split
        with suppress(TypeError, ValueError):
            names = list(map(str, table["columns"]))
            records = [dict(zip(names, row, strict=True)) for row in table["data"]]
    elif all(isinstance(part, dict) for part in parts):
        if all(part.keys() == parts[0].keys() and all(map(str.isdigit, part)) for part in parts):
            records = [{name: table[name][row] for name in table} for row in parts[0]]  # columns
        elif all(map(str.isdigit, table)):  # index
            records = parts
    return [
        (number, Unsanitized(record) if is_unsanitized else record, len(str(record)))
        for number, record in enumerate(records)
    ]


def _parser(options: ReadOptions) -> Parser:
    """Return a parser for records that may be huge, which skips their large unused fields.

    A filter or a conversation may use any field, so for those the whole record is parsed.
    """
    if options.all_fields or options.with_records or options.chat:
        return _whole_parser(options)
    names = [name.lower().replace("[", ".") for name in wanted_names(options)]
    wanted = {*names, *",".join(names).split(",")}
    return lambda data: _parse(shortened(data, wanted) if data else None)


def _whole_parser(options: ReadOptions) -> Parser:
    return _parse_exactly if options.exact_numbers else _parse


def _parse_exactly(data: bytes | None) -> Any:
    """Parse a row again if it has a huge number, since orjson rounds whole ones beyond 64 bits."""
    value = _parse(data)
    unseen = [value]
    while unseen:
        item = unseen.pop()
        if type(item) is dict:
            unseen += item.values()
        elif type(item) is list:
            unseen += item
        elif type(item) is float and abs(item) >= 2**63 and data:
            return _parse_leniently(data)
    return value


def _parse(data: bytes | None) -> Any:
    """Parse one row to its value or a Skip. `data` is None if `gather` found the row too large."""
    if data is None:
        return TOO_LARGE
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError as error:
        if "depth" in error.msg or "recursion" in error.msg:
            return TOO_DEEP
    return _parse_leniently(data)


def _parse_leniently(data: bytes) -> Any:
    """Use Python's parser. `json.dumps` writes lone surrogates and NaN, which orjson refuses."""
    text = decode(data)
    if isinstance(text, Skip):
        return text
    text = text.value if isinstance(text, Unsanitized) else text
    text = text.lstrip("\ufeff")  # left by joining files that each had a BOM
    if not text.strip().strip("\x1a"):  # DOS ends a file with Ctrl-Z
        return BLANK
    try:
        return Unsanitized(json.loads(text.rstrip("\r\n")))
    except json.JSONDecodeError as error:
        reason = error.msg.removesuffix(" at")
        return Skip("malformed", f"malformed JSON ({reason} at character {error.pos + 1:,})")
    except RecursionError:
        return TOO_DEEP
    except ValueError:
        return Skip("malformed", "malformed JSON (a number with thousands of digits)")


def _choose_by_first(
    rows: Iterator[ParsedRow], options: ReadOptions, path: str
) -> tuple[Selector, Iterator[ParsedRow]]:
    """Build the selector from the first rows. Return it, and all the rows including those."""
    sample, rest = peek(rows, lambda row: row[2], _SAMPLE_BYTES, _SAMPLE_ROWS)
    select = choose_selector((value for _, value, _ in sample), options, path)
    return select, itertools.chain(iter(sample), rest)  # `iter` frees the list once it is read


@functools.lru_cache(maxsize=64)
def _selector_of(file: InputFile, options: ReadOptions) -> Selector:
    """Build the selector from a file's first lines, so that all its ranges use the same field."""
    with closing(FileContent(FileRange(0, file, file.size, stop=_SAMPLE_BYTES))) as content:
        content.decompress().decode()  # a file that was cut into ranges is always UTF-8
        rows = _lines(content, 0, None, options, _parser(options))
        return _choose_by_first(rows, options, file.path)[0]


def _lines(
    content: FileContent, start: int, stop: int | None, options: ReadOptions, parse_long: Parser
) -> Iterator[ParsedRow]:
    """Parse the lines of a range. A very long line goes to `parse_long`."""
    stream, parse = content.as_file(), _whole_parser(options)
    # The last offset at which a line may begin. It is at least 0, so that the first range has the
    # first line even if a BOM comes before that.
    last = math.inf if stop is None else max(stop - content.offset, 0)

    def rest_of_line(part: bytes) -> Iterator[bytes]:
        yield part
        while not part.endswith(b"\n") and (part := stream.readline(BATCH_BYTES)):
            yield part.removesuffix(b"\n")

    def skip(parts: Iterator[bytes]) -> int:
        """Skip the rest of a line, but not beyond the range. Return the new offset."""
        while stream.tell() <= last and next(parts, None) is not None:
            pass
        return stream.tell()

    at = skip(rest_of_line(b"")) if start else 0
    for number in itertools.count():
        if at > last or not (line := stream.readline(_LINE_BYTES)):
            return
        if len(line) < _LINE_BYTES or line.endswith(b"\n"):
            yield number, parse(line), len(line)
            at += len(line)
        else:
            parts = rest_of_line(line)
            yield number, parse_long(gather(parts)), len(line)
            at = skip(parts)
