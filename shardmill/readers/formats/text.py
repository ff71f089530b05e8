"""Reads text files. A document is the whole file, or a *segment* between two separators."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from shardmill.errors import SettingName, ShardmillError, StoredMessage, named
from shardmill.readers.content import FileContent, FileRange, clip
from shardmill.readers.fields.selector import Selector
from shardmill.readers.formats import holds_json_lines
from shardmill.readers.options import ReadOptions, unescape
from shardmill.readers.rows import BATCH_BYTES, ParsedRow, RowBatch, in_batches
from shardmill.readers.values import EMPTY, MAX_ROW_BYTES, TOO_LARGE, Skip, decode, gather
from shardmill.storage.files import InputFile
from shardmill.storage.inputs import read_bytes
from shardmill.storage.stores.disk import CHUNK_BYTES

_TOO_LARGE = Skip(
    TOO_LARGE.reason,
    StoredMessage(f"{TOO_LARGE.problem}; cut the file with ", SettingName("separator")),
)
_LINE_END = rb"(?:\r{0,2}\n|\r(?!\r?\n))"  # Python on Windows can turn \r\n into \r\r\n


def split(content: FileContent, options: ReadOptions, range_bytes: int) -> list[FileRange]:
    return [] if options.separator is None else content.split_evenly(range_bytes)


def read(content: FileContent, options: ReadOptions) -> Iterator[RowBatch]:
    if not options.all_fields and (options.chat or options.template is not None):
        setting = named("chat", True) if options.chat else named("template")
        raise ShardmillError(
            f"{content.file.path} is plain text, but {setting} needs fields: "
            "give JSON, Parquet or CSV"
        )
    if not (options.separator or options.plain_text) and holds_json_lines(content.head):
        raise ShardmillError(
            f"{content.file.path} is named as text, but holds JSON records. Name their text with "
            f"{named('text_field')}, or to keep them as they are, cut the file with "
            f"{named('separator')}"
        )
    rows = _single_document(content) if options.separator is None else _separated(content, options)
    return in_batches(rows, content.position, "row", Selector() if options.all_fields else None)


def _single_document(content: FileContent) -> Iterator[ParsedRow]:
    is_too_large = content.is_verbatim and content.file.size > MAX_ROW_BYTES
    data = None if is_too_large else gather(content.chunks)
    if data is None:
        yield 0, _TOO_LARGE, 0
    else:
        yield 0, _decode(data), len(data)


def _separated(content: FileContent, options: ReadOptions) -> Iterator[ParsedRow]:
    separator = _Separator(options.separator or "")
    pieces = separator.split(_range_bytes(content, separator))
    ending: Any

    def long_segment(start: bytes) -> Iterator[bytes]:
        nonlocal ending
        yield start
        while ending is None:
            more, ending = next(pieces)
            yield more

    for number, (text, ending) in enumerate(pieces):
        if ending is None:  # a long segment, which comes in pieces
            parts = long_segment(text)
            text = gather(parts)
        if text is None:
            yield number, _TOO_LARGE, BATCH_BYTES
            deque(parts, maxlen=0)  # skip the rest of it
        elif text or ending:  # an empty segment after the last separator is not a row
            if options.keep_separator:
                value = _decode(text + ending)
            else:
                value = _decode(text) if text.strip(b"\r\n") else EMPTY
            yield number, value, len(text) + len(ending)


def _range_bytes(content: FileContent, separator: "_Separator") -> Iterator[bytes]:
    """Return the bytes from the first boundary after the range's start to that after its stop."""
    file, start, stop = content.file, content.range.start, content.range.stop
    if stop is None:
        return content.chunks
    begin = separator.boundary(file, start, stop) if start else content.offset
    if begin is None:
        return iter(())
    end = separator.boundary(file, stop) or file.size
    return clip(content.chunks, begin - content.offset, end - content.offset)


class _Separator:
    """Finds a separator. A line feed in it matches the line ends of Unix, Windows and old Macs."""

    def __init__(self, typed: str) -> None:
        self._bytes = unescape(typed).replace("\r\n", "\n").encode(errors="surrogateescape")
        lines = map(re.escape, self._bytes.split(b"\n"))
        self._pattern = re.compile(b"(%s)" % _LINE_END.join(lines))
        self._other_byte = re.compile(b"[^%s]" % re.escape(self._bytes + b"\r"))
        self._max_match = 3 * len(self._bytes)

    def split(self, chunks: Iterable[bytes]) -> Iterator[tuple[Any, Any]]:
        """Yield (segment, the separator after it).

        A long segment comes in pieces, and all but its last piece have None for the separator.
        """
        tail = b""
        for chunk in _with_whole_line_ends(chunks):
            *parts, tail = self._split(tail + chunk)
            yield from zip(parts[::2], parts[1::2], strict=True)
            if len(tail) > CHUNK_BYTES + self._max_match:
                yield tail[: -self._max_match], None
                tail = tail[-self._max_match :]
        yield tail, b""

    def boundary(self, file: InputFile, offset: int, stop: int | None = None) -> int | None:
        """Return where the first segment after `offset` begins, as a read from the start finds it.

        In a run of blank lines, which ones form a separator depends on where the run began. So the
        search starts at a byte that cannot be part of a separator. The result is None if there is
        no boundary, or if a search from `stop` would find the same one.
        """
        data, is_aligned = b"", False
        for chunk in _with_whole_line_ends(read_bytes(file, offset)):
            data += chunk
            if not is_aligned:
                other = self._other_byte.search(data)
                is_aligned = other is not None
                passed = other.start() if other else len(data)
                data, offset = data[passed:], offset + passed
            if match := self._pattern.search(data):
                return offset + match.end()
            if stop is not None and self._other_byte.search(data, max(stop - offset, 0)):
                return None
            passed = max(len(data) - self._max_match, 0)
            data, offset = data[passed:], offset + passed
        return None

    def _split(self, data: bytes) -> list[bytes]:
        """Return segments and separators in turn, as `re.split` does."""
        if b"\r" in data:
            return self._pattern.split(data)
        segments = data.split(self._bytes)  # several times as fast as the pattern
        parts = [self._bytes] * (2 * len(segments) - 1)
        parts[::2] = segments
        return parts


def _with_whole_line_ends(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Move the carriage returns at the end of a chunk to the next, where a line feed may follow."""
    held = b""
    for chunk in chunks:
        data = held + chunk
        whole = data.removesuffix(b"\r").removesuffix(b"\r")
        held = data[len(whole) :]
        yield whole
    yield held


def _decode(data: bytes) -> Any:
    """Decode a document. If it is invalid, say in which of its lines."""
    text = decode(data)
    if isinstance(text, Skip) and text.problem:
        try:
            data.decode(errors="surrogatepass")
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            problem = StoredMessage(f"line {line} of this document has ", text.problem)
            return Skip(text.reason, problem)
    return text
