"""Trained weights, in a run or in transformers' format: opening them, and telling them apart."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash
from torch import nn

from shardmill.model.objective import context_of
from shardmill.model.pretrained import is_run, load_pretrained
from shardmill.tokenizer import Tokenizer, load_tokenizer
from shardmill.training.checkpoint import open_checkpoint

_LONGEST_DEFAULT_ROW = 2048


@dataclass(frozen=True)
class InitWeights:
    """A trained model to start from or to use, and what it was trained on."""

    model: Any
    tokenizer: Tokenizer | None  # a run on bare shards may have none
    vocabulary: str | None
    max_seq_len: int  # the longest row that it has met, which may be below its context
    settings: dict[str, Any]


def open_weights(name: str, module: nn.Module | None = None) -> InitWeights:
    """`module` already holds the weights, for a run of a user's own."""
    if not is_run(name):
        model, own = load_pretrained(name)
        settings = {"seq_len": min(model.config.context, _LONGEST_DEFAULT_ROW)}
        return InitWeights(model, own, own.fingerprint, model.config.context, settings)
    checkpoint = open_checkpoint(name)
    module = checkpoint.load_model() if module is None else module
    folder, state = checkpoint.run / "tokenizer", checkpoint.state
    tokenizer = load_tokenizer(folder) if folder.is_dir() else None
    max_seq_len = min(checkpoint.max_seq_len, context_of(module) or checkpoint.max_seq_len)
    return InitWeights(module, tokenizer, state["vocabulary"], max_seq_len, state["settings"])


def tokenizer_name(name: str) -> str:
    """What to give as TOKENIZER for these weights. A checkpoint's is in its run."""
    return str(open_checkpoint(name).run) if Path(name, "state.json").exists() else name


def digest_of(name: str | None) -> str | None:
    """Of the weights in a folder, given by its absolute path. A Hub name has none."""
    if not name or not os.path.isabs(name):
        return None
    files = sorted(Path(name).glob("*.safetensors"))
    if is_run(name):
        files = [open_checkpoint(name).path / "model.safetensors"]
    hasher = xxhash.xxh3_64()
    for path in files:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: hasher)
    return hasher.hexdigest() if files else None
