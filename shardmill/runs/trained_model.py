"""Loads the model that `generate`, `evaluate` and `export` use."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import nn

from shardmill.errors import ShardmillError, named
from shardmill.model.any_model import context_of, evaluating
from shardmill.model.device import Device
from shardmill.model.hf.base import Base
from shardmill.tokenizer import Tokenizer
from shardmill.training.checkpoint.init_weights import InitWeights, open_weights


@dataclass
class TrainedModel:
    """A run, a checkpoint or a pretrained model.

    The weights are loaded on first use, so that other mistakes are reported without that wait.
    """

    name: str
    own_module: nn.Module | None = None  # the user's, which already holds the run's weights

    @cached_property
    def weights(self) -> InitWeights:
        return open_weights(self.name, self.own_module)

    @property
    def module(self) -> nn.Module:
        return self.weights.model

    @property
    def base(self) -> Base | None:
        """The pretrained model that this one is, or was fine-tuned from."""
        return Base(**self.weights.base) if self.weights.base else None

    def require_tokenizer(self) -> Tokenizer:
        if self.weights.tokenizer is None:  # its shards named none
            raise ShardmillError(f"{self.name} has no tokenizer: train it again with one")
        return self.weights.tokenizer

    def max_seq_len(self, requested: int | None = None) -> int:
        """Return how many tokens to let the model see: `requested`, or its longest training row."""
        if requested is None:
            return self.weights.max_seq_len
        context = context_of(self.module)
        if context and requested > context:
            raise ShardmillError(
                f"{named('seq_len', requested)} is beyond {self.name}'s context of {context}"
            )
        return requested

    @contextmanager
    def running_on(self, device: Device, batch_setting: str) -> Iterator[None]:
        """Run the model on `device` in eval mode. If memory runs out, name the setting to lower."""
        try:
            with evaluating(self.module.to(device.torch_device)), device.autocast():
                yield
        except torch.OutOfMemoryError:
            raise ShardmillError(
                f"the {device.name} ran out of memory: lower {named(batch_setting)} or "
                f"{named('seq_len')}, or give {named('device', 'cpu')}"
            ) from None
