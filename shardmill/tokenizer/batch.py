"""Many texts' tokens in one flat array."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class TokenBatch:
    """Text `i` is `tokens[offsets[i]:offsets[i + 1]]`. `mask` is 1 on tokens to train on."""

    tokens: np.ndarray
    offsets: np.ndarray
    mask: np.ndarray | None = None

    @classmethod
    def join(cls, texts: Sequence[Sequence[int] | np.ndarray], dtype: np.dtype) -> "TokenBatch":
        offsets = np.cumsum([0, *map(len, texts)], dtype=np.int64)
        tokens = np.empty(offsets[-1], dtype)
        for text, (start, stop) in zip(texts, itertools.pairwise(offsets.tolist()), strict=True):
            tokens[start:stop] = text
        return cls(tokens, offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        index = range(len(self))[index]
        return self.tokens[self.offsets[index] : self.offsets[index + 1]]

    def delimited(self, delimiter: int, dtype: np.dtype, *, after: bool = False) -> "TokenBatch":
        """The same texts as `dtype`, each with the delimiter before it, or after it."""
        # Joining bytes is several times faster than np.insert, which masks every token.
        data, edges = self.tokens.astype(dtype, copy=False).data, self.offsets.tolist()
        texts = map(data.__getitem__, map(slice, edges, edges[1:]))
        parts: list[bytes | memoryview] = [*texts, b""] if after else [b"", *texts]
        joined = bytearray(np.array(delimiter, dtype).tobytes()).join(parts)
        return TokenBatch(np.frombuffer(joined, dtype), self.offsets + np.arange(len(edges)))
