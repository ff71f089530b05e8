"""Documents held in memory, and the rows that are made of them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from shardmill.loader.batch import IGNORE_INDEX, empty_rows


@dataclass(frozen=True, slots=True, eq=False)
class Encoded:
    """One document's tokens, the delimiter first. `mask` is nonzero on those to train on."""

    tokens: np.ndarray
    mask: np.ndarray | None = None
    document: int = 0
    source: int = 0

    def __len__(self) -> int:
        return len(self.tokens)


@dataclass(frozen=True, slots=True, eq=False)
class Example:
    """Inputs and targets of one document, or of a part of it. y is -100 where there is no loss."""

    x: np.ndarray
    y: np.ndarray
    document: int = 0
    source: int = 0

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, part: slice) -> "Example":
        return Example(self.x[part], self.y[part], self.document, self.source)


def shifted(encoded: Encoded) -> Example:
    y = targets_of(encoded.tokens, encoded.mask)
    return Example(encoded.tokens, y, encoded.document, encoded.source)


def targets_of(tokens: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    """Each token's target is the next one, and the last one's is the delimiter, as in shards."""
    y = np.empty(len(tokens), np.int32)
    y[:-1], y[-1:] = tokens[1:], tokens[:1]
    if mask is not None:
        y[np.concatenate([mask[1:], mask[:1]]) == 0] = IGNORE_INDEX
    return y


def concat_rows(examples: Iterable[Example], seq_len: int) -> Iterator[list[Example]]:
    """The examples end to end, cut into full rows. Only the last row may be short."""
    row: list[Example] = []
    room = seq_len
    for example in examples:
        while len(example) >= room:
            yield [*row, example[:room]]
            example, row, room = example[room:], [], seq_len
        if len(example):
            row.append(example)
            room -= len(example)
    if row:
        yield row


def best_fit_rows(examples: Sequence[Example], seq_len: int) -> list[list[Example]]:
    """Rows of whole examples. Only those longer than a row are cut."""
    from shardmill.loader.pack import PackedBlock

    lengths = np.array([len(example) for example in examples], np.int64)
    block = PackedBlock(np.arange(len(examples)), np.zeros_like(lengths), lengths, seq_len)
    return [
        [examples[number][start : start + length] for start, length, number in row]
        for row in block.as_lists()
    ]


def padded(rows: Sequence[Sequence[Example]], seq_len: int) -> tuple[np.ndarray, np.ndarray]:
    """x and y of these rows."""
    x, y = empty_rows(len(rows), seq_len)
    for row_x, row_y, row in zip(x, y, rows, strict=True):
        at = 0
        for example in row:
            stop = at + len(example)
            row_x[at:stop], row_y[at:stop] = example.x, example.y
            at = stop
    return x, y
