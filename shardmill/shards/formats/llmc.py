"""llm.c's format: a header of 1,024 bytes, and then the tokens.

The header's magic number implies GPT-2 or Llama-3. For any other vocabulary or delimiter we add a
*stamp* that names it, in words of the header that llm.c does not use.
"""

import struct
from dataclasses import replace

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.shards.formats.base import Candidate, Format, Shard, Vocabulary, check_length

HEADER_BYTES = 1024
# The vocabulary that each of llm.c's two headers implies, by bytes per token.
IMPLIED = {
    2: Vocabulary(np.dtype("<u2"), 50256, "gpt2", "135afd6ed22c52a738e8b5a8d8e96b6b", 50257),
    4: Vocabulary(np.dtype("<u4"), 128000, "llama3", "d890fdf7149a40bf05f29e7ecf59929b", 128256),
}

_MAGIC_AND_VERSION = {2: (20240520, 1), 4: (20240801, 7)}  # by bytes per token
_START = struct.Struct("<3i")  # magic, version, tokens
_STAMP = struct.Struct("<4sIiI16s")  # tag, version, delimiter, vocabulary size, fingerprint
_STAMP_TAG, _STAMP_VERSION = b"MILL", 1


def header(tokens: int, dtype: np.dtype, stamp: bytes = b"") -> bytes:
    start = _START.pack(*_MAGIC_AND_VERSION[np.dtype(dtype).itemsize], tokens)
    return (start + stamp).ljust(HEADER_BYTES, b"\0")


def _stamped_header(tokens: int, vocabulary: Vocabulary) -> bytes:
    """Return a header. It has no stamp if the magic says the same, so it equals llm.c's own."""
    implied = IMPLIED[vocabulary.dtype.itemsize]
    if replace(vocabulary, name=implied.name) == implied:
        return header(tokens, vocabulary.dtype)
    delimiter = -1 if vocabulary.delimiter is None else vocabulary.delimiter
    size = vocabulary.vocab_size or 0
    fingerprint = bytes.fromhex(vocabulary.fingerprint or "")
    stamp = _STAMP.pack(_STAMP_TAG, _STAMP_VERSION, delimiter, size, fingerprint)
    return header(tokens, vocabulary.dtype, stamp)


def _detect(file: Candidate) -> Shard | None:
    magic, version, tokens = _START.unpack_from(file.head.ljust(_START.size, b"\0"))
    width = next((w for w, (m, _) in _MAGIC_AND_VERSION.items() if m == magic), None)
    if width is None:
        # A header with a wrong magic would otherwise pass for 512 tokens of a raw file.
        count_fits = tokens > 0 and file.size - HEADER_BYTES in (2 * tokens, 4 * tokens)
        if count_fits and not any(file.head[64:HEADER_BYTES]):
            raise ShardmillError(
                f"{file.path} has an llm.c header with a damaged or unknown magic number"
            )
        return None
    if file.size < HEADER_BYTES:
        raise ShardmillError(f"{file.path} is truncated: it ends inside its header. Copy it again")
    if version != _MAGIC_AND_VERSION[width][1]:
        raise ShardmillError(f"{file.path} has an llm.c header of unknown version {version}")
    check_length(file.path, (file.size - HEADER_BYTES) / width, tokens, "its header")
    dtype = np.dtype(f"<u{width}")
    return file.as_shard("llmc", dtype, HEADER_BYTES, stamp=_read_stamp(file, dtype))


def _read_stamp(file: Candidate, dtype: np.dtype) -> Vocabulary | None:
    tag, version, delimiter, vocab_size, fingerprint = _STAMP.unpack_from(file.head, _START.size)
    if tag != _STAMP_TAG:
        return None
    if version > _STAMP_VERSION:
        raise ShardmillError(f"{file.path} was written by a newer shardmill: upgrade to read it")
    vocabulary = Vocabulary(dtype, None if delimiter < 0 else delimiter)
    if not any(fingerprint):  # the vocabulary was unknown when the shard was written
        return vocabulary
    return replace(vocabulary, fingerprint=fingerprint.hex(), vocab_size=vocab_size)


FORMAT = Format(
    "llmc",
    ".bin",
    _detect,
    magic=tuple(struct.pack("<i", magic) for magic, _ in _MAGIC_AND_VERSION.values()),
    delimiter_side="before",
    max_bytes=2**31 - 1 - HEADER_BYTES,  # llm.c's loader seeks with an int
    header=_stamped_header,
)
