"""Reads the elements of a JSON array, or values that span several lines, as a stream.

A small scanner finds where each element ends, and orjson parses the element. No library can take
the scanner's place, because a bad or oversized element must be skipped and the next one read:

- ijson stops for good at a malformed element, invalid UTF-8 or NaN. It also turns a lone surrogate
  into "?" without an error.
- `json.JSONDecoder.raw_decode` over a sliding buffer is 2 to 5 times as fast, but breaks the
  limits. It took 1 GB to refuse an element of 600 MB, where the scanner takes 38 MB. It loads
  unused fields (125 MB for a record of 5 MB, against 14 MB), and fails at 1,024 levels of nesting.
  Nor does it say where a bad element ends. Going on at the next comma made documents of the bad
  element's keys and nested objects, so all of this scanner would still be needed beside it.
"""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

from shardmill.errors import StoredMessage
from shardmill.readers.rows import BATCH_BYTES, DamagedFileError, ParsedRow
from shardmill.readers.values import TOO_LARGE, Skip, gather

MAX_NESTING = 1024  # orjson's own limit
TOO_DEEP = Skip("too deep", f"JSON may be nested at most {MAX_NESTING:,} levels deep")

_NOT_GAP = re.compile(rb"[^\s,]")
_STRING_BODY = re.compile(rb'[^"\\]*+(?:\\.[^"\\]*+)*+', re.S)
_QUOTE_OR_BRACKET = re.compile(rb'["\[\]{}]')
_END_OF_WORD = re.compile(rb"[,\]\n]")


def read_elements(chunks: Iterator[bytes], parse: Callable[[bytes], Any]) -> Iterator[ParsedRow]:
    """Yield each element of the top-level arrays, and each top-level value outside them."""
    scanner = _Scanner(chunks)
    number, in_array = 0, False
    while first := scanner.next_byte():
        if first == (b"]" if in_array else b"["):
            scanner.at += 1
            in_array = not in_array
            continue
        line, parts = scanner.line(), scanner.value_parts()
        data = gather(itertools.takewhile(lambda _: not scanner.is_too_deep, parts))
        if scanner.is_too_deep:
            value, size = TOO_DEEP, BATCH_BYTES
        elif data is None:
            value, size = TOO_LARGE, BATCH_BYTES
        elif scanner.depth or scanner.in_string:
            raise DamagedFileError(
                "the file ends inside this value: it is truncated, or lacks a quote"
            )
        else:
            value, size = parse(data), len(data)
        if isinstance(value, Skip) and value.problem:
            where = f", in the value that begins on line {line}"
            value = Skip(value.reason, StoredMessage(value.problem, where))
        yield number, value, size
        for _ in parts:  # skip the rest of a value that was too large or too deep
            pass
        number += 1
    if in_array:
        raise DamagedFileError(
            f"the file is truncated: it ends on line {scanner.line()} with no ']'"
        )


class _Scanner:
    """Finds where values end by their brackets and quotes alone, so also where bad ones do."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._data = chunks, b""
        self.at = 0  # the position in `_data`
        self._line, self._counted_to = 1, 0
        self.depth, self.in_string, self.is_too_deep = 0, False, False

    def line(self) -> int:
        """Return the number of the current line, from 1."""
        self._line += self._data.count(b"\n", self._counted_to, self.at)
        self._counted_to = self.at
        return self._line

    def next_byte(self) -> bytes:
        """Move to the next value or bracket, and return its first byte, or b"" at the end."""
        while not self._move_to(_NOT_GAP) and self._refill():
            pass
        return self._data[self.at : self.at + 1]

    def value_parts(self) -> Iterator[bytes]:
        """Move past one value, and yield its bytes, a part from each chunk."""
        start, self.is_too_deep = self.at, False
        is_word = self._data[start] not in b'"[{'  # a number, true, null, or something malformed
        if is_word:
            self.at += 1
        while True:
            has_ended = self._move_to(_END_OF_WORD) if is_word else self._advance()
            yield self._data[start : self.at]
            if has_ended or not self._refill():
                return
            start = 0

    def _advance(self) -> bool:
        """Move to the end of the value or of the current chunk. Return whether the value ended."""
        data = self._data
        while True:
            if self.in_string:
                self.at = _STRING_BODY.match(data, self.at).end()  # type: ignore[union-attr]
                if data[self.at : self.at + 1] != b'"':
                    return False
                self.at, self.in_string = self.at + 1, False
            elif match := _QUOTE_OR_BRACKET.search(data, self.at):
                self.at = match.end()
                if match[0] == b'"':
                    self.in_string = True
                elif match[0] in b"[{":
                    self.depth += 1
                    self.is_too_deep |= self.depth > MAX_NESTING
                else:
                    self.depth -= 1
            else:
                self.at = len(data)
                return False
            if not self.depth and not self.in_string:
                return True

    def _move_to(self, pattern: re.Pattern[bytes]) -> bool:
        """Move to the next match, or to the end of the chunk. Return whether there was a match."""
        match = pattern.search(self._data, self.at)
        self.at = match.start() if match else len(self._data)
        return match is not None

    def _refill(self) -> bool:
        """Drop the bytes that were passed, and add the next chunk. Return whether there was one."""
        if chunk := next(filter(None, self._chunks), b""):
            self.line()
            self._data = self._data[self.at :] + chunk
            self.at = self._counted_to = 0
        return bool(chunk)
