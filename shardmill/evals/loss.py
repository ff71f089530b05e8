"""Measures a model's loss and bits per byte on held-out batches."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from shardmill.loader.batch import IGNORE_INDEX
from shardmill.model.any_model import evaluating
from shardmill.model.device import Device
from shardmill.model.objective import ModelBatch, Objective
from shardmill.tokenizer import Tokenizer


class Score(NamedTuple):
    """The sums behind a loss. They are not means, so that those of several ranks can be added."""

    nats: float  # the summed loss of all targets
    tokens: float  # the number of targets
    text_nats: float  # the summed loss without special tokens, which stand for no bytes
    text_bytes: float  # the UTF-8 bytes that the targets stand for

    @property
    def loss(self) -> float:
        return self.nats / self.tokens if self.tokens else math.nan

    @property
    def bits_per_byte(self) -> float:
        return self.text_nats / self.text_bytes / math.log(2) if self.text_bytes else math.nan


@torch.no_grad()
def held_out_loss(
    objective: Objective,
    batches: Iterable[ModelBatch],
    device: Device,
    tokenizer: Tokenizer | None = None,
    delimiter: int | None = None,
) -> Score:
    """Score every target of `batches`. Bytes can be counted only with a tokenizer."""
    nats = tokens = text_nats = text_bytes = 0.0
    with evaluating(objective):
        for batch in batches:
            with device.autocast():
                _, token_losses = objective(**batch.map(device.put))
            x, y = batch.x.numpy(), batch.y.numpy()
            losses = token_losses.cpu().numpy().astype(np.float64)
            is_target = y != IGNORE_INDEX
            nats += float(losses[is_target].sum())
            tokens += int(is_target.sum())
            if tokenizer is not None:
                is_text, size = text_targets(x, y, tokenizer, delimiter)
                text_nats += float(losses[is_text].sum())
                text_bytes += size
    return Score(nats, tokens, text_nats, text_bytes)


def text_targets(
    x: np.ndarray, y: np.ndarray, tokenizer: Tokenizer, delimiter: int | None
) -> tuple[np.ndarray, int]:
    """Return a mask of the targets that stand for text, and their total size in bytes."""
    is_text = (tokenizer.byte_lengths.take(y, mode="clip") > 0) & (y != delimiter)
    # A model's vocabulary may be padded beyond the tokenizer's.
    is_text &= (y != IGNORE_INDEX) & (y < tokenizer.vocab_size)
    targets = y[is_text]
    # As a document's first token, one of SentencePiece's is shorter by its leading space.
    as_first, as_later = tokenizer.first_byte_lengths[targets], tokenizer.byte_lengths[targets]
    return is_text, int(np.where(x[is_text] == delimiter, as_first, as_later).sum())
