"""Finds where two texts differ, and what they share. The results only mark an excerpt."""

import itertools
import re
from difflib import SequenceMatcher

from shardmill.ops.examples.excerpts import Range

# In Chinese, Japanese and Korean, each character counts as a word.
_WORD = re.compile(r"[^\W\u2e80-\ud7ff]+|\w")
_WORD_OR_SIGN = re.compile(rf"{_WORD.pattern}|\S")
_MOST_COMPARED = 5000  # words and signs, since difflib takes more than linear time
_CONTEXT = 50  # equal words and signs that are compared too, before the first difference
_CHANCE_RUN = 2  # two texts may share this many words and signs in a row by chance
_SHARED_WORDS = 5  # in the shortest passage that counts as shared


def missing_from(other: str, text: str) -> list[Range]:
    """Return the passages of `text` that `other` lacks, for some pages from the first one on."""
    found = list(_WORD_OR_SIGN.finditer(text))
    ours, theirs = [each[0] for each in found], _WORD_OR_SIGN.findall(other)
    same = sum(itertools.takewhile(bool, map(str.__eq__, ours, theirs)))
    first = max(same - _CONTEXT, 0)
    window = slice(first, first + _MOST_COMPARED)
    is_whole = len(ours) <= window.stop
    missing: list[Range] = []
    start = floor = first  # where the last shared run ended, and where the last passage did
    for at, _, size in SequenceMatcher(None, ours[window], theirs[window]).get_matching_blocks():
        if is_whole or not 0 < size <= _CHANCE_RUN:  # the last block has the size 0
            if start < (stop := first + at):
                shift = _best_shift(found, start, stop, before=start - floor, after=size)
                missing.append((found[start + shift].start(), found[stop + shift - 1].end()))
                floor = stop + shift
            start = stop + size
    return missing


def _best_shift(words: list[re.Match[str]], start: int, stop: int, before: int, after: int) -> int:
    """Return how far to move a missing passage, so that it begins a line or follows a space.

    Cutting ". B" from "A. B. C" leaves the same words as cutting "B.", which is the likelier. It
    may move over the shared words `before` and `after` it.
    """
    shifts = [0]
    for shift in range(1, min(after + 1, _CONTEXT)):
        if words[start + shift - 1][0] != words[stop + shift - 1][0]:
            break
        shifts.append(shift)
    for shift in range(-1, -min(before + 1, _CONTEXT), -1):
        if words[start + shift][0] != words[stop + shift][0]:
            break
        shifts.append(shift)

    def likelihood(shift: int) -> tuple[bool, bool]:
        word = words[start + shift]
        previous = word.string[word.start() - 1] if word.start() else "\n"
        return previous == "\n", previous.isspace()

    return max(shifts, key=likelihood)


def differences(text: str, other: str) -> tuple[list[Range], list[Range]]:
    """Return what each text has that the other lacks, after an empty mark where they part."""
    ours, theirs = missing_from(other, text), missing_from(text, other)
    first = min((start for start, _ in ours + theirs), default=0)
    return [(first, first), *ours], [(first, first), *theirs]


def shared_passage(text: str, other: str) -> tuple[list[Range], list[Range]]:
    """Return the longest run of words that two texts share, as a mark in each, or no marks."""
    found, other_found = list(_WORD.finditer(text)), list(_WORD.finditer(other))
    ours, theirs = ([each[0].casefold() for each in words] for words in (found, other_found))
    least = min(_SHARED_WORDS, len(theirs))
    places = {tuple(theirs[n : n + least]): n for n in range(len(theirs) - least, -1, -1)}
    runs, at = [(0, 0, 0)], 0
    while at < len(ours):
        size = 0
        if (there := places.get(tuple(ours[at : at + least]))) is not None:
            limit = min(len(ours) - at, len(theirs) - there)
            while size < limit and ours[at + size] == theirs[there + size]:
                size += 1
            runs.append((size, at, there))
        at += max(size, 1)
    size, at, there = max(runs, key=lambda run: run[0])
    if not size:
        return [], []
    return (
        [(found[at].start(), found[at + size - 1].end())],
        [(other_found[there].start(), other_found[there + size - 1].end())],
    )
