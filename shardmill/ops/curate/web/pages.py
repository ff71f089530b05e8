"""A batch of pages as one array of characters, and the ways to cut it into spans and words."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shardmill.ops.curate.web import counting, spans, words
from shardmill.ops.curate.web.characters import KINDS, LINE_BREAK, characters_of

_NEWLINE, _RETURN, _BLANK = map(ord, "\n\r ")


class Spans(NamedTuple):
    """Ranges of a batch's characters, in order, and the page that each is in."""

    starts: np.ndarray
    stops: np.ndarray
    pages: np.ndarray

    @property
    def lengths(self) -> np.ndarray:
        return self.stops - self.starts

    def where(self, is_chosen: np.ndarray) -> "Spans":
        return Spans(self.starts[is_chosen], self.stops[is_chosen], self.pages[is_chosen])

    def split(self, gap_starts: np.ndarray, gap_stops: np.ndarray) -> "Spans":
        """Return the pieces that are left between the gaps, as `str.split` does."""
        owners = self.stops.searchsorted(gap_stops)
        is_inside = gap_starts >= np.append(self.starts, np.iinfo(np.int64).max)[owners]
        gaps = gap_stops[is_inside], gap_starts[is_inside], self.pages[owners[is_inside]]
        both = zip(self, gaps, strict=True)
        return Spans(*(np.sort(np.concatenate(each), kind="stable") for each in both))


class Pages:
    """Holds the pages that are still kept. A measure has a value for every page, kept or not."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.count = len(texts)
        self.chars = characters_of(" ".join([*texts, ""]))
        lengths = np.array(list(map(len, texts)), np.int64)
        stops = (lengths + 1).cumsum() - 1
        self.kept = Spans(stops - lengths, stops, np.arange(self.count))

    def remove(self, is_removed: np.ndarray) -> None:
        self.kept = self.kept.where(~is_removed[self.kept.pages])

    def texts(self) -> dict[int, str]:
        """Return the kept pages' texts, by their numbers."""
        each = zip(*(column.tolist() for column in self.kept), strict=True)
        return {page: str(self.chars[start:stop], "utf-32-le") for start, stop, page in each}

    def total(self, of: Spans, values: np.ndarray | None = None) -> np.ndarray:
        """Add up the values of each page's spans, or count its spans."""
        return np.bincount(of.pages, values, self.count)

    def share(self, of: Spans, flags: np.ndarray) -> np.ndarray:
        """Return the share of each page's spans that are flagged."""
        return self.total(of, flags) / self.total(of)

    def occurrences(self, character: str, run: int = 1) -> np.ndarray:
        """Count in each page a character, or runs of it that do not overlap."""
        starts, stops = self._runs(ord(character))
        before = np.append(0, ((stops - starts) // run).cumsum())
        firsts, ends = starts.searchsorted(self.kept.starts), starts.searchsorted(self.kept.stops)
        return self.total(self.kept, before[ends] - before[firsts])

    def between_newlines(self, of: Spans, least: int = 1) -> Spans:
        """Cut spans at each run of at least so many newlines."""
        starts, stops = self._runs(_NEWLINE)
        is_long = stops - starts >= least
        return of.split(starts[is_long], stops[is_long])

    def stripped_lines(self) -> Spans:
        """Return the lines that `str.splitlines` gives, each stripped."""
        breaks = np.flatnonzero((self.chars < _BLANK) | (self.chars > 127))
        breaks = breaks[KINDS[self.chars[breaks]] & LINE_BREAK != 0]
        breaks = breaks[(self.chars[breaks] != _RETURN) | (self.chars[breaks + 1] != _NEWLINE)]
        lines = self.kept.split(breaks, breaks + 1)
        is_last = np.diff(lines.pages, append=-1) != 0
        return self.stripped(lines.where(~is_last | (lines.lengths > 0)))

    def stripped(self, of: Spans) -> Spans:
        starts, stops = of.starts.copy(), of.stops.copy()
        spans.strip(self.chars, KINDS, starts, stops)
        return Spans(starts, stops, of.pages)

    def character(self, of: Spans, index: int) -> np.ndarray:
        """Return each span's character at an index, which may be negative, or 0 if it has none."""
        at = (of.stops if index < 0 else of.starts) + index
        return self.chars.take(at, mode="clip") * ((of.starts <= at) & (at < of.stops))

    def are_repeats(self, of: Spans) -> np.ndarray:
        """Tell which spans equal an earlier one in their page."""
        keys = spans.hash_each(self.chars, of.starts, of.stops) + of.pages.astype(np.uint64)
        return counting.first_equal(keys) != np.arange(len(keys))

    def have(self, of: Spans, phrases: Sequence[str]) -> np.ndarray:
        """Tell, indexed [phrase, span], which spans have which phrases, in any case.

        The phrases are ASCII, and have at most 64 characters in all.
        """
        places = np.zeros(128, np.uint64)
        for bit, character in enumerate("".join(phrases)):
            places[[ord(character), ord(character.upper())]] |= 1 << bit
        ends = np.cumsum(list(map(len, phrases))).tolist()
        firsts = np.uint64(sum(1 << bit for bit in [0, *ends[:-1]]))
        found = spans.search(self.chars, of.starts, of.stops, places, firsts)
        return np.array([found >> (end - 1) & 1 for end in ends], bool)

    def citations(self, lines: Spans) -> np.ndarray:
        return spans.count_citations(self.chars, KINDS, lines.starts, lines.stops)

    def cut_citations(self, lines: Spans, is_chosen: np.ndarray) -> None:
        """Cut the citations out of some lines, and shorten those. Call `keep_lines` after it."""
        begins, (starts, stops, _) = self.begins, lines.where(is_chosen)
        spans.cut_citations(self.chars, KINDS, starts, stops)
        words.mark_words(self.chars, KINDS, words.case_table(), starts, stops, begins)
        lines.stops[is_chosen] = stops

    def keep_lines(self, lines: Spans) -> None:
        """Make each kept page of only these lines of its own, joined by newlines and stripped."""
        stops = (lines.lengths + 1).cumsum()  # after each line's newline
        edges = np.append(0, stops)
        chars, begins = np.full(edges[-1] + 1, _NEWLINE, np.uint32), np.zeros(edges[-1] + 1, bool)
        spans.copy(self.chars, lines.starts, lines.stops, chars, edges)
        spans.copy(self.begins, lines.starts, lines.stops, begins, edges)
        chars[stops[np.diff(lines.pages, append=-1) != 0] - 1] = _BLANK  # between two pages
        self.chars, self.begins, pages = chars, begins, self.kept.pages
        firsts, ends = lines.pages.searchsorted(pages), lines.pages.searchsorted(pages, "right")
        self.kept = self.stripped(Spans(edges[firsts], edges[ends], pages))

    @cached_property
    def begins(self) -> np.ndarray:
        """For each character of the kept pages, whether a word begins there."""
        begins, (starts, stops, _) = np.zeros(len(self.chars), bool), self.kept
        words.mark_words(self.chars, KINDS, words.case_table(), starts, stops, begins)
        return begins

    @cached_property
    def words(self) -> counting.Words:
        """Every page's words, before any edit. A page that was removed by then has none."""
        starts, stops = np.zeros((2, self.count), np.int64)
        starts[self.kept.pages], stops[self.kept.pages] = self.kept.starts, self.kept.stops
        room = np.count_nonzero(self.begins) + 1
        arrays = (np.empty(room, dtype) for dtype in (np.uint64, np.int32, np.uint32))
        found = counting.Words(*arrays, np.zeros(self.count + 1, np.int64))
        counting.list_words(self.chars, KINDS, self.begins, starts, stops, found)
        return found

    def word_counts(self) -> np.ndarray:
        ends = zip(self.kept.starts.tolist(), self.kept.stops.tolist(), strict=True)
        counts = [np.count_nonzero(self.begins[start:stop]) for start, stop in ends]
        return self.total(self.kept, np.array(counts))

    def chunks(self, lines: Spans) -> np.ndarray:
        """Return how many pieces `str.split` cuts each line into, and the longest one's length."""
        return counting.count_chunks(self.chars, KINDS, lines.starts, lines.stops)

    def sentences(self, lines: Spans) -> np.ndarray:
        return counting.count_sentences(self.chars, KINDS, self.begins, lines.starts, lines.stops)

    def _runs(self, char: int) -> tuple[np.ndarray, np.ndarray]:
        """Return where each run of a character starts and stops."""
        at = np.flatnonzero(self.chars == char)
        return at[np.diff(at, prepend=-2) > 1], at[np.diff(at, append=-1) != 1] + 1
