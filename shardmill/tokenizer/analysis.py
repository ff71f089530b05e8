"""What a definition implies. It takes seconds to work out, so the cache keeps it."""

import json
import random
from dataclasses import dataclass
from typing import Any

import xxhash

from shardmill.errors import ShardmillError
from shardmill.tokenizer.definition import Definition, compact_merges, dump_spec
from shardmill.tokenizer.probe import PROBE
from shardmill.tokenizer.sources import parse_json
from shardmill.tokenizer.table import ByteTable, build_table


@dataclass(frozen=True)
class Traits:
    fingerprint: str
    vocab_size: int
    special_tokens: dict[str, int]
    # Added tokens that are not special: they match in text like any other.
    added_tokens: dict[str, int]
    adds_leading_space: bool
    # False where a token's text depends on more than whether it comes first.
    decodes_by_table: bool
    # An example of text that does not come back from its tokens, or None.
    loses: str | None
    # Tokens that no merge leads to, such as <0xFF>, in a vocabulary that is not byte-level.
    unmerged: list[str]


def analyse(definition: Definition, place: str) -> tuple[Traits, ByteTable, bytes]:
    """The traits, the table, and the tokenizer.json that the engines load."""
    spec = parse_json(definition.tokenizer_json, place)
    if not isinstance(spec.get("model"), dict):
        raise ShardmillError(f"{place} is not a tokenizer.json: it has no 'model'")
    # Each of these would crop, pad or randomise documents without a word.
    spec |= {"truncation": None, "padding": None, "post_processor": None}
    if spec["model"].get("dropout"):
        spec["model"]["dropout"] = None

    reference = load_tokenizers(dump_spec(spec), place)
    if not reference.get_vocab_size():
        raise ShardmillError(f"{place} has an empty vocabulary")
    added = sorted(reference.get_added_tokens_decoder().items())
    specials = {entry.content: token for token, entry in added if entry.special}
    unknown = spec["model"].get(
        "unk_id", reference.token_to_id(spec["model"].get("unk_token") or "")
    )
    table, byte_level = build_table(reference, spec)
    vocab_size = table.opening or len(table.entries)
    by_table = byte_level or _table_agrees(table, reference, vocab_size)

    def encode(text: str) -> list[int]:
        try:
            return reference.encode(text, add_special_tokens=False).ids
        except Exception:  # a vocabulary with gaps and no unknown token
            return []

    def round_trip(text: str) -> str:
        ids = encode(text)
        return table.decode(ids).decode(errors="replace") if by_table else reference.decode(ids)

    spelled = {n for n, t in specials.items() if t != unknown and t in encode(f"{n} {n}\n{n}")}
    traits = Traits(
        fingerprint=_fingerprint(table.entries[:vocab_size], set(specials.values())),
        vocab_size=vocab_size,
        special_tokens=specials,
        added_tokens={entry.content: token for token, entry in added if not entry.special},
        adds_leading_space=b"".join(table.entries[t] for t in encode("a")) == b" a",
        decodes_by_table=by_table,
        loses=next(filter(None, (_change(text, round_trip(text)) for text in PROBE)), None),
        unmerged=[] if byte_level or spec["model"].get("type") != "BPE" else _unmerged(reference),
    )
    spec = _out_of_reach(spec, spelled)
    if "merges" in spec["model"]:
        spec["model"]["merges"] = compact_merges(spec["model"]["merges"])
    return traits, table, dump_spec(spec)


def load_tokenizers(tokenizer_json: bytes, place: str) -> Any:
    import tokenizers

    try:
        reference = tokenizers.Tokenizer.from_buffer(tokenizer_json)
    except Exception as error:  # the library raises nothing narrower
        raise ShardmillError(f"{place} is not a usable tokenizer.json: {error}") from None
    reference.encode_special_tokens = True
    return reference


def _fingerprint(entries: list[bytes], specials: set[int]) -> str:
    """Of what each id means. Special tokens' names stay out: publishers rename reserved ones."""
    meanings = [None if token in specials else entry.hex() for token, entry in enumerate(entries)]
    return xxhash.xxh3_128_hexdigest(json.dumps(meanings).encode())


def _unmerged(reference: Any) -> list[str]:
    def merged(name: str) -> list[int]:
        try:
            return [piece.id for piece in reference.model.tokenize(name)]
        except Exception:  # a character that it lacks, and no unknown token
            return []

    vocabulary = reference.get_vocab(with_added_tokens=False)
    return sorted(name for name, token in vocabulary.items() if merged(name) != [token])


def _table_agrees(table: ByteTable, reference: Any, vocab_size: int) -> bool:
    rng = random.Random(0)
    whole = [token for token in range(vocab_size) if table.entries[token].isascii()]
    samples = [rng.choices(whole, k=8) for _ in range(300 if whole else 0)]
    return all(table.decode(ids) == reference.decode(ids, False).encode() for ids in samples)


def _change(text: str, result: str) -> str | None:
    if text == result:
        return None
    pairs = enumerate(zip(text, result, strict=False))
    at = next((i for i, (a, b) in pairs if a != b), min(len(text), len(result)))
    start = max(at - 2, 0)
    return f"{text[start : at + 3]!a} comes back as {result[start : at + 3]!a}"


def _out_of_reach(spec: dict, names: set[str]) -> dict:
    """Rename special tokens that the model itself would find in text, as T5's finds `</s>`."""

    def hide(name: str) -> str:
        return f"\U0010fffe{name}\U0010fffe\x00" if name in names else name

    if not names:
        return spec
    model = dict(spec["model"])
    if isinstance(model["vocab"], dict):
        model["vocab"] = {hide(name): token for name, token in model["vocab"].items()}
    else:
        model["vocab"] = [[hide(name), score] for name, score in model["vocab"]]
    if "merges" in model:
        pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
        model["merges"] = [pair for pair in pairs if names.isdisjoint([*pair, "".join(pair)])]
    added = [entry | {"content": hide(entry["content"])} for entry in spec["added_tokens"]]
    return spec | {"model": model, "added_tokens": added}
