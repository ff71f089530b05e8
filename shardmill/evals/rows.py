"""Cuts held-out tokens into rows, so that each token is a target exactly once."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from shardmill.loader.batch import IGNORE_INDEX
from shardmill.model.objective import ModelBatch


class Piece(NamedTuple):
    """Some consecutive tokens of a split."""

    tokens: np.ndarray
    mask: np.ndarray | None  # nonzero for the tokens to score; None scores all
    is_start: np.ndarray  # true for the token that opens a document, which is usually its delimiter


class Row(NamedTuple):
    x: np.ndarray  # the inputs
    y: np.ndarray  # the targets
    is_start: np.ndarray  # true for each input that opens a document


def cut_rows(
    pieces: Iterable[Piece], delimiter: int | None, seq_len: int, packing: str
) -> Iterator[Row]:
    """Join the pieces, and yield rows of up to `seq_len` targets.

    The rows resemble training rows of this `packing`. With concat, a row ends when it is full; with
    best-fit, after the last document that fits; and with one-per-row, after its first document.
    """
    # The tokens that are in no row yet, as three lines: the id, the id as a target, and `is_start`.
    pending = np.zeros((3, 0), np.int64)
    for tokens, mask, is_start in pieces:
        tokens = tokens.astype(np.int64)
        # If the text does not begin with a delimiter, add one, so its first token can be scored.
        if not pending.size and delimiter not in (None, tokens[0]):
            pending = np.array([[delimiter], [IGNORE_INDEX], [True]])
        targets = tokens if mask is None else np.where(mask, tokens, IGNORE_INDEX)
        pending = np.append(pending, [tokens, targets, is_start], axis=1)
        while pending.shape[1] > seq_len + 1:
            row, pending = _take_row(pending, seq_len, packing)
            yield row
    if packing == "best-fit":  # all that is left fits in one row
        packing = "concat"
    while pending.shape[1] > 1:
        row, pending = _take_row(pending, pending.shape[1] - 1, packing)
        yield row


def _take_row(pending: np.ndarray, size: int, packing: str) -> tuple[Row, np.ndarray]:
    """Return a row of up to `size` targets, and the rest, which begins with its last target."""
    tokens, targets, is_start = pending
    boundaries = 1 + np.flatnonzero(is_start[1 : size + 1])
    if packing != "concat" and len(boundaries):
        size = boundaries[0] if packing == "one-per-row" else boundaries[-1]
    return Row(tokens[:size], targets[1 : size + 1], is_start[:size]), pending[:, size:]


def rows_of_document(tokens: np.ndarray, seq_len: int) -> Iterator[Row]:
    """Cut one document, which begins with its delimiter, into rows that hold nothing else."""
    for start in range(0, len(tokens) - 1, seq_len):
        own = tokens[start : start + seq_len + 1]
        yield Row(own[:-1], own[1:], np.arange(start, start + len(own) - 1) == 0)


def group_rows(rows: Iterable[Row], batch_tokens: int) -> Iterator[tuple[list[Row], int]]:
    """Yield groups of rows that fit in `batch_tokens` once padded, each with its padded width."""
    group: list[Row] = []
    width = 0
    for row in rows:
        if group and (len(group) + 1) * max(width, len(row.x)) > batch_tokens:
            yield group, width
            group, width = [], 0
        group.append(row)
        width = max(width, len(row.x))
    if group:
        yield group, width


def stack(rows: Sequence[Row], width: int, mask_documents: bool) -> ModelBatch:
    """Make a batch of rows. They are padded on the right, where no real token attends.

    With no rows, the batch has one that is all padding, so that a model can still run on it.
    """
    shape = max(len(rows), 1), width
    x, y, is_start = np.full(shape, 0), np.full(shape, IGNORE_INDEX), np.full(shape, False)
    for number, row in enumerate(rows):
        filled = np.s_[number, : len(row.x)]
        x[filled], y[filled], is_start[filled] = row
    positions = None
    if mask_documents:
        columns = np.arange(width)
        document_starts = np.maximum.accumulate(columns * is_start, axis=1)
        positions = torch.from_numpy(columns - document_starts)
    return ModelBatch(torch.from_numpy(x), torch.from_numpy(y), positions)
