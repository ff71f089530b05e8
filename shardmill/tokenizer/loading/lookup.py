"""Gets a tokenizer's definition from a built-in name, the Hub, a folder's files or an object."""

import codecs
import functools
import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardmill.errors import ShardmillError
from shardmill.storage.caches.home import hub_cache
from shardmill.tokenizer.definition import (
    GPT2_PATTERN,
    TOOL_USE,
    TokenizerDefinition,
    dump_spec,
    from_ranks,
    parse_json,
)
from shardmill.tokenizer.loading.added_tokens import with_listed_tokens
from shardmill.tokenizer.loading.other_formats import refuse_other_format

_ALIASES = {
    "gpt2": "gpt2", "gpt-2": "gpt2", "r50k": "gpt2", "r50k_base": "gpt2",
    "llama": "llama3", "llama3": "llama3", "llama-3": "llama3",
    "p50k": "p50k_base", "cl100k": "cl100k_base", "o200k": "o200k_base",
}  # fmt: skip
_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")
_CHOICES = "gpt2, llama, a tiktoken encoding, a Hub model name, or the path of a tokenizer.json"


def builtin_name(spec: str) -> str | None:
    """Return the standard name if `spec` means GPT-2, Llama-3 or a tiktoken encoding."""
    if spec.lower() in _ALIASES:
        return _ALIASES[spec.lower()]
    if "/" in spec or Path(spec).exists():
        return None
    import tiktoken

    return spec if spec in tiktoken.list_encoding_names() else None


def fetch(name: str) -> TokenizerDefinition:
    """Get the definition for a built-in name or a Hub name. This may download it."""
    if name == "gpt2":
        return replace(_from_hub("openai-community/gpt2"), pattern=GPT2_PATTERN)
    if name == "llama3":
        return _llama3()
    return _from_tiktoken(name) if builtin_name(name) else _from_hub(name)


def from_files(
    read: Callable[[str], bytes | None], location: str, *, is_final: bool = False
) -> TokenizerDefinition:
    """Read the definition from a folder in transformers' layout, whose files `read` returns.

    `is_final` leaves out tokens that only the config lists, for a folder that we saved: shards were
    made with exactly that tokenizer.json.
    """
    tokenizer_json = read("tokenizer.json")
    if tokenizer_json is None:
        raise ShardmillError(f"{location} has no tokenizer.json. A tokenizer is {_CHOICES}")
    given = parse_json(read("tokenizer_config.json") or b"{}", f"{location}/tokenizer_config.json")
    if template := read("chat_template.jinja"):
        tool_use = read("additional_chat_templates/tool_use.jinja") or b""
        given["chat_template"] = {"default": template.decode(), "tool_use": tool_use.decode()}
    tokenizer_json = tokenizer_json.removeprefix(codecs.BOM_UTF8)
    if not is_final:
        tokenizer_json = with_listed_tokens(tokenizer_json, given, read, location)
    return TokenizerDefinition(tokenizer_json, _config(given))


def from_object(tokenizer: Any) -> tuple[TokenizerDefinition, str]:
    """Return the definition and the name of a transformers, `tokenizers` or tiktoken object."""
    import tiktoken
    import tokenizers

    if isinstance(tokenizer, tiktoken.Encoding):
        # These attributes look private, but tiktoken's README uses them to extend an encoding.
        ranks, specials = tokenizer._mergeable_ranks, tokenizer._special_tokens
        return from_ranks(ranks, tokenizer._pat_str, specials, config={}), tokenizer.name
    kind, backend = type(tokenizer).__name__, getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not isinstance(backend, tokenizers.Tokenizer | tokenizers.implementations.BaseTokenizer):
        if hasattr(tokenizer, "convert_tokens_to_ids"):
            raise ShardmillError(
                f"{kind} is a slow tokenizer, which no tokenizer.json describes. "
                "Give a fast one, whose `is_fast` is true"
            )
        raise ShardmillError(
            f"an object of type {kind} is not a tokenizer. Give a fast tokenizer of transformers, "
            f"a `tokenizers.Tokenizer`, a `tiktoken.Encoding`, or one of: {_CHOICES}"
        )
    try:
        spec = json.loads(backend.to_str())
    except Exception as error:  # the library raises nothing narrower
        raise ShardmillError(
            f"this {kind} cannot be written as a tokenizer.json ({error}). "
            "Build it from the parts of `tokenizers`, with none written in Python"
        ) from None
    # transformers changes these in every call. That would change the digest, and prevent a resume.
    spec |= {"truncation": None, "padding": None}
    given = {key: getattr(tokenizer, key, None) for key in (*_ROLES, "chat_template")}
    name = str(getattr(tokenizer, "name_or_path", "") or "tokenizer")
    name = Path(name).absolute().name if Path(name).is_dir() else name
    return TokenizerDefinition(dump_spec(spec), _config(given)), name


def from_transformers(location: str, cache_dir: str | None = None) -> TokenizerDefinition:
    """Have transformers load a model's vocab.json, since its config says how text is split."""
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(
            location, trust_remote_code=False, cache_dir=cache_dir
        )
    except Exception as error:  # the library raises nothing narrower
        reason = str(error).strip().partition("\n")[0][:200]
        raise ShardmillError(
            f"{location} has no tokenizer.json, and transformers cannot make one of its "
            f"vocabulary ({reason}). Save one with the library that made it"
        ) from None
    return from_object(tokenizer)[0]


def _config(given: dict[str, Any]) -> dict[str, str]:
    """Keep the parts of a tokenizer_config.json that we use, each as a plain string."""
    config = {}
    for role in _ROLES:
        if token := given.get(role):
            config[role] = token["content"] if isinstance(token, dict) else token
    template = given.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}
    by_name = template if isinstance(template, dict) else {"default": template}
    if by_name.get("default"):
        config["chat_template"] = by_name["default"]
        if by_name.get("tool_use"):
            config[TOOL_USE] = by_name["tool_use"]
    return config


def _llama3() -> TokenizerDefinition:
    try:
        from llama_models.llama3.tokenizer import Tokenizer
    except ImportError:
        raise ShardmillError(
            "the Llama-3 vocabulary needs `pip install llama-models`, or a path to its files"
        ) from None

    meta = Tokenizer.get_instance()
    ranks = {meta.model.decode_single_token_bytes(rank): rank for rank in range(meta.bos_id)}
    roles = {"bos_token": "<|begin_of_text|>", "eos_token": "<|end_of_text|>"}
    return from_ranks(ranks, meta.pat_str, meta.special_tokens, roles)


def _from_tiktoken(name: str) -> TokenizerDefinition:
    from tiktoken import registry

    try:
        parts = (registry.ENCODING_CONSTRUCTORS or {})[name]()
    except (OSError, ValueError) as error:
        raise ShardmillError(
            f"could not download tiktoken's {name} ({type(error).__name__}). Connect once, "
            "or set TIKTOKEN_CACHE_DIR to a folder that has it"
        ) from None
    return from_ranks(parts["mergeable_ranks"], parts["pat_str"], parts["special_tokens"], {})


def _from_hub(repo: str) -> TokenizerDefinition:
    from shardmill.storage.stores.hub import model_file

    @functools.cache
    def read(name: str) -> bytes | None:
        advice = f"A tokenizer is {_CHOICES}"
        path = model_file(repo, name, advice, optional=name != "tokenizer.json")
        return path.read_bytes() if path else None

    if read("tokenizer.json") is None:
        if read("merges.txt") is not None:
            return from_transformers(repo, hub_cache(repo, "merges.txt"))
        for name in ("tokenizer.model", "spiece.model"):
            if path := model_file(repo, name, optional=True):
                refuse_other_format(path.read_bytes(), str(path))
    return from_files(read, repo)
