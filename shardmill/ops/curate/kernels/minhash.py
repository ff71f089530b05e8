"""The loops of near dedup: they make shingles, sign them, find candidates, and compare pairs."""

from typing import Any

import numpy as np

from shardmill.ops.curate.kernels import (
    BASE,
    ONE,
    ZERO,
    U,
    kernel,
    mix,
    powers_below,
    prefix_hashes,
)

SHINGLE_WORDS = 5
HASHES = 128  # in a MinHash signature
NEIGHBOURS = 16  # a row is compared with this many at its bucket's start, and just before it
NO_CANDIDATE = np.iinfo(np.int64).max

_BINARY_WORDS = 20  # the width of a shingle that has only two distinct words
_WIDEST = 160  # words, in a shingle that recurs
_POWERS = powers_below(_WIDEST + 1)
_BAND = U(0xD1B54A32D192ED03)  # sets the keys of one band apart from another's
_PASSAGE_BREAK = 3  # this many shared shingles in a row end a passage; fewer may be chance


@kernel
def shingles_of(words: np.ndarray, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the hashes of the texts' shingles, in order, and where each text's shingles begin.

    A shingle is a run of SHINGLE_WORDS words, or all of a shorter text.
    """
    found, ends = np.empty_like(words), np.zeros_like(edges)
    for text in range(len(edges) - 1):
        own_words = words[edges[text] : edges[text + 1]]
        sums = prefix_hashes(own_words)
        width = min(SHINGLE_WORDS, len(sums) - 1)
        ends[text + 1] = ends[text] + (len(sums) - width if width else 0)
        own, later, power = found[ends[text] : ends[text + 1]], sums[width:], _POWERS[width]
        for at in range(len(own)):
            own[at] = later[at] - sums[at] * power
        _widen_repeats(own, sums)
        _widen_binary(own, own_words, sums)
    return found[: ends[-1]], ends


@kernel
def _widen_repeats(shingles: np.ndarray, sums: np.ndarray) -> None:
    """Keep doubling the width of a shingle that recurs in its text with different words after it.

    A small alphabet has so few runs of five words that all its long texts would otherwise be alike.
    """
    places, width = _maybe_repeated(shingles), SHINGLE_WORDS
    while len(places) and width < _WIDEST:
        width *= 2
        table = _new_table(len(places))
        wider, firsts = np.empty(len(places), np.uint64), np.empty(len(places), np.int64)
        keys, diverges = np.empty(len(places), np.uint64), np.zeros(len(places), np.bool_)
        for n, at in enumerate(places):
            stop = min(at + width, len(sums) - 1)
            keys[n], wider[n] = shingles[at], sums[stop] - sums[at] * _POWERS[stop - at]
            firsts[n] = _insert(table, keys, n)
            diverges[firsts[n]] |= wider[n] != wider[firsts[n]]
        count = 0
        for n in range(len(places)):
            if diverges[firsts[n]]:
                shingles[places[n]], places[count] = wider[n], places[n]
                count += 1
        places = places[:count]


@kernel
def _widen_binary(shingles: np.ndarray, words: np.ndarray, sums: np.ndarray) -> None:
    """Widen each shingle of only two distinct words. Even short texts share those by chance."""
    for at in range(len(words) - SHINGLE_WORDS + 1):
        first = second = words[at]
        for later in range(at + 1, at + SHINGLE_WORDS):
            if second == first:
                second = words[later]
            elif words[later] != first and words[later] != second:
                break
        else:
            stop = min(at + _BINARY_WORDS, len(words))
            shingles[at] = mix(shingles[at]) + sums[stop] - sums[at] * _POWERS[stop - at]


@kernel
def _maybe_repeated(keys: np.ndarray) -> np.ndarray:
    """Return the places of all keys that recur, and of a few others. Its loops do not branch."""
    seen = np.zeros(16 * len(keys), np.uint8)
    for key in keys:
        slot = (key >> U(32)) * U(len(seen)) >> U(32)
        seen[slot] = seen[slot] << 1 | 1
    places, count = np.empty(len(keys), np.int64), ZERO
    for at, key in enumerate(keys):
        places[count] = at
        count += U(seen[(key >> U(32)) * U(len(seen)) >> U(32)] > 1)
    return places[:count]


@kernel
def _new_table(count: int) -> np.ndarray:
    """Return a hash table for `count` keys. A slot holds a key's place plus 1, or 0 if empty."""
    return np.zeros(4 * count + 1, np.uint32)


@kernel
def _insert(table: np.ndarray, keys: np.ndarray, place: int) -> int:
    """Add `keys[place]` unless the table has it. Return the place at which that key came first."""
    key = keys[place]
    slot = (key & U(0xFFFFFFFF)) * U(len(table)) >> U(32)
    while table[slot] and keys[table[slot] - 1] != key:
        slot = slot + ONE if slot + ONE < U(len(table)) else ZERO
    if not table[slot]:
        table[slot] = place + 1
    return int(table[slot]) - 1


@kernel
def compare(ours: np.ndarray, theirs: np.ndarray) -> tuple[int, int, int, int]:
    """Count the distinct shingles in both texts, in ours alone, and in theirs alone.

    Also return the length in words of the longest passage that only ours has.
    """
    keys, table = np.concatenate((theirs, ours)), _new_table(len(ours) + len(theirs))
    is_shared, in_theirs, shared, added = np.zeros(len(theirs), np.bool_), 0, 0, 0
    for at in range(len(theirs)):
        in_theirs += _insert(table, keys, at) == at
    longest, start, last = 0, 0, -1 - _PASSAGE_BREAK
    for at in range(len(ours)):
        first = _insert(table, keys, len(theirs) + at)
        if first < len(theirs):
            shared += not is_shared[first]
            is_shared[first] = True
            continue
        added += first == len(theirs) + at
        if at - last > _PASSAGE_BREAK:
            start = at
        # Inside a text, the shingles that touch a passage reach past it on both sides.
        is_inside = start > 0 and at < len(ours) - 1
        last = at
        longest = max(longest, at + 1 - start - (SHINGLE_WORDS - 1 if is_inside else 0))
    return shared, added, in_theirs - shared, longest


@kernel
def sign(
    all_shingles: np.ndarray, edges: np.ndarray, keys: np.ndarray, sketches: np.ndarray
) -> None:
    """Compute each text's MinHash signature, and keep two summaries of it.

    `keys` (texts, bands) gets a hash of each band. `sketches` (texts, 2) gets one bit of each hash.
    """
    factors, terms = np.empty(HASHES, np.uint32), np.empty(HASHES, np.uint32)
    for k in range(HASHES):
        random = mix(U(k + 1) * BASE)
        factors[k], terms[k] = random | ONE, random >> U(32)
    lowest, width = np.empty(HASHES, np.uint32), HASHES // keys.shape[1]
    for text in range(len(keys)):
        lowest[:] = 0xFFFFFFFF
        shingles = all_shingles[edges[text] : edges[text + 1]]
        last = len(shingles) - 1
        for at in range(0, len(shingles), 4):  # four at once, for fewer loads and stores
            a = np.uint32(shingles[at] >> U(32))
            b = np.uint32(shingles[min(at + 1, last)] >> U(32))
            c = np.uint32(shingles[min(at + 2, last)] >> U(32))
            d = np.uint32(shingles[min(at + 3, last)] >> U(32))
            for k in range(HASHES):
                f, t = factors[k], terms[k]
                first = min(np.uint32(a * f + t), np.uint32(b * f + t))
                second = min(np.uint32(c * f + t), np.uint32(d * f + t))
                lowest[k] = min(lowest[k], min(first, second))
        for band in range(keys.shape[1]):
            key = U(band + 1) * _BAND
            for k in range(band * width, (band + 1) * width):
                key = (key ^ U(lowest[k])) * BASE
                key ^= key >> U(32)
            keys[text, band] = mix(key)
        for half in range(2):
            bits = ZERO
            for k in range(64 * half, 64 * half + 64):
                bits = bits << ONE | mix(U(lowest[k])) >> U(63)
            sketches[text, half] = bits


@kernel
def _count_bits(bits: np.uint64) -> Any:
    bits -= (bits >> ONE) & U(0x5555555555555555)
    bits = (bits & U(0x3333333333333333)) + ((bits >> U(2)) & U(0x3333333333333333))
    bits = (bits + (bits >> U(4))) & U(0x0F0F0F0F0F0F0F0F)
    return np.int64(bits * U(0x0101010101010101) >> U(56))


@kernel
def find_candidates(
    keys: np.ndarray, sketches: np.ndarray, most_bits: int, found: np.ndarray
) -> None:
    """For each row, find earlier ones with its key whose sketches differ in at most `most_bits`.

    `found` (rows, 3) gets the earliest such row or -1, the closest, and the closest's distance.
    """
    first = 0
    for row in range(len(keys)):
        if keys[row] != keys[first]:
            first = row
        earliest, closest, least, other = -1, -1, most_bits + 1, first
        while other < row and least:
            distance = _count_bits(sketches[row, 0] ^ sketches[other, 0])
            distance += _count_bits(sketches[row, 1] ^ sketches[other, 1])
            if distance < least:
                earliest = other if earliest < 0 else earliest
                closest, least = other, distance
            other += 1
            if other == first + NEIGHBOURS:
                other = max(other, row - NEIGHBOURS)
        found[row, 0], found[row, 1], found[row, 2] = earliest, closest, least


@kernel
def keep_lowest(lowest: np.ndarray, rows: np.ndarray, values: np.ndarray) -> None:
    """Insert each value into its row of `lowest`, which stays sorted and has no value twice."""
    for number in range(len(rows)):
        row, value = lowest[rows[number]], values[number]
        for at in range(len(row)):
            if value == row[at]:
                break
            if value < row[at]:
                row[at], value = value, row[at]
