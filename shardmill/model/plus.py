"""The speedrun GPT, with three more paths from a token to the transformer blocks.

Each block gets the token's embedding again, and an embedding of its bigram from a hashed table.
Every other block also has a table of value embeddings, which it adds to attention's values.
transformers has no class for any of that, so this model cannot be exported.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardmill.model.config import PlusConfig
from shardmill.model.gpt import GPT, STD, Block, Cache, Embedding, Mask, Rotation

_PRIMES = 2_654_435_761, 1_000_003  # for hashing a bigram
_IDS = -1  # the KV cache stores the token ids as this layer, since a bigram needs the previous one


class PlusGPT(GPT):
    """The added tables' rows are divided by `STD`, so the embedding's learning rate suits them."""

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
        """Return the ids, their embeddings and their bigram embeddings."""
        seen = ids[:, None, :, None]  # in the shape that the cache expects of keys
        seen = seen if cache is None else cache.update(_IDS, seen, seen)[0]
        previous = F.pad(seen.flatten(1), (1, 0))[:, -ids.shape[1] - 1 : -1]  # (B, T)
        # A document's first token has no previous one, so it is paired with an unused id.
        previous = previous.where(position_ids > 0, self.config.vocab_size)
        rows = (previous * _PRIMES[0] + ids * _PRIMES[1]) % self.bigrams.num_embeddings
        return ids, x, (self.bigrams(rows) / STD).type_as(x)


class PlusBlock(Block):
    def __init__(self, config: PlusConfig, layer: int) -> None:
        super().__init__(config, layer)
        # How much of the residual stream, and how much of the embedding, the block starts from.
        self.shortcut = nn.Parameter(torch.tensor([1.0, 0.0]))
        self.bigram_gain = nn.Parameter(torch.tensor([0.1]))
        size = config.num_kv_heads * config.head_dim
        has_table = (config.layers - layer) % 2 == 1  # the last block, and every other before it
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
