"""The index of the test sets' items, by *seeds*: runs of four words.

Words are *stock* if several items of their file have them, as with an instruction or "which of
the following". The rest are an item's *own*. Sizes are weights, in which a word counts as `WORD`.
A *quotation* is known by the word at which it begins, counted through all the items.
"""

import functools
import re
from typing import NamedTuple

import numpy as np

from shardmill.ops.curate.kernels import BASE, prefix_hashes, runs, stock
from shardmill.ops.curate.kernels.text import WORD
from shardmill.ops.curate.table import Texts, are_new
from shardmill.ops.curate.words import Words, words_of

LONG_RUN = 50  # words in a row, which are more than a phrase
STEM_WORDS = 16  # a field with fewer may be a stock question

_SEED_WORDS = (4, 2, 1)  # an item has the widest seeds that fit its key field
_STOCK_ITEMS = 3  # so many items make a phrase stock
_STOCK_ITEMS_IF_LONG = 11  # or a long field, which may be a question with several answers
_MOST_PLACES = 16  # of a seed. A commoner one is indexed only for a field that has no better
_LONGEST_QUOTE = 300


class _Seeds(NamedTuple):
    """The seeds of one width, sorted by their keys."""

    words: int
    keys: np.ndarray
    bloom: np.ndarray
    places: np.ndarray
    fields: np.ndarray


class ItemIndex:
    """The arrays are by word, by field or by item. `before` ones are cumulative sums by word."""

    def __init__(
        self,
        data: bytes,
        offsets: np.ndarray,
        fields: np.ndarray,
        places: np.ndarray,
        fewest_words: int,
    ) -> None:
        """The arrays are those of a `TestSets`. An item of too few words is not sought."""
        self.least_size = fewest_words * WORD
        self._data, self._offsets, self.fields, self._files = data, offsets, fields, places[:, 0]
        words = words_of(Texts(memoryview(data), offsets[:-1], offsets[1:]), with_symbols=False)
        self.words, self.edges = words.hashes, words.edges
        self.first_fields = fields["item"].searchsorted(np.arange(len(places) + 1))
        self.sizes = np.diff(_sums(words.weights)[self.edges])

        sums, lengths = prefix_hashes(self.words), np.diff(self.edges).astype(np.uint64)
        hashes = sums[self.edges[1:]] - sums[self.edges[:-1]] * np.power(BASE, lengths)
        del sums
        self._voters = self._first_of_their_kind(hashes, places) & ~self._asked_again(hashes)
        self.is_stock = fields["is_label"] | self._shared_fields(hashes)
        # An item is found by its key field: the longest of its own, unless that is a mere word.
        ranks = self.sizes + np.where(~self.is_stock & (self.sizes >= 2 * WORD), 1 << 32, 0)
        best = np.maximum.reduceat(ranks, self.first_fields[:-1])[fields["item"]]
        self.is_key = ranks == best
        self.is_sought = np.add.reduceat(self.sizes, self.first_fields[:-1]) >= self.least_size
        key_sizes = np.where(self.is_sought[fields["item"]], best & 0xFFFFFFFF, 0)

        is_stock = self.is_stock.repeat(np.diff(self.edges))
        self._seeds = []
        for width, wider in zip(_SEED_WORDS, (np.inf, *_SEED_WORDS), strict=False):
            if (is_chosen := (key_sizes >= width * WORD) & (key_sizes < wider * WORD)).any():
                self._seeds.append(self._index(words, width, is_chosen, is_stock))
        self.before = _sums(words.weights)
        words.weights[is_stock] = 0
        self.own_before = _sums(words.weights)
        self.own_sizes = np.diff(self.own_before[self.edges])
        self._pieces = functools.lru_cache(64)(self._pieces_of)

    def runs_in(self, pages: Words) -> np.ndarray:
        """Return the runs that pages share with fields, as `runs.extend` gives them."""
        found = [np.zeros((0, 5), np.int64)]
        for seeds in self._seeds:
            keys, _ = runs.seeds_of(*pages, seeds.words * WORD)
            places = runs.screen(keys, seeds.bloom)
            ranges = (seeds.keys.searchsorted(keys[places], side) for side in ("left", "right"))
            arrays = (pages.hashes, pages.edges), (places, *ranges), (self.words, self.edges)
            postings = seeds.places, seeds.fields
            found.append(runs.extend(*arrays, postings, self.own_before, LONG_RUN))
        return np.concatenate(found)

    def items_of(self, words: np.ndarray | int) -> np.ndarray:
        return self.fields["item"][self._fields_of(words)]

    def files_of(self, words: np.ndarray) -> np.ndarray:
        return self._files[self.items_of(words)]

    def text_from(self, word: int) -> str:
        """Return a field's text from this word on, as its item spells it."""
        field = int(self._fields_of(word))
        start, stop = self._offsets[field : field + 2]
        if skipped := word - self.edges[field]:
            starts, edges = self._pieces(field)
            start = starts[edges.searchsorted(skipped, "right") - 1]
        text = self._data[start : min(stop, start + 4 * _LONGEST_QUOTE + 4)].decode(errors="ignore")
        return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."

    def _pieces_of(self, field: int) -> tuple[np.ndarray, np.ndarray]:
        """Cut a field at its spaces. Return each piece's first byte, and its first word."""
        start, stop = self._offsets[field : field + 2]
        text = self._data[start:stop]
        starts, stops = np.array([piece.span() for piece in re.finditer(rb"\S+", text)]).T
        edges = words_of(Texts(memoryview(text), starts, stops), with_symbols=False).edges
        return start + starts, edges

    def _fields_of(self, words: np.ndarray | int) -> np.ndarray:
        return np.asarray(self.edges.searchsorted(words, "right")) - 1

    def _first_of_their_kind(self, hashes: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Tell which fields help to make a phrase stock: a row that is repeated counts once."""
        texts = np.where(self.fields["is_label"], np.uint64(0), hashes)
        items = np.add.reduceat(texts, self.first_fields[:-1]) + self._files.astype(np.uint64)
        is_first = np.zeros(len(items), bool)
        is_first[np.unique(items, return_index=True)[1]] = True
        is_first &= are_new(places[:, 0]) | are_new(places[:, 1])
        return is_first[self.fields["item"]]

    def _asked_again(self, hashes: np.ndarray) -> np.ndarray:
        """Tell which questions an earlier row has too. One that most rows have is stock."""
        files = self._files[self.fields["item"]]
        _, firsts, kinds, counts = np.unique(
            hashes + files.astype(np.uint64),
            return_index=True,
            return_inverse=True,
            return_counts=True,
        )
        is_again = self.fields["is_question"] & (firsts[kinds] < np.arange(len(kinds)))
        return is_again & (counts[kinds] <= np.bincount(self._files)[files] / 2)

    def _shared_fields(self, hashes: np.ndarray) -> np.ndarray:
        files = self._files[self.fields["item"]]
        _, kinds = np.unique(hashes + files.astype(np.uint64), return_inverse=True)
        counts, half = np.bincount(kinds, self._voters)[kinds], np.bincount(self._files)[files] / 2
        is_widespread = (counts >= _STOCK_ITEMS_IF_LONG) | (counts > half)
        return (counts >= _STOCK_ITEMS) & (is_widespread | (self.sizes < STEM_WORDS * WORD))

    def _index(
        self, words: Words, width: int, is_chosen: np.ndarray, is_stock: np.ndarray
    ) -> _Seeds:
        """Index the chosen fields, and mark the words of their stock seeds in `is_stock`."""
        items = self.fields["item"][is_chosen]
        starts, stops = self.edges[:-1][is_chosen], self.edges[1:][is_chosen]
        fields = np.stack([starts, stops, self._files[items]], axis=1)
        names = stock.names_of(runs.seeds_of(*words, width * WORD), fields)
        names.sort()
        names, counts = stock.repeated(names, _STOCK_ITEMS)

        seeds = runs.seeds_of(*words, width * WORD)
        votes = stock.votes_for(names, seeds, fields, items, self._voters[is_chosen])
        common = names, counts, (votes >= _STOCK_ITEMS) | (counts > _MOST_PLACES)
        needs_seed = (self.is_key | ~self.is_stock)[is_chosen]
        is_kept = stock.choose(common, seeds, fields, needs_seed, _MOST_PLACES, is_stock)
        keys, places = seeds[0][is_kept], np.flatnonzero(is_kept).astype(np.int32)
        del seeds, is_kept
        numbers = self._fields_of(places).astype(np.int32)
        order = np.argsort(keys, kind="stable")
        keys.sort()
        return _Seeds(width, keys, runs.bloom_filter(keys), places[order], numbers[order])


def _sums(weights: np.ndarray) -> np.ndarray:
    sums = np.zeros(len(weights) + 1, np.int32)
    sums[1:] = weights
    return np.cumsum(sums, dtype=np.int32, out=sums)
