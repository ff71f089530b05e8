"""The tokenizer's files in an export: the vocabulary that was trained, set up as the base's was."""

import copy
import json
from pathlib import Path
from typing import Any

from shardmill.model.hf.base import PLAIN_TOKENIZER, Base, bos_template
from shardmill.model.hf.transformers4 import tokenizer_config_for_both
from shardmill.model.hf.transformers_class import try_auto_tokenizer
from shardmill.tokenizer import Tokenizer
from shardmill.tokenizer.chat import ChatEncoder
from shardmill.tokenizer.compare import probe_texts
from shardmill.tokenizer.definition import dump_spec

_CONFIG = "tokenizer_config.json"


def tokenizer_files(
    tokenizer: Tokenizer, base: Base | None, max_seq_len: int | None, chat: ChatEncoder | None
) -> dict[str, bytes]:
    """Return the files by name. With `chat`, they hold its template and not the base's."""
    files = tokenizer.files()
    own, stored = json.loads(files[_CONFIG]), json.loads(files["tokenizer.json"])
    if (delimiter := tokenizer.decode([tokenizer.delimiter])) in tokenizer.special_tokens:
        # A fitted tokenizer names no roles, and most tools built on transformers need an EOS.
        own = {"bos_token": delimiter, "eos_token": delimiter} | own
    if chat and tokenizer.tool_use_template:
        for named in own["chat_template"]:
            named["template"] = _opening(chat, tokenizer) + named["template"]
    elif chat:
        own["chat_template"] = trained_template(chat, tokenizer)
    config, spec = own, dict(stored)
    if base and base.tokenizer_config:
        config = _base_config(base, tokenizer)
    if base and base.config:
        spec["post_processor"] = _post_processor(base, tokenizer)
    if chat:  # the template was trained with these tokens
        trained = ["chat_template", "eos_token", *(["bos_token"] if tokenizer.bos_token else [])]
        config |= {key: own[key] for key in trained if key in own}
    if max_seq_len and (config is own or (base and max_seq_len != base.max_seq_len)):
        config["model_max_length"] = max_seq_len
    if "merges" in spec["model"]:  # GPT-2's file leaves this out, and llama.cpp needs it
        spec["model"] = {"type": "BPE"} | spec["model"]
    if spec != stored:
        files["tokenizer.json"] = dump_spec(spec)
    return files | {_CONFIG: as_json(tokenizer_config_for_both(config, spec))}


def make_ids_match(folder: Path, tokenizer: Tokenizer) -> bool:
    """Return whether `AutoTokenizer` gives the trained ids, with the plain class if that helps.

    A model's own class of tokenizer replaces the rules in tokenizer.json with its own.
    """
    texts, path = probe_texts(tokenizer), folder / _CONFIG
    batch, before = tokenizer.encode_batch(texts), path.read_bytes()
    trained = [batch[number].tolist() for number in range(len(texts))]
    ids, defaults = try_auto_tokenizer(folder, texts)
    if ids == trained:
        return True
    path.write_bytes(as_json(defaults | json.loads(before) | {"tokenizer_class": PLAIN_TOKENIZER}))
    if try_auto_tokenizer(folder, texts)[0] == trained:
        return True
    path.write_bytes(before)
    return False


def as_json(value: dict[str, Any]) -> bytes:
    return (json.dumps(value, indent=2, sort_keys=True) + "\n").encode()


def _base_config(base: Base, tokenizer: Tokenizer) -> dict[str, Any]:
    """Return the base's settings. They name no token that transformers would have to add."""
    renamed = base.renamed_tokens(tokenizer)

    def follow(value: Any) -> Any:
        if isinstance(value, list):
            return [each for each in map(follow, value) if each is not None]
        if isinstance(value, dict) and "content" not in value:
            return {key: new for key, each in value.items() if (new := follow(each)) is not None}
        name = value["content"] if isinstance(value, dict) else value
        return renamed.get(name, value)

    config = {key: follow(value) for key, value in base.tokenizer_config.items()}
    config.pop("chat_template", None)
    if template := base.chat_template(tokenizer) or tokenizer.chat_template:
        config["chat_template"] = template
    if renamed and not config.get("eos_token"):
        config["eos_token"] = tokenizer.decode([tokenizer.delimiter])
    return config


def _post_processor(base: Base, tokenizer: Tokenizer) -> dict[str, Any] | None:
    """Return the base's, with this vocabulary's ids. The delimiter replaces a lost token."""
    processor = copy.deepcopy(base.post_processor)
    template = bos_template(processor) or {"special_tokens": {}}
    for entry in template["special_tokens"].values():
        ids = map(base.special_tokens.get, entry["tokens"], entry["ids"])
        entry["ids"] = [tokenizer.delimiter if token is None else token for token in ids]
        entry["tokens"] = [tokenizer.decode([token]) for token in entry["ids"]]
    return processor


def trained_template(chat: ChatEncoder, tokenizer: Tokenizer) -> str:
    """Return the template that gives a conversation as the shards hold it."""
    return _opening(chat, tokenizer) + chat.template


def _opening(chat: ChatEncoder, tokenizer: Tokenizer) -> str:
    """Return Jinja for the delimiter, which in shards goes before a conversation with no BOS."""
    delimiter = tokenizer.decode([tokenizer.delimiter])
    if chat.bos is not None or chat.opening.startswith(delimiter):
        return ""
    opening = "{{ " + json.dumps(delimiter) + " }}"
    if not tokenizer.bos_token and "bos_token" in chat.template:
        # In the shards an undeclared BOS came to nothing, but the export may declare one.
        return "{% set bos_token = '' %}" + opening
    return opening
