"""Any shards as one stream of documents, found by an index or by their delimiters."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.shards.shard_set import ShardSet
from shardmill.shards.stream import Stream
from shardmill.tokenizer.tokenizer import first_invalid_id

BATCH_TOKENS = 1 << 18
MAX_DOCUMENT_TOKENS = 500_000_000
SCAN_TOKENS = 1 << 22


@dataclass(frozen=True)
class Delimiters:
    """The token before each document and the one after it. Either may be absent."""

    bos_id: int | None = None
    eos_id: int | None = None
    override_index: bool = False  # the shards' index lists packed rows, and not documents

    @classmethod
    def on_side(cls, side: str, delimiter: int | None) -> "Delimiters":
        bos_id = delimiter if side in ("before", "both") else None
        return cls(bos_id, delimiter if side in ("after", "both") else None)

    @property
    def delimiter(self) -> int | None:
        return self.eos_id if self.bos_id is None else self.bos_id

    @property
    def side(self) -> str:
        if self.bos_id is None:
            return "none" if self.eos_id is None else "after"
        return "before" if self.eos_id is None else "both"

    def scan(self, stream: Stream, start: int, stop: int) -> np.ndarray:
        """Where the documents begin that begin from `start` up to `stop`."""
        if self.side == "none":
            return np.zeros(int(start == 0 < stop), np.int64)
        overlap = min(start, 1)
        tokens = stream.read(start - overlap, stop)
        if self.eos_id is None:
            return np.flatnonzero(tokens[overlap:] == self.bos_id) + start
        begins = np.empty(len(tokens), bool)
        begins[:1] = self.bos_id is None
        np.equal(tokens[:-1], self.eos_id, out=begins[1:])
        if self.bos_id == self.eos_id:
            begins[:1] = True
            begins &= tokens == self.bos_id
        elif self.bos_id is not None:
            begins |= tokens == self.bos_id
        return np.flatnonzero(begins[overlap:]) + start


@dataclass(frozen=True)
class DocumentSpan:
    """Consecutive documents. Without its delimiters, the i-th is `tokens[starts[i]:stops[i]]`."""

    edges: np.ndarray  # (documents + 1,): where they begin in the stream, and where the last ends
    tokens: np.ndarray  # (tokens,)
    starts: np.ndarray  # (documents,)
    stops: np.ndarray  # (documents,)
    has_start: bool  # False if the first one began before the stream did
    has_end: bool  # False if the last one goes on after it

    @property
    def position(self) -> int:
        return int(self.edges[0])

    @property
    def begins(self) -> np.ndarray:
        """(documents,): whether each begins here, and is not the rest of an earlier one."""
        return np.arange(len(self.starts)) >= (not self.has_start)

    def first_outside(self, vocab_size: int) -> int | None:
        """The offset of the first token that is no id of a vocabulary."""
        return first_invalid_id(self.tokens, vocab_size)


@dataclass(frozen=True)
class DocumentReader:
    """Reads shards in order, a batch of documents at a time."""

    shards: ShardSet
    delimiters: Delimiters
    assume_complete: bool = False  # the user says that the first and last documents are complete

    @property
    def length(self) -> int:
        return self.shards.edges[-1]

    @property
    def uses_index(self) -> bool:
        return self.shards.has_index and not self.delimiters.override_index

    @cached_property
    def is_undivided(self) -> bool:
        """Whether nothing tells where documents begin."""
        counts = (shard.index.documents for shard in self.shards.shards if shard.index)
        return self.delimiters.side == "none" and not (self.uses_index and any(counts))

    def starts(self, start: int, stop: int) -> np.ndarray:
        if self.uses_index:
            return self.shards.indexed_starts(start, stop)
        return self.delimiters.scan(self.shards.tokens, start, stop)

    def all_starts(self, start: int = 0, stop: int | None = None) -> Iterator[np.ndarray]:
        stop = self.length if stop is None else stop
        for first in range(start, stop, SCAN_TOKENS):
            yield self.starts(first, min(first + SCAN_TOKENS, stop))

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

    def read_range(self, start: int, stop: int) -> DocumentSpan:
        """A part of an undivided stream."""
        tokens, bounds = self.shards.tokens.read(start, stop), np.array([0, stop - start])
        self.shards.check_unchanged(start, stop)
        return DocumentSpan(
            bounds + start, tokens, bounds[:1], bounds[1:], has_start=False, has_end=False
        )

    def _span(self, edges: np.ndarray) -> DocumentSpan:
        tokens = self.shards.tokens.read(int(edges[0]), int(edges[-1]))
        self.shards.check_unchanged(int(edges[0]), int(edges[-1]))
        starts, stops = edges[:-1] - edges[0], edges[1:] - edges[0]
        bos_id, eos_id = self.delimiters.bos_id, self.delimiters.eos_id
        if bos_id is not None and len(tokens):
            starts += (starts < stops) & (tokens.take(starts, mode="clip") == bos_id)
        if eos_id is not None and len(tokens):
            stops -= (starts < stops) & (tokens.take(stops - 1, mode="clip") == eos_id)
        lacks_head, lacks_tail = self._partial_ends
        has_start = not (lacks_head and edges[0] == 0)
        has_end = not (lacks_tail and edges[-1] == self.length)
        return DocumentSpan(edges, tokens, starts, stops, has_start, has_end)

    @cached_property
    def _partial_ends(self) -> tuple[bool, bool]:
        """Whether the stream begins, and ends, in the middle of a document.

        A delimiter on one side shows only one end. The other is then taken to be like it, so that
        moving delimiters to the other side neither adds one nor drops one.
        """
        shards, bos_id, eos_id = self.shards, self.delimiters.bos_id, self.delimiters.eos_id
        if self.assume_complete or (self.uses_index and not shards.shards[-1].record):
            return False, False
        lacks_head = not len(self.starts(0, 1))
        if eos_id is None:
            record = shards.shards[-1].record
            continues = record.continues_in_next_shard() if record else None
            return lacks_head, lacks_head if continues is None else continues
        lacks_tail = bool(shards.tokens.read(self.length - 1, self.length)[0] != eos_id)
        # A file with an index, even one of rows, is no piece of a longer stream.
        is_head_hidden = bos_id is None and shards.is_single_file and not shards.has_index
        return lacks_head or (is_head_hidden and lacks_tail), lacks_tail

    def _end_of(self, start: int, position: int) -> int:
        window = 1 << 12
        while position < self.length:
            if position - start > MAX_DOCUMENT_TOKENS:
                raise ShardmillError(
                    f"{self.shards.describe(start)}: a document may have at most "
                    f"{MAX_DOCUMENT_TOKENS:,} tokens. Is the delimiter the right one?"
                )
            if len(found := self.starts(position, min(position + window, self.length))):
                return int(found[0])
            position, window = position + window, min(2 * window, SCAN_TOKENS)
        return self.length
