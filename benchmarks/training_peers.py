"""The programs that our training step is timed beside. Each prints the seconds of every step.

python -m benchmarks.training_peers plain|transformers SHARD VOCABULARY ROWS TOKENS STEPS
"""

import sys
import time
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

Loss = Callable[[Tensor, Tensor], Tensor]


class PlainBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class PlainGPT(nn.Module):
    """Written as nanoGPT is: SDPA, a tied head, and all logits at once."""

    def __init__(self, vocab_size: int, context: int, layers: int, width: int, heads: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab_size, width), nn.Embedding(context, width)
        blocks = (PlainBlock(width, heads) for _ in range(layers))
        self.blocks = nn.Sequential(*blocks, nn.LayerNorm(width))
        for parameter in self.parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        hidden = self.blocks(self.tokens(x) + self.positions.weight)
        return F.cross_entropy(F.linear(hidden, self.tokens.weight).flatten(0, 1), y.flatten())


def plain(vocab_size: int, context: int) -> tuple[nn.Module, Loss]:
    model = PlainGPT(vocab_size, context, layers=4, width=128, heads=4)
    return model, model


def transformers(vocab_size: int, context: int) -> tuple[nn.Module, Loss]:
    """GPT-2 124M, with no dropout."""
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=vocab_size, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    model = GPT2LMHeadModel(config)

    def loss(x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(model(x, use_cache=False).logits.flatten(0, 1), y.flatten())

    return model, loss


def main(peer: str, shard: str, *numbers: str) -> None:
    vocab_size, rows, length, steps = map(int, numbers)
    tokens = np.memmap(shard, "<u2" if vocab_size <= 2**16 else "<u4", "r", offset=1024)
    model, loss = {"plain": plain, "transformers": transformers}[peer](vocab_size, length)
    optimizer = torch.optim.AdamW(model.parameters(), 6e-4, fused=True)
    for _ in range(steps):
        started = time.perf_counter()
        starts = np.random.randint(len(tokens) - length, size=(rows, 1))
        batch = torch.from_numpy(tokens[starts + np.arange(length + 1)].astype(np.int64))
        loss(batch[:, :-1], batch[:, 1:]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(time.perf_counter() - started)


if __name__ == "__main__":
    main(*sys.argv[1:])
