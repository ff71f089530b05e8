"""JSON Lines. A piece holds the lines that begin after its start, up to and at its stop."""

import functools
import itertools
import json
import math
from collections.abc import Iterator
from typing import Any, BinaryIO

import orjson

from shardmill.io.files import FileRange, InputFile
from shardmill.readers.content import Content, read_bytes
from shardmill.readers.fields import Selector, choose_selector
from shardmill.readers.options import ReadOptions
from shardmill.readers.rows import (
    BATCH_BYTES,
    BLANK,
    MAX_NESTING,
    TOO_LARGE,
    DamagedFile,
    Entry,
    LongRow,
    Rows,
    Skip,
    Unclean,
    decode,
    in_batches,
)

TOO_DEEP = Skip("too deep", f"JSON may be nested at most {MAX_NESTING:,} levels deep")
_SAMPLE_ROWS = 1000
_SAMPLE_BYTES = 1 << 18
_LINE_BYTES = 4 * BATCH_BYTES  # a longer line is gathered in parts


def read(content: Content, piece: FileRange, options: ReadOptions | None) -> Iterator[Rows]:
    entries = _entries(content, piece.start, piece.stop)
    if piece.format is None:
        select, entries = choose_from_first(entries, options, piece.file.path)
    else:
        select = _selector_of(piece.file, options)
    selected = ((number, select(value), size) for number, value, size in entries)
    return in_batches(selected, content.position, "line")


def lines_before(piece: FileRange) -> int:
    lines, left = 1, piece.start
    for chunk in read_bytes(piece.file):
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
    text = text.value if isinstance(text, Unclean) else text
    text = text.lstrip("\ufeff")  # left by joining files that each had a BOM
    if not text.strip().strip("\x1a"):
        return BLANK
    try:
        return Unclean(json.loads(text.rstrip("\r\n")))
    except json.JSONDecodeError as error:
        reason = error.msg.removesuffix(" at")
        return Skip("malformed", f"malformed JSON ({reason} at character {error.pos + 1:,})")
    except RecursionError:
        return TOO_DEEP
    except ValueError:
        return Skip("malformed", "malformed JSON (a number with thousands of digits)")


def choose_from_first(
    entries: Iterator[Entry], options: ReadOptions | None, place: str
) -> tuple[Selector, Iterator[Entry]]:
    """Choose the text by the first records, and give back all the entries."""
    sample: list[Entry] = []
    held, damage = 0, None
    try:
        for entry in entries:
            sample.append(entry)
            held += entry[2]
            if held >= _SAMPLE_BYTES or len(sample) >= _SAMPLE_ROWS:
                break
    except DamagedFile as error:
        damage = error

    def replay() -> Iterator[Entry]:
        sample.reverse()
        while sample:
            yield sample.pop()
        if damage:
            raise damage

    select = choose_selector((value for _, value, _ in sample), options, place)
    return select, itertools.chain(replay(), entries)


@functools.lru_cache(maxsize=64)
def _selector_of(file: InputFile, options: ReadOptions | None) -> Selector:
    """All pieces of a file go by its first lines, so that they all choose the same field."""
    with Content(file, likely_stop=_SAMPLE_BYTES) as content:
        return choose_from_first(_entries(content, 0, None), options, file.path)[0]


def _entries(content: Content, start: int, stop: int | None) -> Iterator[Entry]:
    stream = content.as_file()
    left = math.inf if stop is None else stop - content.offset
    if start:
        left -= _pass_line(stream, left)
    elif stop is not None:
        left = max(left, 0)  # the first line is the first piece's, even behind a BOM
    for number in itertools.count():
        if left < 0 or not (line := stream.readline(_LINE_BYTES)):
            return
        if len(line) == _LINE_BYTES and not line.endswith(b"\n"):
            row = _gather(stream, line)
            if row.too_large:
                yield number, TOO_LARGE, row.size
                left -= row.size + _pass_line(stream, left - row.size)
                continue
            line = row.take() + stream.read(1)
        size = len(line)
        left -= size
        value = parse(line)
        del line
        yield number, value, size


def _gather(stream: BinaryIO, part: bytes) -> LongRow:
    """Read up to the end of a line, leaving its line feed unread."""
    row = LongRow()
    while part:
        row.add(part)
        if row.too_large:
            break
        ahead = stream.peek()  # type: ignore[attr-defined]
        end = ahead.find(b"\n")
        part = stream.read(len(ahead) if end < 0 else end)
    return row


def _pass_line(stream: BinaryIO, limit: float) -> int:
    """Pass over the rest of a line, or at least `limit` bytes of it. Returns the bytes passed."""
    passed = 0
    while passed <= limit and (part := stream.readline(BATCH_BYTES)):
        passed += len(part)
        if part.endswith(b"\n"):
            break
    return passed
