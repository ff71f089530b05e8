"""Loss and bits per byte of a model on held-out batches."""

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
            x, y, nats = batch.x.numpy(), batch.y.numpy(), losses.cpu().numpy().astype(np.float64)
            supervised = y != IGNORE_INDEX
            sums[:2] += nats[supervised].sum(), supervised.sum()
            if tokenizer is not None:
                is_text, size = text_targets(x, y, tokenizer, delimiter)
                sums[2:] += nats[is_text].sum(), size
    return Score(*sums.tolist())


def text_targets(
    x: np.ndarray, y: np.ndarray, tokenizer: Tokenizer, delimiter: int | None
) -> tuple[np.ndarray, int]:
    """Which targets stand for text, and for how many bytes in all."""
    is_text = (tokenizer.byte_lengths.take(y, mode="clip") > 0) & (y != delimiter)
    # A model's vocabulary may be padded beyond the tokenizer's.
    is_text &= (y != IGNORE_INDEX) & (y < tokenizer.vocab_size)
    is_first, y = x[is_text] == delimiter, y[is_text]
    lengths = tokenizer.first_byte_lengths[y], tokenizer.byte_lengths[y]
    return is_text, int(np.where(is_first, *lengths).sum())
