"""What a model costs in parameters, arithmetic and memory, worked out without allocating it."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch

from shardmill.model.config import GPTConfig
from shardmill.model.device import Device, tokens_per_chunk
from shardmill.model.gpt import GPT


@dataclass(frozen=True)
class Costs:
    config: GPTConfig

    @cached_property
    def _one_layer(self) -> GPT:
        with torch.device("meta"):
            return GPT(replace(self.config, layers=1))

    @property
    def block_parameters(self) -> int:
        return self.config.layers * sum(p.numel() for p in self._one_layer.blocks.parameters())

    @property
    def parameters(self) -> int:
        named = self._one_layer.named_parameters()
        return self.block_parameters + sum(p.numel() for n, p in named if not n.startswith("block"))

    def flops_per_token(self, seq_len: int) -> int:
        """Forward and backward, counted as in the PaLM paper."""
        config = self.config
        attention = 12 * config.layers * config.heads * config.head_dim * seq_len
        return 6 * (self.block_parameters + config.vocab_size * config.width) + attention

    def state_bytes(self, optimizer: str) -> int:
        """Weights, gradients and two moments in fp32. Muon keeps only one moment."""
        return 16 * self.parameters - (4 * self.block_parameters if optimizer == "muon" else 0)

    def head_bytes(self, device: Device) -> int:
        """The loss's chunk of logits with its temporaries, and the head's extra gradient."""
        vocab_size, width = self.config.vocab_size, self.config.width
        return 12 * vocab_size * (tokens_per_chunk(device.place, vocab_size, width) + width)

    def activation_bytes_per_token(self, device: Device, checkpointing: bool) -> int:
        """An estimate for eager mode. Compiled blocks keep less."""
        config = self.config
        residual = 4 * config.width
        inner = 2 * config.width + 6 * config.heads * config.head_dim + 3 * config.mlp_dim
        layer = 4 * residual + inner * device.dtype.itemsize
        return (
            config.layers * residual + 2 * layer if checkpointing else (config.layers + 1) * layer
        )
