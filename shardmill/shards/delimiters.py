"""The tokens that open and close documents, and how to tell them from the data."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shardmill.shards.stream import Stream


@dataclass(frozen=True)
class Delimiters:
    bos_id: int | None = None
    eos_id: int | None = None

    @classmethod
    def on_side(cls, side: str, delimiter: int | None) -> "Delimiters":
        bos_id = delimiter if side in ("before", "both") else None
        return cls(bos_id, delimiter if side in ("after", "both") else None)

    @property
    def delimiter(self) -> int | None:
        return self.eos_id if self.bos_id is None else self.bos_id

    @property
    def side(self) -> str:
        if self.bos_id is None:
            return "none" if self.eos_id is None else "after"
        return "before" if self.eos_id is None else "both"

    def scan(self, stream: Stream, start: int, stop: int) -> np.ndarray:
        """Where the documents begin that begin from `start` up to `stop`."""
        if self.side == "none":
            return np.zeros(int(start == 0 < stop), np.int64)
        lead = min(start, 1)
        tokens = stream.read(start - lead, stop)
        if self.eos_id is None:
            return np.flatnonzero(tokens[lead:] == self.bos_id) + start
        begins = np.empty(len(tokens), bool)
        begins[:1] = self.bos_id is None
        np.equal(tokens[:-1], self.eos_id, out=begins[1:])
        if self.bos_id == self.eos_id:
            begins[:1] = True
            begins &= tokens == self.bos_id
        elif self.bos_id is not None:
            begins |= tokens == self.bos_id
        return np.flatnonzero(begins[lead:]) + start


def marks_by_index(
    firsts: np.ndarray, lasts: np.ndarray, candidates: Sequence[int] | None
) -> Delimiters:
    """The candidates that most documents of a sample begin with, and end with."""

    def shared(tokens: np.ndarray) -> int | None:
        for token, count in Counter(tokens.tolist()).most_common(1):
            if candidates is not None and token in candidates and count > len(tokens) / 2:
                return token
            # With no vocabulary to ask, it takes many documents to tell a mark from a full stop.
            if candidates is None and count == len(tokens) >= 16:
                return token
        return None

    return Delimiters(shared(firsts), shared(lasts))


def marks_by_scan(
    sample: np.ndarray, last: int, candidates: Sequence[int], usual_side: str, is_fixed: bool
) -> Delimiters | None:
    """From the start of a stream and its last token. None if no candidate occurs.

    `usual_side` decides where the ends of the stream do not, and always if `is_fixed`.
    """
    present = [token for token in candidates if np.any(sample == token)]
    if not present:
        return None
    for eos_id in present:
        followers = sample[1:][sample[:-1] == eos_id]
        for bos_id in present:
            if bos_id == eos_id:
                continue
            if np.mean(followers == bos_id) > 0.5 if len(followers) else sample[0] == bos_id:
                return Delimiters(bos_id, eos_id)
    delimiter = present[0]
    if is_fixed:
        return Delimiters.on_side(usual_side, delimiter)
    opens, closes = sample[0] == delimiter, last == delimiter
    inner = np.flatnonzero(sample[1:-1] == delimiter) + 1
    is_paired = (sample[inner - 1] == delimiter) ^ (sample[inner + 1] == delimiter)
    if np.all(is_paired) and (len(inner) > 8 or (opens and closes)):
        return Delimiters(delimiter, delimiter)
    side = usual_side if opens == closes else "before" if opens else "after"
    return Delimiters.on_side(side, delimiter)
