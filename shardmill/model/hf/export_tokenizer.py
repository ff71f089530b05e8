"""Builds the tokenizer's files of an export: the run's vocabulary, with its base's settings."""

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
    tokenizer: Tokenizer,
    base: Base | None,
    max_seq_len: int | None = None,
    chat: ChatEncoder | None = None,
) -> dict[str, bytes]:
    """Return the files' contents by name. With `chat`, they hold its template, not the base's."""
    files = tokenizer.files()
    config = _own_config(json.loads(files[_CONFIG]), tokenizer, chat)
    if base and base.tokenizer_config:
        own_config, config = config, _base_config(base, tokenizer)
        if chat:  # keep the template together with the tokens that it was trained with
            trained = ["chat_template", "eos_token"]
            if tokenizer.bos_token:
                trained.append("bos_token")
            config |= {key: own_config[key] for key in trained if key in own_config}
    # The base's own model_max_length stays, unless the model now reads another length.
    keeps_base_length = base and base.tokenizer_config and max_seq_len == base.max_seq_len
    if max_seq_len and not keeps_base_length:
        config["model_max_length"] = max_seq_len

    stored_spec = json.loads(files["tokenizer.json"])
    spec = dict(stored_spec)
    if base and base.config:
        spec["post_processor"] = _post_processor(base, tokenizer)
    if "merges" in spec["model"]:  # GPT-2's file leaves the type out, and llama.cpp needs it
        spec["model"] = {"type": "BPE"} | spec["model"]
    if spec != stored_spec:
        files["tokenizer.json"] = dump_spec(spec)
    return files | {_CONFIG: as_json(tokenizer_config_for_both(config, spec))}


def make_ids_match(folder: Path, tokenizer: Tokenizer) -> bool:
    """Try to make `AutoTokenizer` give the ids that training used. Return whether it does.

    A model's own tokenizer class may replace the rules in tokenizer.json with its own. If that
    changes the ids, and the plain class gets them right, the export is switched to the plain class.
    """
    texts = probe_texts(tokenizer)
    batch = tokenizer.encode_batch(texts)
    trained_ids = [batch[number].tolist() for number in range(len(texts))]
    ids, class_defaults = try_auto_tokenizer(folder, texts)
    if ids == trained_ids:
        return True
    path = folder / _CONFIG
    original = path.read_bytes()
    plain = class_defaults | json.loads(original) | {"tokenizer_class": PLAIN_TOKENIZER}
    path.write_bytes(as_json(plain))
    ids, _ = try_auto_tokenizer(folder, texts)
    if ids != trained_ids:
        path.write_bytes(original)
    return ids == trained_ids


def as_json(value: dict[str, Any]) -> bytes:
    return (json.dumps(value, indent=2, sort_keys=True) + "\n").encode()


def _own_config(
    config: dict[str, Any], tokenizer: Tokenizer, chat: ChatEncoder | None
) -> dict[str, Any]:
    """Add a BOS, an EOS and the trained chat template to the tokenizer's own settings."""
    delimiter = tokenizer.decode([tokenizer.delimiter])
    if delimiter in tokenizer.special_tokens:
        # A fitted tokenizer has neither, and most tools built on transformers need an EOS.
        config = {"bos_token": delimiter, "eos_token": delimiter} | config
    if chat and tokenizer.tool_use_template:  # the config then has a list of named templates
        for entry in config["chat_template"]:
            entry["template"] = _template_prefix(chat, tokenizer) + entry["template"]
    elif chat:
        config["chat_template"] = trained_template(chat, tokenizer)
    return config


def _base_config(base: Base, tokenizer: Tokenizer) -> dict[str, Any]:
    """Return the base's settings, with special tokens named as `tokenizer` names them.

    Tokens that it lacks are left out, since transformers would add them to the vocabulary.
    """
    renamed = base.renamed_tokens(tokenizer)

    def rename(value: Any) -> Any:
        if isinstance(value, list):
            return [each for each in map(rename, value) if each is not None]
        if isinstance(value, dict) and "content" not in value:
            return {key: new for key, each in value.items() if (new := rename(each)) is not None}
        name = value["content"] if isinstance(value, dict) else value
        return renamed.get(name, value)

    config = {key: rename(value) for key, value in base.tokenizer_config.items()}
    config.pop("chat_template", None)
    if template := base.chat_template(tokenizer) or tokenizer.chat_template:
        config["chat_template"] = template
    if renamed and not config.get("eos_token"):
        config["eos_token"] = tokenizer.decode([tokenizer.delimiter])
    return config


def _post_processor(base: Base, tokenizer: Tokenizer) -> dict[str, Any] | None:
    """Return the base's post-processor in this vocabulary. A lost token becomes the delimiter."""
    processor = copy.deepcopy(base.post_processor)
    template = bos_template(processor) or {"special_tokens": {}}
    for entry in template["special_tokens"].values():
        old_tokens = zip(entry["tokens"], entry["ids"], strict=False)
        ids = [base.special_tokens.get(name, old_id) for name, old_id in old_tokens]
        entry["ids"] = [tokenizer.delimiter if token is None else token for token in ids]
        entry["tokens"] = [tokenizer.decode([token]) for token in entry["ids"]]
    return processor


def trained_template(chat: ChatEncoder, tokenizer: Tokenizer) -> str:
    """Return a chat template that renders a conversation exactly as it is in the shards."""
    return _template_prefix(chat, tokenizer) + chat.template


def _template_prefix(chat: ChatEncoder, tokenizer: Tokenizer) -> str:
    """Return Jinja that writes the delimiter, if the shards have one before each conversation."""
    delimiter = tokenizer.decode([tokenizer.delimiter])
    if chat.bos is not None or chat.opening.startswith(delimiter):
        return ""
    opening = "{{ " + json.dumps(delimiter) + " }}"
    if not tokenizer.bos_token and "bos_token" in chat.template:
        # With no BOS, `bos_token` was empty in the shards. The export may define one, so clear it.
        return "{% set bos_token = '' %}" + opening
    return opening
