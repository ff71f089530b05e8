"""Loops that count the words, the sentences and the repeats in spans of characters."""

from typing import NamedTuple

import numpy as np

from shardmill.ops.curate.kernels import BASE, ONE, ZERO, U, kernel, light_kernel, mix
from shardmill.ops.curate.web.characters import CONTENT, LETTER, PUNCTUATION, SPACE, TERMINAL
from shardmill.ops.curate.web.spans import BLANK, extend

LONGEST_NGRAM = 10
_SHORTEST_REPEAT = 5  # words. No rule asks how much is in shorter repeated n-grams
_SLOTS_FOR_A_KEY, _EMPTY = 4, 2**32 - 1


class Words(NamedTuple):
    """The words of many spans, end to end."""

    hashes: np.ndarray
    lengths: np.ndarray
    kinds: np.ndarray  # all that any of its characters has
    edges: np.ndarray  # (spans + 1,): each span's first word


@kernel
def list_words(
    chars: np.ndarray,
    kinds: np.ndarray,
    begins: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    words: Words,
) -> None:
    """Fill `words`, which needs room for one more word than there are.

    To avoid a branch for each word, each character stores its word as far as it has come. White
    space writes to the next word's place, where it is overwritten.
    """
    count = ZERO
    for span in range(len(starts)):
        key, length, has = ZERO, ZERO, ZERO
        for at in range(U(starts[span]), U(stops[span])):
            kind, is_first = U(kinds[chars[at]]), U(begins[at])
            carried = is_first - ONE  # all ones, or 0 where a word begins
            key = extend(key & carried, chars[at])
            length, has, count = (length & carried) + ONE, has & carried | kind, count + is_first
            word = count - U(kind & U(SPACE) == ZERO)
            words.hashes[word], words.lengths[word], words.kinds[word] = key, length, has
        words.edges[span + 1] = count


@kernel
def count_words(words: Words, stop_words: tuple[np.uint64, ...]) -> np.ndarray:
    """Return four rows, with a count for each span.

    They are the words with content, their characters, the words with a letter, and the distinct
    stop words.
    """
    counts = np.zeros((4, len(words.edges) - 1), np.int64)
    for span in range(len(words.edges) - 1):
        with_content = characters = with_letter = stop_bits = 0
        for word in range(U(words.edges[span]), U(words.edges[span + 1])):
            has_content = words.kinds[word] & CONTENT != 0
            with_content += has_content
            characters += has_content * words.lengths[word]
            with_letter += words.kinds[word] & LETTER != 0
            for bit in range(len(stop_words)):
                stop_bits |= (words.hashes[word] == stop_words[bit]) << bit
        counts[0, span], counts[1, span], counts[2, span] = with_content, characters, with_letter
        for bit in range(len(stop_words)):
            counts[3, span] += stop_bits >> bit & 1
    return counts


@kernel
def count_chunks(
    chars: np.ndarray, kinds: np.ndarray, starts: np.ndarray, stops: np.ndarray
) -> np.ndarray:
    """Cut each span at white space alone. Return the number of pieces, and the longest's length."""
    counts = np.empty((2, len(starts)), np.int64)
    for span in range(len(starts)):
        count = longest = length = 0
        for at in range(U(starts[span]), U(stops[span])):
            length = (length + 1) * (kinds[chars[at]] & SPACE == 0)
            count, longest = count + (length == 1), max(longest, length)
        counts[0, span], counts[1, span] = count, longest
    return counts


@kernel
def count_sentences(
    chars: np.ndarray, kinds: np.ndarray, begins: np.ndarray, starts: np.ndarray, stops: np.ndarray
) -> np.ndarray:
    """Count each line's sentences as spaCy's sentencizer does.

    A word that is one terminal mark ends a sentence. The next begins with a word that is not all
    punctuation, or with any white space other than a single blank.
    """
    counts = np.empty(len(starts), np.int64)
    for line in range(len(starts)):
        count, has_ended, stop = 1, False, U(stops[line])
        for at in range(U(starts[line]), stop):
            kind, after = kinds[chars[at]], at + ONE
            if kind & TERMINAL and begins[at]:
                has_ended |= after == stop or begins[after] or kinds[chars[after]] & SPACE != 0
            elif has_ended and not kind & PUNCTUATION:
                has_ended = chars[at] == BLANK and chars[at - ONE] != BLANK
                count += not has_ended
        counts[line] = count
    return counts


@kernel
def first_equal(keys: np.ndarray) -> np.ndarray:
    """Return for each key the index of the first that equals it."""
    firsts = np.empty(len(keys), np.uint32)
    _find_firsts(keys, np.empty(_SLOTS_FOR_A_KEY * len(keys), np.uint32), firsts)
    return firsts


@light_kernel
def _find_firsts(keys: np.ndarray, slots: np.ndarray, firsts: np.ndarray) -> None:
    """Fill `firsts` for `first_equal`, with a hash table in `slots`."""
    size = U(_SLOTS_FOR_A_KEY * len(keys))
    for each in range(size):
        slots[each] = _EMPTY
    for index in range(U(len(keys))):
        slot = (keys[index] * BASE >> U(32)) * size >> U(32)
        while keys[min(slots[slot], index)] != keys[index]:  # an empty slot counts as the key's own
            slot = slot + ONE if slot + ONE < size else ZERO
        firsts[index] = slots[slot] = min(slots[slot], index)


@kernel
def count_ngrams(words: Words) -> tuple[np.ndarray, np.ndarray]:
    """Return two counts of characters, each indexed [n, span].

    The first is of the most common n-gram with its spaces, times its count. The earliest wins a
    tie. The second is of the n-grams that repeat an earlier one, with no spaces and no overlap.
    """
    shape = LONGEST_NGRAM + 1, len(words.edges) - 1
    top, repeated = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
    for span in range(shape[1]):
        own = slice(words.edges[span], words.edges[span + 1])
        hashes, lengths = words.hashes[own], words.lengths[own]
        # An n-gram can repeat only where the (n-1)-gram does, so fewer and fewer places are left.
        left, keys = len(hashes), hashes.copy()
        places, firsts, counts = np.empty((3, left), np.uint32)
        slots = np.empty(_SLOTS_FOR_A_KEY * left, np.uint32)
        for index in range(left):
            places[index] = index
        for n in range(2, min(LONGEST_NGRAM, len(hashes)) + 1):
            if left and places[left - 1] + n > len(hashes):
                left -= 1
            for index in range(left):
                keys[index] = mix(keys[index]) + hashes[places[index] + U(n - 1)]
            _find_firsts(keys[:left], slots, firsts)
            left, most, place = _keep_repeats(places[:left], keys, firsts, counts)
            top[n, span] = most * (_characters(lengths, place, n) + n - 1)
            if n >= _SHORTEST_REPEAT:
                repeated[n, span] = _in_repeats(lengths, n, places[:left], firsts, counts)
    return top, repeated


@light_kernel
def _keep_repeats(
    places: np.ndarray, keys: np.ndarray, firsts: np.ndarray, counts: np.ndarray
) -> tuple[np.int64, int, int]:
    """Count the n-grams, and move those that occur twice or more to the front of the arrays.

    Return how many those are, and the count and the place of the most common n-gram.
    """
    for index in range(len(places)):
        counts[index] = 0
        counts[firsts[index]] += 1
    left, most, place = ZERO, 1, 0
    for index in range(len(places)):
        if counts[index] > most:
            most, place = counts[index], places[index]
        places[left], keys[left], firsts[left] = places[index], keys[index], firsts[index]
        left += U(counts[firsts[index]] > 1)
    return np.int64(left), most, place


@light_kernel
def _in_repeats(
    lengths: np.ndarray, n: int, places: np.ndarray, firsts: np.ndarray, unseen: np.ndarray
) -> int:
    """Count the characters of the n-grams that were seen before, and skip to the end of each.

    `unseen` starts above 0 at each of the `firsts`, and this sets it to 0 there.
    """
    characters = resume = 0
    for index in range(len(places)):
        if places[index] >= resume:
            if not unseen[firsts[index]]:
                characters += _characters(lengths, np.int64(places[index]), n)
                resume = places[index] + n
            unseen[firsts[index]] = 0
    return characters


@light_kernel
def _characters(lengths: np.ndarray, first: int, count: int) -> int:
    total = 0
    for word in range(first, first + count):
        total += lengths[word]
    return total
