"""Files of tokens with no header, as nanoGPT and OLMo write them."""

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.shards.formats.base import Candidate, Format, Shard
from shardmill.shards.formats.foreign import check_is_tokens

_LARGEST_HIGH_HALF = 7  # the upper 16 bits of ids below 524,288
_ENOUGH_TO_CONTRADICT = 32  # it takes this many ids to refuse the user's dtype


def infer_dtype(file: Candidate) -> np.dtype:
    """Tell uint16 from uint32. If uint32 is read as uint16, every second id is near zero."""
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
            f"{path} is truncated, or not {dtype}: {size:,} bytes are not a whole number of tokens"
        )
    return dtype


def _detect(file: Candidate) -> Shard:
    check_is_tokens(file)
    return file.as_shard("raw", infer_dtype(file))


FORMAT = Format("raw", ".bin", _detect)
