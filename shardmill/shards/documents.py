"""Reads shards as one sequence of documents, which it finds by an index or by their delimiters.

A *position* counts tokens from the start of the first shard. A document may run on into the next
shard, so the shards may begin or end with a *fragment* of one.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shardmill.console import Progress, byte_size, say
from shardmill.errors import ShardmillError
from shardmill.shards.shard_set import ShardSet
from shardmill.shards.stream import Stream, in_temporary_file
from shardmill.storage.threads import map_in_threads

BATCH_TOKENS = 1 << 18  # about how many tokens a `DocumentSpan` holds
MAX_DOCUMENT_TOKENS = 500_000_000
SCAN_TOKENS = 1 << 22  # how many tokens are searched for delimiters at a time

_REMOTE_SCANS_AT_ONCE = 8
_BYTES_WORTH_A_NOTE = 4 << 20


@dataclass(frozen=True)
class Delimiters:
    """The token before each document and the one after it. Either may be absent."""

    bos_id: int | None = None
    eos_id: int | None = None
    override_index: bool = False  # ignore the shards' index, which lists packed rows

    @classmethod
    def on_side(cls, side: str, delimiter: int | None) -> "Delimiters":
        """Put one token "before", "after" or on "both" sides of each document, or on "none"."""
        bos_id = delimiter if side in ("before", "both") else None
        return cls(bos_id, delimiter if side in ("after", "both") else None)

    @property
    def delimiter(self) -> int | None:
        """The token between documents. If there are two, it is the one before."""
        return self.eos_id if self.bos_id is None else self.bos_id

    @property
    def side(self) -> str:
        if self.bos_id is None:
            return "none" if self.eos_id is None else "after"
        return "before" if self.eos_id is None else "both"

    def describe(self) -> str:
        """Return the words that end "its documents have ...", for a message."""
        return "no delimiter" if self.side == "none" else f"{self.delimiter} {self.side} them"

    def scan(self, stream: Stream, start: int, stop: int) -> np.ndarray:
        """Return the positions from `start` up to `stop` at which a document begins."""
        if self.side == "none":
            return np.array([0] if start == 0 < stop else [], np.int64)
        overlap = min(start, 1)  # the token before `start` may end a document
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

    edges: np.ndarray  # (documents + 1,): the position of each, and of the last one's end
    tokens: np.ndarray  # (tokens,)
    starts: np.ndarray  # (documents,)
    stops: np.ndarray  # (documents,)
    has_start: bool  # False if the first document began before the shards do
    has_end: bool  # False if the last document goes on after the shards end

    @property
    def position(self) -> int:
        return int(self.edges[0])

    @property
    def begins(self) -> np.ndarray:
        """(documents,): True for each that begins here, and False for a leading fragment."""
        return np.arange(len(self.starts)) >= (0 if self.has_start else 1)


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
        """Whether the shards are one run of tokens, with no delimiter and no indexed documents."""
        counts = (shard.index.documents for shard in self.shards.shards if shard.index)
        return self.delimiters.side == "none" and not (self.uses_index and any(counts))

    def starts(self, start: int, stop: int) -> np.ndarray:
        """Return the positions from `start` up to `stop` at which a document begins."""
        if self.uses_index:
            return self.shards.indexed_starts(start, stop)
        return self.delimiters.scan(self.shards.tokens, start, stop)

    def all_starts(self, start: int = 0, stop: int | None = None) -> Iterator[np.ndarray]:
        """Yield the same as `starts`, in pieces, so that memory stays flat."""
        stop = self.length if stop is None else stop
        for first in range(start, stop, SCAN_TOKENS):
            yield self.starts(first, min(first + SCAN_TOKENS, stop))

    def spans(self, start: int, stop: int) -> Iterator[DocumentSpan]:
        """Yield, in batches, the whole of each document that begins from `start` up to `stop`."""
        edges = np.concatenate(list(self.all_starts(start, stop)))
        if start == 0 and 0 not in edges[:1]:  # the shards begin with a fragment
            edges = np.append(0, edges)
        if not len(edges):
            return
        edges = np.append(edges, self._end_of(int(edges[-1]), stop))
        batches = np.flatnonzero(np.diff(edges[:-1] // BATCH_TOKENS, prepend=-1, append=-1))
        for first, last in itertools.pairwise(batches.tolist()):
            yield self._span(edges[first : last + 1])

    def read_range(self, start: int, stop: int) -> DocumentSpan:
        """Return a range of undivided shards, as one fragment."""
        tokens = self.shards.tokens.read(start, stop)
        self.shards.check_unchanged(start, stop)
        bounds = np.array([0, stop - start])
        return DocumentSpan(
            bounds + start, tokens, bounds[:1], bounds[1:], has_start=False, has_end=False
        )

    def _span(self, edges: np.ndarray) -> DocumentSpan:
        """Read the documents between these positions, and leave out their delimiters."""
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
        """Whether the shards begin, and whether they end, in the middle of a document.

        A delimiter on one side can prove only one of the two. The other end is then assumed to be
        the same, so that moving the delimiters to the other side neither adds nor drops one.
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
        # A lone file may be cut from a longer stream, unless it has an index, even one of rows.
        may_hide_a_cut = bos_id is None and shards.is_single_file and not shards.has_index
        return lacks_head or (may_hide_a_cut and lacks_tail), lacks_tail

    def _end_of(self, start: int, position: int) -> int:
        """Return the end of the document that begins at `start`, searching from `position` on."""
        window = 1 << 12
        while position < self.length:
            if position - start > MAX_DOCUMENT_TOKENS:
                raise ShardmillError(
                    f"{self.shards.describe(start)}: a document may have at most "
                    f"{MAX_DOCUMENT_TOKENS:,} tokens. Is the delimiter the right one?"
                )
            if len(found := self.starts(position, min(position + window, self.length))):
                return int(found[0])
            position += window
            window = min(2 * window, SCAN_TOKENS)
        return self.length


def scan_starts(reader: DocumentReader, span: range, split: str) -> Stream:
    """Build an index of the documents that begin in `span`, for shards with no index of ours.

    Its entries count from `span.start`. `split` is only for the message about a long download.
    """
    if reader.shards.tokens.is_remote and not reader.uses_index and not reader.is_undivided:
        found = _scan_remote(reader, span, split)
    else:
        found = reader.all_starts(span.start, span.stop)
    return in_temporary_file((starts - span.start for starts in found), "<i8")


def _scan_remote(reader: DocumentReader, span: range, split: str) -> Iterator[np.ndarray]:
    width = reader.shards.dtype.itemsize
    if len(span) * width > _BYTES_WORTH_A_NOTE:
        say(
            f"{reader.shards.path} has no index of its documents: reading its {split} split once "
            f"({byte_size(len(span) * width)}) to find them"
        )
    parts = [span[at : at + SCAN_TOKENS] for at in range(0, len(span), SCAN_TOKENS)]
    found = map_in_threads(
        lambda part: reader.starts(part.start, part.stop), parts, _REMOTE_SCANS_AT_ONCE
    )
    with Progress("scan", len(span) * width, "B") as progress:
        for part, starts in zip(parts, found, strict=True):
            progress.advance(len(part) * width)
            yield starts
