"""Fills a budget of tokens with documents in the order of their keys, without sorting them all."""

from collections.abc import Callable, Iterator

import numpy as np
import xxhash

LAST_KEY = (1 << 64) - 1

_DIGIT_BITS = 16
_DIGITS = 1 << _DIGIT_BITS
_TOKENS_TO_SORT = 1 << 22  # documents with so few tokens in all are few enough to sort in memory

Keyed = Iterator[tuple[np.ndarray, np.ndarray]]  # batches of documents' keys and lengths


def random_keys(purpose: str, seed: int, source: int, numbers: np.ndarray) -> np.ndarray:
    """Return a random key for each of a source's documents, given their numbers.

    Every operation here can be undone, so no two documents of a job get the same key.
    """
    keys = numbers.astype(np.uint64) + np.uint64(source << 44)
    for round in range(2):
        keys ^= np.uint64(xxhash.xxh3_64_intdigest(f"{purpose} {seed}".encode(), round))
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):  # SplitMix64's
            keys = (keys ^ (keys >> shift)) * np.uint64(factor)
        keys ^= keys >> 31
    return keys


def fill(documents: Callable[[], Keyed], room: int) -> tuple[int, int]:
    """Return the lowest key whose documents do not all fit, and the room that lower keys leave.

    If all fit, the key is `LAST_KEY + 1`. This is a radix select: each call of `documents()` finds
    the next digit of the key, until the documents that begin with those digits are few.
    """

    def between(first: int, last: int) -> Keyed:
        for keys, lengths in documents():
            is_inside = (first <= keys) & (keys <= last)
            yield keys[is_inside], lengths[is_inside]

    first, last = 0, LAST_KEY
    for shift in range(64 - _DIGIT_BITS, -1, -_DIGIT_BITS):
        tokens = np.zeros(_DIGITS, np.int64)
        for keys, lengths in between(first, last):
            np.add.at(tokens, (keys >> shift) % _DIGITS, lengths)
        digit = int(tokens.cumsum().searchsorted(room, "right"))
        room -= int(tokens[:digit].sum())
        first += digit << shift
        last = first + (1 << shift) - 1
        if digit == _DIGITS or first == last:
            return first, room
        if tokens[digit] <= _TOKENS_TO_SORT:
            break

    keys, lengths = map(np.concatenate, zip(*between(first, last), strict=True))
    order = keys.argsort()
    key = keys[order[lengths[order].cumsum().searchsorted(room, "right")]]
    return int(key), room - int(lengths[keys < key].sum())
