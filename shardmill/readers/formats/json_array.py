"""A JSON array, or objects spread over several lines, read one element at a time.

Only the brackets and quotes are followed here. Each element then goes to the same parser as a
line of JSONL, so the two agree on everything, and one bad element does not spoil the others.
A streaming parser such as ijson stops for good at one, and refuses NaN.
"""

import re
from collections.abc import Iterator

from shardmill.io.files import FileRange
from shardmill.readers.content import FileContent
from shardmill.readers.formats.json_lines import TOO_DEEP, choose_from_first, parse
from shardmill.readers.options import ReadOptions
from shardmill.readers.rows import (
    BATCH_BYTES,
    MAX_NESTING,
    TOO_LARGE,
    DamagedFileError,
    ParsedRow,
    RowBatch,
    RowBuffer,
    Skip,
    in_batches,
)

_GAP = re.compile(rb"[\s,]*")
_STRING_BODY = re.compile(rb'[^"\\]*(?:\\.[^"\\]*)*', re.S)
_STRUCTURE = re.compile(rb'["\[\]{}]')
_END_OF_WORD = re.compile(rb"[,\]\n]")


def read(
    content: FileContent, file_range: FileRange, options: ReadOptions, all_fields: bool
) -> Iterator[RowBatch]:
    wanted = None if all_fields else options
    select, rows = choose_from_first(_parse_rows(content), wanted, content.file.path)
    selected = ((number, select(value), size) for number, value, size in rows)
    return in_batches(selected, content.position, "row")


def _parse_rows(content: FileContent) -> Iterator[ParsedRow]:
    scanner = _Scanner(content.chunks)
    number, in_array = 0, False
    while first := scanner.next_byte():
        if first == (b"]" if in_array else b"["):
            scanner.at += 1
            in_array = not in_array
            continue
        line = scanner.line()
        data = scanner.take_value()
        value = data if isinstance(data, Skip) else parse(data)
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
                return TOO_DEEP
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
