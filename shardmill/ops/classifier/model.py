"""A fitted classifier, and the safetensors file that stores it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import safetensors
import safetensors.numpy

from shardmill.errors import ShardmillError
from shardmill.ops.curate.workspace import Texts
from shardmill.storage.checksums import checksum

_FORMAT = "shardmill-classifier"


@dataclass(frozen=True, eq=False)
class Classifier:
    """A linear model that tells good texts from bad ones."""

    table: np.ndarray  # (buckets, 2) of float32: each bucket's idf and weight, in one cache line
    bias: float

    def probabilities(self, texts: Texts) -> np.ndarray:
        """Return the probability that each text is good, as float64."""
        from shardmill.ops.classifier.features import features_of, products

        return 1 / (1 + np.exp(-products(*features_of(texts), self.table) - self.bias))

    def to_bytes(self) -> bytes:
        """Return the contents of its file."""
        tensors = {"table": self.table, "bias": np.array([self.bias])}
        return safetensors.numpy.save(tensors, {_FORMAT: checksum(self.table.tobytes())})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a local file that `fit-classifier` wrote."""
        if not is_classifier(path):
            raise ShardmillError(f"{path} is not a file that `shardmill fit-classifier` wrote")
        tensors = safetensors.numpy.load(Path(path).read_bytes())
        return cls(tensors["table"], float(tensors["bias"][0]))


def is_classifier(path: str | os.PathLike[str]) -> bool:
    """Tell from its first bytes whether a local file is a classifier, even a damaged one."""
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return _FORMAT.encode() in file.read(256)
