"""Turns text into normalised words, each a 64-bit hash.

Case and compatibility forms are folded, and accents are kept. In scripts that are written without
spaces, each character is a word. A very long word, such as a line of DNA, is cut into pieces.

With `with_symbols`, a run of symbols is a word too. Quotation marks never count. Other punctuation
counts only where it is not that of prose: beside a symbol, between digits, as a sign, or in a long
run.
"""

import re
import unicodedata
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shardmill.ops.curate.kernels import text
from shardmill.ops.curate.workspace import Texts

# The scripts that are written without spaces.
UNSPACED_SCRIPTS = [
    (0x0E00, 0x0EFF), (0x1000, 0x109F), (0x1780, 0x17FF),  # Thai, Lao, Myanmar, Khmer
    (0x1950, 0x19DF), (0x1A20, 0x1AAF), (0x1B00, 0x1B7F), (0xA980, 0xA9DF),  # Tai, Bali, Java
    (0x3005, 0x3007), (0x3040, 0x312F), (0x31F0, 0x31FF), (0xA000, 0xA48F),  # kana, Bopomofo, Yi
    (0x3400, 0x9FFF), (0xF900, 0xFAFF), (0x20000, 0x3FFFF),  # Han
]  # fmt: skip
_IS_UNSPACED = re.compile("[{}]".format("".join(f"{chr(a)}-{chr(b)}" for a, b in UNSPACED_SCRIPTS)))
_QUOTES = "\"'`\u201a\u201e\u300c\u300d\u300e\u300f"  # and Unicode's categories Pi and Pf
_SIGNS = "-!."  # they mean something before a word, as in -5, !x and .5
_SYMBOLS = "#%&*/@\\_[]{}\u00a7\u2030"  # symbols, though Unicode calls them punctuation
_MINUS, _ZERO_WIDTH_SPACE = "\u2212", "\u200b"

# For each code point, the codes that it folds to, and their number plus 1, or 0 if not yet known.
# A character is filled in when it is first met, since all of Unicode would take seconds.
_codes = np.zeros((0x110000, text.MOST_CODES), np.uint32)
_counts = np.zeros(0x110000, np.uint8)


class Words(NamedTuple):
    hashes: np.ndarray  # (words,)
    weights: np.ndarray  # (words,): `text.WORD`, or less for a character of an unspaced script
    edges: np.ndarray  # (texts + 1,): each text's first word


def words_of(texts: Texts, *, with_symbols: bool) -> Words:
    """Return the words of all the texts, end to end."""
    data = texts.array()
    most = 2 * len(data)  # a character of two bytes may give four codes
    hashes, weights = np.empty(most, np.uint64), np.empty(most, np.uint8)
    edges = np.empty(len(texts.starts) + 1, np.int64)
    starts, stops = np.ascontiguousarray(texts.starts), np.ascontiguousarray(texts.stops)
    found = Words(hashes, weights, edges)
    with_characters(
        lambda *tables: text.hash_words(data, starts, stops, *tables, with_symbols, *found)
    )
    return Words(hashes[: edges[-1]], weights[: edges[-1]], edges)


def with_characters(run: Callable[[np.ndarray, np.ndarray], bool]) -> None:
    """Run a kernel with the two tables that `text.fold` takes, until they lack no character."""
    if not _counts[0]:
        _add_characters(list(range(128)))
    while not run(_codes, _counts):
        _add_characters(np.flatnonzero(_counts == text.WANTED).tolist())


def _add_characters(points: list[int]) -> None:
    for point in points:
        codes = [ord(each) << int(text.KIND_BITS) | int(_kind(each)) for each in _fold(chr(point))]
        _codes[point, : len(codes)], _counts[point] = codes, len(codes) + 1


def _fold(character: str) -> str:
    """Return what a character counts as, which may be several characters or none."""
    category = unicodedata.category(character)
    if character == _ZERO_WIDTH_SPACE:
        return " "
    if category in ("Cf", "Me") or "VARIATION SELECTOR" in unicodedata.name(character, ""):
        return ""  # it is invisible, like a soft hyphen
    if category == "Pd" or character == _MINUS:
        return "-"
    # Going through upper case makes the dotless i the same letter as I.
    folded = unicodedata.normalize("NFKD", character).upper().casefold()
    folded = unicodedata.normalize("NFKD", folded)
    return folded if len(folded) <= text.MOST_CODES else character


def _kind(character: str) -> np.uint64:
    category = unicodedata.category(character)
    if character in "\n\r":
        return text.LINE_END
    if category[0] == "Z" or category in ("Cc", "Cs"):
        return text.SPACE
    if character in _QUOTES or category in ("Pi", "Pf"):
        return text.QUOTE
    if character in _SIGNS:
        return text.SIGN
    if character in _SYMBOLS or category[0] == "S":
        return text.SYMBOL
    if category[0] == "P":
        return text.PUNCTUATION
    if _IS_UNSPACED.match(character):
        return text.UNSPACED
    return text.DIGIT if category[0] == "N" else text.LETTER
