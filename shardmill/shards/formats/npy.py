"""NumPy's own format, as build-nanogpt writes it."""

import io
import math

from numpy.lib import format as npy_format

from shardmill.errors import ShardmillError
from shardmill.shards.formats.base import Candidate, Format, Shard, Vocabulary, check_length


def _header(tokens: int, vocabulary: Vocabulary) -> bytes:
    buffer = io.BytesIO()
    fields = {"descr": vocabulary.dtype.str, "fortran_order": False, "shape": (tokens,)}
    npy_format.write_array_header_1_0(buffer, fields)
    return buffer.getvalue()


def _detect(file: Candidate) -> Shard | None:
    if not file.head.startswith(npy_format.MAGIC_PREFIX):
        return None
    head = io.BytesIO(file.head)
    try:
        if npy_format.read_magic(head) == (1, 0):
            shape, by_columns, dtype = npy_format.read_array_header_1_0(head)
        else:
            shape, by_columns, dtype = npy_format.read_array_header_2_0(head)
    except Exception as error:  # NumPy's parser raises errors of its own
        raise ShardmillError(f"{file.path} has a damaged NPY header: {error}") from None
    if dtype.kind not in "iu" or dtype.str.startswith(">") or (by_columns and len(shape) > 1):
        raise ShardmillError(
            f"{file.path} holds {dtype.str} of shape {shape}, not little-endian ids row by row"
        )
    held = (file.size - head.tell()) / dtype.itemsize
    check_length(file.path, held, math.prod(shape), "its header")
    return file.as_shard("npy", dtype, head.tell())


FORMAT = Format(
    "npy", ".npy", _detect, (npy_format.MAGIC_PREFIX,), delimiter_side="before", header=_header
)
