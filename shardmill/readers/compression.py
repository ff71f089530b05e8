"""Decompression that goes by content, reads every member, and notices a missing end."""

import re
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from shardmill.readers.rows import DamagedFile

SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
_MAGIC = {
    "gzip": re.compile(rb"\x1f\x8b\x08"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),  # pzstd skips a frame first
    "bzip2": re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
    "xz": re.compile(rb"\xfd7zXZ\x00"),
}
_OUTPUT_BYTES = 1 << 18
# zstandard cannot bound its output, and a byte may expand 32,768 times, so it is fed in sips.
_INPUT_BYTES = {"gzip": 16384, "zstd": 2048, "bzip2": 16384, "xz": 16384}


def compression_of(head: bytes) -> str | None:
    return next((name for name, magic in _MAGIC.items() if magic.match(head)), None)


def decompress(chunks: Iterable[bytes], name: str) -> Iterator[bytes]:
    decoder = None
    for data in _in_steps(chunks, _INPUT_BYTES[name]):
        while data:
            if decoder is None:
                data = data.lstrip(b"\0")  # padding between members
                if not data:
                    break
                decoder, failure = _new_decoder(name)
            try:
                yield from _expand(decoder, data)
            except failure as error:
                raise DamagedFile(f"the {name} data is damaged from here on ({error})") from None
            data = b""
            if decoder.eof:
                data, decoder = decoder.unused_data, None
    if decoder is not None:
        raise DamagedFile(f"the {name} data is truncated here; copy or download the file again")


def _in_steps(chunks: Iterable[bytes], step: int) -> Iterator[bytes]:
    """Cut at fixed offsets, so that what is saved from damage does not depend on the network."""
    rest = b""
    for chunk in chunks:
        data = rest + chunk
        whole = len(data) - len(data) % step
        for start in range(0, whole, step):
            yield data[start : start + step]
        rest = data[whole:]
    yield rest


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
