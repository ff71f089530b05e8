"""What a definition implies: each id's bytes, and traits. It takes seconds, so it is cached."""

import io
import itertools
import json
import random
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from shardmill.errors import ShardmillError
from shardmill.tokenizer.definition import BYTE_ALPHABET, compact_merges, dump_spec, parse_json
from shardmill.tokenizer.round_trip import first_loss, risky_bytes

# Texts on which engines are known to differ, or which may not survive a round trip.
_SCRIPTS = [
    (0x0001, 0x0250), (0x0300, 0x0500), (0x0590, 0x0700), (0x0870, 0x0980), (0x0E00, 0x0E60),
    (0x1100, 0x1200), (0x2000, 0x2190), (0x2580, 0x25A0), (0x3000, 0x3100), (0x4E00, 0x4E80),
    (0xAC00, 0xAC80), (0xFB00, 0xFB08), (0xFE00, 0xFE10), (0xFF00, 0xFF60), (0x1F600, 0x1F650),
]  # fmt: skip

PROBE = [
    "The quick brown fox jumps over the lazy dog. By the way, it is one of the best in the world.",
    "Hello, World! I'm sure they'll say we've DON'T, It'S, o'clock \u2019tis \u088f's",
    " leading space",
    "  two leading and two trailing  ",
    "a" + " " * 70 + "b\t\tc \n\n\n  d\r\ne\r\r\n \n  ",
    "\n",
    " ",
    "x",
    "1 12 123 1234 12345 3.14159 1,000,000 0x1F \u0663\u0664 \u00b2 \u00bd \u2167",
    "def f(x):\n    if x >= 1:\n        return {'a': [x ** 2]}  # ok\n\n\n\tpass\n//a/b/\n",
    "https://example.org/a_b-c?d=e&f=%20#g user@example.org camelCaseName snake_case XMLHttp",
    "na\u00efve caf\u00e9 cafe\u0301 \u212b \ufb01 \u0130stanbul stra\u00dfe \u017f'\u017f",
    "日本語のテキスト、中文文本。한국어 текст ελληνικά العربية हिन्दी ไทย",
    "\U0001f468\u200d\U0001f469\u200d\U0001f467 \U0001f1ef\U0001f1f5 \u2764\ufe0f \U0010ffff",
    "\x00\x1b[0m\x7f\x85\xa0\u2028\u200b\ufeff\ufffd",
    "a" * 300 + " " + "ab" * 150 + "=" * 200 + "." * 33,
    *("".join(map(chr, range(first, last))) for first, last in _SCRIPTS),
    *(" ".join(map(chr, range(first, last, 3))) for first, last in _SCRIPTS),
]

_BYTE_OF = {ord(character): byte for byte, character in BYTE_ALPHABET.items()}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


@dataclass(frozen=True)
class ByteTable:
    """Every token's bytes, to decode with no engine. Entry `i` is `data[offsets[i]:offsets[i+1]]`.

    Token `t` is entry `t`, but as a text's first token it is entry `t + first_shift`: there
    SentencePiece drops its leading space. `first_shift` is 0 where that makes no difference.
    """

    data: np.ndarray  # (bytes,)
    offsets: np.ndarray  # (entries + 1,)
    first_shift: int

    @classmethod
    def from_entries(cls, middle: list[bytes], first: list[bytes]) -> "ByteTable":
        entries = middle if first == middle else middle + first
        offsets = np.cumsum([0, *map(len, entries)], dtype=np.int64)
        return cls(np.frombuffer(b"".join(entries), np.uint8), offsets, len(entries) - len(middle))

    @classmethod
    def load(cls, path: Path) -> "ByteTable":
        with np.load(path, allow_pickle=False) as arrays:
            return cls(arrays["data"], arrays["offsets"], int(arrays["first_shift"]))

    def to_bytes(self) -> bytes:
        file = io.BytesIO()
        np.savez(file, data=self.data, offsets=self.offsets, first_shift=self.first_shift)
        return file.getvalue()

    @cached_property
    def entries(self) -> list[bytes]:
        data = self.data.tobytes()
        return [data[start:stop] for start, stop in itertools.pairwise(self.offsets.tolist())]

    def gather(self, entries: np.ndarray) -> tuple[memoryview, np.ndarray]:
        """Many entries end to end, and their offsets. Arrow's take needs no compiler to start."""
        import pyarrow as pa

        buffers = [None, pa.py_buffer(self.offsets), pa.py_buffer(self.data)]
        table = pa.Array.from_buffers(pa.large_binary(), len(self.offsets) - 1, buffers)
        kind = pa.from_numpy_dtype(entries.dtype)
        indices = pa.Array.from_buffers(kind, len(entries), [None, pa.py_buffer(entries)])
        _, offsets, data = table.take(indices).buffers()
        return memoryview(data).cast("B"), np.frombuffer(offsets, np.int64, len(entries) + 1)

    def decode(self, ids: list[int]) -> bytes:
        if not ids:
            return b""
        entries = self.entries
        return entries[ids[0] + self.first_shift] + b"".join([entries[token] for token in ids[1:]])


def build_table(reference: Any, spec: dict) -> tuple[ByteTable, bool]:
    """The table of a `tokenizers` tokenizer, and whether its tokens are plain bytes."""
    names = {token: name for name, token in reference.get_vocab().items()}
    ids = range(max(names) + 1)
    added = reference.get_added_tokens_decoder()
    stages = json.dumps([spec.get(stage) for stage in ("normalizer", "pre_tokenizer", "decoder")])
    if '"type": "ByteLevel"' in stages and not spec["model"].get("end_of_word_suffix"):
        table = [
            names[t].encode() if t in added else _from_byte_alphabet(names.get(t, "")) for t in ids
        ]
        return ByteTable.from_entries(table, table), True

    # Ask the decoder itself what each token gives, alone and after another.
    anchor = reference.encode("a", add_special_tokens=False).ids[-1:] or [max(names)]
    skip = len(reference.decode(anchor, False))
    first = [text.encode() for text in reference.decode_batch([[t] for t in ids], False)]
    pairs = reference.decode_batch([[*anchor, t] for t in ids], False)
    middle = [text[skip:].encode() for text in pairs]
    if '"type": "ByteFallback"' in stages:
        for token, name in names.items():
            if (match := _BYTE_TOKEN.fullmatch(name)) and int(match[1], 16) >= 0x80:
                first[token] = middle[token] = bytes.fromhex(match[1])
    return ByteTable.from_entries(middle, first), False


def _from_byte_alphabet(name: str) -> bytes:
    if all(ord(character) in _BYTE_OF for character in name):
        return name.translate(_BYTE_OF).encode("latin-1")
    return name.encode()


@dataclass(frozen=True)
class VocabTraits:
    """Facts about a vocabulary, found by trying it out."""

    fingerprint: str
    vocab_size: int
    special_tokens: dict[str, int]
    # Added tokens that are not special: they match in text like any other.
    added_tokens: dict[str, int]
    adds_leading_space: bool
    # False where a token's text depends on more than whether it comes first.
    decodes_by_table: bool
    # With none, a space is put between any two tokens.
    has_decoder: bool
    # An example of text that does not come back from its tokens, or None.
    round_trip_error: str | None
    # Only a text that holds one of these, in hex, can lose anything. None: any text can.
    risky_bytes: list[str] | None
    # Tokens that no merge leads to, such as <0xFF>, in a vocabulary that is not byte-level.
    unmerged: list[str]


def analyze(tokenizer_json: bytes, location: str) -> tuple[VocabTraits, ByteTable, bytes]:
    """The traits, the table, and the tokenizer.json that the engines load."""
    spec = parse_json(tokenizer_json, location)
    if not isinstance(model := spec.get("model"), dict):
        raise ShardmillError(f"{location} is not a tokenizer.json: it has no 'model'")
    # Each of these would crop, pad or randomise documents without a word.
    spec |= {"truncation": None, "padding": None, "post_processor": None}
    if model.get("dropout"):
        model["dropout"] = None

    reference = load_tokenizers(dump_spec(spec), location)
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
        reference = load_tokenizers(dump_spec(spec), location)
        table, _ = build_table(reference, spec)
    by_table = byte_level or _table_agrees(table, reference, vocab_size)

    def encode(text: str) -> list[int]:
        try:
            return reference.encode(text, add_special_tokens=False).ids
        except Exception:  # a vocabulary with gaps and no unknown token
            return []

    def round_trip(text: str) -> str:
        ids = encode(text)
        return table.decode(ids).decode(errors="replace") if by_table else reference.decode(ids)

    def is_kept(text: str) -> bool:
        data = b"".join(table.entries[token] for token in encode(text))
        return first_loss(text, data.decode(errors="replace")) is None

    risky = risky_bytes(spec, byte_level, table.entries[:vocab_size])
    safe = (text for text in PROBE if not any(data in text.encode() for data in risky or ()))
    if risky is not None and not all(map(is_kept, safe)):
        risky = None

    spelled = {n for n, t in specials.items() if t != unknown and t in encode(f"{n} {n}\n{n}")}
    differences = (first_loss(text, round_trip(text)) for text in PROBE)
    traits = VocabTraits(
        fingerprint=fingerprint,
        vocab_size=vocab_size,
        special_tokens=specials,
        added_tokens={entry.content: token for token, entry in added if not entry.special},
        adds_leading_space=b"".join(table.entries[t] for t in encode("a")) == b" a",
        decodes_by_table=by_table,
        has_decoder=byte_level or reference.decoder is not None,
        round_trip_error=next(filter(None, differences), None),
        risky_bytes=None if risky is None else [data.hex() for data in risky],
        unmerged=[] if byte_level or model.get("type") != "BPE" else _unmerged(reference),
    )
    if spelled:
        _hide_special_tokens(spec, spelled)
    if "merges" in model:
        model["merges"] = compact_merges(model["merges"])
    return traits, table, dump_spec(spec)


def load_tokenizers(tokenizer_json: bytes, location: str) -> Any:
    """A `tokenizers.Tokenizer` for which text that spells a special token stays text."""
    import tokenizers

    try:
        reference = tokenizers.Tokenizer.from_buffer(tokenizer_json)
    except Exception as error:  # the library raises nothing narrower
        raise ShardmillError(f"{location} is not a usable tokenizer.json: {error}") from None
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
    """Rename special tokens that the model itself would find in text, as T5's finds `</s>`."""

    def hide(name: str) -> str:
        return f"\U0010fffe{name}\U0010fffe\x00" if name in names else name

    model = spec["model"]
    if isinstance(model["vocab"], dict):
        model["vocab"] = {hide(name): token for name, token in model["vocab"].items()}
    else:
        model["vocab"] = [[hide(name), score] for name, score in model["vocab"]]
    if "merges" in model:
        pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
        model["merges"] = [pair for pair in pairs if names.isdisjoint([*pair, "".join(pair)])]
    for entry in spec["added_tokens"]:
        entry["content"] = hide(entry["content"])
