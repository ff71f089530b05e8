"""Text: a document for each file, or for each segment between separators."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from shardmill.errors import ShardmillError, named
from shardmill.readers.content import FileContent, FileRange, clip
from shardmill.readers.fields.selector import Selector
from shardmill.readers.formats import holds_json_lines
from shardmill.readers.options import ReadOptions, unescape
from shardmill.readers.rows import BATCH_BYTES, ParsedRow, RowBatch, in_batches
from shardmill.readers.values import EMPTY, MAX_ROW_BYTES, TOO_LARGE, Skip, decode, gather
from shardmill.storage.files import InputFile
from shardmill.storage.inputs import read_bytes
from shardmill.storage.stores.disk import CHUNK_BYTES

_TOO_LARGE = Skip(TOO_LARGE.reason, f"{TOO_LARGE.problem}; cut the file with --separator")
_LINE_END = rb"(?:\r{0,2}\n|\r(?!\r?\n))"  # Python on Windows can turn \r\n into \r\r\n


def split(content: FileContent, options: ReadOptions, range_bytes: int) -> list[FileRange]:
    return [] if options.separator is None else content.split_evenly(range_bytes)


def read(content: FileContent, options: ReadOptions, all_fields: bool) -> Iterator[RowBatch]:
    if not all_fields and (options.chat or options.template is not None):
        flag = named("chat", True) if options.chat else named("template")
        raise ShardmillError(
            f"{content.file.path} is plain text, but {flag} needs fields: give JSON, Parquet or CSV"
        )
    if not (options.separator or options.plain_text) and holds_json_lines(content.head):
        raise ShardmillError(
            f"{content.file.path} is named as text, but holds JSON records. Name their text with "
            f"{named('text_field')}, or to keep them as they are, cut the file with "
            f"{named('separator')}"
        )
    rows = _single_document(content) if options.separator is None else _separated(content, options)
    return in_batches(rows, content.position, "row", Selector() if all_fields else None)


def _single_document(content: FileContent) -> Iterator[ParsedRow]:
    is_too_large = content.is_verbatim and content.file.size > MAX_ROW_BYTES
    data = None if is_too_large else gather(content.chunks)
    yield (0, _TOO_LARGE, 0) if data is None else (0, _decode(data), len(data))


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
        if ending is None and (text := gather(parts := long_segment(text))) is None:
            yield number, _TOO_LARGE, BATCH_BYTES
            deque(parts, maxlen=0)  # pass over the rest of it
        elif text or ending:  # or it is what follows the last separator
            if options.keep_separator:
                value = _decode(text + ending)
            else:
                value = _decode(text) if text.strip(b"\r\n") else EMPTY
            yield number, value, len(text) + len(ending)


def _range_bytes(content: FileContent, separator: "_Separator") -> Iterator[bytes]:
    """The bytes from the first boundary after the range's start to the first after its stop."""
    file, start, stop = content.file, content.range.start, content.range.stop
    if stop is None:
        return content.chunks
    begin = separator.boundary(file, start, stop) if start else content.offset
    if begin is None:
        return iter(())
    end = separator.boundary(file, stop) or file.size
    return clip(content.chunks, begin - content.offset, end - content.offset)


class _Separator:
    """Finds a separator, in which a line feed stands for the line end of any system."""

    def __init__(self, typed: str) -> None:
        self._bytes = unescape(typed).replace("\r\n", "\n").encode(errors="surrogateescape")
        lines = map(re.escape, self._bytes.split(b"\n"))
        self._pattern = re.compile(b"(%s)" % _LINE_END.join(lines))
        self._other_byte = re.compile(b"[^%s]" % re.escape(self._bytes + b"\r"))
        self._max_match = 3 * len(self._bytes)

    def split(self, chunks: Iterable[bytes]) -> Iterator[tuple[Any, Any]]:
        """Each segment and the separator after it. A long one comes in pieces, ended by None."""
        tail = b""
        for chunk in _with_whole_line_ends(chunks):
            *parts, tail = self._split(tail + chunk)
            yield from zip(parts[::2], parts[1::2], strict=True)
            if len(tail) > CHUNK_BYTES + self._max_match:
                yield tail[: -self._max_match], None
                tail = tail[-self._max_match :]
        yield tail, b""

    def boundary(self, file: InputFile, offset: int, stop: int | None = None) -> int | None:
        """Where a segment begins after `offset`, exactly as a reader from the start would cut.

        In a run of blank lines, which ones pair up depends on where the run began. So the
        search starts at a byte that is part of no separator. It gives up with None once it is
        sure to find the same boundary as a search from `stop`.
        """
        data, is_aligned = b"", False
        for chunk in _with_whole_line_ends(read_bytes(file, offset)):
            data += chunk
            if not is_aligned:
                other = self._other_byte.search(data)
                passed, is_aligned = (other.start(), True) if other else (len(data), False)
                data, offset = data[passed:], offset + passed
            if match := self._pattern.search(data):
                return offset + match.end()
            if stop is not None and self._other_byte.search(data, max(stop - offset, 0)):
                return None
            passed = max(len(data) - self._max_match, 0)
            data, offset = data[passed:], offset + passed
        return None

    def _split(self, data: bytes) -> list[bytes]:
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
    text = decode(data)
    if isinstance(text, Skip):
        try:
            data.decode(errors="surrogatepass")
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            return Skip(text.reason, f"line {line} of this document has {text.problem}")
    return text
