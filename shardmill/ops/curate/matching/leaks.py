"""The rules by which a page leaks a test item. items.py has the terms.

The runs that a page shares with one item, close together, are judged as one stretch.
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
from shardmill.ops.curate.table import Texts, are_new
from shardmill.ops.curate.words import words_of

_ENOUGH = 10 * WORD  # of an item's text, to tell that a page quotes it
_ENOUGH_IF_EDITED = 20 * WORD  # shorter texts that differ in a word are often other questions
_MOST, _NEARLY_ALL = 0.5, 0.8
_OPENING = 2 * WORD  # of a question, such as "Write a"
_REACH = 128  # words, or unspaced characters, between the parts of one quotation


class Leak(NamedTuple):
    page: int
    quotation: int
    content: int  # the hash of the page's words
    is_certain: bool  # or else it is boilerplate, if many pages have it


class _Run(NamedTuple):
    field: int
    start: int  # among the words of all the items
    length: int


def leaks_in(texts: Texts, index: ItemIndex) -> Iterator[Leak]:
    pages, contents = words_of(texts, with_symbols=False), dict[int, int]()
    for stretch in _stretches(index, index.runs_in(pages)):
        page = int(stretch[0, 0])
        first, end = pages.edges[page : page + 2]
        start, stop = stretch[0, 2] - _REACH, (stretch[:, 2] + stretch[:, 4]).max() + _REACH
        around = pages.hashes[max(start, first) : min(stop, end)].tobytes()
        runs = sorted(map(_Run._make, stretch[:, [1, 3, 4]].tolist()))
        if (is_certain := _judge(index, runs, around)) is not None:
            if page not in contents:
                contents[page] = xxhash.xxh3_64_intdigest(pages.hashes[first:end].data)
            quotation = max(runs, key=lambda run: run.length).start
            yield Leak(page, quotation, contents[page], is_certain)


def _stretches(index: ItemIndex, runs: np.ndarray) -> Iterator[np.ndarray]:
    """Group the runs, and pass over the groups that are too slight for any rule."""
    if not len(runs):
        return
    runs = runs[np.lexsort((runs[:, 2], index.fields["item"][runs[:, 1]]))]
    pages, fields, places, starts, lengths = runs.T
    items = index.fields["item"][fields].astype(np.int64)
    reached = np.maximum.accumulate((items << 40) + places + lengths + _REACH)
    is_far = np.append(True, (items[1:] << 40) + places[1:] > reached[:-1])
    edges = np.append(np.flatnonzero(is_far | are_new(pages)), len(runs))

    sizes = index.before[starts + lengths] - index.before[starts]
    is_main = index.is_key[fields] | ~index.fields["is_option"][fields]
    sizes[is_main & (sizes == index.sizes[fields])] += _ENOUGH
    for group in np.flatnonzero(np.add.reduceat(sizes, edges[:-1]) >= _ENOUGH).tolist():
        yield runs[edges[group] : edges[group + 1]]


def _judge(index: ItemIndex, runs: list[_Run], around: bytes) -> bool | None:
    """Return None if a stretch leaks nothing, and otherwise whether its leak is certain.

    `around` has the hashes of the page's words in and near the stretch.
    """
    share = _share_of(index, runs, around)
    if share.is_all() or share.is_most():
        return True
    if share.has_telling_fields():
        return not share.may_be_stem()
    run = max(runs, key=lambda run: run.length)
    size = index.before[run.start + run.length] - index.before[run.start]
    return bool(size > _MOST * index.sizes[run.field]) if size >= LONG_RUN * WORD else None


@dataclass(frozen=True)
class _Share:
    """What a page has of an item. The arrays are by field."""

    sizes: np.ndarray
    own_sizes: np.ndarray
    is_text: np.ndarray  # and no label
    is_own: np.ndarray
    is_option: np.ndarray
    is_whole: np.ndarray  # the page has it word for word
    held: np.ndarray  # its own words that the page has
    question: int
    has_opening: bool  # the stock words that the question begins with, outside the whole fields

    @cached_property
    def is_quoted(self) -> np.ndarray:
        is_edited = (self.held >= _ENOUGH_IF_EDITED) & (self.held >= _NEARLY_ALL * self.own_sizes)
        return self.is_own & (self.is_whole | is_edited)

    @property
    def asks_another(self) -> bool:
        """Tell whether the page has a sister of the item, whose question only begins alike."""
        return self.has_opening and not self.is_quoted[self.question]

    def is_all(self) -> bool:
        """Tell whether the page has the whole item. It may lack the stock fields."""
        is_needed = self.is_own if self.is_own.any() else self.is_text
        is_enough = self.sizes[self.is_whole].sum() >= FEWEST_WORDS * WORD
        return bool(is_enough and self.is_whole[is_needed].all())

    def is_most(self) -> bool:
        def is_most_of(part: int, total: int, share: float = _MOST) -> bool:
            return bool(part >= _ENOUGH and part > share * total)

        held, own, size = self.held.sum(), self.own_sizes.sum(), self.sizes.sum()
        verbatim = self.sizes[self.is_whole & self.is_own & ~self.is_option].sum()
        if (
            is_most_of(self.held[self.question], own)
            or is_most_of(verbatim, size)
            or is_most_of(held, size, _NEARLY_ALL)
        ):
            return True
        # Two answers may be nearly the same, so their sum tells little without the question.
        has_question = self.is_whole[self.question] or (
            held >= _ENOUGH_IF_EDITED and self.held[self.question] > 0
        )
        return not self.asks_another and is_most_of(held if has_question else self.held.max(), own)

    def has_telling_fields(self) -> bool:
        """Tell whether the page quotes enough fields, and not only options."""
        is_quoted = self.is_quoted
        counted = is_quoted | self.is_whole if is_quoted.sum() > 1 else is_quoted
        is_enough = self.sizes[counted].sum() >= _ENOUGH
        return bool(is_enough and (is_quoted & ~self.is_option).any() and not self.asks_another)

    def may_be_stem(self) -> bool:
        """Tell whether the page has only one short field, of an item that has options."""
        quoted = self.sizes[self.is_quoted]
        return bool(self.is_text.sum() > 2 and len(quoted) == 1 and quoted[0] < STEM_WORDS * WORD)


def _share_of(index: ItemIndex, runs: list[_Run], around: bytes) -> _Share:
    item = index.fields["item"][runs[0].field]
    first, end = index.first_fields[item : item + 2]
    fields, edges = index.fields[first:end], index.edges[first : end + 1].tolist()
    sizes, own_sizes, is_own = (
        index.sizes[first:end],
        index.own_sizes[first:end],
        ~index.is_stock[first:end],
    )
    is_whole, rest = np.zeros(len(fields), bool), around
    for field, (start, stop) in enumerate(itertools.pairwise(edges)):
        words = index.words[start:stop]
        if 0 < words.nbytes <= len(around) and words.tobytes() in around:
            is_whole[field], rest = True, rest.replace(words.tobytes(), b"")
    held, reached = np.zeros(len(fields), np.int64), 0
    for field, start, length in runs:
        start, reached = max(start, reached), max(start + length, reached)
        held[field - first] += index.own_before[reached] - index.own_before[start]
    held[is_whole] = own_sizes[is_whole]

    # The question is the first field that says something by itself.
    question = int(np.lexsort((sizes <= _OPENING, ~is_own, fields["is_option"]))[0])
    if not is_whole[question] and held[question] <= _MOST * own_sizes[question]:
        # Without their question, short options are only names, as on a page about the answer.
        is_name = fields["is_option"] & (sizes < _ENOUGH_IF_EDITED)
        is_name[question] = False
        is_whole[is_name], held[is_name] = False, 0
    start = edges[question]
    stop = int(index.before.searchsorted(np.int32(index.before[start] + _OPENING)))
    is_stock = stop < edges[question + 1] and index.own_before[stop] == index.own_before[start]
    has_opening = is_stock and index.words[start:stop].tobytes() in rest
    kinds = ~fields["is_label"], is_own, fields["is_option"]
    return _Share(sizes, own_sizes, *kinds, is_whole, held, question, has_opening)
