"""Decodes tokens in a numba loop, for jobs large enough to repay numba's start of half a second."""

import numpy as np

from shardmill.jit import copy_16, kernel

SPARE_BYTES = 16


@kernel
def decode(
    tokens: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    shifts: np.ndarray,
    table: np.ndarray,
    offsets: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Decode ranges of valid ids. Return their bytes in one array, and each range's offset in it.

    `table` and `offsets` come from a `ByteTable`, with SPARE_BYTES of padding after the data.
    `shifts` has the number to add to each range's first id. The first loop adds up the size, and
    the second copies.
    """
    size, one = SPARE_BYTES, np.uint64(1)
    for text in range(len(starts)):
        shift = shifts[text]
        for token in tokens[starts[text] : stops[text]]:
            entry, shift = np.uint64(token + shift), 0
            size += offsets[entry + one] - offsets[entry]
    data, edges, at = np.empty(size, np.uint8), np.zeros(len(starts) + 1, np.int64), 0
    target, source = np.int64(data.ctypes.data), np.int64(table.ctypes.data)
    for text in range(len(starts)):
        shift = shifts[text]
        for token in tokens[starts[text] : stops[text]]:
            entry, shift = np.uint64(token + shift), 0
            start, length = offsets[entry], offsets[entry + one] - offsets[entry]
            # Always copy 16 bytes, which needs no branch. The next token overwrites the excess.
            copy_16(target + at, source + start)
            for more in range(16, length, 16):
                copy_16(target + at + more, source + start + more)
            at += length
        edges[text + 1] = at
    return data[:at], edges
