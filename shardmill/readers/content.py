"""A file's content as one stream of UTF-8, however it was compressed or encoded."""

import codecs
import io
import itertools
import posixpath
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO, Self

from shardmill.errors import ShardmillError, named
from shardmill.readers.rows import DamagedFileError, peek
from shardmill.storage.files import InputFile
from shardmill.storage.inputs import read_bytes
from shardmill.storage.stores.disk import CHUNK_BYTES

HEAD_BYTES = 1 << 16
COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_COMPRESSIONS = {
    "gzip": re.compile(rb"\x1f\x8b\x08"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),  # pzstd skips a frame first
    "bzip2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
    "xz": re.compile(rb"\xfd7zXZ\x00"),
}
_OUTPUT_BYTES = 1 << 18
# zstandard cannot bound its output, and a byte may expand 32,768 times, so it gets little at once.
_INPUT_BYTES = {"gzip": 16384, "zstd": 2048, "bzip2": 16384, "xz": 16384}


@dataclass(frozen=True)
class FileRange:
    """The part of a file that one task reads."""

    input: int  # the file's number in the list of inputs
    file: InputFile
    size: int  # about how many bytes of the file it covers
    format: str | None = None  # None for a whole file, whose format is not detected yet
    start: int = 0  # in rows for Parquet, else in bytes
    stop: int | None = None
    splits_row_group: bool = False  # it is then cheap to read only after the range before it
    reach: int = 0  # for Parquet, the byte at which its last row group ends
    link: str | None = field(default=None, repr=False, compare=False)  # to a file on the Hub


class FileContent:
    """The bytes from a range's start on, raw until `decompress` and `decode` are called."""

    def __init__(self, file_range: FileRange) -> None:
        self.range, self.file, self.format = file_range, file_range.file, file_range.format
        self.head = b""  # the first bytes of `chunks`, once it is decompressed
        self.offset = file_range.start  # where in the file `chunks` begins, if it is verbatim
        self.is_verbatim = True
        self._bytes_read = 0
        self._source = read_bytes(self.file, file_range.start, file_range.stop)
        self.chunks: Iterator[bytes] = self._counted()

    def decompress(self) -> Self:
        self._peek()
        for name, magic in _COMPRESSIONS.items():
            if magic.match(self.head):
                return self._convert(_decompress(self.chunks, name))
        return self

    def decode(self, encoding: str | None = None) -> Self:
        """Recode to UTF-8 if `encoding` names another, and pass a byte order mark."""
        if encoding not in (None, "utf-8", "utf-8-sig"):
            self._convert(_recode(self.as_file(), encoding, self.file.path))
        if self.head.startswith(codecs.BOM_UTF8):
            self.offset = len(codecs.BOM_UTF8)
            self._peek(drop=self.offset)
        return self

    def subrange(self, start: int, stop: int, **fields: Any) -> FileRange:
        fields.setdefault("size", stop - start)
        return replace(self.range, format=self.format, start=start, stop=stop, **fields)

    def split_evenly(self, range_bytes: int) -> list[FileRange]:
        """For a format that can find its rows from any byte."""
        count = -(-self.file.size // range_bytes)
        edges = (self.file.size * n // count for n in range(count + 1))
        return [self.subrange(start, stop) for start, stop in itertools.pairwise(edges)]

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

    def _convert(self, chunks: Iterator[bytes]) -> Self:
        self.chunks, self.is_verbatim = chunks, False
        self._peek()
        return self

    def _peek(self, drop: int = 0) -> None:
        seen, rest = peek(self.chunks, len, HEAD_BYTES + drop)
        first = b"".join(seen)[drop:]
        self.head, self.chunks = first[:HEAD_BYTES], itertools.chain(iter([first]), rest)


def as_file(chunks: Iterator[bytes]) -> io.BufferedReader:
    return io.BufferedReader(_ChunkReader(chunks), CHUNK_BYTES)


def clip(chunks: Iterator[bytes], start: int, stop: int) -> Iterator[bytes]:
    """The bytes from `start` to `stop` of a stream, which is read no further."""
    while stop > 0 and (chunk := next(chunks, None)) is not None:
        yield chunk[max(start, 0) : stop]
        start, stop = start - len(chunk), stop - len(chunk)


def suffix_of(path: str) -> str:
    """The extension that tells the format: `.json` for `C4.JSON.GZ`."""
    stem, suffix = posixpath.splitext(path.lower())
    return posixpath.splitext(stem)[1] if suffix in COMPRESSED_SUFFIXES else suffix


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


def _decompress(chunks: Iterator[bytes], name: str) -> Iterator[bytes]:
    """Read every member, and notice a missing end.

    The libraries' file objects lose data in silence: bz2's and lzma's stop at padding or a damaged
    member, and zstandard's takes a truncated file for complete.
    """
    decoder, stream, data = None, as_file(chunks), b""
    # In steps of one size, so that what is saved from damage does not depend on the network.
    while data := data or stream.read(_INPUT_BYTES[name]):
        if decoder is None:
            if not (data := data.lstrip(b"\0")):  # padding between members
                continue
            decoder, failure = _new_decoder(name)
        try:
            yield from _expand(decoder, data)
        except failure as error:
            if "not enough memory" in str(error):  # for zstd's window, which is no damage
                raise MemoryError from None
            raise DamagedFileError(f"the {name} data is damaged from here on ({error})") from None
        data, decoder = (decoder.unused_data, None) if decoder.eof else (b"", decoder)
    if decoder is not None:
        raise DamagedFileError(f"the {name} data is truncated here; copy or download it again")


def _expand(decoder: Any, data: bytes) -> Iterator[bytes]:
    if not hasattr(decoder, "needs_input"):
        yield decoder.decompress(data)
        return
    yield decoder.decompress(data, _OUTPUT_BYTES)
    while not decoder.eof and not decoder.needs_input:
        yield decoder.decompress(b"", _OUTPUT_BYTES)


def _new_decoder(name: str) -> tuple[Any, type[Exception]]:
    """A decoder for one member, and the exception by which it reports damage."""
    if name == "gzip":
        return zlib.decompressobj(wbits=31), zlib.error
    if name == "bzip2":
        import bz2

        return bz2.BZ2Decompressor(), OSError
    if name == "xz":
        import lzma

        return lzma.LZMADecompressor(), lzma.LZMAError
    import zstandard

    return zstandard.ZstdDecompressor(max_window_size=1 << 31).decompressobj(), zstandard.ZstdError


class _ChunkReader(io.RawIOBase):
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
