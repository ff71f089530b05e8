"""NumPy's own format, as build-nanogpt writes it."""

import io
import math

import numpy as np
from numpy.lib import format as npy_format

from shardmill.errors import ShardmillError


def header(tokens: int, dtype: np.dtype) -> bytes:
    file = io.BytesIO()
    about = {"descr": dtype.str, "fortran_order": False, "shape": (tokens,)}
    npy_format.write_array_header_1_0(file, about)
    return file.getvalue()


def parse(head: bytes, size: int, place: str) -> tuple[np.dtype, int, int] | None:
    """The type, the number of tokens and their offset. None if this is no NPY file."""
    if not head.startswith(npy_format.MAGIC_PREFIX):
        return None
    file = io.BytesIO(head)
    try:
        is_first_version = npy_format.read_magic(file) == (1, 0)
        read = (
            npy_format.read_array_header_1_0
            if is_first_version
            else npy_format.read_array_header_2_0
        )
        shape, by_columns, dtype = read(file)
    except Exception as error:  # its tokenizer raises errors of its own
        raise ShardmillError(f"{place} has a damaged NPY header: {error}") from None
    if dtype.kind not in "iu" or dtype.str.startswith(">") or (by_columns and len(shape) > 1):
        raise ShardmillError(
            f"{place} holds {dtype.str} of shape {shape}, not little-endian token ids row by row"
        )
    tokens, held = math.prod(shape), (size - file.tell()) / dtype.itemsize
    if held != tokens:
        fault = "is truncated" if held < tokens else "is too long"
        raise ShardmillError(
            f"{place} {fault}: its header counts {tokens:,} tokens, and it holds {held:,.10g}. "
            "Copy or make it again"
        )
    return dtype, tokens, file.tell()
