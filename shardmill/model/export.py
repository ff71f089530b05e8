"""Writing a model as a folder that transformers loads."""

import json
import shutil
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from shardmill.errors import ShardmillError
from shardmill.io.atomic import write_atomically
from shardmill.model.architectures import EXPORTED, Architecture, Weights
from shardmill.model.config import GPTConfig
from shardmill.model.generation import end_tokens
from shardmill.model.gpt import GPT
from shardmill.tokenizer import Tokenizer
from shardmill.tokenizer.chat import ChatEncoder
from shardmill.tokenizer.chat_template import ChatTemplate
from shardmill.training.checkpoint import is_run

FORMAT_VERSION = 1
_VERSION_KEY = "shardmill_export"
_WEIGHTS = "model.safetensors"
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_GREETING = [{"role": "user", "content": "Hi"}]


def export_model(
    model: GPT, tokenizer: Tokenizer, folder: Path, dtype: str = "fp32", chat: bool = False
) -> str:
    """Returns the name of the class that loads it.

    With `chat`, a tokenizer that has no chat template gets the default one.
    """
    architecture = _architecture_for(model.config)
    config = architecture.widen(model.config)
    weights = architecture.export_weights(_weights_for(config, model), config)
    kind = getattr(torch, _DTYPES[dtype])
    weights = {name: values.to(kind).contiguous() for name, values in weights.items()}

    encoder = ChatEncoder(tokenizer) if chat else _own_chat_encoder(tokenizer)
    ends = end_tokens(tokenizer)
    if encoder and encoder.end_of_turn_text in tokenizer.special_tokens:
        ends = list(dict.fromkeys(ends + encoder.end_of_turn))
    tokens = {"bos_token_id": tokenizer.delimiter, "eos_token_id": ends if ends[1:] else ends[0]}
    description = {
        _VERSION_KEY: FORMAT_VERSION,
        "architectures": [architecture.name],
        "model_type": architecture.model_type,
        "dtype": _DTYPES[dtype],
        **architecture.write_config(config),
        **tokens,
        "pad_token_id": None,  # NanoChat's default of 1 would freeze that token's embedding
    }
    files = {
        "config.json": _json(description),
        "generation_config.json": _json(tokens | {"pad_token_id": tokenizer.delimiter}),
        **_tokenizer_files(tokenizer, config.context, encoder),
    }
    _refuse_to_overwrite(folder, [*files, _WEIGHTS])
    _write(folder, files, weights)
    return architecture.name


def _architecture_for(config: GPTConfig) -> Architecture:
    nearest = min(EXPORTED, key=lambda each: len(each.obstacles(config)))
    if obstacles := nearest.obstacles(config):
        raise ShardmillError(
            f"this model fits none of the classes that can be exported. The nearest, "
            f"{nearest.name}, needs one trained with {' '.join(obstacles)}"
        )
    return nearest


def _weights_for(config: GPTConfig, model: GPT) -> Weights:
    """The model's weights. A bias or gain that only `config` has starts out doing nothing."""
    with torch.device("meta"):
        wanted = GPT(config).state_dict()
    own = model.state_dict()
    return {
        name: own[name] if name in own else model.initialize(name, torch.empty(values.shape))
        for name, values in wanted.items()
    }


def _own_chat_encoder(tokenizer: Tokenizer) -> ChatEncoder | None:
    try:
        return ChatEncoder(tokenizer) if tokenizer.chat_template else None
    except ShardmillError:  # nothing here was trained with that template, so it travels as it is
        return None


def _tokenizer_files(
    tokenizer: Tokenizer, context: int, chat: ChatEncoder | None
) -> dict[str, bytes]:
    files, delimiter = tokenizer.files(), tokenizer.decode([tokenizer.delimiter])
    config = json.loads(files["tokenizer_config.json"]) | {"model_max_length": context}
    if delimiter in tokenizer.special_tokens:
        # A fitted tokenizer names no roles, and most tools built on transformers need an EOS.
        config = {"bos_token": delimiter, "eos_token": delimiter} | config
    if chat:
        # In shards every conversation follows the delimiter, and not every template writes it.
        text = ChatTemplate(chat.template, config, chat.description).prompt(_GREETING)
        opening = "" if text.startswith(delimiter) else "{{ " + json.dumps(delimiter) + " }}"
        config["chat_template"] = opening + chat.template
    return files | {"tokenizer_config.json": _json(config)}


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


def _write(folder: Path, files: dict[str, bytes], weights: Weights) -> None:
    """The weights are put in place last, so that a folder which has them is whole."""
    scratch = folder / ".partial"
    scratch.mkdir(parents=True, exist_ok=True)
    try:
        save_file(weights, scratch / _WEIGHTS, {"format": "pt"})
        (folder / _WEIGHTS).unlink(missing_ok=True)
        for name, data in files.items():
            write_atomically(folder / name, data)
        shutil.copymode(folder / "config.json", scratch / _WEIGHTS)  # safetensors makes it private
        (scratch / _WEIGHTS).rename(folder / _WEIGHTS)
    except SafetensorError as error:
        raise ShardmillError(f"cannot write in {folder} ({error}): make room there") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _json(value: dict) -> bytes:
    return (json.dumps(value, indent=2, sort_keys=True) + "\n").encode()
