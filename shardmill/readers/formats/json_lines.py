"""JSON Lines. A range holds the lines that begin after its start, up to and at its stop."""

import functools
import itertools
import json
import math
from collections.abc import Iterator
from typing import Any, BinaryIO

import orjson

from shardmill.io.files import FileRange, InputFile
from shardmill.io.inputs import read_bytes
from shardmill.readers.content import FileContent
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
)

TOO_DEEP = Skip("too deep", f"JSON may be nested at most {MAX_NESTING:,} levels deep")
_SAMPLE_ROWS = 1000
_SAMPLE_BYTES = 1 << 18
_LINE_BYTES = 4 * BATCH_BYTES  # a longer line is gathered in parts


def split(
    content: FileContent, whole_file: FileRange, options: ReadOptions, range_bytes: int
) -> list[FileRange]:
    return whole_file.split_evenly("jsonl", range_bytes)


def read(
    content: FileContent, file_range: FileRange, options: ReadOptions, all_fields: bool
) -> Iterator[RowBatch]:
    wanted = None if all_fields else options
    rows = _parse_rows(content, file_range.start, file_range.stop)
    if file_range.format is None:
        select, rows = choose_from_first(rows, wanted, file_range.file.path)
    else:
        select = _selector_of(file_range.file, wanted)
    selected = ((number, select(value), size) for number, value, size in rows)
    return in_batches(selected, content.position, "line")


def rows_before(file_range: FileRange) -> int:
    """Counting line feeds is much quicker than reading the rows."""
    lines, left = 1, file_range.start
    for chunk in read_bytes(file_range.file):
        lines += chunk.count(b"\n", 0, left)
        left -= len(chunk)
        if left <= 0:
            break
    return lines


def parse(data: bytes) -> Any:
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError as error:
        if "depth" in error.msg or "recursion" in error.msg:
            return TOO_DEEP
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
        return TOO_DEEP
    except ValueError:
        return Skip("malformed", "malformed JSON (a number with thousands of digits)")


def choose_from_first(
    rows: Iterator[ParsedRow], options: ReadOptions | None, path: str
) -> tuple[Selector, Iterator[ParsedRow]]:
    """Choose the text by the first records, and give back all the rows."""
    sample: list[ParsedRow] = []
    held, damage = 0, None
    try:
        for row in rows:
            sample.append(row)
            held += row[2]
            if held >= _SAMPLE_BYTES or len(sample) >= _SAMPLE_ROWS:
                break
    except DamagedFileError as error:
        damage = error

    def replay() -> Iterator[ParsedRow]:
        sample.reverse()
        while sample:
            yield sample.pop()
        if damage:
            raise damage

    select = choose_selector((value for _, value, _ in sample), options, path)
    return select, itertools.chain(replay(), rows)


@functools.lru_cache(maxsize=64)
def _selector_of(file: InputFile, options: ReadOptions | None) -> Selector:
    """All ranges of a file go by its first lines, so that they all choose the same field."""
    with FileContent(file, likely_stop=_SAMPLE_BYTES) as content:
        rows = _parse_rows(content.decompress().decode("utf-8"), 0, None)  # only UTF-8 is split
        return choose_from_first(rows, options, file.path)[0]


def _parse_rows(content: FileContent, start: int, stop: int | None) -> Iterator[ParsedRow]:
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
        value = parse(line)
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
