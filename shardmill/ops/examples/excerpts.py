"""Reads a document's text, and cuts a short excerpt from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardmill.calls import Facts
from shardmill.console import brief
from shardmill.tokenizer import Tokenizer

Range = tuple[int, int]  # of characters

MOST_TOKENS = 1 << 17  # no more of one document is read
_MOST_COLUMNS = 8
_LONGEST_WORD = 20  # characters


@dataclass(frozen=True)
class Excerpt(Facts):
    """A part of a text, or all of a short one."""

    place: str  # such as "shards/web, train document 7"
    text: str
    start: int  # how many characters come before it
    continues: bool
    marks: list[list[int]]  # ranges of `text` that were cut, that differ, or that match
    columns: dict[str, str]  # the document's first few, shortened

    def pieces(self) -> list[tuple[str, bool]]:
        """Cut the text at its marks, and tell for each piece whether it is marked."""
        edges = [0, *(edge for mark in self.marks for edge in mark), len(self.text)]
        return [(self.text[edges[n] : edges[n + 1]], n % 2 == 1) for n in range(len(edges) - 1)]


def excerpt_of(
    place: str,
    text: str,
    length: int,
    marks: Sequence[Range] = (),
    columns: dict[str, Any] | None = None,
) -> Excerpt:
    """Return up to `length` characters of a text, from a little before its first mark.

    A mark may be empty, and then only says where to look.
    """
    start = max(min(marks[0][0] - length // 4, len(text) - length), 0) if marks else 0
    stop = start + length
    # Begin and end at a space, where one is near.
    if start:
        start = max(text.find(" ", start, start + _LONGEST_WORD) + 1, start)
    if stop < len(text) and (space := text.rfind(" ", stop - _LONGEST_WORD, stop)) > 0:
        stop = space
    inside = [[a - start, min(b, stop) - start] for a, b in marks if a < min(b, stop)]
    filled = [(name, value) for name, value in (columns or {}).items() if value is not None]
    shortened = {brief(name): brief(value) for name, value in filled[:_MOST_COLUMNS]}
    return Excerpt(place, text[start:stop], start, len(text) > stop, inside, shortened)


def text_of(tokens: np.ndarray, tokenizer: Tokenizer, delimiter: int | None) -> str:
    """Decode the start of a document, without the delimiter before or after it."""
    tokens = tokens[:MOST_TOKENS]
    if len(tokens) and tokens[0] == delimiter:
        tokens = tokens[1:]
    elif len(tokens) and tokens[-1] == delimiter:
        tokens = tokens[:-1]
    return tokenizer.decode(tokens)
