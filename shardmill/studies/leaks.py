"""Finds the held-out documents that a dataset's train split holds, exactly or nearly.

A *phrase* is a run of eight words, or all of a shorter document. A document has *leaked* if a third
of its words lie in phrases that the train split has too. So it is found with some words changed,
inside a longer page, or cut into pieces. Words are compared as near dedup compares them, whatever
their case and spacing.
"""

import functools
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from shardmill.ops.curate.kernels import BASE, prefix_hashes
from shardmill.ops.curate.kernels.text import WORD
from shardmill.ops.curate.matching.words import words_of
from shardmill.ops.curate.workspace import Texts
from shardmill.ops.from_shards import check_ids
from shardmill.shards.identity import Hints
from shardmill.shards.open import open_shards

_PHRASE = 8 * WORD
_LIGHTEST = WORD // 4  # what a symbol weighs, as a character of Thai does
_POWERS = BASE ** np.arange(_PHRASE // _LIGHTEST + 1, dtype=np.uint64)
_LEAKED_SHARE = 1 / 3
_FILTER_BITS = 24
_UNDIVIDED_TOKENS, _OVERLAP = 1 << 20, 256  # how shards with no documents are read


class Phrases:
    """The phrases of some texts, each as its first word, the word after its last, and its hash.

    With `across`, phrases also run from one text into the next, as a model's rows do.
    """

    def __init__(self, texts: Texts, across: bool) -> None:
        hashes, weights, self.edges = words_of(texts, with_symbols=True)
        before = np.append(0, np.maximum(weights, _LIGHTEST).cumsum(dtype=np.int64))
        starts, stops = np.arange(len(hashes)), before.searchsorted(before[:-1] + _PHRASE)
        fits = stops <= (len(hashes) if across else self.edges[1:].repeat(np.diff(self.edges)))
        sizes = np.diff(before[self.edges])
        is_short = (sizes > 0) & (sizes < _PHRASE)
        self.starts = np.append(starts[fits], self.edges[:-1][is_short])
        self.stops = np.append(stops[fits], self.edges[1:][is_short])
        sums, powers = prefix_hashes(hashes), _POWERS[self.stops - self.starts]
        self.hashes = sums[self.stops] - sums[self.starts] * powers


class PhraseIndex:
    """The distinct phrases of some held-out documents, numbered in the order of their hashes."""

    def __init__(self, documents: Sequence[str]) -> None:
        self._phrases = Phrases(Texts.join([text.encode() for text in documents]), across=False)
        self._hashes, self._numbers = np.unique(self._phrases.hashes, return_inverse=True)
        self._filter = np.zeros(1 << _FILTER_BITS, bool)  # it spares most words a binary search
        self._filter[self._hashes >> np.uint64(64 - _FILTER_BITS)] = True

    def __len__(self) -> int:
        return len(self._hashes)

    def find(self, texts: Texts) -> np.ndarray:
        """Return the numbers of the phrases that these texts have."""
        hashes = Phrases(texts, across=True).hashes
        hashes = hashes[self._filter[hashes >> np.uint64(64 - _FILTER_BITS)]]
        places = self._hashes.searchsorted(hashes).clip(max=len(self) - 1)
        return places[self._hashes[places] == hashes]

    def leaked(self, is_found: np.ndarray) -> np.ndarray:
        """Return whether each document has leaked, given whether each phrase was found."""
        phrases, edges, found = self._phrases, self._phrases.edges, is_found[self._numbers]
        opened = np.bincount(phrases.starts[found], minlength=edges[-1] + 1)
        closed = np.bincount(phrases.stops[found], minlength=edges[-1] + 1)
        covered = np.diff(np.append(0, ((opened - closed).cumsum() > 0).cumsum())[edges])
        return covered >= np.maximum(_LEAKED_SHARE * np.diff(edges), 1)


@functools.lru_cache(maxsize=1)
def index_of(files: tuple[str, ...]) -> PhraseIndex:
    """Index the documents of some JSONL files. Each is named by its checksum, so never changes."""
    lines = (line for file in files for line in Path(file).read_bytes().splitlines())
    return PhraseIndex([json.loads(line)["text"] for line in lines])


def search(
    _: object, files: tuple[str, ...], address: str, hints: Hints, tokens: range
) -> np.ndarray:
    """Return the numbers of the files' phrases that a range of a dataset's train split has."""
    index, opened = index_of(files), open_shards(address, hints, lazily=True)
    reader = replace(opened.reader, shards=opened.shards.of_split("train"))
    if reader.is_undivided:
        spans = (
            reader.read_range(start, min(start + _UNDIVIDED_TOKENS + _OVERLAP, reader.length))
            for start in tokens[::_UNDIVIDED_TOKENS]
        )
    else:
        spans = (span for span in reader.spans(tokens.start, tokens.stop))
    tokenizer, is_found = opened.identity.tokenizer, np.zeros(len(index), bool)
    for span in spans:
        check_ids(reader.shards, span.position, span.tokens, tokenizer)
        texts = tokenizer.decode_compiled(span.tokens, span.starts, span.stops, span.has_start)
        is_found[index.find(Texts(*texts))] = True
    return np.flatnonzero(is_found)
