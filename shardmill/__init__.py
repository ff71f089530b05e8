"""From raw text to a trained GPT. The names here, and `shardmill.stream`, are the public API."""

import importlib
from typing import TYPE_CHECKING, Any

from shardmill.errors import ShardmillError

if TYPE_CHECKING:
    from shardmill.loader.batch import Batch
    from shardmill.loader.loader import Loader
    from shardmill.shards import Dataset
    from shardmill.shards import open_dataset as open
    from shardmill.tokenizer import Tokenizer, load_tokenizer

__all__ = ["Batch", "Dataset", "Loader", "ShardmillError", "Tokenizer", "load_tokenizer", "open"]

# Imported on first use, so that only those who ask for the loader wait for torch.
_HOMES = {
    "Batch": ("loader.batch", "Batch"),
    "Dataset": ("shards", "Dataset"),
    "Loader": ("loader.loader", "Loader"),
    "Tokenizer": ("tokenizer", "Tokenizer"),
    "load_tokenizer": ("tokenizer", "load_tokenizer"),
    "open": ("shards", "open_dataset"),
}


def __getattr__(name: str) -> Any:
    if name == "stream":
        return importlib.import_module("shardmill.stream")
    if name not in _HOMES:
        raise AttributeError(f"module 'shardmill' has no attribute {name!r}")
    package, attribute = _HOMES[name]
    return getattr(importlib.import_module(f"shardmill.{package}"), attribute)


def __dir__() -> list[str]:
    return __all__
