"""Running a model a token at a time, with a cache of keys and values."""

from collections.abc import Sequence

import torch
from torch import Tensor

from train.device import without_cudnn_attention
from train.model import GPT


class KVCache:
    """Each layer's keys and values, in buffers that double when they are full."""

    def __init__(self) -> None:
        self._buffers: dict[int, Tensor] = {}  # [2, rows, kv heads, capacity, head size]
        self._lengths: dict[int, int] = {}

    def update(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        rows, heads, added, size = k.shape
        start, buffer = self._lengths.get(layer, 0), self._buffers.get(layer)
        stop = self._lengths[layer] = start + added
        if buffer is None or stop > buffer.shape[3]:
            grown = k.new_empty(2, rows, heads, 2 * stop, size)
            if buffer is not None:
                grown[:, :, :, :start] = buffer[:, :, :, :start]
            buffer = self._buffers[layer] = grown
        keys, values = buffer[:, :, :, :stop]
        keys[:, :, start:], values[:, :, start:] = k, v
        return keys, values

    def keep(self, rows: list[int]) -> None:
        self._buffers = {layer: buffer[:, rows] for layer, buffer in self._buffers.items()}


def window_start(length: int, reach: int) -> int:
    """The first token that the model sees of a text of `length` tokens.

    Cached keys depend on all that came before them, so each move of the window means reading it
    afresh. It therefore moves in hops, a quarter of its width at a time.
    """
    hop = max(reach // 4, 1)
    return max(-((reach - length) // hop), 0) * hop


class Decoder:
    """Texts that grow in step. What a row predicts does not depend on the others."""

    def __init__(self, model: GPT, prompts: Sequence[Sequence[int]], reach: int) -> None:
        self._model, self._reach = model, reach
        self._place = model.head_weight.device
        self._texts = [list(prompt) for prompt in prompts]
        self._starts: list[int] = []  # of the windows in the cache
        self._padding: list[int] = []  # columns of the cache before each row's window
        self._cache = KVCache()

    @torch.no_grad()
    def logits(self) -> Tensor:
        """The scores of each row's next token. Call it once before each `append`."""
        starts = [window_start(len(text), self._reach) for text in self._texts]
        windows = [text[start:] for text, start in zip(self._texts, starts, strict=True)]
        if starts == self._starts:
            columns = self._padding[0] + len(windows[0])
            tokens = [window[-1:] for window in windows]
        else:
            columns = max(map(len, windows))
            self._starts, self._cache = starts, KVCache()
            self._padding = [columns - len(window) for window in windows]
            tokens = [[0] * (columns - len(window)) + window for window in windows]
        hidden = self._read(torch.tensor(tokens, device=self._place), columns)
        return self._model.logits(hidden[:, -1])

    def append(self, tokens: Sequence[int]) -> None:
        for text, token in zip(self._texts, tokens, strict=True):
            text.append(token)

    def keep(self, rows: list[int]) -> None:
        """Go on with these rows only."""
        self._texts = [self._texts[row] for row in rows]
        self._starts = [self._starts[row] for row in rows]
        self._padding = [self._padding[row] for row in rows]
        self._cache.keep(rows)

    def _read(self, tokens: Tensor, columns: int) -> Tensor:
        """Run the model on `tokens`, which fill the last of the cache's `columns`."""
        keys = torch.arange(columns, device=self._place)
        queries = keys[-tokens.shape[1] :]
        padding = torch.tensor(self._padding, device=self._place)[:, None]
        mask = None
        if any(self._padding):
            # Padding looks at itself: a query that may look nowhere can give NaN.
            first = torch.minimum(padding, queries)[:, None, :, None]
            mask = (first <= keys) & (keys <= queries[:, None])
        with without_cudnn_attention():
            return self._model(tokens, (queries - padding).clamp(min=0), mask, self._cache)
