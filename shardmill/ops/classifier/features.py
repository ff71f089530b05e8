"""Turns texts into counts of hashed words and pairs of words."""

from typing import NamedTuple

import numpy as np

from shardmill.ops.curate.kernels import BASE, ONE, ZERO, U, kernel
from shardmill.ops.curate.matching.words import words_of
from shardmill.ops.curate.workspace import Texts

_BUCKET_BITS, _COUNT_BITS = 20, U(8)
BUCKETS = 1 << _BUCKET_BITS
_SHIFT, _MOST = U(64 - _BUCKET_BITS), U(255)
_TERM_FREQUENCY = np.log(np.arange(256).clip(1)) + 1


class Features(NamedTuple):
    """A sparse matrix, with a row for each text and a column for each bucket."""

    entries: np.ndarray  # uint32: a bucket, and in the low byte its count
    edges: np.ndarray  # (texts + 1,): each text's first entry


def features_of(texts: Texts) -> Features:
    words = words_of(texts, with_symbols=True)
    return Features(*_count(words.hashes, words.edges))


@kernel
def _count(words: np.ndarray, word_edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    entries, edges = np.empty(2 * len(words) + 1, np.uint32), np.zeros_like(word_edges)
    counts, n = np.zeros(BUCKETS, np.uint8), ZERO
    for text in range(len(edges) - 1):
        first, before = n, ONE
        for word in words[word_edges[text] : word_edges[text + 1]]:
            for bucket in (word >> _SHIFT, (before * BASE + word) >> _SHIFT):
                count = counts[bucket]
                entries[n], counts[bucket] = bucket, count + U(count < _MOST)
                n += U(count == 0)
            before = word
        for at in range(first, n):
            bucket = U(entries[at])
            entries[at], counts[bucket] = bucket << _COUNT_BITS | counts[bucket], 0
        edges[text + 1] = n
    return entries[:n], edges


@kernel
def products(entries: np.ndarray, edges: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Multiply each text's tf-idf, scaled to length 1, by the weights."""
    found = np.zeros(len(edges) - 1)
    for text in range(len(found)):
        total = squares = 0.0
        for entry in entries[edges[text] : edges[text + 1]]:
            bucket = entry >> _COUNT_BITS
            value = _TERM_FREQUENCY[entry & _MOST] * table[bucket, 0]
            total += value * table[bucket, 1]
            squares += value * value
        if squares:
            found[text] = total / np.sqrt(squares)
    return found
