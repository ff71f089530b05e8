"""Reads from a tokenizer.json what our BPE engine needs, if the engine can follow it."""

import functools
import io
import re
import sys
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from shardmill.tokenizer.analysis import load_with_tokenizers
from shardmill.tokenizer.byte_table import from_byte_alphabet
from shardmill.tokenizer.definition import (
    BYTE_ALPHABET,
    SPACE_MARK,
    SUPERWORDS,
    UTF8_BYTES,
    dump_spec,
    merge_pairs,
    text_stages,
)

ID_BITS = 21  # two ids and a rank share 64 bits
NO_RANK = (1 << ID_BITS) - 1
NUMBER, DIGIT = 1, 2  # kinds of character. ½ is a number, but no digit

_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}
_SPLIT = {"type": "Split", "behavior": "Isolated", "invert": False}
# fit-tokenizer's SuperBPE groups digits from the left, and the published ones from the right.
_FROM_LEFT = [_SPLIT | {"pattern": {"Regex": SUPERWORDS}}, _BYTES]
_FROM_RIGHT = [
    {"type": "Digits", "individual_digits": False},
    _SPLIT | {"pattern": {"Regex": r"(?=(\d{3})+(?!\d))"}},
    _BYTES,
]
# Converters write SentencePiece's rule in several ways, with these stages.
_MARK_SPACES: list[dict[str, Any]] = [
    {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK},
    {"type": "Metaspace", "replacement": SPACE_MARK, "split": False},
]
_LEAD: list[dict[str, Any]] = [
    {"type": "Prepend", "prepend": SPACE_MARK},
    {"type": "Replace", "pattern": {"Regex": rf"\A{SPACE_MARK}"}, "content": SPACE_MARK * 2},
]
_BYTE_NAMES = [f"<0x{byte:02X}>" for byte in range(256)]
_TWO_WORDS = re.compile(r"[^\W\d_] ")


@dataclass(frozen=True)
class Rules:
    """A BPE as arrays, which load far sooner than its JSON."""

    merges: np.ndarray  # (ranks, 3): the left id, the right id and the id that they make
    first_stage: int  # how many merges it has
    joins: np.ndarray  # (256, 256): whether a piece goes on from one byte to the next
    byte_ids: np.ndarray  # (256,): the id that a byte starts as
    # (code points,): the id that a character starts as, or -1 if its bytes do. May be empty.
    character_ids: np.ndarray
    kinds: np.ndarray  # (code points,): NUMBER, DIGIT or 0. Empty if numbers are not split off
    groups_from_right: bool
    # How many spaces go before a text that starts with a letter, a space or ▁. Empty if the
    # vocabulary is byte-level, and so does not read ▁ as a space.
    leading_spaces: np.ndarray
    spellings: np.ndarray  # (bytes,): the text of every token
    spelling_edges: np.ndarray  # (tokens + 1,): where each begins

    @classmethod
    def load(cls, path: Path) -> "Rules":
        with np.load(path, allow_pickle=False) as arrays:
            return cls(**{field.name: arrays[field.name][()] for field in fields(cls)})

    def to_bytes(self) -> bytes:
        file = io.BytesIO()
        np.savez(file, **vars(self))
        return file.getvalue()


def read_rules(spec: dict[str, Any]) -> Rules | None:
    """Return the rules of a spec, or None if it is of another kind."""
    if not _is_plain_bpe(spec):
        return None
    stages = text_stages(spec)
    vocab: dict[str, int] = spec["model"]["vocab"]
    pairs = merge_pairs(spec["model"]["merges"])
    character_ids, kinds, leading_spaces = np.zeros(0, np.int32), np.zeros(0, np.uint8), []
    if any(_are(stages, wanted) for wanted in (_FROM_LEFT, _FROM_RIGHT, [_BYTES])):
        spelled = {token: from_byte_alphabet(name) for name, token in vocab.items()}
        byte_ids = [vocab.get(BYTE_ALPHABET[byte], -1) for byte in range(256)]
        if len(stages) > 1:
            kinds = _kinds(_are(stages, _FROM_RIGHT))
    elif _is_sentencepiece(stages, spec["model"], pairs):
        spelled = {token: name.replace(SPACE_MARK, " ").encode() for name, token in vocab.items()}
        byte_ids, character_ids = _first_ids(vocab)
        leading_spaces = _leading_spaces(spec)
    else:
        return None
    if any(byte_ids[byte] < 0 for byte in UTF8_BYTES):
        return None

    merges = [(vocab[left], vocab[right], vocab[left + right]) for left, right in pairs]
    sides = [(spelled[left], spelled[right]) for left, right, _ in merges]
    first_stage = next((n for n, both in enumerate(sides) if _joins_words(*both)), len(sides))
    joins = np.zeros((256, 256), bool)
    joins[:, 0x80:0xC0] = True  # a piece does not end inside a character
    for before, after in sides[:first_stage]:
        joins[before[-1], after[0]] = True
    return Rules(
        merges=np.array(merges, np.int32).reshape(-1, 3),
        first_stage=first_stage,
        joins=joins,
        byte_ids=np.array(byte_ids, np.int32),
        character_ids=character_ids,
        kinds=kinds,
        groups_from_right=_are(stages, _FROM_RIGHT),
        leading_spaces=np.array(leading_spaces, np.int64),
        spellings=np.frombuffer(b"".join(spelled.values()), np.uint8),
        spelling_edges=np.cumsum([0, *map(len, spelled.values())]),
    )


def _is_plain_bpe(spec: dict[str, Any]) -> bool:
    model = spec["model"]
    unusual = ("ignore_merges", "continuing_subword_prefix", "end_of_word_suffix")
    if model.get("type") != "BPE" or any(map(model.get, unusual)) or "" in model["vocab"]:
        return False
    ids = set(model["vocab"].values())
    added = [token for token in spec.get("added_tokens") or [] if not token.get("special")]
    return (
        len(ids) == len(model["vocab"])
        and max(len(model["merges"]), *ids) < NO_RANK
        # A text that spells an added token goes to the reference, so they must be rare tags.
        and all(token["content"].startswith(("<", "[", "|")) for token in added)
    )


def _first_ids(vocab: dict[str, int]) -> tuple[list[int], np.ndarray]:
    """Return SentencePiece's `byte_ids` and `character_ids`. An ASCII byte is its character."""
    characters = {ord(name): token for name, token in vocab.items() if len(name) == 1}
    characters[ord(" ")] = vocab[SPACE_MARK]
    byte_ids = [vocab.get(name, -1) for name in _BYTE_NAMES]
    byte_ids[:128] = map(characters.get, range(128), byte_ids)
    character_ids = np.full(max(characters) + 1, -1, np.int32)
    character_ids[list(characters)] = list(characters.values())
    return byte_ids, character_ids


def _is(stage: dict[str, Any], wanted: dict[str, Any]) -> bool:
    """Whether a stage has the wanted settings. It may have others."""
    return all(stage.get(key) == value for key, value in wanted.items())


def _are(stages: list[dict[str, Any]], wanted: list[dict[str, Any]]) -> bool:
    return len(stages) == len(wanted) and all(map(_is, stages, wanted))


def _is_sentencepiece(stages: list[dict], model: dict[str, Any], pairs: list[list[str]]) -> bool:
    """Whether spaces become ▁ and nothing is split, and the tokens of bytes never merge."""
    others = [stage for stage in stages if not any(_is(stage, lead) for lead in _LEAD)]
    return (
        bool(others and model.get("byte_fallback") and SPACE_MARK in model["vocab"])
        and all(any(_is(stage, mark) for mark in _MARK_SPACES) for stage in others)
        and set(_BYTE_NAMES).isdisjoint(name for pair in pairs for name in pair)
    )


def _leading_spaces(spec: dict[str, Any]) -> list[int]:
    """Count the marks that `tokenizers` adds, by running the spec's stages with no merges."""
    model = {"type": "BPE", "vocab": {"a": 0, SPACE_MARK: 1}, "merges": []}
    bare = load_with_tokenizers(dump_spec(spec | {"model": model, "added_tokens": []}), "")
    return [len(bare.encode(first)) - 1 for first in ("a", " ", SPACE_MARK)]


def _joins_words(left: bytes, right: bytes) -> bool:
    meeting = left.decode(errors="replace")[-1:] + right.decode(errors="replace")[:1]
    return _TWO_WORDS.fullmatch(meeting) is not None


@functools.cache
def _kinds(from_right: bool) -> np.ndarray:
    """Ask `tokenizers` for each character's kind, since its Unicode may be newer than Python's."""
    from tokenizers import Regex, normalizers, pre_tokenizers

    every = "".join(map(chr, [*range(0xD800), *range(0xE000, sys.maxunicode + 1)]))

    def only(kind: str, text: str) -> str:
        return normalizers.Replace(Regex(f"[^{kind}]+"), "").normalize_str(text)

    if from_right:  # the runs of numbers alternate with those of other characters
        numbers = "".join(run for run, _ in pre_tokenizers.Digits().pre_tokenize_str(every)[1::2])
    else:
        numbers = only(r"\p{N}", every)
    kinds = np.zeros(sys.maxunicode + 1, np.uint8)
    kinds[list(map(ord, numbers))] = NUMBER
    kinds[list(map(ord, only(r"\d", numbers)))] = DIGIT
    return kinds
