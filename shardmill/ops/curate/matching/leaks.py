"""The rules by which a document leaks a test item. items.py explains the terms.

The runs of words that a document shares with one item, close together, are judged as one *cluster*.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import xxhash

from shardmill.ops.curate.kernels.text import WORD
from shardmill.ops.curate.matching.items import LONG_RUN, STEM_WORDS, ItemIndex
from shardmill.ops.curate.matching.testsets import FEWEST_WORDS
from shardmill.ops.curate.matching.words import words_of
from shardmill.ops.curate.table import begins_group
from shardmill.ops.curate.workspace import Texts

_ENOUGH = 10 * WORD  # this much of an item's text shows that a document quotes it
_ENOUGH_IF_EDITED = 20 * WORD  # shorter texts that differ in a word are often other questions
_MOST, _NEARLY_ALL = 0.5, 0.8  # shares of an item or of a field
_OPENING = 2 * WORD  # the start of a question, such as "Write a"
_LARGEST_GAP = 128  # words between the runs of one cluster


class Leak(NamedTuple):
    document: int  # its index in the batch
    quotation: int
    content: int  # a hash of the document's words, by which copies count as one document
    is_certain: bool  # if not, it is boilerplate when many documents have it


class _Run(NamedTuple):
    field: int
    start: int  # among the words of all the items
    length: int


def leaks_in(texts: Texts, index: ItemIndex) -> Iterator[Leak]:
    words, contents = words_of(texts, with_symbols=False), dict[int, int]()
    for cluster in _clusters(index, index.runs_in(words)):
        documents, fields, places, starts, lengths = cluster.T
        document = int(documents[0])
        first, end = words.edges[document : document + 2]
        start = max(places[0] - _LARGEST_GAP, first)
        stop = min((places + lengths).max() + _LARGEST_GAP, end)
        runs = sorted(map(_Run, fields.tolist(), starts.tolist(), lengths.tolist()))
        is_certain = _judge(index, runs, words.hashes[start:stop].tobytes())
        if is_certain is not None:
            if document not in contents:
                contents[document] = xxhash.xxh3_64_intdigest(words.hashes[first:end].data)
            yield Leak(document, _longest(runs).start, contents[document], is_certain)


def _clusters(index: ItemIndex, runs: np.ndarray) -> Iterator[np.ndarray]:
    """Group the runs into clusters, and yield those that are large enough for some rule."""
    if not len(runs):
        return
    _, fields, places, _, _ = runs.T
    runs = runs[np.lexsort((places, index.fields["item"][fields]))]
    documents, fields, places, starts, lengths = runs.T
    # With its item in the high bits, a run is always far from the runs of another item.
    positions = (index.fields["item"][fields].astype(np.int64) << 40) + places
    reached = np.maximum.accumulate(positions + lengths + _LARGEST_GAP)
    is_far = np.append(True, positions[1:] > reached[:-1])
    edges = np.append(np.flatnonzero(is_far | begins_group(documents)), len(runs))

    # A whole field is always worth judging, however short, unless it is just one of the options.
    sizes = index.size_of(starts, lengths)
    is_main_field = index.is_key[fields] | ~index.fields["is_option"][fields]
    sizes[is_main_field & (sizes == index.sizes[fields])] += _ENOUGH
    for cluster in np.flatnonzero(np.add.reduceat(sizes, edges[:-1]) >= _ENOUGH).tolist():
        yield runs[edges[cluster] : edges[cluster + 1]]


def _judge(index: ItemIndex, runs: list[_Run], nearby: bytes) -> bool | None:
    """Return None if a cluster leaks nothing, and otherwise whether its leak is certain.

    `nearby` has the hashes of the document's words in and around the cluster.
    """
    overlap = _Overlap(index, runs, nearby)
    if overlap.has_whole_item() or overlap.has_most_of_item():
        return True
    if overlap.has_enough_fields():
        return not overlap.has_only_a_short_question()
    run = _longest(runs)
    size = index.size_of(run.start, run.length)
    if size < LONG_RUN * WORD:
        return None
    return bool(size > _MOST * index.sizes[run.field])


def _longest(runs: list[_Run]) -> _Run:
    return max(runs, key=lambda run: run.length)


class _Overlap:
    """How much of one item a document has. Each array has a value for each of the item's fields."""

    def __init__(self, index: ItemIndex, runs: list[_Run], nearby: bytes) -> None:
        item = index.fields["item"][runs[0].field]
        first, end = index.first_fields[item : item + 2]
        fields, edges = index.fields[first:end], index.edges[first : end + 1].tolist()
        self.sizes, self.own_sizes = index.sizes[first:end], index.own_sizes[first:end]
        self.is_own, own_before = ~index.is_stock[first:end], index.own_weight_before
        self.is_option, self.is_text = fields["is_option"], ~fields["is_label"]

        # Search directly for fields that are there word for word, since a short one may have no
        # seed in the index.
        self.is_whole, rest = np.zeros(len(fields), bool), nearby
        for field, (start, stop) in enumerate(itertools.pairwise(edges)):
            words = index.words[start:stop]
            if 0 < words.nbytes <= len(nearby) and words.tobytes() in nearby:
                self.is_whole[field] = True
                rest = rest.replace(words.tobytes(), b"")

        # `matched` is the size of each field's own words that the document has.
        self.matched, reached = np.zeros(len(fields), np.int64), 0
        for field, start, length in runs:  # they are sorted, and a word in several counts once
            start, reached = max(start, reached), max(start + length, reached)
            self.matched[field - first] += own_before[reached] - own_before[start]
        self.matched[self.is_whole] = self.own_sizes[self.is_whole]

        # The question is the first field that is no option, not stock, and more than an opening.
        ranked = np.lexsort((self.sizes <= _OPENING, ~self.is_own, self.is_option))
        self.question = question = int(ranked[0])
        has_most = self.matched[question] > _MOST * self.own_sizes[question]
        if not (self.is_whole[question] or has_most):
            # Without their question, short options are only names, as on a page about the answer.
            is_name = self.is_option & (self.sizes < _ENOUGH_IF_EDITED)
            is_name[question] = False
            self.is_whole[is_name], self.matched[is_name] = False, 0

        # An own field is quoted if the document has it word for word, or lightly edited.
        is_edited = self.matched >= np.maximum(_ENOUGH_IF_EDITED, _NEARLY_ALL * self.own_sizes)
        self.is_quoted = self.is_own & (self.is_whole | is_edited)

        # The document asks another question if it has only the stock opening of this one.
        start, weight_before = edges[question], index.weight_before
        stop = int(weight_before.searchsorted(np.int32(weight_before[start] + _OPENING)))
        is_opening_stock = stop < edges[question + 1] and own_before[stop] == own_before[start]
        has_opening = is_opening_stock and index.words[start:stop].tobytes() in rest
        self.asks_another_question = has_opening and not self.is_quoted[question]

    def has_whole_item(self) -> bool:
        """Tell whether the document has all of the item. It may lack the stock fields."""
        is_needed = self.is_own if self.is_own.any() else self.is_text
        is_enough = self.sizes[self.is_whole].sum() >= FEWEST_WORDS * WORD
        return bool(is_enough and self.is_whole[is_needed].all())

    def has_most_of_item(self) -> bool:
        def is_most_of(part: int, total: int, share: float = _MOST) -> bool:
            return bool(part >= _ENOUGH and part > share * total)

        matched, own_size, size = self.matched.sum(), self.own_sizes.sum(), self.sizes.sum()
        verbatim = self.sizes[self.is_whole & self.is_own & ~self.is_option].sum()
        if (
            is_most_of(self.matched[self.question], own_size)
            or is_most_of(verbatim, size)
            or is_most_of(matched, size, _NEARLY_ALL)
        ):
            return True
        # Two answers may be nearly the same, so without the question only the best one counts.
        has_question = self.is_whole[self.question] or (
            matched >= _ENOUGH_IF_EDITED and self.matched[self.question] > 0
        )
        counted = matched if has_question else self.matched.max()
        return not self.asks_another_question and is_most_of(counted, own_size)

    def has_enough_fields(self) -> bool:
        """Tell whether the fields that the document quotes are long enough, and not all options."""
        is_quoted = self.is_quoted
        # Beside two own fields, whole stock fields count too.
        is_counted = is_quoted | self.is_whole if is_quoted.sum() > 1 else is_quoted
        is_enough = self.sizes[is_counted].sum() >= _ENOUGH
        has_more_than_options = (is_quoted & ~self.is_option).any()
        return bool(is_enough and has_more_than_options and not self.asks_another_question)

    def has_only_a_short_question(self) -> bool:
        """Tell whether the document quotes just one short field, of an item that has options."""
        quoted = self.sizes[self.is_quoted]
        return bool(self.is_text.sum() > 2 and len(quoted) == 1 and quoted[0] < STEM_WORDS * WORD)
