"""Where definitions come from: packages, tiktoken, the Hub and files."""

import json
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from shardmill.errors import ShardmillError
from shardmill.tokenizer.definition import Definition
from shardmill.tokenizer.ranks import GPT2_PATTERN, from_ranks

_ALIASES = {
    "gpt2": "gpt2", "gpt-2": "gpt2", "r50k": "gpt2", "r50k_base": "gpt2",
    "llama": "llama3", "llama3": "llama3", "llama-3": "llama3",
    "p50k": "p50k_base", "cl100k": "cl100k_base", "o200k": "o200k_base",
}  # fmt: skip
_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")
_CHOICES = "gpt2, llama, a tiktoken encoding, a Hub model name, or the path of a tokenizer.json"


def builtin_name(spec: str) -> str | None:
    if spec.lower() in _ALIASES:
        return _ALIASES[spec.lower()]
    if "/" in spec or Path(spec).exists():
        return None
    import tiktoken

    return spec if spec in tiktoken.list_encoding_names() else None


def fetch(name: str) -> Definition:
    """The definition behind a built-in name or a Hub name."""
    if name == "gpt2":
        return replace(_from_hub("openai-community/gpt2"), pattern=GPT2_PATTERN)
    if name == "llama3":
        return _llama3()
    return _from_tiktoken(name) if builtin_name(name) else _from_hub(name)


def from_files(read: Callable[[str], bytes | None], place: str) -> Definition:
    """The definition in a transformers-style folder, whose files `read` gives by name."""
    tokenizer_json = read("tokenizer.json")
    if tokenizer_json is None:
        raise ShardmillError(f"{place} has no tokenizer.json. A tokenizer is {_CHOICES}")
    given = parse_json(read("tokenizer_config.json") or b"{}", f"{place}/tokenizer_config.json")
    config = {}
    for role in _ROLES:
        if token := given.get(role):
            config[role] = token["content"] if isinstance(token, dict) else token
    template = (read("chat_template.jinja") or b"").decode() or given.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    if template:
        config["chat_template"] = template
    return Definition(tokenizer_json.removeprefix(b"\xef\xbb\xbf"), config)


def parse_json(data: bytes, place: str) -> dict:
    try:
        value = json.loads(data)
    except ValueError as error:
        raise ShardmillError(f"{place} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ShardmillError(f"{place} does not hold a JSON object")
    return value


def _llama3() -> Definition:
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


def _from_tiktoken(name: str) -> Definition:
    from tiktoken import registry

    try:
        parts = (registry.ENCODING_CONSTRUCTORS or {})[name]()
    except (OSError, ValueError) as error:
        raise ShardmillError(
            f"could not download tiktoken's {name} ({type(error).__name__}). Connect once, "
            "or set TIKTOKEN_CACHE_DIR to a folder that has it"
        ) from None
    return from_ranks(parts["mergeable_ranks"], parts["pat_str"], parts["special_tokens"], {})


def _from_hub(repo: str) -> Definition:
    from huggingface_hub import errors, hf_hub_download

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)

    def read(name: str) -> bytes | None:
        try:
            return Path(hf_hub_download(repo, name)).read_bytes()
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.GatedRepoError:
            raise ShardmillError(
                f"{repo} is gated: accept its terms on the Hub, then run `hf auth login`"
            ) from None
        except (OSError, ValueError) as error:
            # Offline, the Hub's cache cannot tell an optional file from one that it never saw.
            if name != "tokenizer.json" and isinstance(error, errors.LocalEntryNotFoundError):
                return None
            raise ShardmillError(
                f"tokenizer {repo!r} is not a file here, and the Hub did not give it "
                f"({type(error).__name__}). A tokenizer is {_CHOICES}"
            ) from None

    return from_files(read, repo)
