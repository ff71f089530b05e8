"""The tokens that open and close documents, and how to tell them from the data."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shardmill.store.stream import Stream


@dataclass(frozen=True)
class Marks:
    opening: int | None = None
    closing: int | None = None

    @classmethod
    def on_side(cls, side: str, delimiter: int | None) -> "Marks":
        opening = delimiter if side in ("before", "both") else None
        return cls(opening, delimiter if side in ("after", "both") else None)

    @property
    def delimiter(self) -> int | None:
        return self.closing if self.opening is None else self.opening

    @property
    def side(self) -> str:
        if self.opening is None:
            return "none" if self.closing is None else "after"
        return "before" if self.closing is None else "both"

    def scan(self, stream: Stream, start: int, stop: int) -> np.ndarray:
        """Where the documents begin that begin from `start` up to `stop`."""
        if self.side == "none":
            return np.zeros(int(start == 0 < stop), np.int64)
        lead = min(start, 1)
        tokens = stream.read(start - lead, stop)
        if self.closing is None:
            return np.flatnonzero(tokens[lead:] == self.opening) + start
        begins = np.empty(len(tokens), bool)
        begins[:1] = self.opening is None
        np.equal(tokens[:-1], self.closing, out=begins[1:])
        if self.opening == self.closing:
            begins[:1] = True
            begins &= tokens == self.opening
        elif self.opening is not None:
            begins |= tokens == self.opening
        return np.flatnonzero(begins[lead:]) + start


def marks_by_index(
    firsts: np.ndarray, lasts: np.ndarray, candidates: Sequence[int] | None
) -> Marks:
    """The candidates that most documents of a sample begin with, and end with."""

    def shared(tokens: np.ndarray) -> int | None:
        for token, count in Counter(tokens.tolist()).most_common(1):
            if candidates is not None and token in candidates and count > len(tokens) / 2:
                return token
            # With no vocabulary to ask, it takes many documents to tell a mark from a full stop.
            if candidates is None and count == len(tokens) >= 16:
                return token
        return None

    return Marks(shared(firsts), shared(lasts))


def marks_by_scan(
    sample: np.ndarray, last: int, candidates: Sequence[int], usual_side: str, is_fixed: bool
) -> Marks | None:
    """From the start of a stream and its last token. None if no candidate occurs.

    `usual_side` decides where the ends of the stream do not, and always if `is_fixed`.
    """
    present = [token for token in candidates if np.any(sample == token)]
    if not present:
        return None
    for closing in present:
        followers = sample[1:][sample[:-1] == closing]
        for opening in present:
            if opening == closing:
                continue
            if np.mean(followers == opening) > 0.5 if len(followers) else sample[0] == opening:
                return Marks(opening, closing)
    delimiter = present[0]
    if is_fixed:
        return Marks.on_side(usual_side, delimiter)
    opens, closes = sample[0] == delimiter, last == delimiter
    inner = np.flatnonzero(sample[1:-1] == delimiter) + 1
    is_paired = (sample[inner - 1] == delimiter) ^ (sample[inner + 1] == delimiter)
    if np.all(is_paired) and (len(inner) > 8 or (opens and closes)):
        return Marks(delimiter, delimiter)
    side = usual_side if opens == closes else "before" if opens else "after"
    return Marks.on_side(side, delimiter)
