"""Computes the next token's logits for a batch of growing texts, with a KV cache."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardmill.model.any_model import cache_keyword, logits_at
from shardmill.model.device import without_cudnn_attention
from shardmill.model.fused_loss import can_fuse
from shardmill.model.weights import is_unmodified_gpt


class KVCache:
    """Holds each layer's keys and values, in buffers that double in size when they are full."""

    def __init__(self) -> None:
        self._buffers: dict[int, Tensor] = {}  # by layer, each (2, B, H, capacity, D)
        self._lengths: dict[int, int] = {}

    def update(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Add the keys and values of new tokens, (B, H, T, D), and return all so far."""
        rows, heads, added, head_size = k.shape
        start = self._lengths.get(layer, 0)
        stop = self._lengths[layer] = start + added
        buffer = self._buffers.get(layer)
        if buffer is None or stop > buffer.shape[3]:
            grown = k.new_empty(2, rows, heads, 2 * stop, head_size)
            if buffer is not None:
                grown[:, :, :, :start] = buffer[:, :, :, :start]
            buffer = self._buffers[layer] = grown
        keys, values = buffer[:, :, :, :stop]
        keys[:, :, start:], values[:, :, start:] = k, v
        return keys, values

    def keep(self, rows: list[int]) -> None:
        self._buffers = {layer: buffer[:, rows] for layer, buffer in self._buffers.items()}


def window_start(length: int, max_seq_len: int) -> int:
    """Return the index of the first token that the model sees, in a text of `length` tokens.

    Cached keys depend on all tokens before them, so the cache must be rebuilt whenever the window
    moves. To make that rare, the window moves by a quarter of its width at a time.
    """
    hop = max(max_seq_len // 4, 1)
    excess = max(length - max_seq_len, 0)
    return math.ceil(excess / hop) * hop


class Decoder:
    """Predicts the next token of several texts at once. No text affects another's prediction.

    Our GPT uses `KVCache`, and a class of transformers uses its own KV cache. Any other model
    reads its whole window again for each token.
    """

    def __init__(self, model: Any, prompts: Sequence[Sequence[int]], max_seq_len: int) -> None:
        self._model, self._max_seq_len = model, max_seq_len
        self._device = next(model.parameters()).device
        self._is_our_gpt = can_fuse(model) and is_unmodified_gpt(model)
        self._parameters = inspect.signature(model.forward).parameters
        self._cache_keyword = cache_keyword(model) or ""
        self._has_cache = self._is_our_gpt or bool(self._cache_keyword)
        self._texts = [list(prompt) for prompt in prompts]
        self._cache: Any = None
        self._starts: list[int] = []  # for each text, where its cached window starts
        self._padding: list[int] = []  # for each text, the cache's columns before its window

    @torch.no_grad()
    def logits(self) -> Tensor:
        """Return the logits of each text's next token, (B, V). Call once before each `append`."""
        starts = [window_start(len(text), self._max_seq_len) for text in self._texts]
        windows = [text[start:] for text, start in zip(self._texts, starts, strict=True)]
        if not self._has_cache:
            return torch.cat(list(logits_at(self._model, windows, [1] * len(windows))))

        if self._cache is not None and starts == self._starts:  # only the last token is new
            width = self._padding[0] + len(windows[0])
            new_tokens = [window[-1:] for window in windows]
        else:  # start a new cache, with the windows padded on the left
            width = max(map(len, windows))
            self._cache = KVCache() if self._is_our_gpt else None
            self._starts = starts
            self._padding = [width - len(window) for window in windows]
            new_tokens = [[0] * (width - len(window)) + window for window in windows]
        tokens = torch.tensor(new_tokens, device=self._device)
        columns = torch.arange(width, device=self._device)
        padding = torch.tensor(self._padding, device=self._device)[:, None]
        run = self._run_our_gpt if self._is_our_gpt else self._run_transformers
        with without_cudnn_attention():
            return run(tokens, columns, padding)

    def append(self, tokens: Sequence[int]) -> None:
        """Add one token to each text."""
        for text, token in zip(self._texts, tokens, strict=True):
            text.append(token)

    def keep(self, rows: list[int]) -> None:
        """Drop all texts but these."""
        self._texts = [self._texts[row] for row in rows]
        if self._is_our_gpt:
            self._starts = [self._starts[row] for row in rows]
            self._padding = [self._padding[row] for row in rows]
            self._cache.keep(rows)
        else:  # not every cache of transformers can drop a row, so it is rebuilt
            self._cache = None

    def _run_our_gpt(self, tokens: Tensor, columns: Tensor, padding: Tensor) -> Tensor:
        """Return the logits after `tokens`, which go into the last of the cache's `columns`."""
        queries = columns[-tokens.shape[1] :]
        mask = None
        if any(self._padding):
            # A padding token attends to itself, since a fully masked query can give NaN.
            first_keys = torch.minimum(padding, queries)[:, None, :, None]
            mask = (first_keys <= columns) & (columns <= queries[:, None])
        positions = (queries - padding).clamp(min=0)
        hidden = self._model.hidden_states(tokens, positions, mask, self._cache)
        return self._model.logits(hidden[:, -1])

    def _run_transformers(self, tokens: Tensor, columns: Tensor, padding: Tensor) -> Tensor:
        """Do as `_run_our_gpt` does, with those keywords that the model's `forward` takes."""
        offered = {
            "attention_mask": (columns >= padding).long(),
            "position_ids": (columns[-tokens.shape[1] :] - padding).clamp(min=0),
            self._cache_keyword: self._cache,
            "use_cache": True,
            "logits_to_keep": 1,
        }
        keywords = {name: value for name, value in offered.items() if name in self._parameters}
        output = self._model(tokens, **keywords)
        self._cache = output[self._cache_keyword]
        return output.logits[:, -1].float()
