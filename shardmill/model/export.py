"""Writing a model as a folder that transformers loads."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from shardmill.console import say
from shardmill.errors import ShardmillError
from shardmill.model.architectures import EXPORTED, Weights
from shardmill.model.device import DTYPES
from shardmill.model.generation import end_tokens
from shardmill.model.gpt import GPT
from shardmill.model.objective import context_of
from shardmill.model.plus import PlusGPT
from shardmill.model.pretrained import is_run
from shardmill.model.transformers_class import as_stored, is_transformers
from shardmill.model.weights import empty_gpt, is_stock, save_tensors
from shardmill.storage.atomic import atomic_folder
from shardmill.storage.folder import folder_at
from shardmill.storage.links import refuse_links
from shardmill.tokenizer import Tokenizer
from shardmill.tokenizer.chat import ChatEncoder

FORMAT_VERSION = 1
_VERSION_KEY = "shardmill_export"
_WEIGHTS, _DRAFT = "model.safetensors", ".partial"


def export_model(
    model: nn.Module, tokenizer: Tokenizer, folder: Path, dtype: str = "fp32", chat: bool = False
) -> str:
    """Returns the name of the class that loads it.

    With `chat`, a tokenizer that has no chat template gets the default one.
    """
    description, weights = _in_transformers_terms(model)
    kind = DTYPES[dtype]
    weights = {
        name: values.detach().to("cpu", kind if values.is_floating_point() else None)
        for name, values in weights.items()
    }
    encoder = ChatEncoder(tokenizer) if chat else _own_chat_encoder(tokenizer)
    ends = end_tokens(tokenizer)
    if encoder and encoder.end_of_turn_text in tokenizer.special_tokens:
        ends = list(dict.fromkeys(ends + encoder.end_of_turn))
    elif encoder and (text := encoder.end_of_turn_text):
        # Stored as stop_strings, it would make `generate` fail wherever it has no tokenizer.
        say(f"a reply ends with text that is no single token: generate with stop_strings={text!r}")
    tokens = {"bos_token_id": tokenizer.delimiter, "eos_token_id": ends if ends[1:] else ends[0]}
    description |= tokens | {_VERSION_KEY: FORMAT_VERSION, "dtype": str(kind).split(".")[1]}
    files = {
        "config.json": _json(description),
        "generation_config.json": _json(tokens | {"pad_token_id": tokenizer.delimiter}),
        **_tokenizer_files(tokenizer, context_of(model), encoder),
    }
    _refuse_to_overwrite(folder, [*files, _WEIGHTS])
    refuse_links(folder_at(folder), [_DRAFT])
    with atomic_folder(folder, folder / _DRAFT, last=_WEIGHTS) as draft:
        save_tensors(weights, draft / _WEIGHTS, f"cannot write in {folder} ({{}}): make room there")
        for name, data in files.items():
            (draft / name).write_bytes(data)
    return description["architectures"][0]


def _in_transformers_terms(model: Any) -> tuple[dict[str, Any], Weights]:
    """The contents of config.json, and the weights."""
    if is_transformers(model):
        return as_stored(model)
    if type(model) is not GPT or not is_stock(model):
        name = f"this {type(model).__name__}"
        if type(model) is PlusGPT:
            name = "speedrun-plus, as it has for speedrun"
        raise ShardmillError(
            f"transformers has no class for {name}. Its state_dict is in the run's newest "
            "checkpoint, as model.safetensors"
        )
    architecture = min(EXPORTED, key=lambda each: len(each.obstacles(model.config)))
    if obstacles := architecture.obstacles(model.config):
        raise ShardmillError(
            f"this model fits none of the classes that can be exported. The nearest, "
            f"{architecture.name}, needs one trained with {' '.join(obstacles)}"
        )
    config = replace(model.config, **architecture.widened)
    # A bias or gain that only the class has starts out doing nothing.
    weights = empty_gpt(config).state_dict() | model.state_dict()
    if unknown := architecture.without_a_name(weights):
        raise ShardmillError(f"{architecture.name} has no place for this model's {unknown[0]}")
    description = {
        "architectures": [architecture.name],
        "model_type": architecture.model_type,
        **architecture.write_config(config),
        "pad_token_id": None,  # NanoChat's default of 1 would freeze that token's embedding
    }
    return description, architecture.export_weights(weights, config)


def _own_chat_encoder(tokenizer: Tokenizer) -> ChatEncoder | None:
    try:
        return ChatEncoder(tokenizer) if tokenizer.chat_template else None
    except ShardmillError:  # nothing here was trained with that template, so it travels as it is
        return None


def _tokenizer_files(
    tokenizer: Tokenizer, context: int | None, chat: ChatEncoder | None
) -> dict[str, bytes]:
    files, delimiter = tokenizer.files(), tokenizer.decode([tokenizer.delimiter])
    config = json.loads(files["tokenizer_config.json"])
    config |= {"model_max_length": context} if context else {}
    if delimiter in tokenizer.special_tokens:
        # A fitted tokenizer names no roles, and most tools built on transformers need an EOS.
        config = {"bos_token": delimiter, "eos_token": delimiter} | config
    if chat and tokenizer.tool_use_template:
        for named in config["chat_template"]:
            named["template"] = _opening(chat, tokenizer) + named["template"]
    elif chat:
        config["chat_template"] = _opening(chat, tokenizer) + chat.template
    return files | {"tokenizer_config.json": _json(config)}


def _opening(chat: ChatEncoder, tokenizer: Tokenizer) -> str:
    """Jinja for the delimiter, which in shards goes before a conversation that has no BOS."""
    delimiter = tokenizer.decode([tokenizer.delimiter])
    if chat.bos is not None or chat.opening.startswith(delimiter):
        return ""
    # In the shards an undeclared BOS came to nothing, but the export declares one.
    is_unset = not tokenizer.bos_token and "bos_token" in chat.template
    return "{% set bos_token = '' %}" * is_unset + "{{ " + json.dumps(delimiter) + " }}"


def _refuse_to_overwrite(folder: Path, names: list[str]) -> None:
    if folder.exists() and not folder.is_dir():
        raise ShardmillError(f"{folder} is a file: give a folder to export to")
    if is_run(folder):  # its name would then stand for two models
        raise ShardmillError(f"{folder} is a run: give another folder, such as {folder / 'export'}")
    config = folder / "config.json"
    if config.is_file() and f'"{_VERSION_KEY}"'.encode() in config.read_bytes():
        return
    if taken := [name for name in names if (folder / name).exists()]:
        raise ShardmillError(f"{folder} has a {taken[0]} that is no export's: give another folder")


def _json(value: dict) -> bytes:
    return (json.dumps(value, indent=2, sort_keys=True) + "\n").encode()
