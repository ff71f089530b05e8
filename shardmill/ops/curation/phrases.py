"""The phrases of the test sets, by hash: every run of so many words, and every whole item."""

import re

import numpy as np

from shardmill.ops.curation import kernels
from shardmill.ops.curation.table import Texts
from shardmill.ops.curation.words import words_of

_LONGEST_QUOTE = 300


class PhraseIndex:
    """Sorted by hash. A phrase is there once for each file that has it, and known by the first."""

    def __init__(
        self,
        data: bytes,
        offsets: np.ndarray,
        files: np.ndarray,
        fewest: np.ndarray,
        widths: tuple[int, int],
    ) -> None:
        """The arrays are a `TestSets`'. `widths` is a phrase's words, and the least `fewest`."""
        self._data, self._offsets, self._widths = data, offsets, widths
        width, opening_width = widths
        words = words_of(Texts(memoryview(data), offsets[:-1], offsets[1:]))
        self._edges, self._ends = words.edges, words.ends.astype(np.int32)
        sums, lengths = kernels.prefix_hashes(words.hashes), np.diff(words.edges)
        del words

        def hashes(starts: np.ndarray, counts: np.ndarray | int) -> np.ndarray:
            powers = np.power(kernels.BASE, np.array(counts, np.uint64, ndmin=1))
            return sums[starts + counts] - sums[starts] * powers

        self.is_long_enough = lengths >= fewest  # (items,)
        usable = np.flatnonzero(self.is_long_enough).astype(np.int32)
        firsts, lengths = self._edges[usable].astype(np.int32), lengths[usable]
        items, starts = ranges(firsts, np.maximum(lengths - width + 1, 0))
        keys = np.append(hashes(firsts, lengths) ^ kernels.WHOLE, hashes(starts, width))
        items, starts = np.append(usable, usable[items]), np.append(firsts, starts)
        order = np.argsort(keys, kind="stable").astype(np.int32)
        keys, items, files = keys[order], items[order], files.astype(np.int32)
        is_new = _are_new(keys) | _are_new(files[items])
        self.keys, self.items, order = keys[is_new], items[is_new], order[is_new]
        self.files, self.is_whole = files[self.items], order < len(usable)
        self._starts = starts[order]
        self.rank = order  # whole items come first, and then the order is that of the files
        self._phrases = self.keys, kernels.bloom_filter(self.keys)

        openings = np.stack([hashes(firsts, opening_width), lengths.astype(np.uint64)], axis=1)
        opening_keys, item_words = np.unique(openings, axis=0).T.copy()
        self._openings = opening_keys, kernels.bloom_filter(opening_keys)
        self._lengths = item_words.astype(np.int64), np.power(kernels.BASE, item_words)

    def find(self, texts: Texts) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each distinct hit's text, its phrase, and the hash of that text's words."""
        words, contents = words_of(texts), np.empty(len(texts.starts), np.uint64)
        tables = self._widths, self._phrases, self._openings, *self._lengths
        hits = np.unique(kernels.find_phrases(words.hashes, words.edges, *tables, contents))
        return hits >> 32, hits & 0xFFFFFFFF, contents[hits >> 32]

    def files_of(self, phrases: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Every file that has one of these phrases, with that phrase's index in `phrases`."""
        counts = self.keys.searchsorted(self.keys[phrases], "right") - phrases
        indices, entries = ranges(phrases, counts)
        return indices, self.files[entries]

    def text(self, phrase: int) -> str:
        """As its item spells it."""
        item, first = self.items[phrase], self._starts[phrase]
        start, stop = self._offsets[item : item + 2]
        if not self.is_whole[phrase]:
            start = start if first == self._edges[item] else self._ends[first - 1]
            stop = self._ends[first + self._widths[0] - 1]
        text = self._data[start : min(stop, start + 4 * _LONGEST_QUOTE)].decode(errors="ignore")
        text = re.sub(r"^[\W_]+", "", text).rstrip()
        return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."


def ranges(starts: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Many ranges end to end: the range that each value is of, and the values."""
    numbers = np.repeat(np.arange(len(starts), dtype=np.int32), counts)
    shifts = (starts - (counts.cumsum() - counts)).astype(np.int32)
    return numbers, shifts[numbers] + np.arange(len(numbers), dtype=np.int32)


def _are_new(values: np.ndarray) -> np.ndarray:
    return np.append(np.ones(min(len(values), 1), bool), values[1:] != values[:-1])
