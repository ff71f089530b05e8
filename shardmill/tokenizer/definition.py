"""All that defines a tokenizer, in the one form that every source is brought to."""

import json
from dataclasses import dataclass, field, replace
from typing import Any

import xxhash


@dataclass(frozen=True)
class Definition:
    tokenizer_json: bytes
    # What we use of a tokenizer_config.json: the roles of special tokens, and the chat template.
    config: dict[str, str] = field(default_factory=dict)
    # tiktoken's split pattern. Only a rank vocabulary has one, and tiktoken is then its reference.
    pattern: str | None = None

    def digest(self) -> str:
        hasher = xxhash.xxh3_128(self.tokenizer_json)
        hasher.update(json.dumps([self.config, self.pattern], sort_keys=True).encode())
        return hasher.hexdigest()

    def with_special_token(self, name: str, token: int) -> "Definition":
        spec = json.loads(self.tokenizer_json)
        others = [entry for entry in spec.get("added_tokens") or [] if entry["id"] != token]
        added = sorted([*others, special_token_entry(name, token)], key=lambda entry: entry["id"])
        return replace(self, tokenizer_json=dump_spec(spec | {"added_tokens": added}))


def special_token_entry(name: str, token: int) -> dict[str, Any]:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": token, "content": name, **flags, "special": True}


def compact_merges(merges: list) -> list:
    """Each pair as one string, where that is unambiguous: it loads in less time and memory."""
    joined = [merge if isinstance(merge, str) else " ".join(merge) for merge in merges]
    is_safe = all(merge.count(" ") == 1 and not merge.startswith("#version") for merge in joined)
    return joined if is_safe else merges


def dump_spec(spec: dict[str, Any]) -> bytes:
    return json.dumps(spec, ensure_ascii=False, separators=(",", ":")).encode()
