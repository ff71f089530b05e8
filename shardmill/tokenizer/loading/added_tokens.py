"""Adds the tokens that only a model's config files list, as transformers does when it loads."""

from collections.abc import Callable
from typing import Any

from shardmill.errors import ShardmillError
from shardmill.tokenizer.analysis import load_with_tokenizers
from shardmill.tokenizer.definition import parse_json

Token = dict[str, Any]  # the keywords of `tokenizers.AddedToken`

# transformers numbers new tokens in this order.
_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def with_listed_tokens(
    tokenizer_json: bytes,
    config: dict[str, Any],
    read: Callable[[str], bytes | None],
    location: str,
) -> bytes:
    """Add the tokens that the config lists. If none is missing, return the same bytes."""

    def read_json(name: str) -> dict[str, Any]:
        return parse_json(read(name) or b"{}", f"{location}/{name}")

    # Without this key, two older files may list more tokens.
    is_complete = "added_tokens_decoder" in config
    config = config if is_complete else config | read_json("special_tokens_map.json")
    by_name = {} if is_complete else read_json("added_tokens.json")
    if not (config or by_name):
        return tokenizer_json
    stored = parse_json(tokenizer_json, location).get("added_tokens") or []
    try:
        tokens = _missing({token["content"]: token for token in stored}, config, by_name)
        if not tokens:
            return tokenizer_json
        from tokenizers import AddedToken

        added = [AddedToken(**token) for token in tokens]
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        raise ShardmillError(
            f"the config files of {location} list a malformed token ({error!r}). Fix them"
        ) from None
    tokenizer = load_with_tokenizers(tokenizer_json, location)
    tokenizer.add_tokens(added)
    return tokenizer.to_str().encode()


def _missing(
    stored: dict[str, Token], config: dict[str, Any], by_name: dict[str, int]
) -> list[Token]:
    """Return the tokens that `stored` lacks or has with other flags, in the order of their ids."""
    specials = {token["content"]: token for token in _special_tokens(config)}
    by_id: dict[int, Token] = {
        number: {"content": name, "special": name in specials}
        for name, number in by_name.items()
        if name not in stored
    }
    by_id |= {int(n): _token(t) for n, t in (config.get("added_tokens_decoder") or {}).items()}
    listed = {by_id[number]["content"]: by_id[number] for number in sorted(by_id)}
    for name, token in specials.items():
        if name in listed:
            listed[name] |= {"special": True}
        elif name not in stored:
            listed[name] = token | {"special": True}
    return [t for name, t in listed.items() if not t.items() <= stored.get(name, {}).items()]


def _special_tokens(config: dict[str, Any]) -> list[Token]:
    keys = [f"{role}_token" for role in _ROLES]
    keys += [key for key in config if key.endswith("_token") and key not in keys]
    tokens = [config[key] for key in keys if isinstance(config.get(key), str | dict)]
    extra = config.get("extra_special_tokens") or []
    tokens += extra.values() if isinstance(extra, dict) else extra
    tokens += config.get("additional_special_tokens") or []
    return [_token(token) for token in tokens if token]


def _token(given: str | dict[str, Any]) -> Token:
    if isinstance(given, str):
        return {"content": given}
    return {"content": given["content"], **{flag: given[flag] for flag in _FLAGS if flag in given}}
