"""Takes the rules' measures of a batch of pages, and judges each page by the first that it fails.

Each group of rules is a generator, which yields a rule's name and its measure of every page. The
pages that fail are removed before it goes on, so they take no more time.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardmill.ops.curate.web import counting, rules
from shardmill.ops.curate.web.characters import KINDS, TERMINAL
from shardmill.ops.curate.web.pages import Pages
from shardmill.ops.curate.web.rules import RULES, Limits
from shardmill.ops.curate.web.spans import hash_text
from shardmill.ops.curate.workspace import Texts

Measures = Iterator[tuple[str, np.ndarray]]

_STOP_WORDS = ("the", "be", "to", "of", "and", "that", "have", "with")
_POLICIES = ("terms of use", "privacy policy", "cookie policy")
_COOKIE_NOTICES = ("use cookies", "uses cookies", "use of cookies")
_SHORT_LINE = 30  # characters, at most


class Verdicts(NamedTuple):
    broken: dict[str, np.ndarray]  # for each rule, the pages that break it and no earlier one
    values: np.ndarray  # each page's measure by the rule that it broke
    edited: dict[int, str]  # the new text of each page that was edited and not removed


def judge(texts: Texts, groups: Sequence[str], limits: Limits) -> Verdicts:
    """Apply those rules of some groups that have a limit."""
    pages, broken, values = Pages(texts), {}, np.full(len(texts.starts), np.nan)
    with np.errstate(divide="ignore", invalid="ignore"):  # 0 / 0 is NaN, which breaks no rule
        for group in groups:
            for name, measured in _MEASURES[group](pages, limits):
                is_kept = np.isnan(values)
                broken[name] = is_broken = is_kept & RULES[name].is_broken(measured, limits)
                values[is_broken] = measured[is_broken]
                pages.remove(is_broken)
    return Verdicts(broken, values, pages.edited_texts())


def _gopher_repetition(pages: Pages, limits: Limits) -> Measures:
    characters = pages.lengths()
    yield "min_characters", characters

    paragraphs = pages.between_newlines(pages.stripped(pages.kept), least=2)
    is_repeat = pages.are_repeats(paragraphs)
    yield "max_repeated_paragraphs", pages.share(paragraphs, is_repeat)
    repeated = pages.total(paragraphs, paragraphs.lengths * is_repeat)
    yield "max_repeated_paragraph_text", repeated / characters

    lines = pages.between_newlines(pages.kept)
    is_repeat = pages.are_repeats(lines)
    yield "max_repeated_lines", pages.share(lines, is_repeat)
    yield "max_repeated_line_text", pages.total(lines, lines.lengths * is_repeat) / characters

    in_top_ngram, in_repeated_ngrams = counting.count_ngrams(pages.words)
    for n in range(2, 5):
        yield f"max_top_{n}_gram", in_top_ngram[n] / characters
    for n in range(5, counting.LONGEST_NGRAM + 1):
        yield f"max_repeated_{n}_grams", in_repeated_ngrams[n] / characters


def _gopher_quality(pages: Pages, limits: Limits) -> Measures:
    stop_hashes = tuple(np.uint64(hash_text(word)) for word in _STOP_WORDS)
    words, characters, with_letter, stop_words = counting.count_words(pages.words, stop_hashes)
    yield "min_words", words
    yield "max_words", words
    yield "min_mean_word_length", characters / words
    yield "max_mean_word_length", characters / words

    words_and_marks = np.diff(pages.words.edges)
    yield "max_hashes", pages.occurrences("#") / words_and_marks
    ellipses = pages.occurrences(".", run=3) + pages.occurrences("…")
    yield "max_ellipses", ellipses / words_and_marks

    lines = pages.stripped_lines()
    first = pages.character(lines, 0)
    yield "max_bullet_lines", pages.share(lines, (first == ord("•")) | (first == ord("-")))
    ending = np.array([pages.character(lines, index) for index in (-3, -2, -1)])
    has_ellipsis = (ending == ord(".")).all(axis=0) | (ending[-1] == ord("…"))
    yield "max_ellipsis_lines", pages.share(lines, has_ellipsis)

    yield "min_words_with_letter", with_letter / words_and_marks
    yield "min_stop_words", stop_words


def _c4(pages: Pages, limits: Limits) -> Measures:
    """Cut lines and citations too. A page is judged by the lines that are left at that point."""

    def passes(name: str, values: np.ndarray) -> np.ndarray:
        return ~RULES[name].is_broken(values, limits)

    lines = pages.stripped_lines()
    words, longest = pages.chunks(lines)
    lines = lines.where(passes("max_word_length", longest) & passes("min_line_words", words))
    pages.cut_citations(lines, ~passes("max_citations", pages.citations(lines)))

    lorem_ipsum, javascript, bracket = pages.have(lines, ("lorem ipsum", "javascript", "{"))
    yield "max_lorem_ipsum", pages.total(lines, lorem_ipsum)
    is_left = passes("max_javascript", javascript)
    yield "max_curly_brackets", pages.total(lines, bracket & is_left)

    phrases = np.vstack([pages.have(lines, _POLICIES), pages.have(lines, _COOKIE_NOTICES)])
    lines = lines.where(is_left & passes("max_policy_phrases", phrases.sum(axis=0)))
    yield "min_sentences", pages.total(lines, pages.sentences(lines))
    pages.keep_lines(lines)


def _fineweb(pages: Pages, limits: Limits) -> Measures:
    lines = pages.between_newlines(pages.kept)
    lines = lines.where(pages.stripped(lines).lengths > 0)
    yield "min_lines", pages.total(lines)
    is_punctuated = KINDS[pages.character(lines, -1)] & TERMINAL != 0
    yield "min_punctuated_lines", pages.share(lines, is_punctuated)
    yield "max_short_lines", pages.share(lines, lines.lengths <= _SHORT_LINE)

    newlines = pages.occurrences("\n")
    characters = pages.lengths() - newlines
    repeated = pages.total(lines, lines.lengths * pages.are_repeats(lines))
    yield "max_duplicate_line_text", repeated / characters
    yield "max_line_breaks", newlines / np.maximum(pages.word_counts(), 1)


_MEASURES = {
    rules.REPETITION: _gopher_repetition,
    rules.QUALITY: _gopher_quality,
    rules.C4: _c4,
    rules.FINEWEB: _fineweb,
}
