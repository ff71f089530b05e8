"""Finds a vocabulary's traits by trying it out. That takes seconds, so the result is cached."""

import json
import random
from dataclasses import dataclass
from typing import Any

import xxhash

from shardmill.errors import ShardmillError
from shardmill.tokenizer.byte_table import ByteTable, build_table
from shardmill.tokenizer.definition import compact_merges, dump_spec, merge_pairs, parse_json
from shardmill.tokenizer.probe import PROBE
from shardmill.tokenizer.round_trip import first_loss, risky_bytes


@dataclass(frozen=True)
class VocabTraits:
    """Facts about a vocabulary. The cache stores them under these names."""

    fingerprint: str  # a hash of what each id stands for
    vocab_size: int
    special_tokens: dict[str, int]
    # Added tokens that are not special. Text that spells one is encoded as that token.
    added_tokens: dict[str, int]
    # Whether a space is put before each text, as SentencePiece does.
    adds_leading_space: bool
    # Whether the ByteTable decodes exactly. It cannot if a token's text depends on its neighbors.
    decodes_by_table: bool
    # Without a decoder, `tokenizers` puts a space between any two tokens.
    has_decoder: bool
    # An example of text that does not come back from its tokens, or None.
    round_trip_error: str | None
    # A text can lose something only if it holds one of these, given in hex. None: any text can.
    risky_bytes: list[str] | None
    # Tokens that no merge leads to, such as <0xFF>, in a vocabulary that is not byte-level.
    unmerged: list[str]


def analyze(tokenizer_json: bytes, location: str) -> tuple[VocabTraits, ByteTable, bytes]:
    """Return the traits, the byte table, and the tokenizer.json that the engines should load."""
    spec = parse_json(tokenizer_json, location)
    if not isinstance(model := spec.get("model"), dict):
        raise ShardmillError(f"{location} is not a tokenizer.json: it has no 'model'")
    # These settings would silently crop, pad or randomize documents.
    spec |= {"truncation": None, "padding": None, "post_processor": None}
    if model.get("dropout"):
        model["dropout"] = None

    reference = load_with_tokenizers(dump_spec(spec), location)
    if not reference.get_vocab_size():
        raise ShardmillError(f"{location} has an empty vocabulary")
    added = sorted(reference.get_added_tokens_decoder().items())
    specials = {entry.content: token for token, entry in added if entry.special}
    unknown = model.get("unk_id", reference.token_to_id(model.get("unk_token") or ""))
    table, byte_level = build_table(reference, spec)
    vocab_size = table.first_shift or len(table.entries)
    fingerprint = _fingerprint(table.entries[:vocab_size], set(specials.values()))
    if not byte_level and reference.decoder is None and (decoder := _implied_decoder(reference)):
        spec["decoder"] = decoder
        reference = load_with_tokenizers(dump_spec(spec), location)
        table, _ = build_table(reference, spec)
    by_table = byte_level or _table_agrees(table, reference, vocab_size)

    def round_trip(text: str) -> str:
        ids = _try_encode(reference, text)
        return table.decode(ids).decode(errors="replace") if by_table else reference.decode(ids)

    risky = risky_bytes(spec, byte_level, table.entries[:vocab_size])
    if risky is not None and not _keeps_safe_texts(reference, table, risky):
        risky = None
    found_in_text = {
        name
        for name, token in specials.items()
        if token != unknown and token in _try_encode(reference, f"{name} {name}\n{name}")
    }
    differences = (first_loss(text, round_trip(text)) for text in PROBE)
    traits = VocabTraits(
        fingerprint=fingerprint,
        vocab_size=vocab_size,
        special_tokens=specials,
        added_tokens={entry.content: token for token, entry in added if not entry.special},
        adds_leading_space=_bytes_of_tokens(reference, table, "a") == b" a",
        decodes_by_table=by_table,
        has_decoder=byte_level or reference.decoder is not None,
        round_trip_error=next(filter(None, differences), None),
        risky_bytes=None if risky is None else [data.hex() for data in risky],
        unmerged=[] if byte_level or model.get("type") != "BPE" else _unmerged(reference),
    )
    if found_in_text:
        _hide_special_tokens(spec, found_in_text)
    if "merges" in model:
        model["merges"] = compact_merges(model["merges"])
    return traits, table, dump_spec(spec)


def load_with_tokenizers(tokenizer_json: bytes, location: str) -> Any:
    """Load a `tokenizers.Tokenizer`, set up so that text that spells a special token stays text."""
    import tokenizers

    try:
        reference = tokenizers.Tokenizer.from_buffer(tokenizer_json)
    except Exception as error:  # the library raises nothing narrower
        raise ShardmillError(f"{location} is not a usable tokenizer.json: {error}") from None
    reference.encode_special_tokens = True
    return reference


def _try_encode(reference: Any, text: str) -> list[int]:
    try:
        return reference.encode(text, add_special_tokens=False).ids
    except Exception:  # the vocabulary lacks a character, and has no unknown token
        return []


def _bytes_of_tokens(reference: Any, table: ByteTable, text: str) -> bytes:
    """Encode a text and join its tokens' bytes, with any space that the tokenizer added."""
    return b"".join(table.entries[token] for token in _try_encode(reference, text))


def _keeps_safe_texts(reference: Any, table: ByteTable, risky: list[bytes]) -> bool:
    """Whether every probe text without `risky` bytes really survives a round trip."""
    safe = (text for text in PROBE if not any(data in text.encode() for data in risky))
    return not any(
        first_loss(text, _bytes_of_tokens(reference, table, text).decode(errors="replace"))
        for text in safe
    )


def _fingerprint(entries: list[bytes], specials: set[int]) -> str:
    """Hash what each id means. Special tokens' names are left out, since publishers rename some."""
    meanings = [None if token in specials else entry.hex() for token, entry in enumerate(entries)]
    return xxhash.xxh3_128_hexdigest(json.dumps(meanings).encode())


def _unmerged(reference: Any) -> list[str]:
    """Return the tokens that the merges do not produce from the token's own spelling."""

    def merged(name: str) -> list[int]:
        try:
            return [piece.id for piece in reference.model.tokenize(name)]
        except Exception:  # the vocabulary lacks a character, and has no unknown token
            return []

    vocabulary = reference.get_vocab(with_added_tokens=False)
    return sorted(name for name, token in vocabulary.items() if merged(name) != [token])


def _table_agrees(table: ByteTable, reference: Any, vocab_size: int) -> bool:
    """Whether the table decodes random runs of tokens exactly as the library does."""
    rng = random.Random(0)
    ascii_ids = [token for token in range(vocab_size) if table.entries[token].isascii()]
    samples = [rng.choices(ascii_ids, k=8) for _ in range(300 if ascii_ids else 0)]
    return all(table.decode(ids) == reference.decode(ids, False).encode() for ids in samples)


def _implied_decoder(reference: Any) -> dict[str, Any] | None:
    """Return a decoder that joins the tokens, if they hold their own spaces.

    With no decoder, `tokenizers` puts a space between any two tokens.
    """
    names = "".join(reference.get_vocab(with_added_tokens=False))
    stages: list[dict[str, Any]] = [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if " " in names:
        return {"type": "Sequence", "decoders": stages}
    if "▁" in names:
        spaces = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
        first_space = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
        return {"type": "Sequence", "decoders": [spaces, *stages, first_space]}
    return None


def _hide_special_tokens(spec: dict, names: set[str]) -> None:
    """Rename special tokens that the model would match in plain text, as T5's does `</s>`."""

    def hide(name: str) -> str:
        return f"\U0010fffe{name}\U0010fffe\x00" if name in names else name

    model = spec["model"]
    if isinstance(model["vocab"], dict):
        model["vocab"] = {hide(name): token for name, token in model["vocab"].items()}
    else:
        model["vocab"] = [[hide(name), score] for name, score in model["vocab"]]
    if "merges" in model:
        pairs = merge_pairs(model["merges"])
        model["merges"] = [pair for pair in pairs if names.isdisjoint([*pair, "".join(pair)])]
    for entry in spec["added_tokens"]:
        entry["content"] = hide(entry["content"])
