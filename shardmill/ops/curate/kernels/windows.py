"""Finds words, and hashes their windows and segments. matching/windows.py explains all three.

`marks` has a value for each byte of `data`: SPACE, INSIDE, or the weight of the word that begins
there. `ranges` has a row for each part of a document to go through: the document's id, its offset
in `data`, the offsets in the document between which windows may begin, and that by which they end.
"""

import numpy as np

from shardmill.ops.curate.kernels import BASE, ONE, ZERO, U, kernel, mix
from shardmill.ops.curate.kernels.text import WORD, decode_character

SPACE, INSIDE = -1, 0

_HEAVIEST_TERM = 3 * WORD  # so few unspaced characters between white space are one word
_OTHER_BASE = U(0xD1342543DE82EF95)


@kernel
def mark_words(data: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the marks of one text. `weights` has SPACE or a weight for each code point."""
    marks = np.empty(len(data), np.int8)
    at, stop, previous = ZERO, U(len(data)), SPACE
    term, unspaced = ZERO, 0  # where the last white space ended, and the unspaced weight since
    while at < stop:
        weight, size = weights[data[at]], ONE
        if data[at] >= 0x80:
            second = data[at + ONE] if at + ONE < stop else 0
            third = data[at + U(2)] if at + U(2) < stop else 0
            fourth = data[at + U(3)] if at + U(3) < stop else 0
            point, count = decode_character(np.int64(data[at]), second, third, fourth)
            weight, size = weights[point] if count > 1 else np.int8(WORD), U(count)
            marks[at : at + size] = SPACE if weight == SPACE else INSIDE
            unspaced += int(weight) if SPACE < weight < WORD else 0
        marks[at] = INSIDE if (weight == WORD) & (previous == WORD) else weight
        at, previous = at + size, weight
        if unspaced and (weight == SPACE or at == stop):
            if unspaced <= _HEAVIEST_TERM:
                marks[term : at - size if weight == SPACE else at] = INSIDE
                marks[term] = WORD
            unspaced = 0
        term = at if weight == SPACE else term
    return marks


@kernel
def mark_texts(
    data: np.ndarray, starts: np.ndarray, stops: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    marks = np.empty(len(data), np.int8)
    for text in range(len(starts)):
        own = slice(starts[text], stops[text])
        marks[own] = mark_words(data[own], weights)
    return marks


@kernel
def hash_windows(data: np.ndarray, marks: np.ndarray, ranges: np.ndarray, size: int) -> np.ndarray:
    """Return a row for each window: its document, its start and stop, and a hash in two halves."""
    found = [np.int64(0) for _ in range(0)]  # an empty list, whose type numba can tell
    for document, offset, first, last, end in ranges:
        own = slice(offset, offset + end)
        words, starts, stops, ends = _windows(data[own], marks[own], first, last, size)
        sums, other_sums = _sums(words, BASE), _sums(words, _OTHER_BASE)
        for at, until in enumerate(ends):
            key, digest = _hash(sums, at, until), _hash(other_sums, at, until)
            found.extend((document, starts[at], stops[until - 1], key, digest))
    return np.array(found).reshape(-1, 5)


@kernel
def hash_segments(data: np.ndarray, marks: np.ndarray, ranges: np.ndarray, size: int) -> np.ndarray:
    """Return a row for each segment: its document, its start and stop, its anchor and its hash."""
    found = [np.int64(0) for _ in range(0)]  # an empty list, whose type numba can tell
    for document, offset, first, last, end in ranges:
        own = slice(offset, offset + end)
        words, starts, stops, ends = _windows(data[own], marks[own], first, last, size)
        sums = _sums(words, BASE)
        anchors = _anchors(sums, len(ends), size)
        at = 0
        for after in range(1, len(ends) + 1):
            if after == len(ends) or anchors[after] != anchors[at] or after - at > size // 2:
                until = ends[after - 1]
                key, digest = np.int64(mix(U(anchors[at]))), _hash(sums, at, until)
                found.extend((document, starts[at], stops[until - 1], key, digest))
                at = after
    return np.array(found).reshape(-1, 5)


@kernel
def first_equal(keys: np.ndarray, digests: np.ndarray) -> np.ndarray:
    """Return for each row the index of the first row with the same key and digest."""
    firsts, slots = np.empty(len(keys), np.int32), np.full(2 * len(keys), -1, np.int32)
    for row, key in enumerate(keys):
        slot = (key & U(0xFFFFFFFF)) * U(len(slots)) >> U(32)  # the high bits chose the partition
        while slots[slot] >= 0 and (keys[slots[slot]], digests[slots[slot]]) != (key, digests[row]):
            slot = slot + ONE if slot + ONE < len(slots) else ZERO
        if slots[slot] < 0:
            slots[slot] = row
        firsts[row] = slots[slot]
    return firsts


@kernel
def _windows(
    data: np.ndarray, marks: np.ndarray, first: int, last: int, size: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Find the windows of `size` words that begin from byte `first` up to `last`.

    Return their words' hashes, starts and stops, and the number of the word after each window.
    """
    most = min(len(data) - first, last - first + size * WORD)
    words, starts = np.empty(most, np.uint64), np.empty(most, np.int64)
    stops, ends = np.empty(most, np.int64), np.empty(most, np.int64)
    at, stop, count = U(first), U(len(data)), ZERO
    done, held = ZERO, 0  # how many windows are complete, and the weight of the next one so far
    while at < stop and (held or at < last):
        if marks[at] <= INSIDE:
            at += ONE
            continue
        starts[count], held, word = at, held + marks[at], (BASE ^ U(data[at])) * BASE
        at += ONE
        while at < stop and marks[at] == INSIDE:
            word, at = (word ^ word >> U(32) ^ U(data[at])) * BASE, at + ONE
        words[count], stops[count] = mix(word), at
        count += ONE
        while held >= size * WORD:
            ends[done], held = count, held - marks[starts[done]]
            done += ONE
            if done < count and starts[done] >= last:
                return words[:count], starts, stops, ends[:done]
    return words[:count], starts, stops, ends[:done]


@kernel
def _anchors(sums: np.ndarray, count: int, size: int) -> np.ndarray:
    """Return for each window the lowest hash among its runs of half of `size` words."""
    length, choices = size - size // 2, size // 2 + 1
    anchors, lowest, lowest_at = np.empty(count, np.int64), np.int64(0), -1
    for window in range(count):
        # Only the window's last run is new. The others matter once the lowest has been left behind.
        first = window if lowest_at < window else window + choices - 1
        for at in range(first, window + choices):
            run = np.int64(sums[at + length, 0] - sums[at, 0] * sums[length, 1])
            if lowest_at < window or run <= lowest:
                lowest, lowest_at = run, at
        anchors[window] = lowest
    return anchors


@kernel
def _sums(words: np.ndarray, base: np.uint64) -> np.ndarray:
    """Return a row for each prefix of the words: its polynomial, and `base` to its length."""
    sums, total, power = np.empty((len(words) + 1, 2), np.uint64), ZERO, ONE
    sums[0, 0], sums[0, 1] = total, power
    for at, word in enumerate(words):
        total, power = total * base + word, power * base
        sums[at + 1, 0], sums[at + 1, 1] = total, power
    return sums


@kernel
def _hash(sums: np.ndarray, start: int, stop: int) -> np.int64:
    return np.int64(mix(sums[stop, 0] - sums[start, 0] * sums[stop - start, 1]))
