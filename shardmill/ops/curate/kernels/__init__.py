"""Curation's loops, compiled by numba.

`text` hashes words, `minhash` signs and compares shingles, `stock` counts the phrases of test
items, and `runs` aligns pages with those items.

In all of them, `words` holds the hashes of many texts' words, and `edges` has where each text's
begin. Indices are unsigned in the inner loops, which spares numba's test for a negative one.
"""

import numpy as np

from shardmill.jit import kernel

__all__ = ["BASE", "ONE", "ZERO", "U", "kernel", "mix", "powers_below", "prefix_hashes"]

U = np.uint64
ZERO, ONE = U(0), U(1)
BASE = U(0x9E3779B97F4A7C15)  # of the polynomial that hashes a run of words


def powers_below(count: int) -> np.ndarray:
    return np.power(BASE, np.arange(count, dtype=np.uint64))


@kernel
def mix(value: np.uint64) -> np.uint64:
    """Apply SplitMix64's finaliser."""
    value = (value ^ (value >> U(30))) * U(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> U(27))) * U(0x94D049BB133111EB)
    return value ^ (value >> U(31))


@kernel
def prefix_hashes(words: np.ndarray) -> np.ndarray:
    """Return sums such that words a up to b hash to `sums[b] - sums[a] * BASE ** (b - a)`."""
    sums, total = np.empty(len(words) + 1, np.uint64), ZERO
    sums[0] = total
    for at in range(len(words)):
        total = total * BASE + words[at]
        sums[at + 1] = total
    return sums
