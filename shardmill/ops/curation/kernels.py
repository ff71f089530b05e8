"""Curation's loops, compiled by numba: hash words, sign and compare shingles, and find phrases.

`words` is the hashes of many texts' words, and `edges` has where each text's begin. Indices are
unsigned in the inner loops, which spares numba's test for a negative one. It cannot type `:=`.
"""

from typing import Any

import numpy as np

from shardmill.jit import kernel

MOST_CODES = 3  # that one character may stand for
WANTED = 255  # in `counts`: a character that was met, and is not known yet
SHINGLE_WORDS = 5
HASHES = 128  # in a MinHash signature
NEIGHBOURS = 16  # a document is compared with so many at its bucket's start, and just before itself
NO_CANDIDATE = np.iinfo(np.int64).max
BASE = np.uint64(0x9E3779B97F4A7C15)  # of the polynomial that hashes a run of words
WHOLE = np.uint64(0xD1B54A32D192ED03)  # sets a whole item's hash apart from a phrase's

_U = np.uint64
_ZERO, _ONE = _U(0), _U(1)


@kernel
def _mix(value: np.uint64) -> np.uint64:
    """SplitMix64's finaliser."""
    value = (value ^ (value >> _U(30))) * _U(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> _U(27))) * _U(0x94D049BB133111EB)
    return value ^ (value >> _U(31))


@kernel
def hash_words(
    data: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    codes: np.ndarray,
    counts: np.ndarray,
    words: np.ndarray,
    ends: np.ndarray,
    edges: np.ndarray,
) -> bool:
    """Fill the last three. False if it met characters that it does not know, and marked them."""
    n, knows_all, ascii_codes = _ZERO, True, codes[:128, 0].copy()
    ascii_masks = _ZERO - (ascii_codes & _ONE)  # all ones for a letter or digit
    for text in range(len(starts)):
        edges[text] = n
        at, stop, word = _U(starts[text]), _U(stops[text]), _ZERO
        while at < stop:
            # With no branch on where a word ends, which no processor can predict.
            is_open = _U(word != _ZERO)
            while at < stop and data[at] < 0x80:
                code, mask = ascii_codes[data[at]], ascii_masks[data[at]]
                words[n], ends[n] = word, at
                n, is_open = n + (is_open & ~mask), mask & _ONE
                word, at = (word ^ code) * BASE & mask, at + _ONE
            if at == stop:
                break
            second = data[at + _ONE] if at + _ONE < stop else 0
            third = data[at + _U(2)] if at + _U(2) < stop else 0
            fourth = data[at + _U(3)] if at + _U(3) < stop else 0
            point, size = _character(np.int64(data[at]), second, third, fourth)
            if counts[point] == 0 or counts[point] == WANTED:
                counts[point], knows_all = WANTED, False
            else:
                for nth in range(counts[point] - 1):
                    code = codes[point, nth]
                    if code & _ONE:
                        word = (word ^ code) * BASE
                        continue
                    words[n], ends[n] = word, at
                    n, word = n + _U(word != _ZERO), _ZERO
                    if code:
                        words[n], ends[n] = code, at + _U(size)
                        n += _ONE
            at += _U(size)
        words[n], ends[n] = word, stop
        n += _U(word != _ZERO)
    edges[-1] = n
    for number in range(n):
        words[number] = _mix(words[number])
    return knows_all


@kernel
def _character(first: int, second: int, third: int, fourth: int) -> tuple[int, int]:
    """The code point past ASCII that these bytes begin, and its size. If none, a space and 1."""
    if second & 0xC0 != 0x80 or not 0xC2 <= first <= 0xF4:
        return 32, 1
    if first < 0xE0:
        return (first & 0x1F) << 6 | second & 0x3F, 2
    point = (first & 0x0F) << 12 | (second & 0x3F) << 6 | third & 0x3F
    if third & 0xC0 != 0x80:
        return 32, 1
    if first < 0xF0:
        return point if point >= 0x800 else 32, 3
    point = point << 6 | fourth & 0x3F
    return (point, 4) if fourth & 0xC0 == 0x80 and 0x10000 <= point < 0x110000 else (32, 1)


@kernel
def _shingles(words: np.ndarray) -> np.ndarray:
    """The hash of each run of SHINGLE_WORDS of one text, or of all its words if it has fewer."""
    width = min(SHINGLE_WORDS, len(words))
    found = np.zeros(len(words) - width + (width > 0), np.uint64)
    for offset in range(width):
        later = words[offset:]
        for at in range(len(found)):
            found[at] = found[at] * BASE + later[at]
    return found


@kernel
def sign(words: np.ndarray, edges: np.ndarray, keys: np.ndarray, sketches: np.ndarray) -> None:
    """MinHash. `keys` (texts, bands) gets each band's hash, `sketches` (texts, 2) a bit a hash."""
    factors, terms = np.empty(HASHES, np.uint32), np.empty(HASHES, np.uint32)
    for k in range(HASHES):
        random = _mix(_U(k + 1) * BASE)
        factors[k], terms[k] = random | _ONE, random >> _U(32)
    lowest, width = np.empty(HASHES, np.uint32), HASHES // keys.shape[1]
    for text in range(len(keys)):
        lowest[:] = 0xFFFFFFFF
        shingles = _shingles(words[edges[text] : edges[text + 1]])
        last = len(shingles) - 1
        for at in range(0, len(shingles), 4):  # four at once, for fewer loads and stores
            a = np.uint32(shingles[at] >> _U(32))
            b = np.uint32(shingles[min(at + 1, last)] >> _U(32))
            c = np.uint32(shingles[min(at + 2, last)] >> _U(32))
            d = np.uint32(shingles[min(at + 3, last)] >> _U(32))
            for k in range(HASHES):
                f, t = factors[k], terms[k]
                first = min(np.uint32(a * f + t), np.uint32(b * f + t))
                second = min(np.uint32(c * f + t), np.uint32(d * f + t))
                lowest[k] = min(lowest[k], min(first, second))
        for band in range(keys.shape[1]):
            key = _U(band + 1) * WHOLE
            for k in range(band * width, (band + 1) * width):
                key = (key ^ _U(lowest[k])) * BASE
                key ^= key >> _U(32)
            keys[text, band] = _mix(key)
        for half in range(2):
            bits = _ZERO
            for k in range(64 * half, 64 * half + 64):
                bits = bits << _ONE | _mix(_U(lowest[k])) >> _U(63)
            sketches[text, half] = bits


@kernel
def _set_bits(bits: np.uint64) -> Any:
    bits -= (bits >> _ONE) & _U(0x5555555555555555)
    bits = (bits & _U(0x3333333333333333)) + ((bits >> _U(2)) & _U(0x3333333333333333))
    bits = (bits + (bits >> _U(4))) & _U(0x0F0F0F0F0F0F0F0F)
    return np.int64(bits * _U(0x0101010101010101) >> _U(56))


@kernel
def pair_up(keys: np.ndarray, sketches: np.ndarray, most_bits: int, found: np.ndarray) -> None:
    """In each run of equal keys, find earlier rows whose sketches differ in at most `most_bits`.

    `found` (rows, 3) gets the earliest such row or -1, the closest, and the closest's distance.
    """
    first = 0
    for row in range(len(keys)):
        if keys[row] != keys[first]:
            first = row
        earliest, closest, least, other = -1, -1, most_bits + 1, first
        while other < row and least:
            distance = _set_bits(sketches[row, 0] ^ sketches[other, 0])
            distance += _set_bits(sketches[row, 1] ^ sketches[other, 1])
            if distance < least:
                earliest, closest, least = other if earliest < 0 else earliest, other, distance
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


@kernel
def shingle_sets(words: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Each text's shingles, from where its words begin. The rest of its range repeats the first."""
    found = np.empty_like(words)
    for text in range(len(edges) - 1):
        own = found[edges[text] : edges[text + 1]]
        shingles = _shingles(words[edges[text] : edges[text + 1]])
        for at in range(len(own)):
            own[at] = shingles[at if at < len(shingles) else 0]
    return found


@kernel
def jaccard(first: np.ndarray, second: np.ndarray) -> float:
    """Of two sorted arrays as sets."""
    a = b = shared = union = 0
    while a < len(first) or b < len(second):
        is_first = b == len(second) or (a < len(first) and first[a] <= second[b])
        value, from_a, from_b = first[a] if is_first else second[b], a, b
        while a < len(first) and first[a] == value:
            a += 1
        while b < len(second) and second[b] == value:
            b += 1
        shared, union = shared + (a > from_a and b > from_b), union + 1
    return shared / max(union, 1)


@kernel
def prefix_hashes(words: np.ndarray) -> np.ndarray:
    """Words a up to b have the hash `sums[b] - sums[a] * BASE ** (b - a)`."""
    sums = np.zeros(len(words) + 1, np.uint64)
    for at in range(len(words)):
        sums[at + 1] = sums[at] * BASE + words[at]
    return sums


@kernel
def _bloom_bits(key: np.uint64) -> np.uint64:
    """The three bits that a key sets in its word of a Bloom filter. Its top bits pick the word."""
    bits = _ONE << (key >> _U(12) & _U(63)) | _ONE << (key >> _U(18) & _U(63))
    return bits | _ONE << (key >> _U(24) & _U(63))


@kernel
def bloom_filter(keys: np.ndarray) -> np.ndarray:
    bloom = np.zeros(max(len(keys) // 3, 4096), np.uint64)
    for key in keys:
        bloom[(key >> _U(32)) * _U(len(bloom)) >> _U(32)] |= _bloom_bits(key)
    return bloom


@kernel
def _screen(sums: np.ndarray, width: int, bloom: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The hash of each run of `width` words, and the places of those that the filter may have."""
    power, later = _ONE, sums[width:]
    for _ in range(width):
        power *= BASE
    keys, places, count = np.empty(len(later), np.uint64), np.empty(len(later), np.int64), _ZERO
    for at in range(len(later)):  # with no branch, so that many cache misses overlap
        key = later[at] - sums[at] * power
        bits, keys[at], places[count] = _bloom_bits(key), key, at
        count += _U(bloom[(key >> _U(32)) * _U(len(bloom)) >> _U(32)] & bits == bits)
    return keys, places[:count]


@kernel
def _look_up(keys: np.ndarray, key: np.uint64) -> int:
    """The first place of `key` in the sorted `keys`, or -1."""
    low, high = 0, len(keys)
    while low < high:
        middle = (low + high) // 2
        if keys[middle] < key:
            low = middle + 1
        else:
            high = middle
    return low if low < len(keys) and keys[low] == key else -1


@kernel
def find_phrases(
    words: np.ndarray,
    edges: np.ndarray,
    widths: tuple[int, int],
    phrases: tuple[np.ndarray, np.ndarray],
    openings: tuple[np.ndarray, np.ndarray],
    item_words: np.ndarray,
    item_powers: np.ndarray,
    contents: np.ndarray,
) -> np.ndarray:
    """Every hit, as its text's number << 32 | its phrase's. `contents` gets each text's hash.

    Each pair is sorted keys and their Bloom filter, and `widths` has the words in each. `openings`
    are how items begin, each once for every length that such an item has. Those lengths are in
    `item_words`, and BASE to their power is in `item_powers`.
    """
    hits = [np.int64(0) for _ in range(0)]
    (phrase_keys, phrase_bloom), (opening_keys, opening_bloom) = phrases, openings
    for text in range(len(contents)):
        sums = prefix_hashes(words[edges[text] : edges[text + 1]])
        contents[text] = sums[-1]
        keys, places = _screen(sums, widths[0], phrase_bloom)
        for at in places:
            phrase = _look_up(phrase_keys, keys[at])
            if phrase >= 0:
                hits.append(np.int64(text << 32 | phrase))
        keys, places = _screen(sums, widths[1], opening_bloom)
        for at in places:
            item = _look_up(opening_keys, keys[at])
            while 0 <= item < len(opening_keys) and opening_keys[item] == keys[at]:
                stop = at + item_words[item]
                if stop < len(sums):
                    whole = sums[stop] - sums[at] * item_powers[item]
                    phrase = _look_up(phrase_keys, whole ^ WHOLE)
                    if phrase >= 0:
                        hits.append(np.int64(text << 32 | phrase))
                item += 1
    return np.array(hits)
