"""Models in transformers' format, from the Hub or a folder. Only JSON and safetensors are read."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardmill.errors import ShardmillError, check_servers
from shardmill.model.architectures import IMPORTED, Architecture, Weights
from shardmill.model.config import GPTConfig
from shardmill.model.gpt import GPT
from shardmill.model.transformers_class import load_class, read_config
from shardmill.model.weights import empty_gpt, load_state, load_tensors
from shardmill.storage.hub import model_file
from shardmill.tokenizer import Tokenizer, load_tokenizer
from shardmill.tokenizer.sources import parse_json

_GPT2_SIZES = ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")
_CHOICES = "Give a run, a transformers folder, or a Hub name such as gpt2"


def load_pretrained(name: str | Path) -> tuple[nn.Module, Tokenizer]:
    """A causal LM and its tokenizer: as our GPT where that fits, and else in its own class.

    The model is on the CPU, in fp32 and in eval mode. Our GPT has no dropout.
    """
    check_servers()
    files = _Files(name)
    if (description := files.read_json("config.json")) is None:
        raise ShardmillError(f"{name} has neither a config.json nor a checkpoint. {files.advice()}")
    with _loading(name):
        if description.get("quantization_config"):
            raise ShardmillError("it is quantized, so give the model that it was made from")
        if ours := _our_config(description):
            size = ours[1].vocab_size
        else:
            their_config = read_config(description)
            size = their_config.get_text_config().vocab_size
    tokenizer = load_tokenizer(files.tokenizer)
    if not has_rows_for(tokenizer, size):
        raise ShardmillError(
            f"{name} has {size:,} embeddings for its tokenizer's "
            f"{tokenizer.vocab_size:,} tokens: put the model's own tokenizer.json beside it"
        )
    weights = _read_weights(files)
    if ours:
        return _load_gpt(name, *ours, weights), tokenizer
    with _loading(name):
        return load_class(their_config, weights), tokenizer


def has_rows_for(tokenizer: Tokenizer, rows: int) -> bool:
    """Special tokens may lie beyond an embedding: Gemma 3's has no row for the image token."""
    spare = set(tokenizer.special_tokens.values()) - {tokenizer.delimiter}
    return all(token in spare for token in range(rows, tokenizer.vocab_size))


def _load_gpt(
    name: str | Path, architecture: Architecture, config: GPTConfig, theirs: Weights
) -> GPT:
    weights = architecture.import_weights(theirs, config)
    # As in transformers, a head with values of its own outranks tie_word_embeddings.
    head, embedding = weights.get("head.weight"), weights.get("embedding.weight")
    if head is not None and embedding is not None and not torch.equal(head, embedding):
        config = replace(config, tied=False)
    model = empty_gpt(config)
    state = {key: weights[key].float().contiguous() for key in model.state_dict() if key in weights}
    load_state(model, state, f"{name}'s weights do not fit its config.json", assign=True)
    return model.eval()


def is_run(path: str | Path) -> bool:
    """Whether `path` is a run or one of its checkpoints, rather than a transformers model."""
    return any(Path(path, name).exists() for name in ("settings.toml", "checkpoints", "state.json"))


class _Files:
    """A model's files, wherever they are."""

    def __init__(self, name: str | Path) -> None:
        self.name = str(name)
        folder = Path(name).expanduser()
        well_known = name in _GPT2_SIZES and not (folder / "config.json").exists()
        self._folder = folder if folder.exists() and not well_known else None
        self._repo = f"openai-community/{name}" if well_known else self.name
        self.tokenizer: str | Path = self._folder or ("gpt2" if well_known else self._repo)
        if self._folder is None and (isinstance(name, Path) or name.startswith((".", "/", "~"))):
            raise ShardmillError(f"{name}: no such folder. {_CHOICES}")
        if self._folder and not self._folder.is_dir():
            raise ShardmillError(f"{name} is a file. {_CHOICES}")

    def advice(self) -> str:
        """For a name that is no model. It may be a folder of runs, with names hard to guess."""
        runs = [path for path in self._folder.iterdir() if is_run(path)] if self._folder else []
        if not runs:
            return _CHOICES
        return f"Give one inside it: the newest is {max(runs, key=lambda p: p.stat().st_mtime)}"

    def find(self, file: str) -> Path | None:
        if self._folder is None:
            return model_file(self._repo, file, _CHOICES)
        return self._folder / file if (self._folder / file).is_file() else None

    def read_json(self, file: str) -> dict[str, Any] | None:
        path = self.find(file)
        return parse_json(path.read_bytes(), f"{self.name}/{file}") if path else None


def _our_config(description: dict[str, Any]) -> tuple[Architecture, GPTConfig] | None:
    """None if our GPT would give other logits."""
    if (architecture := IMPORTED.get(str(description.get("model_type")))) is None:
        return None
    try:
        return architecture, architecture.read_config(description)
    except KeyError as error:
        raise ShardmillError(f"its config.json has no {error}") from None
    except (TypeError, ValueError, ZeroDivisionError):
        return None


@contextmanager
def _loading(name: str | Path) -> Iterator[None]:
    try:
        yield
    except ShardmillError as error:
        raise ShardmillError(f"cannot load {name}: {error}") from None


def _read_weights(files: _Files) -> Weights:
    advice = "copy or download it again"
    if path := files.find("model.safetensors"):
        return load_tensors(path, advice)
    if (index := files.read_json("model.safetensors.index.json")) is None:
        raise ShardmillError(
            f"{files.name} has no model.safetensors, and pickled weights are never read: "
            "load it in transformers and call save_pretrained"
        )
    weights: Weights = {}
    for part in sorted(set(index.get("weight_map", {}).values())):
        if (path := files.find(part)) is None:
            raise ShardmillError(f"{files.name} lacks {part}: {advice}")
        weights |= load_tensors(path, advice)
    return weights
