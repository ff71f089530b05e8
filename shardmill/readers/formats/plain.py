"""Text: a document for each file, or for each stretch between separators."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from shardmill.errors import ShardmillError
from shardmill.io.files import FileRange, InputFile
from shardmill.readers.content import CHUNK_BYTES, Content, read_bytes
from shardmill.readers.fields import Selector
from shardmill.readers.options import ReadOptions, unescape
from shardmill.readers.rows import (
    BATCH_BYTES,
    EMPTY,
    MAX_ROW_BYTES,
    TOO_LARGE,
    Entry,
    LongRow,
    Rows,
    Skip,
    decode,
    in_batches,
)

_TOO_LARGE = Skip(TOO_LARGE.reason, f"{TOO_LARGE.problem}; cut the file with --separator")


def read(
    content: Content, piece: FileRange, options: ReadOptions, whole_records: bool
) -> Iterator[Rows]:
    if not whole_records and (options.chat or options.template is not None):
        flag = "--chat" if options.chat else "--template"
        raise ShardmillError(
            f"{piece.file.path} is plain text, but {flag} needs fields: give JSON, Parquet or CSV"
        )
    entries = _whole(content) if options.separator is None else _cut(content, piece, options)
    if whole_records:
        as_record = Selector()
        entries = ((number, as_record(value), size) for number, value, size in entries)
    return in_batches(entries, content.position, "row")


def _whole(content: Content) -> Iterator[Entry]:
    if content.is_verbatim and content.file.size > MAX_ROW_BYTES:
        yield 0, _TOO_LARGE, 0
        return
    row = LongRow()
    for chunk in content.chunks:
        row.add(chunk)
        if row.too_large:
            yield 0, _TOO_LARGE, 0
            return
    yield 0, _decode(row.take()), row.size


def _cut(content: Content, piece: FileRange, options: ReadOptions) -> Iterator[Entry]:
    separator = _Separator(options.separator or "")
    stretches = separator.split(_own_bytes(content, piece, separator))
    number = -1
    for text, ending in stretches:
        if text is None:
            value: Any = _TOO_LARGE
        elif not text and not ending:  # what follows the last separator
            continue
        elif options.keep_separator:
            value = _decode(text + ending)
        else:
            value = _decode(text) if text.strip(b"\r\n") else EMPTY
        number += 1
        yield number, value, BATCH_BYTES if text is None else len(text) + len(ending)


def _own_bytes(content: Content, piece: FileRange, separator: "_Separator") -> Iterator[bytes]:
    """The bytes from the first boundary after the piece's start to the first after its stop."""
    if piece.stop is None:
        yield from content.chunks
        return
    begin = (
        separator.boundary(piece.file, piece.start, piece.stop) if piece.start else content.offset
    )
    if begin is None:
        return
    end = separator.boundary(piece.file, piece.stop) or piece.file.size
    position = content.offset
    for chunk in content.chunks:
        yield chunk[max(begin - position, 0) : max(end - position, 0)]
        position += len(chunk)
        if position >= end:
            return


class _Separator:
    r"""A line feed in a separator also matches \r\n."""

    def __init__(self, typed: str) -> None:
        self._bytes = unescape(typed).replace("\r\n", "\n").encode(errors="surrogateescape")
        lines = map(re.escape, self._bytes.split(b"\n"))
        self._pattern = re.compile(b"(%s)" % rb"\r?\n".join(lines))
        self._foreign = re.compile(b"[^%s]" % re.escape(self._bytes + b"\r"))
        self._reach = 2 * len(self._bytes)

    def split(self, chunks: Iterable[bytes]) -> Iterator[tuple[bytes | None, bytes]]:
        """Each stretch and the separator after it. A stretch that is too large comes as None."""
        row, tail = LongRow(), b""
        for chunk in chunks:
            *parts, tail = self._split(tail + chunk)
            if parts and row.size:
                refused = row.too_large
                row.add(parts[0])
                if not refused:
                    yield None if row.too_large else row.take(), parts[1]
                row, parts = LongRow(), parts[2:]
            yield from zip(parts[::2], parts[1::2], strict=True)
            if len(tail) > CHUNK_BYTES + self._reach:
                refused = row.too_large
                row.add(tail[: -self._reach])
                tail = tail[-self._reach :]
                if row.too_large and not refused:
                    yield None, b""
        if not row.too_large:
            row.add(tail)
            yield None if row.too_large else row.take(), b""

    def boundary(self, file: InputFile, offset: int, stop: int | None = None) -> int | None:
        """Where a stretch begins after `offset`, exactly as a reader from the start would cut.

        In a run of blank lines, which ones pair up depends on where the run began. So the
        search starts at a byte that is part of no separator. It gives up with None once it is
        sure to find the same boundary as a search from `stop`.
        """
        data, in_step = b"", False
        for chunk in read_bytes(file, offset):
            data += chunk
            if not in_step:
                foreign = self._foreign.search(data)
                passed, in_step = (foreign.start(), True) if foreign else (len(data), False)
                data, offset = data[passed:], offset + passed
            if match := self._pattern.search(data):
                return offset + match.end()
            if stop is not None and self._foreign.search(data, max(stop - offset, 0)):
                return None
            passed = max(len(data) - self._reach, 0)
            data, offset = data[passed:], offset + passed
        return None

    def _split(self, data: bytes) -> list[bytes]:
        if b"\r" in data:
            return self._pattern.split(data)
        stretches = data.split(self._bytes)  # several times as fast as the pattern
        parts = [self._bytes] * (2 * len(stretches) - 1)
        parts[::2] = stretches
        return parts


def _decode(data: bytes) -> Any:
    text = decode(data)
    if isinstance(text, Skip):
        try:
            data.decode(errors="surrogatepass")
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            return Skip(text.reason, f"line {line} of this document has {text.problem}")
    return text
