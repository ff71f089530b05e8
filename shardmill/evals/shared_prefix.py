"""Runs a model on texts that begin alike, such as a question's choices, and reads that part once.

The texts of an example are a *group*. One forward pass reads the prefixes of several groups, and a
second reads the rest of each text against the keys and values of its prefix. All prefixes in a
batch are cut to the length of the shortest, so that neither pass needs a mask for padding.
"""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardmill.model.any_model import cache_keyword, head_in_chunks, logits_at, padded_ids
from shardmill.model.device import without_cudnn_attention
from shardmill.model.fused_loss import can_fuse
from shardmill.model.weights import is_unmodified_gpt


class Group(NamedTuple):
    texts: list[np.ndarray]
    counts: list[int]  # for each text, after how many of its last tokens the logits are wanted
    shared: int  # the length of a prefix of all texts, in which no logits are wanted

    @property
    def longest(self) -> int:
        return max(map(len, self.texts))


def plan_batches(groups: Sequence[Group], batch_tokens: int) -> list[list[int]]:
    """Put the groups' indices into batches of at most `batch_tokens`, or of one group.

    A batch also ends before its padding and its repeated prefixes would cost more than a new one.
    The longest come first, so that a lack of memory shows at once.
    """
    order = sorted(range(len(groups)), key=lambda n: (-groups[n].shared, -groups[n].longest))
    batches: list[list[int]] = []
    texts = longest = needed = 0  # of the last batch
    for index in order:
        group = groups[index]
        own = group.shared + len(group.texts) * (group.longest - group.shared)
        texts, longest, needed = texts + len(group.texts), max(longest, group.longest), needed + own
        if batches:
            tokens = (len(batches[-1]) + 1) * group.shared + texts * (longest - group.shared)
            if tokens <= min(batch_tokens, needed + batch_tokens // 16):
                batches[-1].append(index)
                continue
        batches.append([index])
        texts, longest, needed = len(group.texts), group.longest, own
    return batches


class PrefixSharing:
    """Runs our GPT or a class of transformers with shared prefixes. Others read each whole text."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._is_our_gpt = can_fuse(model) and is_unmodified_gpt(model)
        self._cache_keyword = cache_keyword(model) or ""
        self._can_share = self._is_our_gpt or bool(self._cache_keyword)

    @torch.no_grad()
    def logits(self, groups: Sequence[Group], batch_tokens: int) -> Iterator[Tensor]:
        """Yield the wanted logits of each text of a batch, (count, V)."""
        shared = min(group.shared for group in groups) if self._can_share else 0
        texts = [text[shared:].tolist() for group in groups for text in group.texts]
        counts = [count for group in groups for count in group.counts]
        if not shared:
            size = max(batch_tokens // max(1, *map(len, texts)), 1)
            for first in range(0, len(texts), size):
                part = slice(first, first + size)
                yield from logits_at(self._model, texts[part], counts[part])
            return
        prefixes = padded_ids(self._model, [group.texts[0][:shared].tolist() for group in groups])
        ids = padded_ids(self._model, texts)
        owners = [number for number, group in enumerate(groups) for _ in group.texts]
        run = self._run_our_gpt if self._is_our_gpt else self._run_transformers
        with without_cudnn_attention():
            rows = run(prefixes, torch.tensor(owners, device=ids.device), ids)
        wanted = zip(rows, map(len, texts), counts, strict=True)
        parts = [row[length - count : length] for row, length, count in wanted]
        yield from head_in_chunks(self._model, parts) if self._is_our_gpt else parts

    def _run_our_gpt(self, prefixes: Tensor, owners: Tensor, ids: Tensor) -> Tensor:
        """Return the hidden states of `ids`. `owners` has the index of each row's prefix."""
        cache = _PrefixCache(owners)
        self._model.hidden_states(prefixes, cache=cache)
        positions = prefixes.shape[1] + torch.arange(ids.shape[1], device=ids.device)
        return self._model.hidden_states(ids, positions[None], cache=cache)

    def _run_transformers(self, prefixes: Tensor, owners: Tensor, ids: Tensor) -> Tensor:
        """Do as `_run_our_gpt` does, but return the logits."""
        first: dict[str, Any] = {"attention_mask": torch.ones_like(prefixes), "use_cache": True}
        if "logits_to_keep" in inspect.signature(self._model.forward).parameters:
            first["logits_to_keep"] = 1
        cache = self._model(prefixes, **first)[self._cache_keyword]
        cache.reorder_cache(owners)
        mask = ids.new_ones(len(ids), prefixes.shape[1] + ids.shape[1])
        second = {"attention_mask": mask, "use_cache": True, self._cache_keyword: cache}
        return self._model(ids, **second).logits.float()


class _PrefixCache:
    """Keeps the keys and values of the first pass, and puts them before those of the second.

    They are copied for each row one layer at a time, so the copies take little memory.
    """

    def __init__(self, owners: Tensor) -> None:
        self._owners = owners
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    def update(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if layer not in self._layers:
            self._layers[layer] = k, v
            return k, v
        keys, values = self._layers[layer]
        return torch.cat([keys[self._owners], k], 2), torch.cat([values[self._owners], v], 2)
