"""A batch of pages as one array of characters, and the ways to cut it into spans and words."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from shardmill.ops.curate.web import counting, spans, words
from shardmill.ops.curate.web.characters import COUNTED, KINDS, LINE_BREAK, learn
from shardmill.ops.curate.workspace import Texts

_NEWLINE, _RETURN = map(ord, "\n\r")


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

    def __init__(self, texts: Texts) -> None:
        data = texts.array()
        starts, stops = texts.starts.copy(), texts.stops.copy()
        self.count = len(starts)
        chars = np.empty(len(data) + self.count, np.uint32)
        knows_all = spans.decode(data, starts, stops, KINDS, chars)
        self.chars = chars[: stops[-1] + 1]
        if not knows_all:
            learn(self.chars)
        self.kept = Spans(starts, stops, np.arange(self.count))
        self._is_edited = np.zeros(self.count, bool)

    def remove(self, is_removed: np.ndarray) -> None:
        if is_removed.any():
            self.kept = self.kept.where(~is_removed[self.kept.pages])

    def edited_texts(self) -> dict[int, str]:
        """Return by their numbers the new texts of the kept pages that were edited."""
        edited = self.kept.where(self._is_edited[self.kept.pages])
        each = zip(*(column.tolist() for column in edited), strict=True)
        chars = self.chars.data
        return {page: str(chars[start:stop], "utf-32-le", "replace") for start, stop, page in each}

    def total(self, of: Spans, values: np.ndarray | None = None) -> np.ndarray:
        """Add up the values of each page's spans, or count its spans."""
        return np.bincount(of.pages, values, self.count)

    def lengths(self) -> np.ndarray:
        return self.total(self.kept, self.kept.lengths)

    def share(self, of: Spans, flags: np.ndarray) -> np.ndarray:
        """Return the share of each page's spans that are flagged."""
        return self.total(of, flags) / self.total(of)

    def occurrences(self, character: str, run: int = 1) -> np.ndarray:
        """Count in each page a COUNTED character, or runs of it that do not overlap."""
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
        indices, found = self._landmarks
        breaks = indices.compress(KINDS.take(found) & LINE_BREAK)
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
        keys = (of.pages << 40 | of.lengths).astype(np.uint64)
        firsts = counting.first_equal(keys)
        alike = np.flatnonzero(np.bincount(firsts)[firsts] > 1)  # only these need to be read
        keys[alike] += spans.hash_each(self.chars, of.starts[alike], of.stops[alike])
        return counting.first_equal(keys) != np.arange(len(keys))

    def have(self, of: Spans, phrases: tuple[str, ...]) -> np.ndarray:
        """Tell, indexed [phrase, span], which spans have which phrases, in any case."""
        places, firsts, ends = spans.search_tables(phrases)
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
        lengths, newlines = self.lengths(), self.occurrences("\n")
        edges = np.append(0, (lines.lengths + 1).cumsum())  # where each line goes, and the end
        spans.move(self.chars, lines.starts, lines.stops, edges)
        spans.move(self.begins, lines.starts, lines.stops, edges)
        gaps, ends_page = edges[1:] - 1, np.diff(lines.pages, append=-1) != 0
        self.chars[gaps], self.begins[gaps] = np.where(ends_page, spans.BLANK, _NEWLINE), False
        pages = self.kept.pages
        firsts, ends = lines.pages.searchsorted(pages), lines.pages.searchsorted(pages, "right")
        self.kept = self.stripped(Spans(edges[firsts], edges[ends], pages))
        del self._landmarks
        # If nothing was cut, then at most other line breaks have become newlines.
        self._is_edited = (self.lengths() != lengths) | (self.occurrences("\n") != newlines)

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
        found = counting.Words(
            hashes=np.empty(room, np.uint64),
            lengths=np.empty(room, np.int32),
            kinds=np.empty(room, np.uint32),
            edges=np.zeros(self.count + 1, np.int64),
        )
        counting.list_words(self.chars, KINDS, self.begins, starts, stops, found)
        return found

    def word_counts(self) -> np.ndarray:
        """Count each page's words, after any edit."""
        ends = zip(self.kept.starts.tolist(), self.kept.stops.tolist(), strict=True)
        counts = [np.count_nonzero(self.begins[start:stop]) for start, stop in ends]
        return self.total(self.kept, np.array(counts))

    def chunks(self, lines: Spans) -> np.ndarray:
        """Return how many pieces `str.split` cuts each line into, and the longest one's length."""
        return counting.count_chunks(self.chars, KINDS, lines.starts, lines.stops)

    def sentences(self, lines: Spans) -> np.ndarray:
        return counting.count_sentences(self.chars, KINDS, self.begins, lines.starts, lines.stops)

    @cached_property
    def _landmarks(self) -> tuple[np.ndarray, np.ndarray]:
        """The indices of all line breaks and COUNTED characters, and the characters there."""
        indices = spans.find(self.chars, KINDS, LINE_BREAK | COUNTED)
        return indices, self.chars.take(indices)

    def _runs(self, char: int) -> tuple[np.ndarray, np.ndarray]:
        """Return where each run of a character starts and stops."""
        indices, found = self._landmarks
        at = indices.compress(found == char)
        is_edge = np.ones(len(at) + 1, bool)
        is_edge[1:-1] = at[1:] != at[:-1] + 1
        return at.compress(is_edge[:-1]), at.compress(is_edge[1:]) + 1
