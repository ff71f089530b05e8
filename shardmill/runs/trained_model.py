"""Loads the model that `generate`, `evaluate` and `export` use.

Those three learn of a model only through `TrainedModel`, and never read a checkpoint themselves.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import nn

from shardmill.errors import ShardmillError, named
from shardmill.evals.split import SeenData, SeenTokens
from shardmill.model.any_model import context_of, evaluating
from shardmill.model.device import Device
from shardmill.model.hf.base import Base
from shardmill.model.hf.export_state import ScoringRows
from shardmill.tokenizer import Tokenizer
from shardmill.training.checkpoint.init_weights import InitWeights, open_weights, tokenizer_name
from shardmill.training.checkpoint.lineage import lineage_of
from shardmill.training.checkpoint.state import Lineage


class TrainedModel:
    """A run, a checkpoint or a pretrained model, with what is known of its training.

    The weights are loaded on first use, so that other mistakes are reported without that wait.
    `module` is the user's own module, which already holds the run's weights.
    """

    def __init__(self, name: str, module: nn.Module | None = None) -> None:
        self.name = name
        self._own_module = module

    @cached_property
    def _weights(self) -> InitWeights:
        return open_weights(self.name, self._own_module)

    @cached_property
    def _lineage(self) -> Lineage:
        return lineage_of(self.name, self._weights)

    @property
    def module(self) -> nn.Module:
        return self._weights.model

    @property
    def tokenizer(self) -> Tokenizer | None:
        """The model's tokenizer. A run on shards that name no tokenizer may have none."""
        return self._weights.tokenizer

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise ShardmillError(f"{self.name} has no tokenizer: train it again with one")
        return self.tokenizer

    @property
    def tokenizer_name(self) -> str:
        """What a user gives to another command to name this model's tokenizer."""
        return tokenizer_name(self.name)

    @property
    def vocabulary(self) -> str | None:
        """The fingerprint of the model's vocabulary, if it is known."""
        return self._weights.vocabulary

    @property
    def is_chat(self) -> bool:
        """Whether shardmill trained it on conversations."""
        return self._weights.is_chat

    @property
    def base(self) -> Base | None:
        """The pretrained model that this one is, or was fine-tuned from."""
        return Base(**self._weights.base) if self._weights.base else None

    @property
    def scoring_rows(self) -> ScoringRows:
        """The rows of its first training, on which `evaluate` scores it."""
        lineage = self._lineage
        return ScoringRows(lineage.seq_len, lineage.packing, lineage.document_mask)

    @property
    def seen_data(self) -> SeenData:
        """The data that it, or any run that it started from, was trained on."""
        lineage = self._lineage
        seen = [SeenTokens.from_loader(fingerprint) for fingerprint in lineage.trained_on]
        return SeenData(seen, lineage.met_unsplit_data)

    def max_seq_len(self, requested: int | None = None) -> int:
        """Return how many tokens to let the model see: `requested`, or its longest training row."""
        if requested is None:
            return self._weights.max_seq_len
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
