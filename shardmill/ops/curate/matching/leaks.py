"""The rules by which a document leaks a test item. items.py explains the terms.

The runs of words that a document shares with one item, close together, are judged as one *cluster*.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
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
    overlap = _overlap_of(index, runs, nearby)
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


@dataclass(frozen=True)
class _Overlap:
    """How much of one item a document has. Each array has a value for each of the item's fields."""

    sizes: np.ndarray
    own_sizes: np.ndarray
    is_text: np.ndarray  # it is more than a label such as "B"
    is_own: np.ndarray  # it is not stock
    is_option: np.ndarray
    is_whole: np.ndarray  # the document has it word for word
    matched: np.ndarray  # the size of its own words that the document has
    question: int  # which field is the question
    has_opening: bool  # outside the whole fields, the document has the question's stock opening

    @cached_property
    def is_quoted(self) -> np.ndarray:
        """Tell which own fields the document has, word for word or lightly edited."""
        is_long = self.matched >= _ENOUGH_IF_EDITED
        is_edited = is_long & (self.matched >= _NEARLY_ALL * self.own_sizes)
        return self.is_own & (self.is_whole | is_edited)

    @property
    def asks_another_question(self) -> bool:
        """Tell whether the document has another question, which only begins like this one."""
        return self.has_opening and not self.is_quoted[self.question]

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


def _overlap_of(index: ItemIndex, runs: list[_Run], nearby: bytes) -> _Overlap:
    """Measure how much of each field of the runs' item the document has."""
    item = index.fields["item"][runs[0].field]
    first, end = index.first_fields[item : item + 2]
    fields, edges = index.fields[first:end], index.edges[first : end + 1].tolist()
    sizes, own_sizes = index.sizes[first:end], index.own_sizes[first:end]
    is_own, own_before = ~index.is_stock[first:end], index.own_weight_before

    # Search for whole fields directly, since a short one may have no seed in the index.
    is_whole, rest = np.zeros(len(fields), bool), nearby
    for field, (start, stop) in enumerate(itertools.pairwise(edges)):
        words = index.words[start:stop]
        if 0 < words.nbytes <= len(nearby) and words.tobytes() in nearby:
            is_whole[field] = True
            rest = rest.replace(words.tobytes(), b"")

    matched, reached = np.zeros(len(fields), np.int64), 0
    for field, start, length in runs:  # they are sorted, and where they overlap a word counts once
        start, reached = max(start, reached), max(start + length, reached)
        matched[field - first] += own_before[reached] - own_before[start]
    matched[is_whole] = own_sizes[is_whole]

    # The question is the first field that is no option, is not stock, and has more than an opening.
    question = int(np.lexsort((sizes <= _OPENING, ~is_own, fields["is_option"]))[0])
    if not is_whole[question] and matched[question] <= _MOST * own_sizes[question]:
        # Without their question, short options are only names, as on a page about the answer.
        is_name = fields["is_option"] & (sizes < _ENOUGH_IF_EDITED)
        is_name[question] = False
        is_whole[is_name], matched[is_name] = False, 0

    start = edges[question]
    stop = int(index.weight_before.searchsorted(np.int32(index.weight_before[start] + _OPENING)))
    is_opening_stock = stop < edges[question + 1] and own_before[stop] == own_before[start]
    return _Overlap(
        sizes=sizes,
        own_sizes=own_sizes,
        is_text=~fields["is_label"],
        is_own=is_own,
        is_option=fields["is_option"],
        is_whole=is_whole,
        matched=matched,
        question=question,
        has_opening=is_opening_stock and index.words[start:stop].tobytes() in rest,
    )
