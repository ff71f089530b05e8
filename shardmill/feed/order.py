"""A shuffle of any size in constant memory."""

import numpy as np
import xxhash

# Every saved loader state depends on this exact function. Changing it needs a new state version.
_ROUNDS = 8
_MULTIPLIERS = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)  # SplitMix64's


class Permutation:
    """A keyed bijection of range(size). Index it with an array of integers.

    A Feistel network permutes the next power of four, and a value that lands outside the range goes
    through again until it is inside.
    """

    def __init__(self, size: int, *key: int) -> None:
        self._size = size
        self._half_bits = max(((size - 1).bit_length() + 1) // 2, 2)
        # Hashed, not added: seed 1 in epoch 0 must not repeat seed 0 in epoch 1.
        name = ",".join(map(str, key)).encode()
        self._keys = [np.uint64(xxhash.xxh3_64_intdigest(name, seed)) for seed in range(_ROUNDS)]

    def __len__(self) -> int:
        return self._size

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
        left, right = values >> self._half_bits, values & ((1 << self._half_bits) - 1)
        for key in self._keys:
            mixed = (right + key) * _MULTIPLIERS[0]
            mixed = (mixed ^ (mixed >> 31)) * _MULTIPLIERS[1]
            left, right = right, left ^ (mixed >> (64 - self._half_bits))
        return (left << self._half_bits) | right


def permutation(size: int, seed: int, epoch: int, *part: int) -> Permutation:
    """The order of `size` items in one epoch. `part` tells several shuffles of an epoch apart."""
    return Permutation(size, seed, epoch, *part)
