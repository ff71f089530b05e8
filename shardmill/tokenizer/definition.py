"""A tokenizer's definition: the tokenizer.json that every kind of input is converted to.

A *spec* is a tokenizer.json that has been parsed to a dict.
"""

import itertools
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import xxhash

from shardmill.errors import ShardmillError

GPT2_PATTERN = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"
SUPERWORDS = r"\p{N}{1,3}"  # how our SuperBPE splits text. As in the paper, only at digits

# The config's key for a second chat template, which conversations with tools use.
TOOL_USE = "tool_use_template"

SPACE_MARK = "▁"  # how SentencePiece spells a space
UTF8_BYTES = [*range(0xC0), *range(0xC2, 0xF5)]  # no text has the others

# Byte-level vocabularies spell each byte as one printable character.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
BYTE_ALPHABET = {byte: chr(byte) for byte in range(256)}
BYTE_ALPHABET |= {byte: chr(256 + number) for number, byte in enumerate(_UNPRINTABLE)}


@dataclass(frozen=True)
class TokenizerDefinition:
    """Everything that determines a tokenizer's tokens."""

    tokenizer_json: bytes
    # What we use of a tokenizer_config.json: the roles of special tokens, and the chat template.
    config: dict[str, str] = field(default_factory=dict)
    # tiktoken's split pattern. If there is one, tiktoken is the reference engine.
    pattern: str | None = None

    def digest(self) -> str:
        """Hash the whole definition. The hash names its folder in the cache."""
        hasher = xxhash.xxh3_128(self.tokenizer_json)
        hasher.update(json.dumps([self.config, self.pattern], sort_keys=True).encode())
        return hasher.hexdigest()

    def with_special_token(self, name: str, token: int) -> "TokenizerDefinition":
        spec = json.loads(self.tokenizer_json)
        others = [entry for entry in spec.get("added_tokens") or [] if entry["id"] != token]
        added = sorted([*others, special_token_entry(name, token)], key=lambda entry: entry["id"])
        return replace(self, tokenizer_json=dump_spec(spec | {"added_tokens": added}))


def special_token_entry(name: str, token: int) -> dict[str, Any]:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": token, "content": name, **flags, "special": True}


def text_stages(spec: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the normalizer's parts and then the pre-tokenizer's, with sequences flattened."""

    def parts(stage: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
        if stage and stage["type"] == "Sequence":
            for inner in stage.get("normalizers") or stage.get("pretokenizers") or []:
                yield from parts(inner)
        elif stage:
            yield stage

    return [*parts(spec.get("normalizer")), *parts(spec.get("pre_tokenizer"))]


def merge_pairs(merges: list) -> list[list[str]]:
    """Split the merges that are written as one string. `tokenizers` skips a version line too."""
    kept = (merge for merge in merges if merge[:8] != "#version")
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in kept]


def compact_merges(merges: list) -> list:
    """Write each pair as one string, which loads faster, unless that would be ambiguous."""
    joined = [merge if isinstance(merge, str) else " ".join(merge) for merge in merges]
    is_safe = all(merge.count(" ") == 1 and not merge.startswith("#version") for merge in joined)
    return joined if is_safe else merges


def parse_json(data: bytes, location: str) -> dict:
    try:
        value = json.loads(data)
    except ValueError as error:
        raise ShardmillError(f"{location} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ShardmillError(f"{location} does not hold a JSON object")
    return value


def dump_spec(spec: dict[str, Any]) -> bytes:
    return json.dumps(spec, ensure_ascii=False, separators=(",", ":")).encode()


def from_ranks(
    ranks: dict[bytes, int], pattern: str, specials: dict[str, int], config: dict[str, str]
) -> TokenizerDefinition:
    """Convert a tiktoken vocabulary, in which a token's rank is both its id and its merge order."""

    def spell(token: bytes) -> str:
        return token.decode("latin-1").translate(BYTE_ALPHABET)

    by_rank = sorted(ranks, key=ranks.__getitem__)
    pairs = filter(None, (_last_merge(token, ranks) for token in by_rank))
    names = {rank: spell(token) for token, rank in ranks.items()}
    special_names = {token: name for name, token in reversed(specials.items())}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    spec = {
        "version": "1.0",
        "added_tokens": [special_token_entry(n, t) for t, n in sorted(special_names.items())],
        "normalizer": None,
        "pre_tokenizer": _pre_tokenizer(pattern, byte_level),
        "post_processor": None,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "ignore_merges": True,
            # With the special tokens in it, `tokenizers` keeps their ids even after a gap.
            "vocab": {name: token for token, name in sorted((names | special_names).items())},
            "merges": compact_merges([[spell(left), spell(right)] for left, right in pairs]),
        },
    }
    return TokenizerDefinition(dump_spec(spec), config, pattern)


def _last_merge(token: bytes, ranks: dict[bytes, int]) -> list[bytes] | None:
    """Return the two tokens that tiktoken merges into this one, or None if it never does.

    tiktoken would merge any two tokens that spell this one. But the merges inside a token happen in
    the same order in every context, so only one such pair ever occurs. Leaving out the others
    halves the time to load.
    """
    parts = [token[at : at + 1] for at in range(len(token))]
    while len(parts) > 2:
        joined = (ranks.get(left + right, math.inf) for left, right in itertools.pairwise(parts))
        rank, at = min(zip(joined, itertools.count(), strict=False))
        if rank == math.inf:
            return None
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return parts if len(parts) == 2 else None


def _pre_tokenizer(pattern: str, byte_level: dict) -> dict:
    if pattern == GPT2_PATTERN:
        return byte_level | {"use_regex": True}
    # Oniguruma reads `{1,3}+` as a repeat and `$` as the end of any line; tiktoken does not.
    regex = pattern.replace("{1,3}+", "{1,3}").replace("++$", r"++\z")
    split = {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}
    return {"type": "Sequence", "pretokenizers": [split, byte_level | {"use_regex": False}]}
