"""Data, and ways to see which batches were read and trained on."""

import contextlib
import sys
from unittest import mock

import numpy as np
import torch

from shardmill import Loader
from shardmill.loader import reading
from tests.datasets import make_dataset
from tests.loader.helpers import take

VOCAB_SIZE = 257


def web(folder, documents=300):
    """Documents of 1 to 60 tokens, so that batches differ in their padding and their targets."""
    rng = np.random.default_rng(0)
    texts = [rng.integers(0, 256, rng.integers(1, 60)).tolist() for _ in range(documents + 23)]
    return make_dataset(folder, texts[:documents], texts[documents:])


def rows(batches):
    return [batch.x.tolist() for batch in batches]


def unbroken(path, count, **settings):
    """The first batches of a loader that nothing else has touched."""
    with Loader(path, **{"rank": 0, "world_size": 1} | settings) as loader:
        return rows(take(loader, count))


@contextlib.contextmanager
def trained_on():
    """The ids that reach any embedding in training."""
    seen = []

    def record(module, inputs):
        if isinstance(module, torch.nn.Embedding) and module.training:
            seen.append(inputs[0].tolist())

    with torch.nn.modules.module.register_module_forward_pre_hook(record):
        yield seen


@contextlib.contextmanager
def batches_read():
    """The x of every batch whose tokens this process reads, used or not."""
    seen, read = [], reading._read_batch

    def record(*arguments):
        batch = read(*arguments)
        seen.append(batch.x.tolist())
        return batch

    with mock.patch.object(reading, "_read_batch", record):
        yield seen


def forget_accelerate():
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()
