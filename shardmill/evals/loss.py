"""Loss and bits per byte of a model on held-out batches."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch

from shardmill.loader.batch import IGNORE_INDEX
from shardmill.model.device import Device
from shardmill.model.objective import ModelBatch, Objective, evaluating
from shardmill.tokenizer import Tokenizer


class Score(NamedTuple):
    """Sums, so that the scores of several ranks add up."""

    nats: float
    tokens: float
    text_nats: float  # without special tokens, which stand for no bytes
    text_bytes: float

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
    """Score every target of `batches`. Bytes are counted if there is a tokenizer."""
    sums = np.zeros(4)
    with evaluating(objective):
        for batch in batches:
            with device.autocast():
                _, losses = objective(**batch.map(device.put))
            supervised = batch.y.numpy() != IGNORE_INDEX
            x, y = batch.x.numpy()[supervised], batch.y.numpy()[supervised]
            nats = losses.cpu().numpy()[supervised].astype(np.float64)
            sums[:2] += nats.sum(), len(nats)
            if tokenizer is not None:
                # A model's vocabulary may be padded beyond the tokenizer's.
                is_text = (tokenizer.byte_lengths.take(y, mode="clip") > 0) & (y != delimiter)
                is_text &= y < tokenizer.vocab_size
                is_first, y = x[is_text] == delimiter, y[is_text]
                lengths = tokenizer.first_byte_lengths[y], tokenizer.byte_lengths[y]
                sums[2:] += nats[is_text].sum(), np.where(is_first, *lengths).sum()
    return Score(*sums.tolist())
