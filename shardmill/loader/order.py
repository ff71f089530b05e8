"""Shuffle any number of items in constant memory, by computing where each one goes."""

import math

import numpy as np
import xxhash

# Every saved loader state depends on this exact function. Changing it needs a new state version.
_ROUNDS = 8
_SHORTEST_SIDE = 4  # a smaller grid mixes badly
_MULTIPLIERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)  # SplitMix64's


class Permutation:
    """A shuffle of range(size), which `key` chooses. Index it with an array of integers.

    A Feistel network permutes the cells of a near-square grid with room for `size`. The few values
    that land outside the range go through again until they are inside.
    """

    def __init__(self, size: int, *key: int) -> None:
        self._size = size
        self._width = max(math.isqrt(size), _SHORTEST_SIDE)
        self._height = max(-(-size // self._width), _SHORTEST_SIDE)
        # Hash the key's parts. With their sum, seed 1 in epoch 0 would repeat seed 0 in epoch 1.
        name = ",".join(map(str, key)).encode()
        self._keys = [np.uint64(xxhash.xxh3_64_intdigest(name, seed)) for seed in range(_ROUNDS)]

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        indices = np.asarray(indices)
        if indices.size and not 0 <= indices.min() <= indices.max() < self._size:
            raise IndexError(f"an index is outside a permutation of {self._size} items")
        values = self._scramble(indices.astype(np.uint64).ravel())
        outside = np.flatnonzero(values >= self._size)
        while outside.size:
            values[outside] = self._scramble(values[outside])
            outside = outside[values[outside] >= self._size]
        return values.astype(np.int64).reshape(indices.shape)

    def _scramble(self, values: np.ndarray) -> np.ndarray:
        left, right = np.divmod(values, self._width)
        for key, side in zip(self._keys, (self._height, self._width) * (_ROUNDS // 2), strict=True):
            mixed = (right + key) * _MULTIPLIERS[0]
            mixed = (mixed ^ (mixed >> 31)) * _MULTIPLIERS[1]
            moved = left + ((mixed >> 32) * side >> 32)
            # This is moved % side with no division. If moved < side, the difference wraps around.
            left, right = right, np.minimum(moved, moved - side)
        return left * self._width + right
