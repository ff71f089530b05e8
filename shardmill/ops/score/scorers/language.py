"""`language` gives a text's language as a code, such as "en", by the library py3langid."""

from functools import cache
from typing import Any

import pyarrow as pa

from shardmill.ops.curate.workspace import Texts
from shardmill.ops.score.options import LANGUAGE
from shardmill.ops.score.scorers.base import Scorer
from shardmill.storage.checksums import file_checksum

# A longer text than these pieces is judged by them alone, so a book costs as much as a page.
_PIECES, _PIECE_BYTES = 8, 384
_LEAST_CONFIDENCE = 0.2  # below it, the library answers "und", the code for undetermined


class LanguageScorer(Scorer):
    name = LANGUAGE
    task_tokens = 1 << 19

    def __init__(self) -> None:
        from py3langid import langid

        self.digest = file_checksum(langid.MODEL_DIR / langid.MODEL_FILE)

    def score(self, texts: Texts) -> pa.Array:
        classify = _identifier().classify
        return pa.array([classify(_sample(utf8))[0] for utf8 in texts.each()], pa.string())


@cache
def _identifier() -> Any:
    from py3langid import langid

    return langid.LanguageIdentifier.from_model_file(
        langid.MODEL_FILE, norm_probs=True, min_confidence=_LEAST_CONFIDENCE
    )


def _sample(utf8: memoryview) -> str:
    """Return all of a short text, or else a piece from the middle of each part of it."""
    if len(utf8) <= _PIECES * _PIECE_BYTES:
        return str(utf8, "utf-8", "ignore")
    part = len(utf8) // _PIECES
    starts = (number * part + (part - _PIECE_BYTES) // 2 for number in range(_PIECES))
    return " ".join(str(utf8[start : start + _PIECE_BYTES], "utf-8", "ignore") for start in starts)
