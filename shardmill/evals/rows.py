"""Cut held-out tokens into rows, so that each of them is a target once."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch

from shardmill.loader.batch import IGNORE_INDEX
from shardmill.model.objective import ModelBatch

# Where a row ends: when it is full, with the last document that fits, or with its first document.
RowEnd = Literal["full", "last document", "first document"]
ROW_ENDS: dict[str, RowEnd] = {
    "concat": "full",
    "best-fit": "last document",
    "one-per-row": "first document",
}


class Piece(NamedTuple):
    """Consecutive tokens."""

    tokens: np.ndarray
    mask: np.ndarray | None  # nonzero on those that are scored, if not all are
    opens: np.ndarray  # true on each token from which a document's first is predicted


class Row(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    opens: np.ndarray


def cut_rows(
    pieces: Iterable[Piece], delimiter: int | None, seq_len: int, end: RowEnd
) -> Iterator[Row]:
    held = np.zeros((3, 0), np.int64)  # the tokens, their values as targets, and `opens`
    for tokens, mask, opens in pieces:
        tokens = tokens.astype(np.int64)
        # Text that no delimiter opens gets one, or its first token could not be scored.
        if not held.size and delimiter not in (None, tokens[0]):
            held = np.array([[delimiter], [IGNORE_INDEX], [True]])
        targets = tokens if mask is None else np.where(mask, tokens, IGNORE_INDEX)
        held = np.append(held, [tokens, targets, opens], axis=1)
        while held.shape[1] > seq_len + 1:
            row, held = _first_row(held, seq_len, end)
            yield row
    while held.shape[1] > 1:
        row, held = _first_row(held, held.shape[1] - 1, end if end == "first document" else "full")
        yield row


def _first_row(held: np.ndarray, size: int, end: RowEnd) -> tuple[Row, np.ndarray]:
    """Return a row of up to `size` targets, and the rest, which begins with the last of them."""
    tokens, targets, opens = held
    ends = 1 + np.flatnonzero(opens[1 : size + 1])
    if end != "full" and len(ends):
        size = ends[0 if end == "first document" else -1]
    return Row(tokens[:size], targets[1 : size + 1], opens[:size]), held[:, size:]


def stack(rows: Sequence[Row], width: int, mask_documents: bool) -> ModelBatch:
    """Pad rows on the right, where no token looks."""
    x, y, opens = (np.full((len(rows), width), pad) for pad in (0, IGNORE_INDEX, False))
    for number, row in enumerate(rows):
        own = number, slice(len(row.x))
        x[own], y[own], opens[own] = row
    positions = None
    if mask_documents:
        columns = np.arange(width)
        positions = torch.from_numpy(columns - np.maximum.accumulate(columns * opens, axis=1))
    return ModelBatch(torch.from_numpy(x), torch.from_numpy(y), positions)
