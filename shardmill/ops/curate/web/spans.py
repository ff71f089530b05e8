"""Loops over spans of characters. Each span is a range of `chars`, from `starts` to `stops`."""

import functools
import itertools

import numpy as np

from shardmill.ops.curate.kernels import BASE, ONE, ZERO, U, kernel, light_kernel
from shardmill.ops.curate.kernels.text import decode_character
from shardmill.ops.curate.web.characters import DECIMAL, SPACE

BLANK, _OPEN, _CLOSE = map(ord, " []")


def hash_text(text: str) -> int:
    """Return what `hash_of` gives for a text, with no need to compile it."""
    key = 0
    for character in text:
        key = (key + ord(character) + 1) * int(BASE) % 2**64
    return key


_EDIT, _NEEDED = (U(hash_text(note)) for note in ("edit", "citation needed"))


@light_kernel
def extend(key: np.uint64, char: np.uint32) -> np.uint64:
    """Return the hash of a text with one more character. That of an empty text is 0."""
    return (key + char + ONE) * BASE


@light_kernel
def hash_of(chars: np.ndarray, start: int, stop: int) -> np.uint64:
    key = ZERO
    for at in range(U(start), U(stop)):
        key = extend(key, chars[at])
    return key


@light_kernel
def decode(
    data: np.ndarray, starts: np.ndarray, stops: np.ndarray, kinds: np.ndarray, chars: np.ndarray
) -> bool:
    """Decode ranges of UTF-8 into `chars`, with a blank after each, and move the ranges to there.

    Return whether `kinds` has all of the characters.
    """
    count, knows_all = ZERO, True
    for span in range(len(starts)):
        at, stop = U(starts[span]), U(stops[span])
        starts[span] = count
        while at < stop:
            point, size = np.int64(data[at]), 1
            if point >= 0x80:
                second = data[at + ONE] if at + ONE < stop else 0
                third = data[at + U(2)] if at + U(2) < stop else 0
                fourth = data[at + U(3)] if at + U(3) < stop else 0
                point, size = decode_character(point, second, third, fourth)
                knows_all &= kinds[point] != 0
            chars[count] = point
            at, count = at + U(size), count + ONE
        stops[span], chars[count] = count, BLANK
        count += ONE
    return knows_all


@kernel
def find(chars: np.ndarray, kinds: np.ndarray, kind: int) -> np.ndarray:
    """Return the index of each character of a kind."""
    found, count = np.empty(len(chars) + 1, np.int64), ZERO
    for at in range(len(chars)):
        found[count] = at
        count += U(kinds[chars[at]] & kind != 0)
    return found[:count]


@kernel
def hash_each(chars: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    keys = np.empty(len(starts), np.uint64)
    for span in range(len(starts)):
        keys[span] = hash_of(chars, starts[span], stops[span])
    return keys


@kernel
def strip(chars: np.ndarray, kinds: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> None:
    """Move the ends of each span inwards, past any white space."""
    for span in range(len(starts)):
        while starts[span] < stops[span] and kinds[chars[stops[span] - 1]] & SPACE:
            stops[span] -= 1
        while starts[span] < stops[span] and kinds[chars[starts[span]]] & SPACE:
            starts[span] += 1


@functools.cache
def search_tables(phrases: tuple[str, ...]) -> tuple[np.ndarray, np.uint64, list[int]]:
    """Give each character of some ASCII phrases a bit, of 64 in all.

    Return the bits that each code matches in any case, the bits that begin a phrase, and the
    number of the bit after each phrase.
    """
    places = np.zeros(128, np.uint64)
    for bit, character in enumerate("".join(phrases)):
        places[[ord(character), ord(character.upper())]] |= 1 << bit
    ends = list(itertools.accumulate(map(len, phrases)))
    return places, U(sum(1 << bit for bit in [0, *ends[:-1]])), ends


@kernel
def search(
    chars: np.ndarray, starts: np.ndarray, stops: np.ndarray, places: np.ndarray, firsts: np.uint64
) -> np.ndarray:
    """Search each span for several phrases at once, by the shift-and algorithm.

    A span's result has the bit of each character up to which a phrase matched.
    """
    found = np.empty(len(starts), np.uint64)
    for span in range(len(starts)):
        matches = ever = ZERO
        for at in range(U(starts[span]), U(stops[span])):
            matches = (matches << ONE | firsts) & places[min(U(chars[at]), U(127))]
            ever |= matches
        found[span] = ever
    return found


@kernel
def _citation_at(chars: np.ndarray, kinds: np.ndarray, start: int, stop: int) -> int:
    """Return the length of the "[12]", "[]", "[edit]" or "[citation needed]" at `start`, or 0."""
    at, are_digits = start + 1, DECIMAL
    while at < stop and chars[at] != _CLOSE and chars[at] != _OPEN:
        are_digits &= kinds[chars[at]]
        at += 1
    if at == stop or chars[at] != _CLOSE:
        return 0
    return at + 1 - start if are_digits or hash_of(chars, start + 1, at) in (_EDIT, _NEEDED) else 0


@kernel
def count_citations(
    chars: np.ndarray, kinds: np.ndarray, starts: np.ndarray, stops: np.ndarray
) -> np.ndarray:
    counts = np.zeros(len(starts), np.int64)
    for span in range(len(starts)):
        for at in range(starts[span], stops[span]):
            if chars[at] == _OPEN and _citation_at(chars, kinds, at, stops[span]):
                counts[span] += 1
    return counts


@kernel
def cut_citations(
    chars: np.ndarray, kinds: np.ndarray, starts: np.ndarray, stops: np.ndarray
) -> None:
    """Close up each span's characters over its citations, and move its stop."""
    for span in range(len(starts)):
        at = end = starts[span]
        while at < stops[span]:
            size = _citation_at(chars, kinds, at, stops[span]) if chars[at] == _OPEN else 0
            if size:
                at += size
            else:
                chars[end] = chars[at]
                at, end = at + 1, end + 1
        stops[span] = end


@kernel
def move(values: np.ndarray, starts: np.ndarray, stops: np.ndarray, new_starts: np.ndarray) -> None:
    """Move each span towards the front of an array."""
    for span in range(len(starts)):
        start, new_start = U(starts[span]), U(new_starts[span])
        for offset in range(U(stops[span]) - start):
            values[new_start + offset] = values[start + offset]
