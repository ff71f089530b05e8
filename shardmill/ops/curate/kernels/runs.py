"""Finds the runs of words that documents share with test items, by extending matching seeds."""

import numpy as np

from shardmill.ops.curate.kernels import BASE, ONE, ZERO, U, kernel, powers_below

_POWERS = powers_below(64)  # every seed has fewer words than this


@kernel
def seeds_of(
    words: np.ndarray, weights: np.ndarray, edges: np.ndarray, weight: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the hash and the length of the seed that begins at each word.

    A seed is the shortest run of words that weighs `weight`. Both are 0 if the text ends first.
    """
    keys, lengths = np.zeros(len(words), np.uint64), np.zeros(len(words), np.uint8)
    for text in range(len(edges) - 1):
        stop, end = U(edges[text]), U(edges[text + 1])
        held, key = 0, ZERO  # the weight and the hash of the words from `at` up to `stop`
        for at in range(stop, end):
            while held < weight and stop < end:
                held, key = held + weights[stop], key * BASE + words[stop]
                stop += ONE
            if held < weight:
                break
            keys[at], lengths[at] = key, stop - at
            held, key = held - weights[at], key - words[at] * _POWERS[stop - at - ONE]
    return keys, lengths


@kernel
def _bloom_bits(key: np.uint64) -> np.uint64:
    """Return the bits that a key sets in its word of a Bloom filter. Its top bits pick the word."""
    bits = ONE << (key >> U(12) & U(63)) | ONE << (key >> U(18) & U(63))
    return bits | ONE << (key >> U(24) & U(63))


@kernel
def bloom_filter(keys: np.ndarray) -> np.ndarray:
    bloom = np.zeros(max(len(keys) // 3, 4096), np.uint64)
    for key in keys:
        bloom[(key >> U(32)) * U(len(bloom)) >> U(32)] |= _bloom_bits(key)
    return bloom


@kernel
def maybe_in_filter(keys: np.ndarray, bloom: np.ndarray) -> np.ndarray:
    """Return the places of the keys that the filter may have."""
    places, count = np.empty(len(keys), np.int64), ZERO
    for at, key in enumerate(keys):  # with no branch, so that many cache misses overlap
        bits = _bloom_bits(key)
        places[count] = at
        count += U(bloom[(key >> U(32)) * U(len(bloom)) >> U(32)] & bits == bits)
    return places[:count]


@kernel
def extend(
    documents: tuple[np.ndarray, np.ndarray],
    hits: tuple[np.ndarray, np.ndarray, np.ndarray],
    fields: tuple[np.ndarray, np.ndarray],
    seeds: tuple[np.ndarray, np.ndarray],
    own_weight_before: np.ndarray,
    long_run: int,
) -> np.ndarray:
    """Extend each matching seed in both directions, as far as the words are the same.

    Return a row for each run: its document, its field, its first word in each, and its length. A
    run of stock words alone is left out, unless it is a whole field or has `long_run` words.

    `documents` and `fields` each hold words and edges. `seeds` has each indexed seed's first word
    and its field. `hits` has places in the documents, and for each the range of seeds that match.
    """
    words, edges = documents
    field_words, field_edges = fields
    places, firsts, stops = hits
    seed_places, seed_fields = seeds
    document = 0
    # Each field's last run is remembered, so that it is not extended again from each of its seeds.
    # A shift is the distance from a word's place in the documents to its place in the fields.
    ends, shifts = np.zeros(len(field_edges), np.int64), np.zeros(len(field_edges), np.int64)
    is_long = np.zeros(len(field_edges), np.bool_)
    found = [np.int64(0) for _ in range(0)]  # an empty list, whose type numba can tell
    for hit, at in enumerate(places):
        while edges[document + 1] <= at:
            document += 1
        for seed in range(firsts[hit], stops[hit]):
            field, shift = np.int64(seed_fields[seed]), seed_places[seed] - at
            if at < ends[field] and (is_long[field] or shift == shifts[field]):
                continue
            low, high = field_edges[field] - shift, field_edges[field + 1] - shift
            first, end = max(low, edges[document]), min(high, edges[document + 1])
            start = stop = at
            while start > first and words[start - 1] == field_words[start - 1 + shift]:
                start -= 1
            while stop < end and words[stop] == field_words[stop + shift]:
                stop += 1
            ends[field], shifts[field] = stop, shift
            is_long[field] = stop - start >= min(long_run, high - low)
            if is_long[field] or own_weight_before[stop + shift] > own_weight_before[start + shift]:
                for value in (document, field, start, start + shift, stop - start):
                    found.append(np.int64(value))
    return np.array(found).reshape(-1, 5)
