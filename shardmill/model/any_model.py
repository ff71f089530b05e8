"""Runs and inspects any model: our GPT, a class of transformers, or the user's own module."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shardmill.errors import ShardmillError, named
from shardmill.model.device import Device, without_cudnn_attention
from shardmill.model.fused_loss import can_fuse
from shardmill.model.gpt import GPT

_ATTENTION_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")  # of transformers' caches
_HEAD_POSITIONS = 128  # their logits take 26 MB in GPT-2's vocabulary


def is_transformers(model: nn.Module) -> bool:
    """Whether the model's class comes from the transformers library."""
    return type(model).__module__.startswith("transformers.")


def context_of(model: nn.Module | None) -> int | None:
    """Return the model's context length, or None if it does not state one."""
    if isinstance(model, GPT):
        return model.config.context
    config = getattr(model, "config", None)
    text_config = getattr(config, "text_config", None) or config
    context = getattr(text_config, "max_position_embeddings", None)
    return context if context and context > 0 else None


def forward_function(model: nn.Module) -> Callable[..., tuple[Tensor, Any]]:
    """Return a function that calls `model` on ids, and optionally their positions.

    The function returns the logits in fp32, (B, T, V), and the model's whole output.
    """
    name, parameters = type(model).__name__, inspect.signature(model.forward).parameters

    def call(ids: Tensor, positions: Tensor | None = None) -> tuple[Tensor, Any]:
        keywords: dict[str, Any] = {"use_cache": False} if "use_cache" in parameters else {}
        if positions is not None:
            if "position_ids" not in parameters:
                raise ShardmillError(
                    f"{named('document_mask')} needs {name}.forward to take position_ids"
                )
            keywords["position_ids"] = positions
        output = model(ids, **keywords)
        logits = getattr(output, "logits", output)
        if not isinstance(logits, Tensor) or logits.shape[:-1] != ids.shape:
            found = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise ShardmillError(
                f"{name}.forward must return logits of shape [{len(ids)}, {ids.shape[1]}, "
                f"vocab_size], or something with .logits. It returned {found}"
            )
        return logits.float(), output

    return call


@torch.no_grad()
def logits_at(model: nn.Module, texts: list[list[int]], counts: list[int]) -> Iterator[Tensor]:
    """Yield, for each text and its count, the logits after its last `count` tokens, (count, V)."""
    ids = padded_ids(model, texts)
    # With our GPT, the head is applied only to the positions that are asked for.
    gpt = model if can_fuse(model) else None
    with without_cudnn_attention():
        rows = forward_function(model)(ids)[0] if gpt is None else gpt.hidden_states(ids)
    wanted = zip(rows, map(len, texts), counts, strict=True)
    parts = [row[length - count : length] for row, length, count in wanted]
    yield from parts if gpt is None else head_in_chunks(gpt, parts)


def padded_ids(model: nn.Module, texts: list[list[int]]) -> Tensor:
    """Pad texts on the right. That needs no mask, since no token attends to later ones."""
    width = max(1, *map(len, texts))
    padded = [text + [0] * (width - len(text)) for text in texts]
    return torch.tensor(padded, device=next(model.parameters()).device)


def head_in_chunks(gpt: GPT, parts: list[Tensor]) -> Iterator[Tensor]:
    """Yield the logits of each part's hidden states.

    Short parts share a matmul, since each matmul reads the whole head from memory.
    """
    size = max(_HEAD_POSITIONS // max(1, *map(len, parts)), 1)
    for first in range(0, len(parts), size):
        chunk = parts[first : first + size]
        yield from gpt.logits(torch.cat(chunk)).split([len(part) for part in chunk])


@torch.no_grad()
def cache_keyword(model: nn.Module) -> str | None:
    """Return the keyword by which a class of transformers takes its KV cache, and returns it.

    Return None for any other model, and for a cache that also holds a recurrent state. Not every
    class can pad such a state, or continue it by several tokens.
    """
    parameters = inspect.signature(model.forward).parameters
    keyword = next((name for name in ("cache", "past_key_values") if name in parameters), None)
    if not (keyword and is_transformers(model)):
        return None
    cache = model(padded_ids(model, [[0]]), use_cache=True).get(keyword)
    is_plain = type(cache).__name__ == "DynamicCache" and all(
        type(layer).__name__ in _ATTENTION_LAYERS and layer.get_seq_length() == 1
        for layer in cache.layers
    )
    return keyword if is_plain else None


def count_logits(model: nn.Module) -> int:
    """Return the size of the model's vocabulary, by running it on one token."""
    return next(logits_at(model, [[0]], [1])).shape[1]


@torch.no_grad()
def masks_documents(model: nn.Module, device: Device, seq_len: int = 8) -> bool:
    """Whether the model keeps attention inside each document when it is given position ids.

    A model may accept `position_ids` and still not mask by them. So this runs it on a row of two
    documents, and checks that changing the first leaves the logits of the second alone.
    """
    if isinstance(model, GPT):
        return True
    if "position_ids" not in inspect.signature(model.forward).parameters:
        return False
    half = seq_len // 2
    ids = torch.zeros(1, seq_len, dtype=torch.int64, device=device.torch_device)
    changed_ids = ids.clone()
    changed_ids[:, :half] = 1
    positions = torch.cat([torch.arange(half), torch.arange(seq_len - half)])[None].to(ids)
    with evaluating(model):
        before, _ = forward_function(model)(ids, positions)
        after, _ = forward_function(model)(changed_ids, positions)
    return torch.allclose(before[:, half:], after[:, half:], atol=1e-5, rtol=1e-4)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode, and afterwards restore its modes and its state.

    Training must give the same result however often the model was evaluated on the way.
    """
    modes = {module: module.training for module in model.modules()}
    with keeping_state(model):
        model.eval()
        try:
            yield
        finally:
            for module, mode in modes.items():
                module.training = mode


@contextmanager
def keeping_state(model: nn.Module) -> Iterator[None]:
    """On exit, restore the buffers and extra state in the model's `state_dict`.

    A forward pass can change them, as it does the running mean of a batch norm.
    """
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    ]
    extra_states = [
        (module, copy.deepcopy(module.get_extra_state()))
        for module in model.modules()
        if type(module).set_extra_state is not nn.Module.set_extra_state
    ]
    try:
        yield
    finally:
        for module, name, buffer, values in buffers:
            buffer.data = values
            setattr(module, name, buffer)
        for module, state in extra_states:
            module.set_extra_state(state)
