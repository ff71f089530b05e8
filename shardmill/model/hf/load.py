"""Models in transformers' format, from the Hub or a folder. Only JSON and safetensors are read."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardmill.calls import check_servers
from shardmill.errors import ShardmillError
from shardmill.model.config import GPTConfig
from shardmill.model.gpt import GPT
from shardmill.model.hf.architectures import ARCHITECTURES, Architecture, Weights
from shardmill.model.hf.base import (
    GENERATION_KEYS,
    PLAIN_TOKENIZER,
    PROCESSOR_FILES,
    REACH_KEY,
    VERSION_KEY,
    Base,
)
from shardmill.model.hf.transformers_class import (
    describe_class,
    load_class,
    read_config,
    without_code,
)
from shardmill.model.objective import context_of
from shardmill.model.weights import empty_gpt, load_state, load_tensors
from shardmill.storage.stores.hub import model_file
from shardmill.tokenizer import Tokenizer, load_tokenizer
from shardmill.tokenizer.loading.lookup import parse_json

_GPT2_SIZES = ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl")
# A tokenizer_config.json has these, and they are about its own folder or repeat tokenizer.json.
_NOT_SETTINGS = (
    *("added_tokens_decoder", "name_or_path", "is_local", "local_files_only", "backend"),
    *("tokenizer_file", "vocab_file", "merges_file", "special_tokens_map_file"),
)
_CHOICES = "Give a run, a transformers folder, or a Hub name such as gpt2"


def load_pretrained(name: str | Path) -> tuple[nn.Module, Tokenizer]:
    """Return a causal LM and its tokenizer: as our GPT where that fits, and else in its own class.

    The model is on the CPU, in fp32 and in eval mode. Our GPT has no dropout.
    """
    return open_pretrained(name)[:2]


def open_pretrained(name: str | Path) -> tuple[nn.Module, Tokenizer, Base]:
    """Return the same, and what an export must keep of the model."""
    check_servers()
    files = _Files(name)
    if (description := files.read_json("config.json")) is None:
        raise ShardmillError(f"{name} has neither a config.json nor a checkpoint. {files.advice()}")
    description = without_code(description)
    description.pop("transformers_weights", None)  # it names a file that an export will not have
    with _loading(name):
        if description.get("quantization_config"):
            raise ShardmillError("it is quantized, so give the model that it was made from")
        if not isinstance(description.get("text_config") or {}, dict):
            raise ShardmillError("the text_config in its config.json is no object")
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
    shapes = {key: list(values.shape) for key, values in weights.items()}
    model: Any
    if ours:
        model = _load_gpt(name, *ours, weights)
    else:
        with _loading(name):
            model = load_class(their_config, weights)
    base = _read_base(files, description, tokenizer)
    if not ours and type(model.config) is not type(their_config):  # only the text part is loaded
        base, shapes = replace(base, config=describe_class(model), processor_files={}), {}
    if description.get(VERSION_KEY) == 1:  # its experts are fused, whatever its own base had
        shapes = {}
    context, reach = context_of(model), description.get(REACH_KEY)
    max_seq_len = (
        min(context, reach) if context and isinstance(reach, int) and reach > 0 else context
    )
    return model, tokenizer, replace(base, shapes=shapes, max_seq_len=max_seq_len)


def _read_base(files: "_Files", config: dict[str, Any], tokenizer: Tokenizer) -> Base:
    """Read the settings that lie beside the weights."""
    generation = files.read_json("generation_config.json", optional=True)
    if generation is None:
        stated = (config.get("text_config") or {}) | config
        generation = {key: stated[key] for key in GENERATION_KEYS if stated.get(key) is not None}
    settings = files.read_json("tokenizer_config.json", optional=True) or {}
    if "added_tokens_decoder" not in settings:  # only then does transformers read this file
        named = files.read_json("special_tokens_map.json", optional=True) or {}
        settings |= {role: _token_names(token) for role, token in named.items()}
    settings = {key: value for key, value in settings.items() if key not in _NOT_SETTINGS}
    if "auto_map" in settings:  # its class is remote code
        settings["tokenizer_class"] = PLAIN_TOKENIZER
    saved = tokenizer.files()
    if template := json.loads(saved["tokenizer_config.json"]).get("chat_template"):
        settings["chat_template"] = template  # it may have come from a file of its own
    post_processor = json.loads(saved["tokenizer.json"]).get("post_processor")
    mentioned = repr([settings, post_processor])
    named = tokenizer.traits.added_tokens | tokenizer.special_tokens
    wanted = PROCESSOR_FILES if "text_config" in config else ()
    processors = {file: files.read_json(file, optional=True) for file in wanted}
    base = Base(
        config,
        generation,
        tokenizer_config=without_code(settings),
        post_processor=post_processor,
        special_tokens={name: token for name, token in named.items() if name in mentioned},
        processor_files={file: without_code(each) for file, each in processors.items() if each},
    )
    if not all(isinstance(token, int) for token in base.stop_ids):
        raise ShardmillError(
            f"the eos_token_id of {files.name} is {generation['eos_token_id']!r}: "
            "make it an id, or a list of ids"
        )
    return base


def _token_names(token: Any) -> Any:
    """Return a token or a list of them by name. tokenizer.json has their flags."""
    if isinstance(token, list):
        return list(map(_token_names, token))
    return token.get("content", token) if isinstance(token, dict) else token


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

    def find(self, file: str, optional: bool = False) -> Path | None:
        if self._folder is None:
            return model_file(self._repo, file, _CHOICES, optional)
        return self._folder / file if (self._folder / file).is_file() else None

    def read_json(self, file: str, optional: bool = False) -> dict[str, Any] | None:
        path = self.find(file, optional)
        return parse_json(path.read_bytes(), f"{self.name}/{file}") if path else None


def _our_config(description: dict[str, Any]) -> tuple[Architecture, GPTConfig] | None:
    """None if our GPT would give other logits."""
    if (architecture := ARCHITECTURES.get(str(description.get("model_type")))) is None:
        return None
    try:
        config = architecture.read_config(description)
    except KeyError as error:
        raise ShardmillError(f"its config.json has no {error}") from None
    return (architecture, config) if config else None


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
