"""Turns texts into a sparse matrix of hashed words and pairs of words, and multiplies by it.

Characters are folded as in curate, so case does not count. A word is a run of letters and digits.
A punctuation mark, a line's end and a character of a script without spaces are each a word too.
A bucket that a text hits n times has the value 1 + ln(n), where n stops at 255.

Saved classifiers depend on every detail here, so a change needs a new version in model.py.
"""

from typing import NamedTuple

import numpy as np

from shardmill.ops.classifier import BUCKET_BITS, BUCKETS
from shardmill.ops.curate.kernels import BASE, ONE, ZERO, U, kernel, mix
from shardmill.ops.curate.kernels.text import DIGIT, KIND_BITS, LETTER, LINE_END, SPACE, fold
from shardmill.ops.curate.matching.words import with_characters
from shardmill.ops.curate.workspace import Texts

_SHIFT = U(64 - BUCKET_BITS)
_COUNT_BITS, _MOST_COUNT = U(8), U(255)
_VALUES = 1 + np.log(np.arange(256).clip(1))  # of a bucket, by its count
_IN_WORD = LETTER | DIGIT
_RETURN = U(ord("\r")) << KIND_BITS | LINE_END
_PIECE_BYTES = 1 << 20  # a longer text is read in pieces, so that it takes no more memory


class Features(NamedTuple):
    """A sparse matrix, with a row for each text and a column for each bucket."""

    entries: np.ndarray  # uint32: a bucket, and in the lowest byte how often the text has it
    edges: np.ndarray  # (texts + 1,): each text's first entry


def features_of(texts: Texts) -> Features:
    """Count how many words and pairs of words of each text hash to each bucket."""
    data = texts.array()
    starts, stops = np.array(texts.starts, np.int64), np.array(texts.stops, np.int64)
    most = np.minimum(4 * (stops - starts), BUCKETS)  # a byte folds to two words at most
    entries, edges = np.empty(most.sum() + 1, np.uint32), np.zeros(len(starts) + 1, np.int64)
    with_characters(lambda *tables: _count(data, starts, stops, *tables, entries, edges))
    return Features(entries[: edges[-1]], edges)


@kernel
def _count(
    data: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    table: np.ndarray,
    known: np.ndarray,
    entries: np.ndarray,
    edges: np.ndarray,
) -> bool:
    """Fill `entries` and `edges`. Return whether `table` had all the characters."""
    counts, words = np.zeros(BUCKETS, np.uint8), np.empty(2 * _PIECE_BYTES + 1, np.uint64)
    n, knows_all, ascii_codes = ZERO, True, table[:128, 0].copy()
    for text in range(len(starts)):
        first, before = n, ONE
        for start in range(starts[text], stops[text], _PIECE_BYTES):
            piece = data[start : min(start + _PIECE_BYTES, stops[text])]
            codes, knows = fold(piece, ascii_codes, table, known)
            knows_all &= knows
            if not knows_all:  # only find the other missing characters, for the next call
                continue
            for at in range(_split(codes, words)):
                word = mix(words[at])
                for bucket in (word >> _SHIFT, (before * BASE + word) >> _SHIFT):
                    count = counts[bucket]
                    entries[n], counts[bucket] = bucket, count + U(count < _MOST_COUNT)
                    n += U(count == 0)
                before = word
        for at in range(first, n):
            bucket = U(entries[at])
            entries[at], counts[bucket] = bucket << _COUNT_BITS | counts[bucket], 0
        edges[text + 1] = n
    return knows_all


@kernel
def _split(codes: np.ndarray, words: np.ndarray) -> np.uint64:
    """Hash the words of `codes` into `words`, and return their number.

    The loop does not branch at a word's end, which the processor could not predict.
    """
    n, at, word, code = ZERO, ONE, ZERO, U(codes[1])
    while code:
        at += ONE
        following = U(codes[at])
        word = (word ^ code) * BASE
        words[n] = word
        goes_on = U(code & _IN_WORD != 0) & U(following & _IN_WORD != 0)
        is_blank = U(code & SPACE != 0) | U(code == _RETURN)
        n += (goes_on | is_blank) ^ ONE
        word, code = word & (ZERO - goes_on), following
    return n


@kernel
def scales_of(entries: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return for each row the factor that gives it length 1, or 0 if it is empty."""
    scales = np.zeros(len(edges) - 1)
    for row in range(len(scales)):
        squares = 0.0
        for entry in entries[edges[row] : edges[row + 1]]:
            squares += _VALUES[entry & _MOST_COUNT] ** 2
        if squares:
            scales[row] = 1 / np.sqrt(squares)
    return scales


@kernel
def multiply(entries: np.ndarray, edges: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the product of each row with the weights."""
    products = np.empty(len(edges) - 1)
    for row in range(len(products)):
        total = 0.0
        for entry in entries[edges[row] : edges[row + 1]]:
            total += _VALUES[entry & _MOST_COUNT] * weights[entry >> _COUNT_BITS]
        products[row] = total
    return products


@kernel
def add_rows(entries: np.ndarray, edges: np.ndarray, factors: np.ndarray, sums: np.ndarray) -> None:
    """Add each row, times its factor, to `sums`."""
    for row, factor in enumerate(factors):
        for entry in entries[edges[row] : edges[row + 1]]:
            sums[entry >> _COUNT_BITS] += _VALUES[entry & _MOST_COUNT] * factor
