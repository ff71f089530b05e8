"""Files of tokens with no header, as nanoGPT and OLMo write them."""

import codecs

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.shards.formats.base import Candidate, Format, Shard

_OTHER_FORMATS = {
    b"PAR1": "Parquet",
    b"ARROW1": "Arrow",
    b"\x1f\x8b\x08": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"PK\x03\x04": "zip",
    b"MMIDIDX\0\0": "a Megatron index",
}
_LARGEST_HIGH_HALF = 7  # ids below 524,288
_ENOUGH_TO_CONTRADICT = 32


def other_format(head: bytes) -> str | None:
    """What a file is, if it is plainly not tokens."""
    for magic, name in _OTHER_FORMATS.items():
        if head.startswith(magic):
            return name
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return None
    return "text" if len(text) > 4 and not any(c < "\t" or "\r" < c < " " for c in text) else None


def check_is_tokens(file: Candidate) -> None:
    if other := other_format(file.head):
        raise ShardmillError(
            f"{file.path} holds {other}, not tokens. Text goes through `shardmill prep`. "
            "If it should be a shard, fetch it again or unpack it"
        )


def infer_dtype(file: Candidate) -> np.dtype:
    """uint32 shows itself: read as uint16, every second token is next to zero."""
    head, size, given, path = file.head, file.size, file.dtype, file.path
    halves = np.frombuffer(head, "<u2", len(head) // 4 * 2).reshape(-1, 2)
    low, high = halves.max(axis=0, initial=0).tolist()
    seen = np.dtype("<u4" if high <= _LARGEST_HIGH_HALF < low else "<u2")
    is_clear = len(halves) >= _ENOUGH_TO_CONTRADICT and max(low, high) > 255
    if given is not None and given != seen and is_clear:
        sign = "every second id is near zero" if seen == "<u4" else "its ids run into the millions"
        raise ShardmillError(f"{path} is not {given}: read that way, {sign}. Its dtype is {seen}")
    dtype = seen if given is None else given
    if size % dtype.itemsize:
        raise ShardmillError(
            f"{path} is truncated, or not {dtype}: {size:,} bytes are no whole number of tokens"
        )
    return dtype


def _detect(file: Candidate) -> Shard:
    check_is_tokens(file)
    return file.as_shard("raw", infer_dtype(file))


FORMAT = Format("raw", ".bin", _detect)
