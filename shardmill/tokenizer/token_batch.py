"""The tokens of many texts, in one flat array."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class TokenBatch:
    """Text `i` of the batch is `tokens[offsets[i]:offsets[i + 1]]`."""

    tokens: np.ndarray  # (tokens,)
    offsets: np.ndarray  # (texts + 1,)
    mask: np.ndarray | None = None  # (tokens,): 1 for each token that is trained on

    @classmethod
    def join(cls, texts: Sequence[Sequence[int] | np.ndarray], dtype: np.dtype) -> "TokenBatch":
        """Make a batch from each text's tokens."""
        offsets = np.cumsum([0, *map(len, texts)], dtype=np.int64)
        tokens = np.empty(offsets[-1], dtype)
        for text, (start, stop) in zip(texts, itertools.pairwise(offsets.tolist()), strict=True):
            tokens[start:stop] = text
        return cls(tokens, offsets)

    @classmethod
    def of_ranges(cls, tokens: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> "TokenBatch":
        """Make a batch by copying these ranges of one array."""
        ranges = map(tokens.data.__getitem__, map(slice, starts.tolist(), stops.tolist()))
        joined = np.frombuffer(bytearray().join(ranges), tokens.dtype)
        return cls(joined, np.append(0, np.cumsum(stops - starts)))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        index = range(len(self))[index]  # checks the bounds, and resolves a negative index
        return self.tokens[self.offsets[index] : self.offsets[index + 1]]

    def replaced(self, texts: Mapping[int, np.ndarray]) -> "TokenBatch":
        """Return a copy in which the texts at these indices have other tokens."""
        return TokenBatch.join([texts.get(n, self[n]) for n in range(len(self))], self.tokens.dtype)

    def delimited(self, delimiter: int, dtype: np.dtype, *, after: bool = False) -> "TokenBatch":
        """Return a copy as `dtype`, with the delimiter before each text, or `after` it."""
        # Joining bytes is several times faster than np.insert, which masks every token.
        data, edges = self.tokens.astype(dtype, copy=False).data, self.offsets.tolist()
        texts = map(data.__getitem__, map(slice, edges, edges[1:]))
        parts: list[bytes | memoryview] = [*texts, b""] if after else [b"", *texts]
        joined = bytearray(np.array(delimiter, dtype).tobytes()).join(parts)
        return TokenBatch(np.frombuffer(joined, dtype), self.offsets + np.arange(len(edges)))
