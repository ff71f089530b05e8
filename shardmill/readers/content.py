"""Gives a file's content as one stream of UTF-8, however it was compressed or encoded."""

import codecs
import io
import itertools
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO, Self

from shardmill.errors import ShardmillError, named
from shardmill.readers.compression import decompress, detect_compression, uncompressed
from shardmill.readers.rows import peek
from shardmill.storage.files import InputFile
from shardmill.storage.inputs import read_bytes
from shardmill.storage.stores.disk import CHUNK_BYTES

HEAD_BYTES = 1 << 16  # how much of a file's start is used to detect its format


@dataclass(frozen=True)
class FileRange:
    """The part of a file that one task reads."""

    input: int  # the file's index in the list of inputs
    file: InputFile
    size: int  # about how many bytes of the file the range covers
    format: str | None = None  # None for a whole file, whose format is not detected yet
    start: int = 0  # in rows for Parquet, else in bytes
    stop: int | None = None  # None for the end of the file
    # A range that shares a Parquet row group is cheap to read only after the range before it.
    splits_row_group: bool = False
    reach: int = 0  # for Parquet, the byte at which the range's last row group ends
    link: str | None = field(default=None, repr=False, compare=False)  # the Hub's download URL


class FileContent:
    """Streams a file's bytes in `chunks`, from the start of a range.

    The bytes are the file's own until `decompress` or `decode` converts them.
    """

    def __init__(self, file_range: FileRange) -> None:
        self.range, self.file, self.format = file_range, file_range.file, file_range.format
        self.head = b""  # the first bytes of `chunks`, once `decompress` was called
        self.is_verbatim = True  # `chunks` are the file's own bytes, so offsets in both agree
        self.offset = file_range.start  # where in the file `chunks` begins, if they are verbatim
        self._bytes_read = 0
        self._source = read_bytes(self.file, file_range.start, likely_stop=file_range.stop)
        self.chunks: Iterator[bytes] = self._counted()

    def decompress(self) -> Self:
        """Decompress the stream, if its first bytes show that it is compressed."""
        self._peek()
        if name := detect_compression(self.head):
            self._convert(decompress(self.as_file(), name))
        return self

    def decode(self, encoding: str | None = None) -> Self:
        """Convert the stream from `encoding` to UTF-8, and skip a byte order mark."""
        if encoding not in (None, "utf-8", "utf-8-sig"):
            self._convert(_recode(self.as_file(), encoding, self.file.path))
        if self.head.startswith(codecs.BOM_UTF8):
            self.offset = len(codecs.BOM_UTF8)
            self._peek(drop=self.offset)
        return self

    def subrange(self, start: int, stop: int, **fields: Any) -> FileRange:
        """Return a part of this file as a range, with the format that was detected."""
        fields.setdefault("size", stop - start)
        return replace(self.range, format=self.format, start=start, stop=stop, **fields)

    def split_evenly(self, range_bytes: int) -> list[FileRange]:
        """Cut the file into equal ranges, for a format that can find its rows from any byte."""
        count = -(-self.file.size // range_bytes)
        edges = (self.file.size * n // count for n in range(count + 1))
        return [self.subrange(start, stop) for start, stop in itertools.pairwise(edges)]

    def position(self) -> int:
        """Return how many bytes of the file have been read, before any decompression."""
        return self._bytes_read

    def as_file(self) -> io.BufferedReader:
        return as_file(self.chunks)

    def close(self) -> None:
        self._source.close()
        self.chunks = iter(())  # break the reference cycle, so that memory is freed now

    def _counted(self) -> Iterator[bytes]:
        for chunk in self._source:
            self._bytes_read += len(chunk)
            yield chunk

    def _convert(self, chunks: Iterator[bytes]) -> None:
        self.chunks, self.is_verbatim = chunks, False
        self._peek()

    def _peek(self, drop: int = 0) -> None:
        """Drop the first `drop` bytes, and copy the next ones to `head` without using them up."""
        seen, rest = peek(self.chunks, len, HEAD_BYTES + drop)
        first = b"".join(seen)[drop:]
        self.head, self.chunks = first[:HEAD_BYTES], itertools.chain(iter([first]), rest)


def as_file(chunks: Iterator[bytes]) -> io.BufferedReader:
    return io.BufferedReader(_ChunkReader(chunks), CHUNK_BYTES)


def clip(chunks: Iterator[bytes], start: int, stop: int) -> Iterator[bytes]:
    """Yield the bytes from `start` to `stop` of a stream, and read no further."""
    while stop > 0 and (chunk := next(chunks, None)) is not None:
        yield chunk[max(start, 0) : stop]
        start, stop = start - len(chunk), stop - len(chunk)


def suffix_of(path: str) -> str:
    """Return the extension that names the format, such as `.json` for `C4.JSON.GZ`."""
    return posixpath.splitext(uncompressed(path))[1].lower()


def _recode(stream: BinaryIO, encoding: str | None, path: str) -> Iterator[bytes]:
    text = io.TextIOWrapper(stream, encoding, newline="")
    try:
        while part := text.read(CHUNK_BYTES):
            yield part.encode()
    except UnicodeError as error:
        reason = getattr(error, "reason", error)
        raise ShardmillError(
            f"{path} is not {encoding} text ({reason}): check {named('encoding')}"
        ) from None


class _ChunkReader(io.RawIOBase):
    """Makes an iterator of chunks look like a file."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest, self._position = chunks, memoryview(b""), 0

    def tell(self) -> int:
        return self._position

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._rest:
            chunk = next(self._chunks, None)
            if chunk is None:
                return 0
            self._rest = memoryview(chunk)
        size = min(len(buffer), len(self._rest))
        buffer[:size] = self._rest[:size]
        self._rest = self._rest[size:]
        self._position += size
        return size
