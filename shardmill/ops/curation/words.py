"""Text as normalised words, each a 64-bit hash.

Case, accents and compatibility forms are folded. Whatever is no letter, digit or mark parts words.
In scripts that are written without spaces, each character is a word.
"""

import re
import unicodedata
from typing import NamedTuple

import numpy as np
import xxhash

from shardmill.ops.curation import kernels
from shardmill.ops.curation.scripts import has_unspaced_script
from shardmill.ops.curation.table import Texts

# Accents, the voicing marks of kana, and variation selectors
_IGNORED = re.compile("[\u0300-\u036f\u3099\u309a\ufe00-\ufe0f\U000e0100-\U000e01ef]")
_ZERO_WIDTH_SPACE = "\u200b"

# By code point. They are filled in as characters are met: all of Unicode would take seconds.
_codes = np.zeros((0x110000, kernels.MOST_CODES), np.uint64)
_counts = np.zeros(0x110000, np.uint8)


class Words(NamedTuple):
    hashes: np.ndarray  # (words,)
    ends: np.ndarray  # (words,): the byte after each, in the texts' buffer
    edges: np.ndarray  # (texts + 1,): each text's first word


def words_of(texts: Texts) -> Words:
    data = np.frombuffer(texts.data, np.uint8)
    data.flags.writeable = False  # or numba would compile a second version
    # A character gives at most a word for each of its bytes.
    hashes, ends = np.empty(len(data) + 1, np.uint64), np.empty(len(data) + 1, np.int64)
    edges = np.empty(len(texts.starts) + 1, np.int64)
    bounds = np.ascontiguousarray(texts.starts), np.ascontiguousarray(texts.stops)
    if not _counts[0]:
        _learn(list(range(128)))
    while not kernels.hash_words(data, *bounds, _codes, _counts, hashes, ends, edges):
        _learn(np.flatnonzero(_counts == kernels.WANTED).tolist())
    return Words(hashes[: edges[-1]], ends[: edges[-1]], edges)


def _learn(points: list[int]) -> None:
    for point in points:
        codes = [_code(character) for character in _folded(chr(point))]
        _codes[point, : len(codes)], _counts[point] = codes, len(codes) + 1


def _folded(character: str) -> str:
    category = unicodedata.category(character)
    if category in ("Cf", "Me") and character != _ZERO_WIDTH_SPACE:  # such as a soft hyphen
        return ""
    if not _is_in_word(character):
        return " "
    # Through upper case, so that the dotless i is the same letter as I.
    folded = unicodedata.normalize("NFKD", character).upper().casefold()
    folded = _IGNORED.sub("", unicodedata.normalize("NFKD", folded))
    return folded if len(folded) <= kernels.MOST_CODES else character


def _code(character: str) -> int:
    """0 parts words. An odd code is part of a word, and an even one is a word by itself."""
    if not _is_in_word(character):
        return 0
    code = xxhash.xxh3_64_intdigest(character.encode()) | 3
    return code - has_unspaced_script(character)


def _is_in_word(character: str) -> bool:
    category = unicodedata.category(character)
    return category[0] in "LNM" or (category == "Cn" and has_unspaced_script(character))
