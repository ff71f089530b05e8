"""Loads a model in transformers' format. Only JSON and safetensors are read, so no code is run."""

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
from shardmill.model.any_model import context_of
from shardmill.model.config import GPTConfig
from shardmill.model.gpt import GPT
from shardmill.model.hf.architectures import ARCHITECTURES, Architecture, Weights
from shardmill.model.hf.base import GENERATION_KEYS, PLAIN_TOKENIZER, PROCESSOR_FILES, Base
from shardmill.model.hf.files import ModelFiles
from shardmill.model.hf.transformers_class import (
    describe_class,
    load_class,
    read_config,
    without_code,
)
from shardmill.model.weights import empty_gpt, load_state
from shardmill.tokenizer import Tokenizer, load_tokenizer

# These keys of tokenizer_config.json only describe its own folder, or repeat tokenizer.json.
_DROPPED_TOKENIZER_KEYS = (
    "added_tokens_decoder", "name_or_path", "is_local", "local_files_only", "backend",
    "tokenizer_file", "vocab_file", "merges_file", "special_tokens_map_file",
)  # fmt: skip


def open_pretrained(name: str | Path) -> tuple[nn.Module, Tokenizer, Base]:
    """Load a causal LM: as our GPT if that gives the same logits, and otherwise in its own class.

    The model is on the CPU, in fp32 and in eval mode. Our GPT is built without dropout.
    """
    check_servers()
    files = ModelFiles(name)
    config = without_code(files.read_config())
    config.pop("transformers_weights", None)  # it names a file that an export will not have
    with _naming_errors(name):
        if config.get("quantization_config"):
            raise ShardmillError("it is quantized, so give the model that it was made from")
        if not isinstance(config.get("text_config") or {}, dict):
            raise ShardmillError("the text_config in its config.json is not a JSON object")
        architecture = ARCHITECTURES.get(str(config.get("model_type")))
        gpt_config = architecture.read_config(config) if architecture else None
        if gpt_config:
            vocab_size = gpt_config.vocab_size
        else:
            class_config = read_config(config)
            vocab_size = class_config.get_text_config().vocab_size

    tokenizer = load_tokenizer(files.tokenizer)
    if not has_rows_for(tokenizer, vocab_size):
        raise ShardmillError(
            f"{name} has {vocab_size:,} embeddings for its tokenizer's "
            f"{tokenizer.vocab_size:,} tokens: put the model's own tokenizer.json beside it"
        )

    weights = files.read_weights()
    shapes = {key: list(values.shape) for key, values in weights.items()}
    if architecture and gpt_config:
        model: Any = _load_gpt(name, architecture, gpt_config, weights)
    else:
        with _naming_errors(name):
            model = load_class(class_config, weights)

    base = _read_base(files, config, tokenizer)
    exported = base.export_state
    if not gpt_config and type(model.config) is not type(class_config):
        # Only the text part of a multimodal model was loaded, so the base describes only that.
        base = replace(base, config=describe_class(model), processor_files={})
    elif exported.has_base_names:
        base = replace(base, shapes=shapes)
    max_seq_len = context_of(model)
    if max_seq_len and exported.max_seq_len:
        max_seq_len = min(max_seq_len, exported.max_seq_len)
    return model, tokenizer, replace(base, max_seq_len=max_seq_len)


def has_rows_for(tokenizer: Tokenizer, rows: int) -> bool:
    """Whether an embedding with so many rows is large enough for the tokenizer.

    Special tokens other than the delimiter need no row: Gemma 3 has none for its image token.
    """
    optional = set(tokenizer.special_tokens.values()) - {tokenizer.delimiter}
    return all(token in optional for token in range(rows, tokenizer.vocab_size))


def _load_gpt(
    name: str | Path, architecture: Architecture, config: GPTConfig, stored: Weights
) -> GPT:
    weights = architecture.import_weights(stored, config)
    # As in transformers, a head that differs from the embedding overrides tie_word_embeddings.
    head, embedding = weights.get("head.weight"), weights.get("embedding.weight")
    if head is not None and embedding is not None and not torch.equal(head, embedding):
        config = replace(config, tied=False)
    model = empty_gpt(config)
    state = {key: weights[key].float().contiguous() for key in model.state_dict() if key in weights}
    load_state(model, state, f"{name}'s weights do not fit its config.json", assign=True)
    return model.eval()


def _read_base(files: ModelFiles, config: dict[str, Any], tokenizer: Tokenizer) -> Base:
    """Read the settings for generation, the tokenizer and images from the model's other files."""
    generation = files.read_json("generation_config.json", optional=True)
    if generation is None:  # older models keep its keys in config.json
        stated = (config.get("text_config") or {}) | config
        generation = {key: stated[key] for key in GENERATION_KEYS if stated.get(key) is not None}
    tokenizer_config = _read_tokenizer_config(files)
    saved = tokenizer.files()
    # The tokenizer has the chat template even if that was in a file of its own.
    if template := json.loads(saved["tokenizer_config.json"]).get("chat_template"):
        tokenizer_config["chat_template"] = template
    post_processor = json.loads(saved["tokenizer.json"]).get("post_processor")
    settings_text = repr([tokenizer_config, post_processor])
    added_tokens = tokenizer.traits.added_tokens | tokenizer.special_tokens
    processor_files = {}
    if "text_config" in config:  # a multimodal model
        for file in PROCESSOR_FILES:
            if settings := files.read_json(file, optional=True):
                processor_files[file] = without_code(settings)
    base = Base(
        config,
        generation,
        tokenizer_config=without_code(tokenizer_config),
        post_processor=post_processor,
        special_tokens={name: id_ for name, id_ in added_tokens.items() if name in settings_text},
        processor_files=processor_files,
    )
    if not all(isinstance(token, int) for token in base.stop_ids):
        raise ShardmillError(
            f"the eos_token_id of {files.name} is {generation['eos_token_id']!r}: "
            "make it an id, or a list of ids"
        )
    return base


def _read_tokenizer_config(files: ModelFiles) -> dict[str, Any]:
    """Return tokenizer_config.json, with the special tokens that older models keep apart."""
    settings = files.read_json("tokenizer_config.json", optional=True) or {}
    if "added_tokens_decoder" not in settings:  # only then does transformers read this file
        roles = files.read_json("special_tokens_map.json", optional=True) or {}
        settings |= {role: _token_names(token) for role, token in roles.items()}
    settings = {key: value for key, value in settings.items() if key not in _DROPPED_TOKENIZER_KEYS}
    if "auto_map" in settings:  # the tokenizer's class is remote code
        settings["tokenizer_class"] = PLAIN_TOKENIZER
    return settings


def _token_names(token: Any) -> Any:
    """Reduce a token's entry, or a list of them, to names. tokenizer.json has the other fields."""
    if isinstance(token, list):
        return [_token_names(each) for each in token]
    return token.get("content", token) if isinstance(token, dict) else token


@contextmanager
def _naming_errors(name: str | Path) -> Iterator[None]:
    """Put the model's name before any error's message."""
    try:
        yield
    except ShardmillError as error:
        raise ShardmillError(f"cannot load {name}: {error}") from None
