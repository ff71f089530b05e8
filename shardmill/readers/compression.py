"""Decompresses gzip, zstd, bzip2 and xz as a stream, and reports damage instead of hiding it.

This loop stays our own, because the libraries' file objects lose data without an error. A
compressed file may be several *members* joined end to end, as parallel compressors write it:

- `bz2.open` and `lzma.open` stop silently at zero padding between members, or at a member whose
  header is damaged. All later members are lost.
- `zstandard.open` reads a truncated file as if it were complete.

`gzip.open` has neither fault. It shares the loop so that all four report damage in the same way.
"""

import posixpath
import re
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

from shardmill.readers.rows import DamagedFileError

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_MAGICS = {
    "gzip": re.compile(rb"\x1f\x8b\x08"),
    # pzstd begins a file with a skippable frame, which has a magic of its own.
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
    "bzip2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
    "xz": re.compile(rb"\xfd7zXZ\x00"),
}
_OUTPUT_BYTES = 1 << 18
# zstandard cannot limit its output, and one byte may expand 32,768 times, so it gets less at once.
_INPUT_BYTES = {"gzip": 16384, "zstd": 2048, "bzip2": 16384, "xz": 16384}


def uncompressed(path: str) -> str:
    """Strip a compression's extension, so that c4.json.gz gives c4.json."""
    stem, suffix = posixpath.splitext(path)
    return stem if suffix.lower() in COMPRESSED_SUFFIXES else path


def detect_compression(head: bytes) -> str | None:
    """Name the compression of a file that begins with these bytes, if it has one."""
    return next((name for name, magic in _MAGICS.items() if magic.match(head)), None)


def decompress(stream: BinaryIO, name: str) -> Iterator[bytes]:
    """Yield the data of every member, and raise `DamagedFileError` at damage or a missing end."""
    decoder, data = None, b""
    # Every read has the same size, so the rows saved before damage do not depend on the network.
    while data := data or stream.read(_INPUT_BYTES[name]):
        if decoder is None:
            data = data.lstrip(b"\0")  # padding between members
            if not data:
                continue
            decoder, damage_error = _new_decoder(name)
        try:
            yield from _expand(decoder, data)
        except damage_error as error:
            if "not enough memory" in str(error):  # zstd's window does not fit; the file is fine
                raise MemoryError from None
            raise DamagedFileError(f"the {name} data is damaged from here on ({error})") from None
        if decoder.eof:
            data, decoder = decoder.unused_data, None
        else:
            data = b""
    if decoder is not None:
        raise DamagedFileError(f"the {name} data is truncated here; copy or download it again")


def _expand(decoder: Any, data: bytes) -> Iterator[bytes]:
    """Decompress `data`, in pieces of a limited size where the library can do that."""
    if not hasattr(decoder, "needs_input"):
        yield decoder.decompress(data)
        return
    yield decoder.decompress(data, _OUTPUT_BYTES)
    while not decoder.eof and not decoder.needs_input:
        yield decoder.decompress(b"", _OUTPUT_BYTES)


def _new_decoder(name: str) -> tuple[Any, type[Exception]]:
    """Return a decoder for one member, and the exception that it raises at damage."""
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
