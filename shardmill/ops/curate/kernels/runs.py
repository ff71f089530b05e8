"""Find the runs of words that pages share with test items, by seeds that are then extended."""

import numpy as np

from shardmill.ops.curate.kernels import BASE, ONE, ZERO, U, kernel, powers_below

_POWERS = powers_below(64)  # a seed has fewer words


@kernel
def seeds_of(
    words: np.ndarray, weights: np.ndarray, edges: np.ndarray, weight: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the hash and the length of the shortest run from each word that has this weight.

    Both are 0 where the text ends before that.
    """
    keys, lengths = np.zeros(len(words), np.uint64), np.zeros(len(words), np.uint8)
    for text in range(len(edges) - 1):
        stop, end, held, key = U(edges[text]), U(edges[text + 1]), 0, ZERO
        for at in range(stop, end):
            while held < weight and stop < end:
                held, key, stop = held + weights[stop], key * BASE + words[stop], stop + ONE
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
def screen(keys: np.ndarray, bloom: np.ndarray) -> np.ndarray:
    """Return the places of the keys that the filter may have."""
    places, count = np.empty(len(keys), np.int64), ZERO
    for at, key in enumerate(keys):  # with no branch, so that many cache misses overlap
        bits, places[count] = _bloom_bits(key), at
        count += U(bloom[(key >> U(32)) * U(len(bloom)) >> U(32)] & bits == bits)
    return places[:count]


@kernel
def extend(
    pages: tuple[np.ndarray, np.ndarray],
    hits: tuple[np.ndarray, np.ndarray, np.ndarray],
    fields: tuple[np.ndarray, np.ndarray],
    seeds: tuple[np.ndarray, np.ndarray],
    own_before: np.ndarray,
    long_run: int,
) -> np.ndarray:
    """Return a row for each run: its page, its field, its first word in each, and its length.

    `pages` and `fields` are words and edges. `hits` are places in the pages, each with a range of
    `seeds`, which are places in the fields and those fields' numbers. A run of stock words alone
    is left out, unless it is a whole field or has `long_run` words.
    """
    (words, edges), (field_words, field_edges), page = pages, fields, 0
    (places, firsts, stops), (seed_places, seed_fields) = hits, seeds
    # Of each field's last run. They keep a run from being extended again from each of its seeds.
    ends, shifts = np.zeros(len(field_edges), np.int64), np.zeros(len(field_edges), np.int64)
    is_long, found = np.zeros(len(field_edges), np.bool_), [np.int64(0) for _ in range(0)]
    for hit, at in enumerate(places):
        while edges[page + 1] <= at:
            page += 1
        for seed in range(firsts[hit], stops[hit]):
            field, shift = np.int64(seed_fields[seed]), seed_places[seed] - at
            if at < ends[field] and (is_long[field] or shift == shifts[field]):
                continue
            low, high = field_edges[field] - shift, field_edges[field + 1] - shift
            start, stop, first, end = at, at, max(low, edges[page]), min(high, edges[page + 1])
            while start > first and words[start - 1] == field_words[start - 1 + shift]:
                start -= 1
            while stop < end and words[stop] == field_words[stop + shift]:
                stop += 1
            ends[field], shifts[field] = stop, shift
            is_long[field] = stop - start >= min(long_run, high - low)
            if is_long[field] or own_before[stop + shift] > own_before[start + shift]:
                for value in (page, field, start, start + shift, stop - start):
                    found.append(np.int64(value))
    return np.array(found).reshape(-1, 5)
