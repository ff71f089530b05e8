"""An index of the test sets' items, which finds the runs of words that a document shares with them.

- An *item* is a row of a test set, and its *fields* are its texts: a question, options, an answer.
- A *seed* is a run of four words. A document's seeds are looked up, and each match is extended.
- Words are *stock* if several items of their file have them, as with an instruction or "which of
  the following". An item's other words are its *own*.
- A *size* is a sum of weights. A word weighs `WORD`, and a character of Chinese or Thai less.
- The words of all items are numbered in one sequence. A *quotation* is its first word's number.
"""

import functools
import re
from typing import NamedTuple

import numpy as np

from shardmill.ops.curate.kernels import BASE, prefix_hashes, runs, stock
from shardmill.ops.curate.kernels.text import WORD
from shardmill.ops.curate.matching.words import Words, words_of
from shardmill.ops.curate.table import begins_group
from shardmill.ops.curate.workspace import Texts

LONG_RUN = 50  # so many words in a row are a passage, and no mere phrase
STEM_WORDS = 16  # a field with fewer words may be a question that many quizzes ask

_SEED_WORDS = (4, 2, 1)  # an item gets the widest seeds that fit into its key field
_STOCK_ITEMS = 3  # a phrase that so many items have is stock
_STOCK_ITEMS_IF_LONG = 11  # a long field takes more, since one question may have several answers
_MOST_PLACES = 16  # a seed in more places is indexed only for a field that has no rarer one
_LONGEST_QUOTE = 300  # characters, in the reports


class _Seeds(NamedTuple):
    """The indexed seeds of one width, sorted by their keys."""

    width: int  # in words
    keys: np.ndarray
    bloom: np.ndarray  # a Bloom filter of the keys
    places: np.ndarray  # the word at which each begins
    fields: np.ndarray  # the field that each is in


class ItemIndex:
    """The items' words and seeds, and what is known of each item and field.

    Attributes:
        words: The hash of each word.
        weight_before, own_weight_before: For each word, the size of all words before it, and of
            all own words before it.
        edges: Each field's first word, and then the number of words.
        fields: Each field's `FIELD` record.
        sizes, own_sizes: Each field's size, and the size of its own words.
        is_stock: Whether a field is a label, or stock as a whole.
        is_key: Whether a field is the one by which its item can always be found.
        first_fields: Each item's first field, and then the number of fields.
        is_long_enough: Whether an item has `fewest_words`. The others are not looked for.
    """

    def __init__(
        self,
        data: bytes,
        offsets: np.ndarray,
        fields: np.ndarray,
        places: np.ndarray,
        fewest_words: int,
    ) -> None:
        """Index the arrays of a `TestSets`."""
        self._data, self._offsets, self._files = data, offsets, places[:, 0]
        words = words_of(Texts(memoryview(data), offsets[:-1], offsets[1:]), with_symbols=False)
        self.words, self.edges, self.fields = words.hashes, words.edges, fields
        self.first_fields = fields["item"].searchsorted(np.arange(len(places) + 1))
        self.sizes = np.diff(_sums_before(words.weights)[self.edges])
        item_sizes = np.add.reduceat(self.sizes, self.first_fields[:-1])
        self.is_long_enough = item_sizes >= fewest_words * WORD
        self._is_counted, self.is_stock = self._find_stock_fields(places)

        # An item's key field is its longest own field of two words or more, or else its longest.
        ranks = self.sizes + np.where(~self.is_stock & (self.sizes >= 2 * WORD), 1 << 32, 0)
        best_ranks = np.maximum.reduceat(ranks, self.first_fields[:-1])[fields["item"]]
        self.is_key = ranks == best_ranks
        key_sizes = np.where(self.is_long_enough[fields["item"]], best_ranks & 0xFFFFFFFF, 0)

        is_stock_word = self.is_stock.repeat(np.diff(self.edges))
        self._seeds = []
        for width, wider in zip(_SEED_WORDS, (np.inf, *_SEED_WORDS), strict=False):
            has_width = (key_sizes >= width * WORD) & (key_sizes < wider * WORD)
            if has_width.any():
                self._seeds.append(self._index_seeds(words, width, has_width, is_stock_word))

        self.weight_before = _sums_before(words.weights)
        words.weights[is_stock_word] = 0
        self.own_weight_before = _sums_before(words.weights)
        self.own_sizes = np.diff(self.own_weight_before[self.edges])
        self._cached_pieces = functools.lru_cache(64)(self._pieces)

    def runs_in(self, documents: Words) -> np.ndarray:
        """Return the runs of words that documents share with fields, as `runs.extend` does."""
        found = [np.zeros((0, 5), np.int64)]
        for seeds in self._seeds:
            keys, _ = _seeds_of(documents, seeds.width)
            places = runs.maybe_in_filter(keys, seeds.bloom)
            firsts = seeds.keys.searchsorted(keys[places], "left")
            stops = seeds.keys.searchsorted(keys[places], "right")
            found.append(
                runs.extend(
                    documents=(documents.hashes, documents.edges),
                    hits=(places, firsts, stops),
                    fields=(self.words, self.edges),
                    seeds=(seeds.places, seeds.fields),
                    own_weight_before=self.own_weight_before,
                    long_run=LONG_RUN,
                )
            )
        return np.concatenate(found)

    def size_of(self, starts: np.ndarray | int, lengths: np.ndarray | int) -> np.ndarray:
        """Return the size of each run of words."""
        return self.weight_before[starts + lengths] - self.weight_before[starts]

    def items_of(self, words: np.ndarray | int) -> np.ndarray:
        return self.fields["item"][self._fields_of(words)]

    def files_of(self, words: np.ndarray) -> np.ndarray:
        return self._files[self.items_of(words)]

    def text_from(self, word: int) -> str:
        """Return a field's text from this word on, as the test set spells it."""
        field = int(self._fields_of(word))
        start, stop = self._offsets[field : field + 2]
        if skipped := word - self.edges[field]:
            first_bytes, first_words = self._cached_pieces(field)
            start = first_bytes[first_words.searchsorted(skipped, "right") - 1]
        stop = min(stop, start + 4 * (_LONGEST_QUOTE + 1))  # a character has at most four bytes
        text = self._data[start:stop].decode(errors="ignore")
        return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."

    def _pieces(self, field: int) -> tuple[np.ndarray, np.ndarray]:
        """Cut a field at its spaces. Return each piece's first byte, and its first word."""
        start, stop = self._offsets[field : field + 2]
        text = self._data[start:stop]
        starts, stops = np.array([piece.span() for piece in re.finditer(rb"\S+", text)]).T
        edges = words_of(Texts(memoryview(text), starts, stops), with_symbols=False).edges
        return start + starts, edges

    def _fields_of(self, words: np.ndarray | int) -> np.ndarray:
        return np.asarray(self.edges.searchsorted(words, "right")) - 1

    def _in_distinct_rows(self, hashes: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Tell which fields are in the first item of a row that repeats no earlier row."""
        texts = np.where(self.fields["is_label"], np.uint64(0), hashes)
        items = np.add.reduceat(texts, self.first_fields[:-1]) + self._files.astype(np.uint64)
        is_first = np.zeros(len(items), bool)
        is_first[np.unique(items, return_index=True)[1]] = True
        is_first &= begins_group(places[:, 0]) | begins_group(places[:, 1])
        return is_first[self.fields["item"]]

    def _find_stock_fields(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Tell which fields count towards making a phrase stock, and which are stock as a whole."""
        sums, lengths = prefix_hashes(self.words), np.diff(self.edges).astype(np.uint64)
        hashes = sums[self.edges[1:]] - sums[self.edges[:-1]] * np.power(BASE, lengths)
        del sums  # it is as long as all the words
        files = self._files[self.fields["item"]]
        half_of_file = np.bincount(self._files)[files] / 2
        _, firsts, groups, copies = np.unique(
            hashes + files.astype(np.uint64),
            return_index=True,
            return_inverse=True,
            return_counts=True,
        )
        # A question that an earlier row asks does not count again, unless most rows ask it.
        is_repeat = self.fields["is_question"] & (firsts[groups] < np.arange(len(groups)))
        is_repeat &= copies[groups] <= half_of_file
        is_counted = self._in_distinct_rows(hashes, places) & ~is_repeat

        counts = np.bincount(groups, is_counted)[groups]
        is_widespread = (counts >= _STOCK_ITEMS_IF_LONG) | (counts > half_of_file)
        is_shared = (counts >= _STOCK_ITEMS) & (is_widespread | (self.sizes < STEM_WORDS * WORD))
        return is_counted, is_shared | self.fields["is_label"]

    def _index_seeds(
        self, words: Words, width: int, is_chosen: np.ndarray, is_stock_word: np.ndarray
    ) -> _Seeds:
        """Index the chosen fields, and mark the words of their stock seeds in `is_stock_word`."""
        items = self.fields["item"][is_chosen]
        starts, stops = self.edges[:-1][is_chosen], self.edges[1:][is_chosen]
        fields = np.stack([starts, stops, self._files[items]], axis=1)
        file_keys = stock.file_keys_of(_seeds_of(words, width), fields)
        file_keys.sort()
        file_keys, counts = stock.repeated(file_keys, _STOCK_ITEMS)

        seeds = _seeds_of(words, width)  # again, since the first ones were overwritten
        item_counts = stock.count_items(
            file_keys, seeds, fields, items, self._is_counted[is_chosen]
        )
        is_stock_seed = (item_counts >= _STOCK_ITEMS) | (counts > _MOST_PLACES)
        is_indexed = stock.choose_seeds(
            common=(file_keys, counts, is_stock_seed),
            seeds=seeds,
            fields=fields,
            needs_seed=(self.is_key | ~self.is_stock)[is_chosen],
            most_places=_MOST_PLACES,
            is_stock_word=is_stock_word,
        )
        keys, places = seeds[0][is_indexed], np.flatnonzero(is_indexed).astype(np.int32)
        del seeds, is_indexed  # they are as long as all the words
        numbers = self._fields_of(places).astype(np.int32)
        order = np.argsort(keys, kind="stable")
        keys.sort()
        return _Seeds(width, keys, runs.bloom_filter(keys), places[order], numbers[order])


def _seeds_of(words: Words, width: int) -> stock.Seeds:
    return runs.seeds_of(words.hashes, words.weights, words.edges, width * WORD)


def _sums_before(weights: np.ndarray) -> np.ndarray:
    """Return the sum of the weights before each word, and then the sum of all."""
    sums = np.zeros(len(weights) + 1, np.int32)
    sums[1:] = weights
    return np.cumsum(sums, dtype=np.int32, out=sums)
