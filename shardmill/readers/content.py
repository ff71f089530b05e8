"""A file's content as one stream of UTF-8, wherever it lies and however it was saved."""

import codecs
import io
import os
from collections.abc import Generator, Iterable, Iterator
from typing import Any, BinaryIO, Self

from shardmill.io.files import InputFile, changed_error
from shardmill.readers.compression import compression_of, decompress
from shardmill.readers.rows import DamagedFile

CHUNK_BYTES = 1 << 18
HEAD_BYTES = 1 << 16
_WIDE_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class Content:
    """Read from the start, a file is decompressed and recoded. From further on, it is raw."""

    def __init__(self, file: InputFile, start: int = 0, likely_stop: int | None = None) -> None:
        self.file = file
        self.head = b""  # the first bytes of `chunks`
        self.offset = start  # where in the file `chunks` begins, if it is verbatim
        self.is_verbatim = True
        self._bytes_read = 0
        self._source = read_bytes(file, start, likely_stop)
        self.chunks: Iterator[bytes] = self._counted()
        if start == 0:
            self._unwrap()

    def position(self) -> int:
        return self._bytes_read

    def as_file(self) -> BinaryIO:
        return as_file(self.chunks)

    def close(self) -> None:
        self._source.close()
        self.chunks = iter(())  # they refer back to this, and would wait for the garbage collector

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _counted(self) -> Iterator[bytes]:
        for chunk in self._source:
            self._bytes_read += len(chunk)
            yield chunk

    def _unwrap(self) -> None:
        self._peek()
        if compression := compression_of(self.head):
            self.chunks, self.is_verbatim = decompress(self.chunks, compression), False
            self._peek()
        if encoding := _wide_encoding(self.head):
            self.chunks, self.is_verbatim = _recode(self.chunks, encoding), False
            self._peek()
        if self.head.startswith(codecs.BOM_UTF8):
            self.offset = len(codecs.BOM_UTF8)
            self._peek(drop=self.offset)

    def _peek(self, drop: int = 0) -> None:
        source, seen, damage = self.chunks, bytearray(), None
        try:
            while len(seen) < HEAD_BYTES + drop and (chunk := next(source, None)) is not None:
                seen += chunk
        except DamagedFile as error:
            damage = error
        first = bytes(seen[drop:])

        def replay() -> Iterator[bytes]:
            yield first
            if damage:
                raise damage
            yield from source

        self.head, self.chunks = first[:HEAD_BYTES], replay()


def as_file(chunks: Iterator[bytes]) -> BinaryIO:
    return io.BufferedReader(_ChunkReader(chunks), CHUNK_BYTES)


def read_bytes(
    file: InputFile, start: int = 0, likely_stop: int | None = None
) -> Generator[bytes, None, None]:
    if file.is_remote:
        from shardmill.io.remote import download

        yield from download(file, start, likely_stop=likely_stop)
        return
    check_unchanged(file)
    with open(file.path, "rb", buffering=0) as stream:
        stream.seek(start)
        while chunk := stream.read(CHUNK_BYTES):
            yield chunk


def is_seekable(file: InputFile) -> bool:
    if not file.is_remote:
        return True
    from shardmill.io.remote import serves_ranges

    return serves_ranges(file)


def check_unchanged(file: InputFile) -> None:
    status = os.stat(file.path)
    if (status.st_size, str(status.st_mtime_ns)) != (file.size, file.version):
        raise changed_error(file)


def _wide_encoding(head: bytes) -> str | None:
    for mark, encoding in _WIDE_MARKS.items():
        if head.startswith(mark):
            return encoding
    # With no mark, UTF-16 shows in the zero bytes of its ASCII characters.
    even, odd = head[0:1024:2], head[1:1024:2]
    for high, low, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if len(high) > 1 and high.count(0) > len(high) / 2 and low.count(0) <= len(low) / 50:
            return encoding
    return None


def _recode(chunks: Iterable[bytes], encoding: str) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder(encoding)("surrogatepass")
    try:
        for chunk in chunks:
            yield decoder.decode(chunk).encode(errors="surrogatepass")
        yield decoder.decode(b"", final=True).encode(errors="surrogatepass")
    except UnicodeDecodeError as error:
        raise DamagedFile(f"invalid {encoding.upper()} ({error.reason})") from None


class _ChunkReader(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = chunks, memoryview(b"")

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
        return size
