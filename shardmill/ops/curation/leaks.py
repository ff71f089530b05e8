"""The rules by which a page leaks a test item. items.py has the terms.

The runs that a page shares with one item, close together, are judged as one stretch.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import xxhash

from shardmill.ops.curation.items import LONG_RUN, STEM_WORDS, ItemIndex
from shardmill.ops.curation.kernels.text import WORD
from shardmill.ops.curation.table import Texts, are_new
from shardmill.ops.curation.testsets import FEWEST_WORDS
from shardmill.ops.curation.words import words_of

_ENOUGH = 10 * WORD  # of an item's text, to tell that a page quotes it
_OPTION_ALONE = 13 * WORD
_MOST = 0.5  # of an item's own words
_NEARLY_ALL = 0.8  # of a field's own words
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
    is_main = index.is_longest[fields] | ~index.fields["is_option"][fields]
    sizes[is_main & (sizes == index.sizes[fields])] += _ENOUGH
    for group in np.flatnonzero(np.add.reduceat(sizes, edges[:-1]) >= _ENOUGH).tolist():
        yield runs[edges[group] : edges[group + 1]]


def _judge(index: ItemIndex, runs: list[_Run], around: bytes) -> bool | None:
    """Return None if a stretch leaks nothing, and otherwise whether its leak is certain.

    `around` has the hashes of the page's words in and near the stretch.
    """
    item = index.fields["item"][runs[0].field]
    fields = slice(*index.first_fields[item : item + 2])
    sizes, own_sizes, is_own = index.sizes[fields], index.own_sizes[fields], ~index.is_stock[fields]
    is_whole, held = _held(index, fields, runs, around)
    whole_size = sizes[is_whole].sum()

    # The whole item, but for its stock fields
    is_needed = is_own if is_own.any() else ~index.fields["is_label"][fields]
    if is_whole[is_needed].all() and whole_size >= FEWEST_WORDS * WORD:
        return True
    # Most of it
    if held.sum() >= _ENOUGH and held.sum() > _MOST * own_sizes.sum():
        return True
    # Some of its fields, such as the question
    is_quoted = is_whole | ((held >= _ENOUGH) & (held >= _NEARLY_ALL * own_sizes))
    is_telling = ~index.fields["is_option"][fields] | (sizes >= _OPTION_ALONE)
    quoted, size = is_quoted & is_own, sizes[is_quoted & is_own].sum()
    if quoted.sum() > 1:
        size = sizes[is_quoted].sum()
    if size >= _ENOUGH and (quoted & is_telling).any():
        has_options = np.sum(~index.fields["is_label"][fields]) > 2
        is_stem = has_options and quoted.sum() == 1 and size < STEM_WORDS * WORD
        return not is_stem or 2 * size > sizes.sum()
    # A long passage, word for word
    run = max(runs, key=lambda run: run.length)
    size = index.before[run.start + run.length] - index.before[run.start]
    return bool(2 * size > index.sizes[run.field]) if size >= LONG_RUN * WORD else None


def _held(
    index: ItemIndex, fields: slice, runs: list[_Run], around: bytes
) -> tuple[np.ndarray, np.ndarray]:
    """Return for each field whether the page has it word for word, and the own words it has."""
    edges = index.edges[fields.start : fields.stop + 1].tolist()
    is_whole = np.array(
        [
            0 < 8 * (stop - start) <= len(around) and index.words[start:stop].tobytes() in around
            for start, stop in itertools.pairwise(edges)
        ]
    )
    held, reached = np.zeros(len(is_whole), np.int64), 0
    for field, start, length in runs:
        first, reached = max(start, reached), max(start + length, reached)
        held[field - fields.start] += index.own_before[reached] - index.own_before[first]
    return is_whole, np.where(is_whole, index.own_sizes[fields], held)
