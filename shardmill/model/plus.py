"""The speedrun GPT with three more ways for a token to reach its blocks.

Each block gets the embedding again, and a row of a hashed table of bigrams. Every other block also
adds a table of its own to attention's values. transformers has no class for any of that.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardmill.model.config import PlusConfig
from shardmill.model.gpt import GPT, STD, Block, Cache, Embedding, Mask, Rotation

_PRIMES = 2_654_435_761, 1_000_003
_IDS = -1  # the cache's layer for the tokens themselves


class PlusGPT(GPT):
    """Its tables are read divided by `STD`, so that the embedding's rate suits them too."""

    config: PlusConfig

    def __init__(self, config: PlusConfig) -> None:
        super().__init__(config)
        self.bigrams = Embedding(config.bigram_rows * config.vocab_size, config.width)
        nn.init.zeros_(self.bigrams.weight)

    def make_block(self, layer: int) -> Block:
        return PlusBlock(self.config, layer)

    def block_inputs(
        self, x: Tensor, ids: Tensor, position_ids: Tensor, cache: Cache | None
    ) -> tuple[Tensor, ...]:
        seen = ids[:, None, :, None]
        seen = seen if cache is None else cache.update(_IDS, seen, seen)[0]
        previous = F.pad(seen.flatten(1), (1, 0))[:, -ids.shape[1] - 1 : -1]  # (B, T)
        previous = previous.where(position_ids > 0, self.config.vocab_size)  # a document's start
        rows = (previous * _PRIMES[0] + ids * _PRIMES[1]) % self.bigrams.num_embeddings
        return ids, x, (self.bigrams(rows) / STD).type_as(x)


class PlusBlock(Block):
    def __init__(self, config: PlusConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.shortcut = nn.Parameter(torch.tensor([1.0, 0.0]))  # of the stream, and the embedding
        self.bigram_gain = nn.Parameter(torch.tensor([0.1]))
        size, has_table = config.num_kv_heads * config.head_dim, (config.layers - layer) % 2
        self.values = Embedding(config.vocab_size, size) if has_table else None

    def forward(
        self, x: Tensor, rotation: Rotation, mask: Mask, cache: Cache | None, *inputs: Tensor
    ) -> Tensor:
        ids, embedded, bigrams = inputs
        kept, added = self.shortcut
        x = (kept * x + added * embedded + self.bigram_gain * bigrams).type_as(x)
        values = None if self.values is None else self.values(ids) / STD  # (B, T, H D)
        x = x + self.dropout(self.attention(self.attention_norm(x), rotation, mask, cache, values))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))
