"""Our GPT. Depending on its config, it is GPT-2, a Llama, or the speedrun model.

Each module initialises its own weights, so you can add parameters and buffers in the usual way.
"""

import math
from contextlib import nullcontext
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.utils.checkpoint import checkpoint

from shardmill.model.config import GPTConfig
from shardmill.model.device import matmul_dtype, without_cudnn_attention
from shardmill.model.document_mask import document_mask

Mask = Tensor | BlockMask | None
Rotation = tuple[Tensor, Tensor] | None

STD = 0.02  # the standard deviation of GPT-2's initial weights


class Cache(Protocol):
    def update(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Add the keys and values of new tokens, (B, H, T, D), and return all so far."""


class GPT(nn.Module):
    """A decoder-only transformer of the shape that `config` gives, with random weights.

    >>> model = shardmill.GPT(shardmill.GPTConfig(vocab_size=512, layers=2, width=64, heads=4))
    >>> ids = torch.randint(512, (3, 17))
    >>> model(ids).shape
    torch.Size([3, 17, 512])
    >>> model(ids[:, :-1], targets=ids[:, 1:]).backward()
    """

    # Training computes `logits` and the cross-entropy together in fused_loss.py, to save memory.
    # If you edit `forward` or `logits`, set this to False. Overriding one in a subclass needs no
    # such change.
    fused_loss = True

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.checkpoint_activations = False
        # The type of the residual stream under autocast. None keeps the type of the weights.
        self.residual_dtype: torch.dtype | None = None
        self.embedding = Embedding(config.vocab_size, config.width)
        learned = config.positions == "learned"
        self.position_embedding = Embedding(config.context, config.width) if learned else None
        self.blocks = nn.ModuleList(map(self.make_block, range(config.layers)))
        self.norm = make_norm(config)
        std = 0 if config.zero_init else STD
        self.head = None if config.tied else Linear(config.width, config.vocab_size, False, std)

    def forward(
        self, ids: Tensor, targets: Tensor | None = None, position_ids: Tensor | None = None
    ) -> Tensor:
        """Return the logits after each of `ids`, or with `targets`, the mean loss.

        A target of -100 is ignored. `position_ids` restart at 0 with each document, and keep
        attention inside that document.
        """
        mask = None if position_ids is None else document_mask(position_ids, flex=False)
        hidden = self.hidden_states(ids, position_ids, mask)  # (B, T, C)
        logits = self.logits(hidden.to(matmul_dtype(hidden)))  # (B, T, V)
        if targets is None:
            return logits
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def hidden_states(
        self,
        ids: Tensor,  # (B, T)
        position_ids: Tensor | None = None,  # (B or 1, T). Required with a cache
        mask: Mask = None,  # (B, 1, T, keys), True where a query may attend. Causal by default
        cache: Cache | None = None,
    ) -> Tensor:
        """Run the whole model except for the output head."""
        config = self.config
        if position_ids is None:
            position_ids = torch.arange(ids.shape[1], device=ids.device)[None]
        x = self.embedding(ids)  # (B, T, C)
        if self.position_embedding is not None:
            x = x + self.position_embedding(position_ids)
        if config.embedding_norm:
            x = rms_norm(x, config.norm_eps)
        x = F.dropout(x, config.dropout, self.training)
        if self.residual_dtype and torch.is_autocast_enabled(x.device.type):
            x = x.to(self.residual_dtype)
        rotation = rope_rotation(config, position_ids) if config.positions == "rope" else None
        inputs = rotation, mask, cache, *self.block_inputs(x, ids, position_ids, cache)
        for block in self.blocks:
            if self.checkpoint_activations and self.training:
                x = checkpoint(block, x, *inputs, use_reentrant=False)
            else:
                x = block(x, *inputs)
        return self.norm(x.to(self.embedding.weight.dtype))  # (B, T, C)

    def make_block(self, layer: int) -> "Block":
        return Block(self.config, layer)

    def block_inputs(
        self, x: Tensor, ids: Tensor, position_ids: Tensor, cache: Cache | None
    ) -> tuple[Tensor, ...]:
        """Return extra arguments for a subclass's transformer blocks. `x` is the embedded `ids`."""
        return ()

    def logits(self, hidden: Tensor) -> Tensor:
        """Apply the head: (..., C) -> (..., V) in fp32. The matmul runs in `hidden`'s type."""
        weight = self.embedding.weight
        is_mixed = hidden.dtype.itemsize < weight.dtype.itemsize
        kind = "cuda" if hidden.is_cuda else "cpu"
        with torch.autocast(kind, hidden.dtype if is_mixed else None, enabled=is_mixed):
            hidden = hidden if is_mixed else hidden.to(weight.dtype)
            if self.head is not None:
                logits = self.head(hidden)
            elif is_mixed:
                # GPT-2's logits lie near -100, where bf16 rounds to 0.5. So take out their mean
                # for the matmul, and add it back in fp32.
                mean = weight.mean(dim=0)
                logits = F.linear(hidden, weight - mean) + (hidden * mean).sum(-1, keepdim=True)
            else:
                logits = F.linear(hidden, weight)
        return soft_cap(logits.float(), self.config.softcap)

    @property
    def head_weight(self) -> Tensor:
        return self.embedding.weight if self.head is None else self.head.weight  # (V, C)


class Block(nn.Module):
    """One transformer block: attention and then an MLP, each after a norm."""

    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__()
        self.attention_norm = make_norm(config)
        self.attention = Attention(config, layer)
        self.mlp_norm = make_norm(config)
        self.mlp = MLP(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, rotation: Rotation, mask: Mask, cache: Cache | None) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), rotation, mask, cache))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))  # (B, T, C)


class Attention(nn.Module):
    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__()
        self.config, self.layer = config, layer
        self.query = input_projection(config, config.heads * config.head_dim)
        self.key = input_projection(config, config.num_kv_heads * config.head_dim)
        self.value = input_projection(config, config.num_kv_heads * config.head_dim)
        self.out = output_projection(config, config.heads * config.head_dim)

    def forward(
        self,
        x: Tensor,
        rotation: Rotation,
        mask: Mask,
        cache: Cache | None,
        more_values: Tensor | None = None,
    ) -> Tensor:
        config = self.config
        q, k, v = (
            project(x).unflatten(-1, (-1, config.head_dim))  # (B, T, H, D)
            for project in (self.query, self.key, self.value)
        )
        if more_values is not None:
            v = v + more_values.view_as(v).type_as(v)
        if rotation is not None:
            q, k = rotate(q, *rotation), rotate(k, *rotation)
        if config.qk_norm:
            q, k = rms_norm(q, config.norm_eps), rms_norm(k, config.norm_eps)
        q, k, v = (part.type_as(v).transpose(1, 2) for part in (q, k, v))  # (B, H, T, D)
        if cache is not None:
            k, v = cache.update(self.layer, k, v)
        y = attend(q, k, v, mask, config.dropout if self.training else 0.0)  # (B, H, T, D)
        return self.out(y.transpose(1, 2).flatten(2))  # (B, T, C)


class MLP(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.activation = config.activation
        if config.activation == "swiglu":
            self.gate = input_projection(config, config.mlp_dim)
        self.up = input_projection(config, config.mlp_dim)
        self.down = output_projection(config, config.mlp_dim)

    def forward(self, x: Tensor) -> Tensor:
        if self.activation == "swiglu":
            return self.down(F.silu(self.gate(x)) * self.up(x))
        if self.activation == "relu2":
            return self.down(F.relu(self.up(x)).square())
        return self.down(F.gelu(self.up(x), approximate="tanh"))


class Linear(nn.Linear):
    """A linear layer whose weights start with standard deviation `std`, and its bias at zero."""

    def __init__(self, inputs: int, outputs: int, bias: bool, std: float) -> None:
        self.std = std
        super().__init__(inputs, outputs, bias)

    def reset_parameters(self) -> None:
        if self.std:
            nn.init.normal_(self.weight, std=self.std)
        else:
            nn.init.zeros_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=STD)


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        """Compute in the weight's type. With mixed types, torch warns and uses a slower kernel."""
        return super().forward(x if self.weight is None else x.to(self.weight.dtype))


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Mask, dropout: float) -> Tensor:
    """Compute attention, which is causal if there is no mask. `k` and `v` may have fewer heads."""
    grouped = q.shape[1] != k.shape[1]
    if isinstance(mask, BlockMask):
        return flex_attention(q, k, v, block_mask=mask, enable_gqa=grouped)
    queries, keys = q.shape[2], k.shape[2]
    if mask is None and queries < keys:  # with a cache, the queries are the last tokens
        mask = q.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    if grouped and q.is_cuda:  # CUDA's memory-efficient kernel cannot share KV heads
        k, v = (part.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for part in (k, v))
        grouped = False
    with nullcontext() if mask is None else without_cudnn_attention():
        return F.scaled_dot_product_attention(
            q, k, v, mask, dropout, is_causal=mask is None, enable_gqa=grouped
        )


def soft_cap(logits: Tensor, cap: float | None) -> Tensor:
    return cap * torch.tanh(logits / cap) if cap else logits


def input_projection(config: GPTConfig, outputs: int) -> Linear:
    """Make a layer that reads the residual stream."""
    std = config.width**-0.5 if config.zero_init else STD
    return Linear(config.width, outputs, config.bias, std)


def output_projection(config: GPTConfig, inputs: int) -> Linear:
    """Make a layer that adds to the residual stream. It starts small, since many such add up."""
    std = 0 if config.zero_init else STD / math.sqrt(2 * config.layers)
    return Linear(inputs, config.width, config.bias, std)


def make_norm(config: GPTConfig) -> nn.Module:
    if config.norm == "rms":
        return RMSNorm(config.width, config.norm_eps, config.norm_weights)
    return nn.LayerNorm(config.width, config.norm_eps, config.norm_weights, config.bias)


def rms_norm(x: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=eps)


def rope_rotation(config: GPTConfig, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Return the cosine and sine of each position's angles, (B, T, 1, D / 2)."""
    exponents = torch.arange(0, config.head_dim, 2, device=positions.device) / config.head_dim
    frequencies = 1 / config.rope_base**exponents
    if config.rope_scaling:  # lower the low frequencies, keep the high, and blend those between
        factor, low, high, original_context = config.rope_scaling
        turns = frequencies * original_context / (2 * math.pi)
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        frequencies = frequencies * (kept + (1 - kept) / factor)
    angles = positions[:, :, None, None] * frequencies
    return angles.cos(), angles.sin()


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate each pair of channels (i, i + D / 2) by its angle, as transformers' Llama does."""
    first, second = x.chunk(2, dim=-1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1).type_as(x)
