"""A fitted classifier, and the safetensors file that stores it.

The file has the tensors "weights" and "bias". Its metadata has one key, the format's name, whose
value is JSON with the version and a checksum. With more keys, safetensors would vary their order.
"""

import json
import os
from dataclasses import dataclass
from typing import Self

import numpy as np
import safetensors
import safetensors.numpy

from shardmill.errors import ShardmillError
from shardmill.ops.classifier import BUCKETS
from shardmill.ops.curate.table import batch_slices
from shardmill.ops.curate.workspace import Texts
from shardmill.storage.checksums import checksum

_FORMAT, _VERSION = "shardmill-classifier", 1


@dataclass(frozen=True, eq=False)
class Classifier:
    """A linear model that tells good texts from bad ones."""

    weights: np.ndarray  # (buckets,) of float32
    bias: np.ndarray  # (1,) of float32

    def probabilities(self, texts: Texts) -> np.ndarray:
        """Return the probability that each text is good. It is a float64, so that few are equal."""
        from shardmill.ops.classifier.features import features_of, multiply, scales_of

        logits = np.empty(len(texts.starts))
        for batch in batch_slices(np.cumsum(texts.stops - texts.starts)):
            features = features_of(Texts(texts.data, texts.starts[batch], texts.stops[batch]))
            logits[batch] = multiply(*features, self.weights) * scales_of(*features)
        return sigmoid(logits + self.bias)

    @property
    def checksum(self) -> str:
        return checksum(self.weights.tobytes() + self.bias.tobytes())

    def to_bytes(self) -> bytes:
        """Return the contents of its file."""
        about = json.dumps({"version": _VERSION, "xxh3": self.checksum})
        return safetensors.numpy.save(
            {"weights": self.weights, "bias": self.bias}, {_FORMAT: about}
        )

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a local file that `fit-classifier` wrote, and check it."""
        if not is_classifier(path):
            raise ShardmillError(f"{path} is not a file that `shardmill fit-classifier` wrote")
        damaged = ShardmillError(f"{path} is damaged. Copy it again, or fit it again")
        try:
            with safetensors.safe_open(path, "numpy") as file:
                about = json.loads(file.metadata()[_FORMAT])
                if about["version"] > _VERSION:
                    raise ShardmillError(
                        f"{path} is a classifier of format {about['version']}, which a newer "
                        "shardmill wrote. Upgrade shardmill, or fit it again"
                    )
                classifier = cls(file.get_tensor("weights"), file.get_tensor("bias"))
        except ShardmillError:
            raise
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError):
            raise damaged from None
        # The kernels check no index, so the shape must be right whatever the checksum says.
        is_whole = classifier.weights.shape == (BUCKETS,) and classifier.bias.shape == (1,)
        is_float = classifier.weights.dtype == classifier.bias.dtype == np.float32
        if not (is_whole and is_float and classifier.checksum == about.get("xxh3")):
            raise damaged
        return classifier


def is_classifier(path: str | os.PathLike[str]) -> bool:
    """Tell from its first bytes whether a local file is a classifier, even a damaged one."""
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return f'"{_FORMAT}":'.encode() in file.read(256)


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))
