"""Hashes the windows of documents, in order to find spans that are repeated word for word.

A *word* here is a run of bytes between white space, as `str.split` gives it, and nothing is folded.
If a run has more than a few characters of scripts without spaces, each of those is a word, which
weighs less than others do. So is each stretch between them, which has the full weight.

A *window* is the shortest run, from any word on, that weighs as much as `size` words. Its *anchor*
is the lowest hash among its runs of half that many words, also known as a minimizer. Equal windows
have equal anchors, and so do most neighbours. A *segment* is the text of consecutive windows with
one anchor. There is about one for every `size / 4` words.
"""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from shardmill.ops.curate.kernels import text, windows
from shardmill.ops.curate.matching.words import UNSPACED_SCRIPTS
from shardmill.ops.curate.table import batch_slices
from shardmill.ops.curate.workspace import Texts

_PIECE = 1 << 18  # bytes. A longer document is hashed in pieces, so that it takes little memory.
_LAST_SPACE = 0x3000  # the highest code point of white space


def segments_of(texts: Texts, ids: np.ndarray, size: int) -> Iterator[np.ndarray]:
    """Yield rows for the segments of these documents: id, start, stop, anchor and hash."""
    lengths = texts.stops - texts.starts
    pieces = -(-lengths // _PIECE)
    owners = np.arange(len(ids)).repeat(pieces)
    firsts = (np.arange(len(owners)) - owners.searchsorted(owners)) * _PIECE
    lasts = np.minimum(firsts + _PIECE, lengths[owners])
    ranges = ids[owners], texts.starts[owners], firsts, lasts, lengths[owners]
    return _hash_ranges(windows.hash_segments, texts, np.column_stack(ranges), size)


def windows_of(
    texts: Texts, ids: np.ndarray, segments: np.ndarray, size: int
) -> Iterator[np.ndarray]:
    """Yield rows for the windows of some segments: id, start, stop and a hash in two halves."""
    offsets, stops = texts.starts[ids.searchsorted(segments["id"])], segments["stop"]
    ranges = segments["id"], offsets, segments["start"], stops, stops
    return _hash_ranges(windows.hash_windows, texts, np.column_stack(ranges), size)


def count_words(utf8: bytes) -> float:
    """Return how many words a text has, counting each by its weight."""
    marks = windows.mark_words(np.frombuffer(utf8, np.uint8), _weights())
    return int(np.maximum(marks, 0).sum()) / text.WORD


def _hash_ranges(
    kernel: Callable[..., np.ndarray], texts: Texts, ranges: np.ndarray, size: int
) -> Iterator[np.ndarray]:
    data = texts.array()
    marks = windows.mark_texts(data, texts.starts, texts.stops, _weights())
    _, _, firsts, lasts, _ = ranges.T
    for batch in batch_slices((lasts - firsts).cumsum()):
        yield kernel(data, marks, ranges[batch], size)


@functools.cache
def _weights() -> np.ndarray:
    """Return for each code point its weight as a word, or SPACE."""
    weights = np.full(0x110000, text.WORD, np.int8)
    for first, last in UNSPACED_SCRIPTS:
        weights[first : last + 1] = text.unspaced_weight(np.uint64(first))
    weights[[point for point in range(_LAST_SPACE + 1) if chr(point).isspace()]] = windows.SPACE
    return weights
