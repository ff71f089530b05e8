"""Writing a model as a folder that transformers loads."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from shardmill.console import say
from shardmill.errors import ShardmillError
from shardmill.model.device import DTYPES
from shardmill.model.generation import end_tokens
from shardmill.model.gpt import GPT
from shardmill.model.hf.architectures import ARCHITECTURES, Weights
from shardmill.model.hf.base import (
    CHAT_KEY,
    CHECKSUM_KEY,
    PROCESSOR_FILES,
    REACH_KEY,
    ROWS_KEY,
    VERSION_KEY,
    Base,
)
from shardmill.model.hf.export_tokenizer import as_json, make_ids_match, tokenizer_files
from shardmill.model.hf.load import is_run
from shardmill.model.hf.transformers4 import config_for_both
from shardmill.model.hf.transformers_class import as_stored, is_transformers
from shardmill.model.objective import context_of
from shardmill.model.plus import PlusGPT
from shardmill.model.weights import empty_gpt, is_stock, save_tensors
from shardmill.storage.atomic import atomic_folder
from shardmill.storage.checksums import file_checksum
from shardmill.storage.folder import folder_at
from shardmill.storage.links import refuse_links
from shardmill.tokenizer import Tokenizer
from shardmill.tokenizer.chat import ChatEncoder

FORMAT_VERSION = 2
_WEIGHTS, _DRAFT = "model.safetensors", ".partial"
# transformers would read these with the new weights, if an earlier export left them there.
_OPTIONAL_FILES = ("chat_template.jinja", *PROCESSOR_FILES)


@dataclass(frozen=True)
class History:
    """Where a model came from, and what it was trained on."""

    base: Base | None = None
    max_seq_len: int | None = None  # the longest row that it has met
    is_chat: bool = False  # it was trained on conversations
    is_base: bool = False  # it is the base itself, with no training here
    rows: dict[str, Any] | None = None  # those that it is scored on, if not a pretrained model's


def export_model(
    model: nn.Module,
    tokenizer: Tokenizer,
    folder: Path,
    dtype: str = "fp32",
    chat: bool = False,
    history: History = History(),
) -> str:
    """Return the name of the class that loads it.

    With `chat`, a reply ends at the end of its turn, and a tokenizer that has no chat template
    gets the default one.
    """
    base, kind, context = history.base, DTYPES[dtype], context_of(model)
    config, weights = _in_transformers_terms(model, base)
    weights = {
        name: values.detach().to("cpu", kind if values.is_floating_point() else None)
        for name, values in weights.items()
    }
    encoder = _chat_encoder(tokenizer, chat, history)
    generation = _generation_config(tokenizer, encoder, history)
    if base is None:
        config |= {key: generation[key] for key in ("bos_token_id", "eos_token_id")}
    reach = history.max_seq_len or context
    ours = {
        VERSION_KEY: FORMAT_VERSION,
        CHAT_KEY: chat and history.is_chat,
        REACH_KEY: context and reach != context and reach,
        ROWS_KEY: history.rows,
    }
    config = {key: value for key, value in config.items() if key not in ours}
    config |= {key: value for key, value in ours.items() if value}
    if config["model_type"] == "gpt2":
        config.setdefault("n_ctx", context)  # llama.cpp's converter reads this name
    if base and base.chat_template(tokenizer) and (history.is_base or not history.is_chat):
        encoder = None  # nothing here was trained with a template, so the base's stays as it is
    config = config_for_both(_with_dtype(config, str(kind).split(".")[1]))
    files = {
        "generation_config.json": as_json(generation),
        **tokenizer_files(tokenizer, base, context and reach, encoder),
        **{name: as_json(value) for name, value in (base.processor_files if base else {}).items()},
    }
    _refuse_to_overwrite(folder, ["config.json", *files, _WEIGHTS, *_OPTIONAL_FILES])
    refuse_links(folder_at(folder), [_DRAFT])
    with atomic_folder(folder, folder / _DRAFT, last=_WEIGHTS) as draft:
        save_tensors(weights, draft / _WEIGHTS, f"cannot write in {folder} ({{}}): make room there")
        files["config.json"] = as_json(config | {CHECKSUM_KEY: file_checksum(draft / _WEIGHTS)})
        for name, data in files.items():
            (draft / name).write_bytes(data)
        # Our GPT's own classes use the plain tokenizer, which spares importing transformers.
        may_differ = not history.is_base and (base or is_transformers(model))
        if may_differ and not make_ids_match(draft, tokenizer):
            say(
                f"AutoTokenizer splits text its own way for a {config['model_type']} model, and "
                "not as in training: load the tokenizer with "
                f'transformers.PreTrainedTokenizerFast.from_pretrained("{folder}")'
            )
    for name in set(_OPTIONAL_FILES) - files.keys():
        (folder / name).unlink(missing_ok=True)
    return config["architectures"][0]


def _in_transformers_terms(model: Any, base: Base | None) -> tuple[dict[str, Any], Weights]:
    """Return the contents of config.json and the weights, both in the base's words."""
    if not is_transformers(model):
        config, weights = _gpt_in_transformers_terms(model, base)
        head, prefix = model.head_weight, ARCHITECTURES[config["model_type"]].prefix
    else:
        config, weights = as_stored(model, base.shapes if base else {})
        head, prefix = model.get_output_embeddings().weight, f"{model.base_model_prefix}."
        if base and base.config:
            config = _updated(base.config, model) | {"architectures": config["architectures"]}
    return config, _named_as(base.shapes if base else {}, weights, prefix, head)


def _updated(config: dict[str, Any], model: Any) -> dict[str, Any]:
    """Return the base's config with what training or loading may have changed."""
    changes = {"vocab_size": model.config.get_text_config().vocab_size}
    is_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    # transformers 5 leaves a head with values of its own untied, but 4.57 obeys the config.
    if not is_tied and getattr(model.config, "tie_word_embeddings", False):
        changes["tie_word_embeddings"] = False
        config = config | {"tie_word_embeddings": False}
    if "text_config" in config:
        return config | {"text_config": config["text_config"] | changes}
    return config | changes


def _gpt_in_transformers_terms(model: Any, base: Base | None) -> tuple[dict[str, Any], Weights]:
    if type(model) is not GPT or not is_stock(model):
        name = f"this {type(model).__name__}"
        if type(model) is PlusGPT:
            name = "speedrun-plus, as it has for speedrun"
        raise ShardmillError(
            f"transformers has no class for {name}. Its state_dict is in the run's newest "
            "checkpoint, as model.safetensors"
        )
    architecture = min(ARCHITECTURES.values(), key=lambda each: len(each.obstacles(model.config)))
    if obstacles := architecture.obstacles(model.config):
        raise ShardmillError(
            f"this model fits none of the classes that can be exported. The nearest, "
            f"{architecture.name}, needs one trained with {' '.join(obstacles)}"
        )
    shape = replace(model.config, **architecture.widened)
    # A bias or gain that only the class has starts out doing nothing.
    weights = empty_gpt(shape).state_dict() | model.state_dict()
    if unknown := architecture.without_a_name(weights):
        raise ShardmillError(f"{architecture.name} has no place for this model's {unknown[0]}")
    if base:
        config = architecture.update_config(base.config, shape)
    else:  # NanoChat's default pad id of 1 would freeze that token's embedding
        config = architecture.write_config(shape) | {"pad_token_id": None}
    config |= {"architectures": [architecture.name], "model_type": architecture.model_type}
    return config, architecture.export_weights(weights, shape)


def _named_as(shapes: dict[str, Any], weights: Weights, prefix: str, head: Tensor) -> Weights:
    """Follow a base whose files have no prefix, as GPT-2's, or a tied head's copy, as Qwen3's."""
    weights = {
        name.removeprefix(prefix) if name.removeprefix(prefix) in shapes else name: values
        for name, values in weights.items()
    }
    if "lm_head.weight" in shapes and "lm_head.weight" not in weights:
        weights["lm_head.weight"] = head.clone()
    return weights


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """State the weights' type, also under its older name and in the config of each part."""
    parts = {
        key: _with_dtype(part, dtype)
        for key, part in config.items()
        if isinstance(part, dict) and part.keys() & {"dtype", "torch_dtype"}
    }
    older = {"torch_dtype": dtype} if "torch_dtype" in config else {}
    return config | parts | older | {"dtype": dtype}


def _chat_encoder(tokenizer: Tokenizer, chat: bool, history: History) -> ChatEncoder | None:
    """Return the encoder whose end of a turn becomes a stop, if the export is to have one."""
    if chat:
        return ChatEncoder(tokenizer)
    if not tokenizer.chat_template or (history.base and not history.is_chat):
        return None
    try:
        return ChatEncoder(tokenizer)
    except ShardmillError:  # nothing here was trained with that template, so it travels as it is
        return None


def _generation_config(
    tokenizer: Tokenizer, chat: ChatEncoder | None, history: History
) -> dict[str, Any]:
    """Return the base's settings, with the stop ids that the model has learned here."""
    base, delimiter = history.base, tokenizer.delimiter
    config = base.generation if base else {"bos_token_id": delimiter, "pad_token_id": delimiter}
    known = base.stop_ids if base else []
    stops = known or end_tokens(tokenizer)
    if not history.is_base:  # in training, the delimiter ends each document
        stops = [*stops, delimiter]
    if chat and chat.end_of_turn_text in tokenizer.special_tokens:
        stops = [*stops, *chat.end_of_turn]
    elif chat and (text := chat.end_of_turn_text):
        # Stored as stop_strings, it would make `generate` fail wherever it has no tokenizer.
        say(f"a reply ends with text that is no single token: generate with stop_strings={text!r}")
    if (stops := list(dict.fromkeys(stops))) == known:
        return config
    # With this mark, transformers 4.57 may make the settings anew from config.json.
    config = {key: value for key, value in config.items() if key != "_from_model_config"}
    return config | {"eos_token_id": stops if stops[1:] else stops[0]}


def _refuse_to_overwrite(folder: Path, names: list[str]) -> None:
    if folder.exists() and not folder.is_dir():
        raise ShardmillError(f"{folder} is a file: give a folder to export to")
    if is_run(folder):  # its name would then stand for two models
        raise ShardmillError(f"{folder} is a run: give another folder, such as {folder / 'export'}")
    taken = [name for name in names if (folder / name).exists()]
    if taken and not _is_export(folder):
        raise ShardmillError(f"{folder} has a {taken[0]} that is no export's: give another folder")


def _is_export(folder: Path) -> bool:
    """`save_pretrained` copies our keys in config.json to another model, so the weights decide.

    Version 1 has no checksum of them, and is known by its vocabulary.json.
    """
    try:
        config = json.loads((folder / "config.json").read_bytes())
        if config[VERSION_KEY] == 1:
            return (folder / "vocabulary.json").exists()
        return all(file_checksum(at) == config[CHECKSUM_KEY] for at in folder.glob("*.safetensors"))
    except (OSError, ValueError, LookupError, TypeError):
        return False
