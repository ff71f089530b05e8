"""Loops over spans of characters. Each span is a range of `chars`, from `starts` to `stops`."""

import numpy as np

from shardmill.ops.curate.kernels import BASE, ONE, ZERO, U, kernel
from shardmill.ops.curate.web.characters import DECIMAL, SPACE

_OPEN, _CLOSE = map(ord, "[]")


def hash_text(text: str) -> int:
    """Return what `hash_of` gives for a text, with no need to compile it."""
    key = 0
    for character in text:
        key = (key + ord(character) + 1) * int(BASE) % 2**64
    return key


_EDIT, _NEEDED = (U(hash_text(note)) for note in ("edit", "citation needed"))


@kernel
def hash_of(chars: np.ndarray, start: int, stop: int) -> np.uint64:
    key = ZERO
    for at in range(U(start), U(stop)):
        key = (key + chars[at] + ONE) * BASE
    return key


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


@kernel
def search(
    chars: np.ndarray, starts: np.ndarray, stops: np.ndarray, places: np.ndarray, firsts: np.uint64
) -> np.ndarray:
    """Search each span for several ASCII phrases at once, by the shift-and algorithm.

    Each character of each phrase has a bit. `places` has the bits at which a character stands, and
    `firsts` those that begin a phrase. The result has a bit set if its phrase matched up to there.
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
def copy(
    source: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    target: np.ndarray,
    new_starts: np.ndarray,
) -> None:
    for span in range(len(starts)):
        start, new_start = U(starts[span]), U(new_starts[span])
        for offset in range(U(stops[span]) - start):
            target[new_start + offset] = source[start + offset]
