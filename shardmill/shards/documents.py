"""Reads any shards as one stream of documents, a stretch at a time."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.shards.delimiters import Delimiters
from shardmill.shards.shard_set import ShardSet

BATCH_TOKENS = 1 << 18
MAX_DOCUMENT_TOKENS = 500_000_000
_SCAN_TOKENS = 1 << 22


@dataclass(frozen=True)
class DocumentSpan:
    """Consecutive documents. Without its delimiters, the i-th is `tokens[starts[i]:stops[i]]`."""

    edges: np.ndarray  # where they begin in the stream, and where the last one ends
    tokens: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    opens: bool  # False if the first one began before the stream did
    closes: bool  # False if the last one goes on after it

    @property
    def position(self) -> int:
        return int(self.edges[0])

    @property
    def begins(self) -> np.ndarray:
        return np.arange(len(self.starts)) >= (not self.opens)

    def first_outside(self, vocab_size: int) -> int | None:
        """The offset of the first token that is no id of a vocabulary."""
        tokens = self.tokens
        is_negative = tokens.dtype.kind == "i" and tokens.min(initial=0) < 0
        if is_negative or int(tokens.max(initial=0)) >= vocab_size:
            return int(np.argmax((tokens < 0) | (tokens >= vocab_size)))
        return None


@dataclass(frozen=True)
class DocumentReader:
    shards: ShardSet
    delimiters: Delimiters
    has_whole_ends: bool = False  # by the user's word

    @property
    def length(self) -> int:
        return self.shards.edges[-1]

    @cached_property
    def is_undivided(self) -> bool:
        """Whether nothing tells where documents begin."""
        documents = sum(shard.index.documents for shard in self.shards.shards if shard.index)
        return self.delimiters.side == "none" and not (self.shards.has_index and documents)

    def starts(self, start: int, stop: int) -> np.ndarray:
        if self.shards.has_index:
            return self.shards.indexed_starts(start, stop)
        return self.delimiters.scan(self.shards.tokens, start, stop)

    def all_starts(self, start: int = 0, stop: int | None = None) -> Iterator[np.ndarray]:
        stop = self.length if stop is None else stop
        for first in range(start, stop, _SCAN_TOKENS):
            yield self.starts(first, min(first + _SCAN_TOKENS, stop))

    def spans(self, start: int, stop: int) -> Iterator[DocumentSpan]:
        """The documents that begin from `start` up to `stop`, each to its end."""
        edges = np.concatenate(list(self.all_starts(start, stop)))
        if start == 0 and 0 not in edges[:1]:
            edges = np.append(0, edges)
        if not len(edges):
            return
        edges = np.append(edges, self._end_of(int(edges[-1]), stop))
        batches = np.flatnonzero(np.diff(edges[:-1] // BATCH_TOKENS, prepend=-1, append=-1))
        for first, last in itertools.pairwise(batches.tolist()):
            yield self._span(edges[first : last + 1])

    def stretch(self, start: int, stop: int) -> DocumentSpan:
        """A part of an undivided stream."""
        tokens, bounds = self.shards.tokens.read(start, stop), np.array([0, stop - start])
        return DocumentSpan(
            bounds + start, tokens, bounds[:1], bounds[1:], opens=False, closes=False
        )

    def _span(self, edges: np.ndarray) -> DocumentSpan:
        tokens = self.shards.tokens.read(int(edges[0]), int(edges[-1]))
        starts, stops = edges[:-1] - edges[0], edges[1:] - edges[0]
        if self.delimiters.bos_id is not None and len(tokens):
            starts += (starts < stops) & (
                tokens.take(starts, mode="clip") == self.delimiters.bos_id
            )
        if self.delimiters.eos_id is not None and len(tokens):
            stops -= (starts < stops) & (
                tokens.take(stops - 1, mode="clip") == self.delimiters.eos_id
            )
        lacks_head, lacks_tail = self._cut_ends
        opens = not (lacks_head and edges[0] == 0)
        closes = not (lacks_tail and edges[-1] == self.length)
        return DocumentSpan(edges, tokens, starts, stops, opens, closes)

    @cached_property
    def _cut_ends(self) -> tuple[bool, bool]:
        """Whether the stream begins, and ends, in the middle of a document.

        A delimiter on one side shows only one end. The other is then taken to be like it, so that
        moving delimiters to the other side neither adds one nor drops one.
        """
        shards, eos_id = self.shards, self.delimiters.eos_id
        if self.has_whole_ends or (shards.has_index and not shards.shards[-1].record):
            return False, False
        lacks_head = not len(self.starts(0, 1))
        if eos_id is None:
            record = shards.shards[-1].record
            runs_on = record.runs_on() if record else None
            return lacks_head, lacks_head if runs_on is None else runs_on
        lacks_tail = bool(shards.tokens.read(self.length - 1, self.length)[0] != eos_id)
        is_unseen = (
            self.delimiters.side == "after" and shards.is_single_file and not shards.has_index
        )
        return lacks_head or (is_unseen and lacks_tail), lacks_tail

    def _end_of(self, start: int, position: int) -> int:
        look = 1 << 12
        while position < self.length:
            if position - start > MAX_DOCUMENT_TOKENS:
                raise ShardmillError(
                    f"{self.shards.describe(start)}: a document may have at most "
                    f"{MAX_DOCUMENT_TOKENS:,} tokens. Is the delimiter the right one?"
                )
            if len(found := self.starts(position, min(position + look, self.length))):
                return int(found[0])
            position, look = position + look, min(2 * look, _SCAN_TOKENS)
        return self.length
