"""Curation's inner loops, which numba compiles.

text.py hashes words, and minhash.py signs and compares documents. For test sets, stock.py counts
the phrases that items share, and runs.py finds the runs of words that documents share with items.
windows.py hashes exact runs of words, to find repeated spans.

In most of them, `words` holds the hashes of many texts' words, and `edges` says where each text's
words begin. The inner loops use unsigned indices (`U`), so numba need not test for negative ones.
"""

import numpy as np

from shardmill.jit import kernel, light_kernel

__all__ = [
    "BASE",
    "ONE",
    "ZERO",
    "U",
    "kernel",
    "light_kernel",
    "mix",
    "powers_below",
    "prefix_hashes",
]

U = np.uint64
ZERO, ONE = U(0), U(1)
BASE = U(0x9E3779B97F4A7C15)  # a run of words hashes to a polynomial in this


def powers_below(count: int) -> np.ndarray:
    """Return the first `count` powers of BASE, from 1."""
    return np.power(BASE, np.arange(count, dtype=np.uint64))


@kernel
def mix(value: np.uint64) -> np.uint64:
    """Scramble the bits of a hash, with SplitMix64's finaliser."""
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
