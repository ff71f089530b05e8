"""The tokenizer's files in an export: the vocabulary that was trained, set up as the base's was."""

import copy
import json
from pathlib import Path
from typing import Any

from shardmill.model.base import Base
from shardmill.model.transformers4 import bos_template, tokenizer_config_for_both
from shardmill.model.transformers_class import auto_tokenizer
from shardmill.tokenizer import Tokenizer
from shardmill.tokenizer.chat import ChatEncoder
from shardmill.tokenizer.definition import dump_spec
from shardmill.tokenizer.splitting import probe_texts

CONFIG = "tokenizer_config.json"
_PLAIN_CLASS = "PreTrainedTokenizerFast"  # it reads tokenizer.json as it is


def tokenizer_files(
    tokenizer: Tokenizer, base: Base | None, max_seq_len: int | None, chat: ChatEncoder | None
) -> dict[str, bytes]:
    """Return the files by name. With `chat`, they hold its template and not the base's."""
    files, delimiter = tokenizer.files(), tokenizer.decode([tokenizer.delimiter])
    config, spec = json.loads(files[CONFIG]), json.loads(files["tokenizer.json"])
    if chat and tokenizer.tool_use_template:
        for named in config["chat_template"]:
            named["template"] = _opening(chat, tokenizer) + named["template"]
    elif chat:
        config["chat_template"] = _opening(chat, tokenizer) + chat.template
    # A fitted tokenizer names no roles, and most tools built on transformers need an EOS.
    roles = {"bos_token": delimiter, "eos_token": delimiter}
    roles = roles if delimiter in tokenizer.special_tokens else {}
    if base is None or not base.tokenizer_config:
        config = roles | config
    elif chat:  # the template was trained with these tokens
        trained = {key: value for key, value in (roles | config).items() if key in roles}
        if not tokenizer.bos_token:
            trained.pop("bos_token", None)
        config = (
            _base_config(base, tokenizer) | trained | {"chat_template": config["chat_template"]}
        )
    else:
        config = _base_config(base, tokenizer)
    if base and base.config and (step := _post_processor(base, tokenizer)) != spec.get("post_processor"):
        spec["post_processor"] = step
        files["tokenizer.json"] = dump_spec(spec)
    if max_seq_len and (base is None or max_seq_len != base.max_seq_len):
        config["model_max_length"] = max_seq_len
    return files | {CONFIG: as_json(tokenizer_config_for_both(config, spec))}


def make_ids_match(folder: Path, tokenizer: Tokenizer) -> bool:
    """Return whether `AutoTokenizer` gives the trained ids, with the plain class if that helps.

    A model's own class of tokenizer replaces the rules in tokenizer.json with its own.
    """
    texts = probe_texts(tokenizer)
    batch = tokenizer.encode_batch(texts)
    trained = [batch[number].tolist() for number in range(len(texts))]

    def matches(theirs: Any) -> bool:
        found = theirs(texts, add_special_tokens=False, split_special_tokens=True, verbose=False)
        return found["input_ids"] == trained

    if matches(theirs := auto_tokenizer(folder)):
        return True
    before = (folder / CONFIG).read_bytes()
    # The plain class has none of the other's defaults.
    roles = {role: str(name) for role, name in theirs.special_tokens_map.items() if name}
    defaults = roles | {"padding_side": theirs.padding_side}
    plain = defaults | json.loads(before) | {"tokenizer_class": _PLAIN_CLASS}
    (folder / CONFIG).write_bytes(as_json(plain))
    if matches(auto_tokenizer(folder)):
        return True
    (folder / CONFIG).write_bytes(before)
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
