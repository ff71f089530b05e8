"""One GPT. Its options make it GPT-2, a Llama, or the speedrun recipe."""

import math
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.utils.checkpoint import checkpoint

from shardmill.model.config import GPTConfig

Mask = Tensor | BlockMask | None
Rotation = tuple[Tensor, Tensor] | None


class Cache(Protocol):
    def update(self, layer: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Add keys and values, [rows, kv heads, new tokens, head size], and return all so far."""


class GPT(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.checkpoint_activations = False
        self.residual_dtype: torch.dtype | None = None  # None: that of the weights
        self.embedding = make_embedding(config.vocab_size, config.width)
        learned = config.positions == "learned"
        self.position_embedding = make_embedding(config.context, config.width) if learned else None
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.layers))
        self.norm = make_norm(config)
        self.head = None if config.tied else nn.Linear(config.width, config.vocab_size, bias=False)
        for name, parameter in self.named_parameters():
            if not parameter.is_meta:
                self.initialize(name, parameter.detach())

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor | None = None,
        mask: Mask = None,
        cache: Cache | None = None,
    ) -> Tensor:
        """The hidden state after each token, [rows, tokens, width].

        `positions` is [rows or 1, tokens] and counts from 0 by default, so give it with a cache.
        `mask` replaces the causal mask: [rows, 1, queries, keys], True where a query may look.
        """
        config = self.config
        if positions is None:
            positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
        x = self.embedding(tokens)
        if self.position_embedding is not None:
            x = x + self.position_embedding(positions)
        if config.embedding_norm:
            x = rms_norm(x, config.norm_eps)
        x = F.dropout(x, config.dropout, self.training).to(self.residual_dtype or x.dtype)
        rotation = rope_rotation(config, positions) if config.positions == "rope" else None
        for block in self.blocks:
            if self.checkpoint_activations and self.training:
                x = checkpoint(block, x, rotation, mask, cache, use_reentrant=False)
            else:
                x = block(x, rotation, mask, cache)
        return self.norm(x.to(self.embedding.weight.dtype))

    @property
    def head_weight(self) -> Tensor:
        return self.embedding.weight if self.head is None else self.head.weight

    def logits(self, hidden: Tensor) -> Tensor:
        """Scores for the next token, in fp32. Training never holds all of them: see loss.py."""
        # Even under autocast, since bf16 would round a pretrained GPT-2's to steps of 0.5.
        with torch.autocast("cuda" if hidden.is_cuda else "cpu", enabled=False):
            logits = F.linear(hidden.to(self.head_weight.dtype), self.head_weight)
        return soft_cap(logits.float(), self.config.softcap)

    def initialize(self, name: str, values: Tensor) -> Tensor:
        """Fill `values` with what the parameter of that name starts as."""
        config = self.config
        feeds_residual = name.endswith(("attention.out.weight", "mlp.down.weight"))
        if name.endswith("bias"):
            return values.zero_()
        if values.ndim == 1:
            return values.fill_(1)
        if config.zero_init and (feeds_residual or name == "head.weight"):
            return values.zero_()
        if config.zero_init and name.startswith("blocks"):
            return values.normal_(std=values.shape[1] ** -0.5)
        return values.normal_(std=0.02 / math.sqrt(2 * config.layers) if feeds_residual else 0.02)


class Block(nn.Module):
    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__()
        self.attention_norm = make_norm(config)
        self.attention = Attention(config, layer)
        self.mlp_norm = make_norm(config)
        self.mlp = MLP(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, rotation: Rotation, mask: Mask, cache: Cache | None) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), rotation, mask, cache))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class Attention(nn.Module):
    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__()
        self.config, self.layer = config, layer
        q_width, kv_width = config.heads * config.head_dim, config.num_kv_heads * config.head_dim
        self.query = nn.Linear(config.width, q_width, config.bias)
        self.key = nn.Linear(config.width, kv_width, config.bias)
        self.value = nn.Linear(config.width, kv_width, config.bias)
        self.out = nn.Linear(q_width, config.width, config.bias)

    def forward(self, x: Tensor, rotation: Rotation, mask: Mask, cache: Cache | None) -> Tensor:
        config = self.config
        q, k, v = (
            project(x).unflatten(-1, (-1, config.head_dim))
            for project in (self.query, self.key, self.value)
        )
        if rotation is not None:
            q, k = rotate(q, *rotation), rotate(k, *rotation)
        if config.qk_norm:
            q, k = rms_norm(q, config.norm_eps), rms_norm(k, config.norm_eps)
        q, k, v = (part.type_as(v).transpose(1, 2) for part in (q, k, v))
        if cache is not None:
            k, v = cache.update(self.layer, k, v)
        y = attend(q, k, v, mask, config.dropout if self.training else 0.0)
        return self.out(y.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.activation = config.activation
        if config.activation == "swiglu":
            self.gate = nn.Linear(config.width, config.mlp_dim, config.bias)
        self.up = nn.Linear(config.width, config.mlp_dim, config.bias)
        self.down = nn.Linear(config.mlp_dim, config.width, config.bias)

    def forward(self, x: Tensor) -> Tensor:
        if self.activation == "swiglu":
            return self.down(F.silu(self.gate(x)) * self.up(x))
        if self.activation == "relu2":
            return self.down(F.relu(self.up(x)).square())
        return self.down(F.gelu(self.up(x), approximate="tanh"))


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        """In the weight's type: given two types, torch warns and leaves its fused kernel."""
        return super().forward(x if self.weight is None else x.to(self.weight.dtype))


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Mask, dropout: float) -> Tensor:
    grouped = q.shape[1] != k.shape[1]
    if isinstance(mask, BlockMask):
        return flex_attention(q, k, v, block_mask=mask, enable_gqa=grouped)
    queries, keys = q.shape[2], k.shape[2]
    if mask is None and queries < keys:  # after a cache, the queries are the last tokens
        mask = q.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    if grouped and q.is_cuda:  # of CUDA's kernels in linear memory, only flash takes groups
        k, v = (part.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for part in (k, v))
        grouped = False
    return F.scaled_dot_product_attention(
        q, k, v, mask, dropout, is_causal=mask is None, enable_gqa=grouped
    )


def soft_cap(logits: Tensor, cap: float | None) -> Tensor:
    return cap * torch.tanh(logits / cap) if cap else logits


def make_embedding(rows: int, width: int) -> nn.Embedding:
    """Left unfilled, since `GPT.initialize` follows. On the meta device a fill takes seconds."""
    return nn.Embedding.from_pretrained(torch.empty(rows, width), freeze=False)


def make_norm(config: GPTConfig) -> nn.Module:
    if config.norm == "rms":
        return RMSNorm(config.width, config.norm_eps, config.norm_weights)
    return nn.LayerNorm(config.width, config.norm_eps, config.norm_weights, config.bias)


def rms_norm(x: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=eps)


def rope_rotation(config: GPTConfig, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The cosine and sine of each position's angles, [rows, tokens, 1, head size / 2]."""
    exponents = torch.arange(0, config.head_dim, 2, device=positions.device) / config.head_dim
    frequencies = 1 / config.rope_base**exponents
    if config.rope_scaling:  # slow waves are stretched, fast ones kept, and the rest blended
        factor, low, high, original_context = config.rope_scaling
        turns = frequencies * original_context / (2 * math.pi)
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        frequencies = frequencies * (kept + (1 - kept) / factor)
    angles = positions[:, :, None, None] * frequencies
    return angles.cos(), angles.sin()


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each pair (i, i + head size / 2) by its angle, as transformers' Llama does."""
    first, second = x.chunk(2, dim=-1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1).type_as(x)
