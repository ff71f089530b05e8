"""One buffer of streamed text as tokens, and the spans of it that rows are made of."""

import itertools
from typing import NamedTuple

import numpy as np

from shardmill.loader.examples import Example, targets_of
from shardmill.tokenizer import TokenBatch


class TextTokens:
    """Documents end to end, with their targets. It holds no Python object for each."""

    def __init__(self, batch: TokenBatch, first_document: int) -> None:
        self.x, self.y = batch.tokens, targets_of(batch.tokens, batch.mask)
        self.offsets, self.first_document = batch.offsets, first_document
        self.next_document = first_document + len(batch)

    def __len__(self) -> int:
        return len(self.x)

    def concat_rows(self, start: int, seq_len: int) -> tuple[list[list["Span"]], list["Span"]]:
        """The full rows from `start` on, and what is left over."""
        edges = range(start, len(self) + 1, seq_len)
        rows = [[Span(self, *pair)] for pair in itertools.pairwise(edges)]
        return rows, [Span(self, edges[-1], len(self))] if edges[-1] < len(self) else []

    def best_fit_rows(self, seq_len: int) -> list[list["Span"]]:
        from shardmill.loader.pack import PackedBlock

        starts, stops = self.offsets[:-1], self.offsets[1:]
        block = PackedBlock(np.arange(len(starts)), starts, stops, seq_len)
        return [
            [Span(self, start, start + length) for start, length, _ in row]
            for row in block.as_lists()
        ]


class Span(NamedTuple):
    """Some consecutive tokens of a buffer, of one document or of several."""

    tokens: TextTokens
    start: int
    stop: int

    def example(self) -> Example:
        return Example(self.tokens.x[self.start : self.stop], self.tokens.y[self.start : self.stop])

    def documents(self) -> list[tuple[int, int]]:
        """The (length, document) of its runs of tokens."""
        begun, end = self.tokens.offsets.searchsorted([self.start + 1, self.stop]).tolist()
        edges = [self.start, *self.tokens.offsets[begun:end].tolist(), self.stop]
        runs = enumerate(itertools.pairwise(edges), self.tokens.first_document + begun - 1)
        return [(stop - start, document) for document, (start, stop) in runs]


def size_of(spans: list[Span]) -> int:
    return sum(stop - start for _, start, stop in spans)
