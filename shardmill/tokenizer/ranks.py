"""A tiktoken rank vocabulary, written as a tokenizer.json."""

import itertools
import math

from shardmill.tokenizer.definition import (
    Definition,
    compact_merges,
    dump_spec,
    special_token_entry,
)

GPT2_PATTERN = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"


def _byte_alphabet() -> dict[int, str]:
    """Byte-level vocabularies spell each byte as one printable character."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    moved = [byte for byte in range(256) if byte not in printable]
    return {
        byte: chr(byte if byte in printable else 256 + moved.index(byte)) for byte in range(256)
    }


BYTE_ALPHABET = _byte_alphabet()


def from_ranks(
    ranks: dict[bytes, int], pattern: str, specials: dict[str, int], config: dict[str, str]
) -> Definition:
    def spell(token: bytes) -> str:
        return token.decode("latin-1").translate(BYTE_ALPHABET)

    pairs = filter(
        None, (_last_merge(token, ranks) for token in sorted(ranks, key=ranks.__getitem__))
    )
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
    return Definition(dump_spec(spec), config, pattern)


def _last_merge(token: bytes, ranks: dict[bytes, int]) -> list[bytes] | None:
    """The two tokens that tiktoken joins into this one, if it ever does.

    It would join any two that spell it, but the merges inside a token come in the same order in
    any context, so only one pair can meet. Leaving the others out halves the time to load.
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
