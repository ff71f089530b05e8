"""llm.c's shard format, and our stamp in its unused header words."""

import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.io.atomic import atomic_file
from shardmill.tokenizer.known import KNOWN

HEADER_BYTES = 1024
MAX_BYTES = 2**31 - 1  # llm.c's loader seeks with an int
UNKNOWN_FINGERPRINT = "0" * 32

_MAGIC_AND_VERSION = {2: (20240520, 1), 4: (20240801, 7)}  # by bytes per token
_START = struct.Struct("<3i")  # magic, version, tokens
_STAMP = struct.Struct("<4sIiI16s")  # tag, version, delimiter, vocabulary size, fingerprint
_STAMP_TAG, _STAMP_VERSION = b"MILL", 1


@dataclass(frozen=True)
class Stamp:
    fingerprint: str
    vocab_size: int
    delimiter: int | None


def header(tokens: int, dtype: np.dtype, stamp: Stamp | None = None) -> bytes:
    """The stamp is left out where the magic says the same, so that those shards are llm.c's."""
    width = np.dtype(dtype).itemsize
    words = _START.pack(*_MAGIC_AND_VERSION[width], tokens)
    implied = [
        Stamp(k.fingerprint, k.vocab_size, k.delimiter) for k in KNOWN if k.token_size == width
    ]
    if stamp is not None and stamp not in implied:
        delimiter = -1 if stamp.delimiter is None else stamp.delimiter
        fingerprint = bytes.fromhex(stamp.fingerprint)
        words += _STAMP.pack(_STAMP_TAG, _STAMP_VERSION, delimiter, stamp.vocab_size, fingerprint)
    return words.ljust(HEADER_BYTES, b"\0")


def write_shard(path: str | Path, tokens: np.ndarray) -> None:
    """Write uint16 or uint32 tokens as a shard with no stamp."""
    with atomic_file(Path(path)) as file:
        file.write(header(len(tokens), tokens.dtype))
        file.write(np.ascontiguousarray(tokens).data)


def has_magic(head: bytes) -> bool:
    return any(
        head.startswith(struct.pack("<i", magic)) for magic, _ in _MAGIC_AND_VERSION.values()
    )


def parse(head: bytes, size: int, place: str) -> tuple[np.dtype, int, Stamp | None] | None:
    """The type, the number of tokens and the stamp. None if this is no llm.c shard."""
    magic, version, tokens = _START.unpack_from(head.ljust(_START.size, b"\0"))
    width = next((w for w, (m, _) in _MAGIC_AND_VERSION.items() if m == magic), None)
    if width is None:
        _check_not_damaged(head, size, tokens, place)
        return None
    if size < HEADER_BYTES:
        raise ShardmillError(f"{place} is truncated: it ends inside its header. Copy it again")
    if version != _MAGIC_AND_VERSION[width][1]:
        raise ShardmillError(f"{place} has an llm.c header of unknown version {version}")
    held = (size - HEADER_BYTES) / width
    if held != tokens:
        fault = "is truncated" if held < tokens else "is too long"
        raise ShardmillError(
            f"{place} {fault}: its header counts {tokens:,} tokens, and it holds {held:,.10g}. "
            "Copy or make it again"
        )
    return np.dtype(f"<u{width}"), tokens, _parse_stamp(head, place)


def _parse_stamp(head: bytes, place: str) -> Stamp | None:
    tag, version, delimiter, vocab_size, fingerprint = _STAMP.unpack_from(head, _START.size)
    if tag != _STAMP_TAG:
        return None
    if version > _STAMP_VERSION:
        raise ShardmillError(f"{place} was written by a newer shardmill: upgrade to read it")
    return Stamp(fingerprint.hex(), vocab_size, None if delimiter < 0 else delimiter)


def _check_not_damaged(head: bytes, size: int, tokens: int, place: str) -> None:
    """A header with a wrong magic would otherwise pass for 512 tokens of a bare file."""
    count_fits = tokens > 0 and size - HEADER_BYTES in (2 * tokens, 4 * tokens)
    if count_fits and not any(head[64:HEADER_BYTES]):
        raise ShardmillError(f"{place} has an llm.c header with a damaged or unknown magic number")
