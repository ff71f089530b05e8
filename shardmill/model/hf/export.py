"""Writes a model and its tokenizer as a folder that transformers loads."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from shardmill.console import say
from shardmill.errors import ShardmillError
from shardmill.model.any_model import context_of, is_transformers
from shardmill.model.device import DTYPES
from shardmill.model.generation import end_tokens
from shardmill.model.hf.base import PROCESSOR_FILES, Base
from shardmill.model.hf.convert import to_transformers
from shardmill.model.hf.export_state import ExportState, upgrade
from shardmill.model.hf.export_tokenizer import as_json, make_ids_match, tokenizer_files
from shardmill.model.hf.files import WEIGHTS_FILE, is_run
from shardmill.model.hf.transformers4 import config_for_both
from shardmill.model.weights import save_tensors
from shardmill.storage.atomic import atomic_folder
from shardmill.storage.checksums import file_checksum
from shardmill.storage.folder import folder_at
from shardmill.storage.links import refuse_links
from shardmill.tokenizer import Tokenizer
from shardmill.tokenizer.chat import ChatEncoder

_DRAFT = ".partial"  # the folder, inside the export, where its files are written first
# Not every export has these. One that an earlier export left must go, or transformers reads it.
_OPTIONAL_FILES = ("chat_template.jinja", *PROCESSOR_FILES)


@dataclass(frozen=True, kw_only=True)
class History:
    """Where a model came from, and how it was trained."""

    base: Base | None = None
    is_base: bool = False  # it is the pretrained model itself, with no training by shardmill
    is_chat: bool = False  # it was trained on conversations
    max_seq_len: int | None = None  # the longest row that it was trained on
    rows: dict[str, Any] | None = None  # the `ScoringRows` of `evaluate`, if not the defaults


def export_model(
    model: nn.Module,
    tokenizer: Tokenizer,
    folder: Path,
    dtype: str = "fp32",
    chat: bool = False,
    history: History = History(),
) -> str:
    """Write the export, and return the name of the class of transformers that loads it.

    With `chat`, generation stops at the end of the assistant's turn, and a tokenizer that has no
    chat template gets the default one.
    """
    base, context = history.base, context_of(model)
    max_seq_len = (history.max_seq_len or context) if context else None
    config, weights = to_transformers(model, base)
    weights = {
        name: values.detach().to("cpu", DTYPES[dtype] if values.is_floating_point() else None)
        for name, values in weights.items()
    }

    encoder = _chat_encoder(tokenizer, chat, history)
    generation = _generation_config(tokenizer, encoder, history)
    if base and base.chat_template(tokenizer) and (history.is_base or not history.is_chat):
        encoder = None  # shardmill trained it with no template, so the base's stays as it is
    files = {"generation_config.json": as_json(generation)}
    files |= tokenizer_files(tokenizer, base, max_seq_len, encoder)
    if base:
        files |= {name: as_json(settings) for name, settings in base.processor_files.items()}

    if base is None:
        config |= {key: generation[key] for key in ("bos_token_id", "eos_token_id")}
    if config["model_type"] == "gpt2":
        config.setdefault("n_ctx", context)  # llama.cpp's converter reads this key
    config = config_for_both(_with_dtype(config, str(DTYPES[dtype]).removeprefix("torch.")))

    _refuse_to_overwrite(folder, ["config.json", *files, WEIGHTS_FILE, *_OPTIONAL_FILES])
    refuse_links(folder_at(folder), [_DRAFT])
    with atomic_folder(folder, folder / _DRAFT, last=WEIGHTS_FILE) as draft:
        weights_path = draft / WEIGHTS_FILE
        save_tensors(weights, weights_path, f"cannot write in {folder} ({{}}): make room there")
        state = ExportState(
            is_chat=chat and history.is_chat,
            max_seq_len=None if max_seq_len == context else max_seq_len,
            rows=history.rows,
            checksum=file_checksum(weights_path),
        )
        files["config.json"] = as_json(state.write_to(config))
        for name, data in files.items():
            (draft / name).write_bytes(data)
        # A preset's export names the plain tokenizer class. It needs no check, and so no slow
        # import of transformers.
        needs_check = not history.is_base and (base or is_transformers(model))
        if needs_check and not make_ids_match(draft, tokenizer):
            say(
                f"AutoTokenizer splits text its own way for a {config['model_type']} model, and "
                "not as in training: load the tokenizer with "
                f'transformers.PreTrainedTokenizerFast.from_pretrained("{folder}")'
            )
    for name in set(_OPTIONAL_FILES) - files.keys():
        (folder / name).unlink(missing_ok=True)
    return config["architectures"][0]


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """Set `dtype`, and its older name `torch_dtype`, in a config and in those nested in it."""
    changes: dict[str, Any] = {"dtype": dtype}
    if "torch_dtype" in config:
        changes["torch_dtype"] = dtype
    for key, nested in config.items():
        if isinstance(nested, dict) and nested.keys() & {"dtype", "torch_dtype"}:
            changes[key] = _with_dtype(nested, dtype)
    return config | changes


def _chat_encoder(tokenizer: Tokenizer, chat: bool, history: History) -> ChatEncoder | None:
    """Return the chat encoder whose end of a turn should stop generation, if there is one."""
    if chat:
        return ChatEncoder(tokenizer)
    if not tokenizer.chat_template or (history.base and not history.is_chat):
        return None
    try:
        return ChatEncoder(tokenizer)
    except ShardmillError:  # shardmill cannot have trained with this template, so it is just copied
        return None


def _generation_config(
    tokenizer: Tokenizer, chat: ChatEncoder | None, history: History
) -> dict[str, Any]:
    """Return the base's generation settings, plus the stop ids that training taught the model."""
    base, delimiter = history.base, tokenizer.delimiter
    bos = delimiter
    if history.is_chat and chat and chat.bos is not None and tokenizer.bos_token:
        bos = chat.bos  # each conversation began with it, even in a run with another delimiter
    config = base.generation if base else {"bos_token_id": bos, "pad_token_id": delimiter}
    base_stops = base.stop_ids if base else []
    stops = list(base_stops or end_tokens(tokenizer))
    if not history.is_base:  # in training, the delimiter ends each document
        stops.append(delimiter)
    if chat and chat.end_of_turn_text in tokenizer.special_tokens:
        stops += chat.end_of_turn
    elif chat and (text := chat.end_of_turn_text):
        # If this were stored as stop_strings, `generate` would fail unless given a tokenizer.
        say(f"a reply ends in text that is not one token: generate with stop_strings={text!r}")
    stops = list(dict.fromkeys(stops))
    if stops == base_stops:
        return config
    # With this key, transformers 4.57 may ignore the file and take the settings from config.json.
    config = {key: value for key, value in config.items() if key != "_from_model_config"}
    return config | {"eos_token_id": stops if len(stops) > 1 else stops[0]}


def _refuse_to_overwrite(folder: Path, names: list[str]) -> None:
    """Refuse a folder that has any of these files, unless it holds an earlier export."""
    if folder.exists() and not folder.is_dir():
        raise ShardmillError(f"{folder} is a file: give a folder to export to")
    if is_run(folder):  # its path would then stand for two models
        raise ShardmillError(f"{folder} is a run: give another folder, such as {folder / 'export'}")
    taken = [name for name in names if (folder / name).exists()]
    if taken and not _is_export(folder):
        raise ShardmillError(
            f"{folder} has a {taken[0]} that is not from an export: give another folder"
        )


def _is_export(folder: Path) -> bool:
    try:
        config = json.loads((folder / "config.json").read_bytes())
        return isinstance(config, dict) and upgrade(config).matches_weights(folder)
    except (OSError, ValueError):
        return False
