"""JSON Lines, and JSON that is an array or has objects spread over several lines.

A range of JSON Lines holds the lines that begin after its start, up to and at its stop.
"""

import functools
import itertools
import json
import math
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

import orjson

from shardmill.io.files import InputFile
from shardmill.io.inputs import read_bytes
from shardmill.readers.content import FileContent, FileRange
from shardmill.readers.fields import Selector, choose_selector
from shardmill.readers.options import ReadOptions
from shardmill.readers.rows import (
    BATCH_BYTES,
    BLANK,
    MAX_NESTING,
    TOO_LARGE,
    DamagedFileError,
    ParsedRow,
    RowBatch,
    RowBuffer,
    Skip,
    Unsanitized,
    decode,
    in_batches,
    peek,
)

_TOO_DEEP = Skip("too deep", f"JSON may be nested at most {MAX_NESTING:,} levels deep")
_SAMPLE_ROWS = 1000
_SAMPLE_BYTES = 1 << 18
_LINE_BYTES = 4 * BATCH_BYTES  # a longer line is gathered in parts
_GAP = re.compile(rb"[\s,]*")
_STRING_BODY = re.compile(rb'[^"\\]*(?:\\.[^"\\]*)*', re.S)
_STRUCTURE = re.compile(rb'["\[\]{}]')
_END_OF_WORD = re.compile(rb"[,\]\n]")


def split(content: FileContent, options: ReadOptions, range_bytes: int) -> list[FileRange]:
    return content.split_evenly(range_bytes) if content.format == "jsonl" else []


def read(content: FileContent, options: ReadOptions, all_fields: bool) -> Iterator[RowBatch]:
    wanted = None if all_fields else options
    if content.format == "json":
        rows, unit = _elements(content), "row"
    else:
        rows, unit = _lines(content, content.range.start, content.range.stop), "line"
    if content.range.format is None:
        select, rows = _choose_by_first(rows, wanted, content.file.path)
    else:
        select = _selector_of(content.file, wanted)
    selected = ((number, select(value), size) for number, value, size in rows)
    return in_batches(selected, content.position, unit)


def rows_before(file_range: FileRange) -> int:
    """Counting line feeds is much quicker than reading the rows."""
    lines, left = 1, file_range.start
    for chunk in read_bytes(file_range.file):
        lines += chunk.count(b"\n", 0, left)
        left -= len(chunk)
        if left <= 0:
            break
    return lines


def _parse(data: bytes) -> Any:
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
        rows = _lines(content.decompress().decode("utf-8"), 0, None)  # only UTF-8 is split
        return _choose_by_first(rows, options, file.path)[0]


def _lines(content: FileContent, start: int, stop: int | None) -> Iterator[ParsedRow]:
    stream = content.as_file()
    left = math.inf if stop is None else stop - content.offset
    if start:
        left -= _pass_line(stream, left)
    elif stop is not None:
        left = max(left, 0)  # the first line is the first range's, even behind a BOM
    for number in itertools.count():
        if left < 0 or not (line := stream.readline(_LINE_BYTES)):
            return
        if len(line) == _LINE_BYTES and not line.endswith(b"\n"):
            buffer = _gather(stream, line)
            if buffer.too_large:
                yield number, TOO_LARGE, buffer.size
                left -= buffer.size + _pass_line(stream, left - buffer.size)
                continue
            line = buffer.take() + stream.read(1)
        size = len(line)
        left -= size
        value = _parse(line)
        del line
        yield number, value, size


def _gather(stream: BinaryIO, part: bytes) -> RowBuffer:
    """Read up to the end of a line, leaving its line feed unread."""
    buffer = RowBuffer()
    while part:
        buffer.add(part)
        if buffer.too_large:
            break
        ahead = stream.peek()  # type: ignore[attr-defined]
        end = ahead.find(b"\n")
        part = stream.read(len(ahead) if end < 0 else end)
    return buffer


def _pass_line(stream: BinaryIO, limit: float) -> int:
    """Pass over the rest of a line, or at least `limit` bytes of it. Returns the bytes passed."""
    passed = 0
    while passed <= limit and (part := stream.readline(BATCH_BYTES)):
        passed += len(part)
        if part.endswith(b"\n"):
            break
    return passed


def _elements(content: FileContent) -> Iterator[ParsedRow]:
    scanner = _Scanner(content.chunks)
    number, in_array = 0, False
    while first := scanner.next_byte():
        if first == (b"]" if in_array else b"["):
            scanner.at += 1
            in_array = not in_array
            continue
        line = scanner.line()
        data = scanner.take_value()
        value = data if isinstance(data, Skip) else _parse(data)
        if isinstance(value, Skip) and value.problem:
            value = Skip(value.reason, f"{value.problem}, in the value that begins on line {line}")
        yield number, value, BATCH_BYTES if isinstance(data, Skip) else len(data)
        del data, value
        scanner.finish_value()
        number += 1
    if in_array:
        raise DamagedFileError(
            f"the file is truncated: it ends on line {scanner.line()} with no ']'"
        )


class _Scanner:
    """Finds where values end, by their brackets and quotes alone.

    Each value then goes to the same parser as a line does, so the two agree on everything, and a
    bad one does not spoil the others. A streaming parser such as ijson stops for good at one.
    """

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._data, self.at = chunks, b"", 0
        self._lines, self._counted = 1, 0
        self._depth, self._in_string = 0, False

    def line(self) -> int:
        self._lines += self._data.count(b"\n", self._counted, self.at)
        self._counted = self.at
        return self._lines

    def next_byte(self) -> bytes:
        """Move to the next value or bracket, and show its first byte."""
        while True:
            self.at = _end_of(_GAP, self._data, self.at)
            if self.at < len(self._data) or not self._refill():
                return self._data[self.at : self.at + 1]

    def take_value(self) -> bytes | Skip:
        """Read one value. Past a limit it stops at once, and `finish_value` passes the rest."""
        is_word = self._data[self.at] not in b'"[{'
        row = None
        while True:
            start = self.at
            complete = self._pass_word(row is None) if is_word else self._advance(MAX_NESTING)
            if self._depth > MAX_NESTING:
                return _TOO_DEEP
            if complete and row is None:
                return self._data[start : self.at]
            row = row or RowBuffer()
            row.add(self._data[start : self.at])
            if row.too_large:
                return TOO_LARGE
            if complete or (not (more := self._refill()) and is_word):
                return row.take()
            if not more:
                raise DamagedFileError(
                    "the file ends inside this value: it is truncated, or lacks a quote"
                )

    def finish_value(self) -> None:
        while (self._depth or self._in_string) and not self._advance(None):
            if not self._refill():
                return

    def _advance(self, deepest: int | None) -> bool:
        """Move through the data at hand. Returns whether the value has ended."""
        data = self._data
        while deepest is None or self._depth <= deepest:
            if self._in_string:
                self.at = _end_of(_STRING_BODY, data, self.at)
                if data[self.at : self.at + 1] != b'"':
                    return False
                self.at, self._in_string = self.at + 1, False
            elif match := _STRUCTURE.search(data, self.at):
                self.at, self._in_string = match.end(), match[0] == b'"'
                self._depth += (match[0] in b"[{") - (match[0] in b"]}")
            else:
                self.at = len(data)
                return False
            if not self._depth and not self._in_string:
                return True
        return False

    def _pass_word(self, at_its_start: bool) -> bool:
        end = _END_OF_WORD.search(self._data, self.at + at_its_start)
        self.at = end.start() if end else len(self._data)
        return end is not None

    def _refill(self) -> bool:
        chunk = next(filter(None, self._chunks), None)
        if chunk is not None:
            self.line()
            self._data, self.at, self._counted = self._data[self.at :] + chunk, 0, 0
        return chunk is not None


def _end_of(pattern: re.Pattern[bytes], data: bytes, start: int) -> int:
    match = pattern.match(data, start)
    assert match, "the pattern also matches nothing"
    return match.end()
