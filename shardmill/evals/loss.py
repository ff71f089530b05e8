"""Loss and bits per byte of a model on held-out batches."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch

from shardmill.loader.batch import IGNORE_INDEX
from shardmill.model.device import Device
from shardmill.model.objective import Objective, Rows

if TYPE_CHECKING:
    from shardmill.loader.batch import Batch


@dataclass(frozen=True)
class Score:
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
def validate(
    objective: Objective,
    batches: Iterable["Batch | Rows"],
    device: Device,
    byte_lengths: np.ndarray | None = None,
) -> Score:
    """Score every target of `batches`. `byte_lengths` is the tokenizer's."""
    was_training = objective.training
    objective.eval()
    sums = np.zeros(4)
    for batch in batches:
        with device.autocast():
            _, losses = objective(*map(device.put, objective.inputs(batch)))
        targets = batch.y.numpy()
        supervised = targets != IGNORE_INDEX
        nats = losses.cpu().double().numpy()[supervised]
        sums[:2] += nats.sum(), len(nats)
        if byte_lengths is not None:
            lengths = byte_lengths[targets[supervised]]
            sums[2:] += nats[lengths > 0].sum(), lengths.sum()
    objective.train(was_training)
    return Score(*sums.tolist())
