"""`Batch`, which a loader yields, and helpers that make its x and y from tokens in memory."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

IGNORE_INDEX = -100  # what torch's cross_entropy ignores
PADDING = -1  # what document, source, row_source and row_id hold on padding


class Segment(NamedTuple):
    """Consecutive tokens of a row that come from one document."""

    length: int
    document: int
    source: int


class Batch:
    """One rank's rows of one step, as a `Loader` or `stream.collate` yields them.

    `x`, `y`, `document`, `source` and `position` are int64 tensors of shape (rows, seq_len), and
    `row_source` and `row_id` are NumPy arrays of shape (rows,). `cu_seqlens` and `max_seqlen` are
    for variable-length attention. All but `x` and `y` are worked out on first use.

    Args:
        x: The input tokens, as an int64 array of shape (rows, seq_len). Padding is 0.
        y: The target of each input, or -100 where there is no loss.
        row_sources: The number of each row's source. Rows beyond this list are empty.
        row_ids: The id of each row within its source.
        segments: A function that gives, for each row, the `Segment` (length, document, source)
            of each document in it. It is called when a field first needs it.

    >>> import shardmill
    >>> batch = next(shardmill.Loader("shards/web", seq_len=64, batch_size=4))
    >>> batch.x.shape, batch.row_source.tolist()
    (torch.Size([4, 64]), [0, 0, 0, 0])
    >>> batch.x[:, 1:].equal(batch.y[:, :-1])
    True
    >>> batch.to("meta").position.device
    device(type='meta')
    """

    # `to` and `pin_memory` record here where to put the fields that are computed later.
    _device: torch.device | None = None
    _is_pinned = _non_blocking = False

    def __init__(
        self,
        x: np.ndarray,
        y: np.ndarray,
        row_sources: Sequence[int],
        row_ids: Sequence[int],
        segments: Callable[[], Sequence[Sequence[Segment]]],
    ) -> None:
        self.x, self.y = torch.from_numpy(x), torch.from_numpy(y)
        self._row_sources, self._row_ids, self._segments = row_sources, row_ids, segments

    def __repr__(self) -> str:
        return f"<Batch of {self.x.shape[0]} x {self.x.shape[1]} tokens>"

    @cached_property
    def document(self) -> torch.Tensor:
        """The number of each token's document, and -1 on padding."""
        lengths, documents, _ = self._layout
        return self._as_tensor(np.repeat(documents, lengths))

    @cached_property
    def source(self) -> torch.Tensor:
        """The number of each token's source, and -1 on padding."""
        lengths, _, sources = self._layout
        return self._as_tensor(np.repeat(sources, lengths))

    @cached_property
    def position(self) -> torch.Tensor:
        """Each token's position in its document, counted within this row, and 0 on padding."""
        lengths, documents, _ = self._layout
        positions = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
        positions[np.repeat(documents == PADDING, lengths)] = 0
        return self._as_tensor(positions)

    @cached_property
    def cu_seqlens(self) -> torch.Tensor:
        """Where each sequence begins in `x.flatten()`, followed by the total length, as int32.

        A row's padding counts as a sequence, because attention kernels leave garbage in the output
        of a token that is in none.
        """
        lengths = self._layout[0]
        return self._placed(np.append(0, lengths[lengths > 0].cumsum()).astype(np.int32))

    @cached_property
    def max_seqlen(self) -> int:
        """The length of the longest sequence in `cu_seqlens`."""
        return int(self._layout[0].max())

    @cached_property
    def row_source(self) -> np.ndarray:
        """The number of each row's source, and -1 for an empty row."""
        return self._per_row(self._row_sources)

    @cached_property
    def row_id(self) -> np.ndarray:
        """The id of each row within its source, and -1 for an empty row."""
        return self._per_row(self._row_ids)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Batch":
        """Return a copy whose tensors are on `device`, including those that are computed later."""
        moved = object.__new__(type(self))
        vars(moved).update(vars(self), _device=torch.device(device), _non_blocking=non_blocking)
        for name, tensor in self._tensors().items():
            setattr(moved, name, tensor.to(device, non_blocking=non_blocking))
        return moved

    def pin_memory(self) -> "Batch":
        """Page-lock the tensors, including those computed later, for fast copies to a GPU."""
        for name, tensor in self._tensors().items():
            setattr(self, name, tensor.pin_memory())
        self._is_pinned = True
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Compute the layout now, so that a pickle need not include the datasets."""
        return vars(self) | {"_layout": self._layout, "_segments": None, "_is_pinned": False}

    @cached_property
    def _layout(self) -> np.ndarray:
        """The length, document and source of every segment, padding too, as (3, segments)."""
        rows, seq_len = self.x.shape
        by_row = list(self._segments())
        by_row += [()] * (rows - len(by_row))  # the empty rows
        segments: list[Segment] = []
        for row in by_row:
            segments += row
            segments.append(Segment(seq_len - sum(part.length for part in row), PADDING, PADDING))
        return np.array(segments, np.int64).T

    def _per_row(self, values: Sequence[int]) -> np.ndarray:
        padding = [PADDING] * (len(self.x) - len(values))
        return np.array([*values, *padding], np.int64)

    def _as_tensor(self, values: np.ndarray) -> torch.Tensor:
        return self._placed(values.reshape(self.x.shape))

    def _placed(self, values: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(values)
        if self._is_pinned:
            tensor = tensor.pin_memory()
        if self._device is not None:
            tensor = tensor.to(self._device, non_blocking=self._non_blocking)
        return tensor

    def _tensors(self) -> dict[str, torch.Tensor]:
        return {name: value for name, value in vars(self).items() if torch.is_tensor(value)}


def stack_rows(
    rows: Sequence[Iterable[tuple[np.ndarray, np.ndarray]]], seq_len: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return x and y, padded to (rows, seq_len). Each row is some pairs of inputs and targets."""
    pad_x, pad_y = np.zeros(seq_len, np.int64), np.full(seq_len, IGNORE_INDEX, np.int64)
    xs, ys = [], []
    for row in rows:
        room = seq_len
        for inputs, targets in row:
            xs.append(inputs)
            ys.append(targets)
            room -= len(inputs)
        if room:
            xs.append(pad_x[:room])
            ys.append(pad_y[:room])
    x, y = (np.concatenate(parts, dtype=np.int64, casting="unsafe") for parts in (xs, ys))
    return x.reshape(len(rows), seq_len), y.reshape(len(rows), seq_len)


def next_tokens(tokens: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    """Return each token's target, which is the next token, or -100 where `mask` hides that.

    The last token's target is the first token, which is the delimiter, just as in shards.
    """
    y = np.empty(len(tokens), np.int32)
    y[:-1], y[-1:] = tokens[1:], tokens[:1]
    if mask is not None:
        y[np.concatenate([mask[1:], mask[:1]]) == 0] = IGNORE_INDEX
    return y
