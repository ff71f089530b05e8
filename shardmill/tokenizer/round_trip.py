"""Finds text that does not survive a round trip: encoding it, and decoding the tokens.

Unicode normalization does not count as a loss, nor does the space that SentencePiece adds.
"""

import os
import unicodedata
from typing import Any

from shardmill.errors import ShardmillError
from shardmill.tokenizer.definition import SPACE_MARK, UTF8_BYTES, text_stages

_KEEPING_STAGES = {"NFC", "NFD", "NFKC", "NFKD", "ByteLevel", "Digits"}
_SHOWN_BEFORE, _SHOWN_AFTER = 15, 25  # characters around a loss


class LossError(ShardmillError):
    """The tokenizer loses part of a text. `index` is that text's position in its batch."""

    index = 0


def risky_bytes(spec: dict[str, Any], byte_level: bool, entries: list[bytes]) -> list[bytes] | None:
    """Return byte strings such that a text without any of them surely survives a round trip.

    For most tokenizers the list is empty. SmolLM2's lacks some control characters, and
    SentencePiece reads ▁ as a space. The result is None if any text is at risk, as with
    lower-casing or an unknown token.
    """
    model = spec["model"]
    stages = text_stages(spec)
    has_bytes = byte_level or model.get("byte_fallback")
    has_affix = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    if model.get("type") not in ("BPE", "Unigram", None) or not has_bytes or has_affix:
        return None
    if not all(map(_keeps_text, stages)):
        return None
    risky = sorted({bytes([byte]) for byte in UTF8_BYTES}.difference(entries))
    if any(SPACE_MARK in stage.values() for stage in stages):
        risky.append(SPACE_MARK.encode())
    for token in spec.get("added_tokens") or []:
        if (token.get("lstrip") or token.get("rstrip")) and not token.get("special"):
            risky.append(token["content"].encode())  # it swallows the white space beside it
    return risky


def first_loss(text: str, decoded: str) -> str | None:
    """Describe the first place at which a text does not come back, or return None if it does."""
    if decoded == text:
        return None
    wanted, got = (unicodedata.normalize("NFKC", each) for each in (text, decoded))
    if got in (wanted, f" {wanted}", wanted.removeprefix(" ")):
        return None
    if not wanted.startswith(" "):
        got = got.removeprefix(" ")
    at = len(os.path.commonprefix([wanted, got]))  # noqa: RUF071
    around = slice(max(at - _SHOWN_BEFORE, 0), at + _SHOWN_AFTER)
    return f"{wanted[around]!r} comes back as {got[around]!r}"


def _keeps_text(stage: dict[str, Any]) -> bool:
    """Whether a normalizer or a pre-tokenizer keeps every character of any text."""
    match stage["type"]:
        case "Split" | "Punctuation":
            # Inverted, it keeps what its pattern matches. The probe shows whether that is all.
            return stage.get("behavior") != "Removed" or stage.get("invert", False)
        case "Metaspace":
            return stage["replacement"] == SPACE_MARK
        case "Prepend":
            return stage["prepend"] in (" ", SPACE_MARK)
        case "Replace":
            return (stage["pattern"], stage["content"]) == ({"String": " "}, SPACE_MARK)
        case kind:
            return kind in _KEEPING_STAGES
