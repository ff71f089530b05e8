"""JSON Lines, and JSON that is an array or has objects spread over several lines.

One object may also be a whole table, as pandas' `to_json` writes it.

A range of JSON Lines holds the lines that begin after its start, up to and at its stop.
"""

import functools
import itertools
import json
import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import orjson

from shardmill.readers.content import FileContent, FileRange, clip, suffix_of
from shardmill.readers.fields.selector import Selector, choose_selector, wanted_names
from shardmill.readers.formats.json_shortening import abridged
from shardmill.readers.options import ReadOptions
from shardmill.readers.rows import (
    BATCH_BYTES,
    DamagedFileError,
    ParsedRow,
    RowBatch,
    in_batches,
    peek,
)
from shardmill.readers.values import BLANK, TOO_LARGE, Skip, Unsanitized, decode, gather
from shardmill.storage.files import InputFile
from shardmill.storage.inputs import read_bytes

_MAX_NESTING = 1024  # orjson's own limit
_TOO_DEEP = Skip("too deep", f"JSON may be nested at most {_MAX_NESTING:,} levels deep")
_SAMPLE_ROWS = 1000
_SAMPLE_BYTES = 1 << 18
_LINE_BYTES = 4 * BATCH_BYTES  # a longer line is gathered in parts
_NOT_GAP = re.compile(rb"[^\s,]")
_STRING_BODY = re.compile(rb'[^"\\]*+(?:\\.[^"\\]*+)*+', re.S)
_STRUCTURE = re.compile(rb'["\[\]{}]')
_END_OF_WORD = re.compile(rb"[,\]\n]")
_OPENS_TABLE = re.compile(
    rb'\s*\{\s*("\d+"\s*:\s*\{|"[^"]*"\s*:\s*\{\s*"\d+"\s*:|"columns"\s*:\s*\[)'
)

Parser = Callable[[bytes | None], Any]


def split(content: FileContent, options: ReadOptions, range_bytes: int) -> list[FileRange]:
    is_one_line = b"\n" not in content.head
    if content.format != "jsonl" or (is_one_line and _may_be_table(content)):
        return []
    return content.split_evenly(range_bytes)


def read(content: FileContent, options: ReadOptions, all_fields: bool) -> Iterator[RowBatch]:
    wanted = None if all_fields else options
    may_be_table = content.range.format is None and _may_be_table(content)
    parse = _parser(None if may_be_table else wanted)
    if content.format == "json":
        rows, unit = _elements(content, parse), "row"
    else:
        rows, unit = _lines(content, content.range.start, content.range.stop, parse), "line"
    if may_be_table and not re.search(
        r"(^|[.{\[])\d", options.text_field or options.template or ""
    ):
        first, rest = peek(rows, lambda row: row[1] is not BLANK, 2)
        values = [value for _, value, _ in first if value is not BLANK]
        if len(values) == 1 and (table := _table_rows(values[0])):
            rows, unit = itertools.chain(table, rest), "row"
        else:
            rows = itertools.chain(iter(first), rest)
    if content.range.format is None:
        select, rows = _choose_by_first(rows, wanted, content.file.path)
    else:
        select = _selector_of(content.file, wanted)
    return in_batches(rows, content.position, unit, select)


def rows_before(file_range: FileRange) -> int:
    """Counting line feeds is much quicker than reading the rows."""
    before = clip(read_bytes(file_range.file), 0, file_range.start)
    return 1 + sum(chunk.count(b"\n") for chunk in before)


def _may_be_table(content: FileContent) -> bool:
    return suffix_of(content.file.path) == ".json" and bool(_OPENS_TABLE.match(content.head))


def _table_rows(value: Any) -> list[ParsedRow]:
    """The rows of pandas' orients `columns`, `index` and `split`. None of any other value."""
    table, mark = (value.value, Unsanitized) if isinstance(value, Unsanitized) else (value, dict)
    if not isinstance(table, dict):
        return []
    parts, records = list(table.values()), []
    if set(table) - {"index"} == {"columns", "data"}:
        with suppress(TypeError, ValueError):
            names = list(map(str, table["columns"]))
            records = [dict(zip(names, row, strict=True)) for row in table["data"]]
    elif all(isinstance(part, dict) for part in parts):
        if all(part.keys() == parts[0].keys() and all(map(str.isdigit, part)) for part in parts):
            records = [{name: table[name][row] for name in table} for row in parts[0]]
        elif all(map(str.isdigit, table)):
            records = parts
    return [(number, mark(record), len(str(record))) for number, record in enumerate(records)]


def _parser(options: ReadOptions | None) -> Parser:
    """How to parse a record that may be huge. Which fields a filter or chat uses is not known."""
    if options is None or options.with_records or options.chat:
        return _parse
    names = [name.lower().replace("[", ".") for name in wanted_names(options)]
    wanted = {*names, *",".join(names).split(",")}
    return lambda data: _parse(abridged(data, wanted) if data else None)


def _parse(data: bytes | None) -> Any:
    """A row's value. None stands for a row that `gather` found too large."""
    if data is None:
        return TOO_LARGE
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError as error:
        if "depth" in error.msg or "recursion" in error.msg:
            return _TOO_DEEP
    # Python's own writer makes what orjson refuses: lone surrogates and NaN.
    text = decode(data)
    if isinstance(text, Skip):
        return text
    text = text.value if isinstance(text, Unsanitized) else text
    text = text.lstrip("\ufeff")  # left by joining files that each had a BOM
    if not text.strip().strip("\x1a"):
        return BLANK
    try:
        return Unsanitized(json.loads(text.rstrip("\r\n")))
    except json.JSONDecodeError as error:
        reason = error.msg.removesuffix(" at")
        return Skip("malformed", f"malformed JSON ({reason} at character {error.pos + 1:,})")
    except RecursionError:
        return _TOO_DEEP
    except ValueError:
        return Skip("malformed", "malformed JSON (a number with thousands of digits)")


def _choose_by_first(
    rows: Iterator[ParsedRow], options: ReadOptions | None, path: str
) -> tuple[Selector, Iterator[ParsedRow]]:
    """Choose the text by the first records, and give back all the rows."""
    sample, rest = peek(rows, lambda row: row[2], _SAMPLE_BYTES, _SAMPLE_ROWS)
    select = choose_selector((value for _, value, _ in sample), options, path)
    return select, itertools.chain(iter(sample), rest)  # `iter` lets go of the list at its end


@functools.lru_cache(maxsize=64)
def _selector_of(file: InputFile, options: ReadOptions | None) -> Selector:
    """All ranges of a file go by its first lines, so that they all choose the same field."""
    with FileContent(FileRange(0, file, file.size, stop=_SAMPLE_BYTES)) as content:
        content.decompress().decode()  # only UTF-8 is split
        rows = _lines(content, 0, None, _parser(options))
        return _choose_by_first(rows, options, file.path)[0]


def _lines(
    content: FileContent, start: int, stop: int | None, parse_long: Parser
) -> Iterator[ParsedRow]:
    stream = content.as_file()
    # Where the last line may begin. The first line is the first range's, even behind a BOM.
    last = math.inf if stop is None else max(stop - content.offset, 0)

    def rest_of_line(part: bytes) -> Iterator[bytes]:
        yield part
        while not part.endswith(b"\n") and (part := stream.readline(BATCH_BYTES)):
            yield part.removesuffix(b"\n")

    def pass_over(parts: Iterator[bytes]) -> int:
        while stream.tell() <= last and next(parts, None) is not None:
            pass
        return stream.tell()

    at = pass_over(rest_of_line(b"")) if start else 0
    for number in itertools.count():
        if at > last or not (line := stream.readline(_LINE_BYTES)):
            return
        if len(line) < _LINE_BYTES or line.endswith(b"\n"):
            yield number, _parse(line), len(line)
            at += len(line)
        else:
            parts = rest_of_line(line)
            yield number, parse_long(gather(parts)), len(line)
            at = pass_over(parts)


def _elements(content: FileContent, parse: Parser) -> Iterator[ParsedRow]:
    scanner = _Scanner(content.chunks)
    number, in_array = 0, False
    while first := scanner.next_byte():
        if first == (b"]" if in_array else b"["):
            scanner.at += 1
            in_array = not in_array
            continue
        line, parts = scanner.line(), scanner.value_parts()
        value, size = _element(scanner, parts, parse)
        if isinstance(value, Skip) and value.problem:
            value = Skip(value.reason, f"{value.problem}, in the value that begins on line {line}")
        yield number, value, size
        for _ in parts:  # what is left of a value past a limit
            pass
        number += 1
    if in_array:
        raise DamagedFileError(
            f"the file is truncated: it ends on line {scanner.line()} with no ']'"
        )


def _element(scanner: "_Scanner", parts: Iterator[bytes], parse: Parser) -> tuple[Any, int]:
    data = gather(itertools.takewhile(lambda _: not scanner.is_too_deep, parts))
    if scanner.is_too_deep or data is None:
        return _TOO_DEEP if scanner.is_too_deep else TOO_LARGE, BATCH_BYTES
    if scanner.depth or scanner.in_string:
        raise DamagedFileError("the file ends inside this value: it is truncated, or lacks a quote")
    return parse(data), len(data)


class _Scanner:
    """Finds where values end, by their brackets and quotes alone.

    Each value then goes to the same parser as a line does, so the two agree on everything, and a
    bad one does not spoil the others. A streaming parser such as ijson stops for good at one.
    """

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._data, self.at = chunks, b"", 0
        self._lines, self._counted = 1, 0
        self.depth, self.in_string, self.is_too_deep = 0, False, False

    def line(self) -> int:
        self._lines += self._data.count(b"\n", self._counted, self.at)
        self._counted = self.at
        return self._lines

    def next_byte(self) -> bytes:
        """Move to the next value or bracket, and show its first byte."""
        while not self._move_to(_NOT_GAP) and self._refill():
            pass
        return self._data[self.at : self.at + 1]

    def value_parts(self) -> Iterator[bytes]:
        """Move past one value, and give what each chunk holds of it."""
        start, is_word = self.at, self._data[self.at] not in b'"[{'
        self.at, self.is_too_deep = self.at + is_word, False
        while True:
            has_ended = self._move_to(_END_OF_WORD) if is_word else self._advance()
            yield self._data[start : self.at]
            if has_ended or not self._refill():
                return
            start = 0

    def _advance(self) -> bool:
        """Move through the data at hand. Returns whether the value has ended."""
        data = self._data
        while True:
            if self.in_string:
                self.at = _STRING_BODY.match(data, self.at).end()  # type: ignore[union-attr]
                if data[self.at : self.at + 1] != b'"':
                    return False
                self.at, self.in_string = self.at + 1, False
            elif match := _STRUCTURE.search(data, self.at):
                self.at, self.in_string = match.end(), match[0] == b'"'
                self.depth += (match[0] in b"[{") - (match[0] in b"]}")
                self.is_too_deep |= self.depth > _MAX_NESTING
            else:
                self.at = len(data)
                return False
            if not self.depth and not self.in_string:
                return True

    def _move_to(self, pattern: re.Pattern[bytes]) -> bool:
        match = pattern.search(self._data, self.at)
        self.at = match.start() if match else len(self._data)
        return match is not None

    def _refill(self) -> bool:
        if chunk := next(filter(None, self._chunks), b""):
            self.line()
            self._data, self.at, self._counted = self._data[self.at :] + chunk, 0, 0
        return bool(chunk)
