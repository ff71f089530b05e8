"""A tiktoken rank vocabulary, written as a tokenizer.json."""

from shardmill.vocab.definition import Definition, dump_spec, special_token_entry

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

    # tiktoken joins any two tokens that spell a third, the lowest-ranked result first.
    merges = sorted(
        (rank, ranks[token[:cut]], ranks[token[cut:]])
        for token, rank in ranks.items()
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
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
            "merges": [[names[left], names[right]] for _, left, right in merges],
        },
    }
    return Definition(dump_spec(spec), config, pattern)


def _pre_tokenizer(pattern: str, byte_level: dict) -> dict:
    if pattern == GPT2_PATTERN:
        return byte_level | {"use_regex": True}
    # Oniguruma reads `{1,3}+` as a repeat and `$` as the end of any line; tiktoken does not.
    regex = pattern.replace("{1,3}+", "{1,3}").replace("++$", r"++\z")
    split = {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}
    return {"type": "Sequence", "pretokenizers": [split, byte_level | {"use_regex": False}]}
