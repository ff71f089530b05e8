"""Megatron's pair: bare tokens in X.bin, and where its sequences and documents begin in X.idx."""

import struct
from dataclasses import dataclass

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.io.folder import Folder

MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type, sequences, documents + 1
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<u4", 5: "<i8", 8: "<u2"}  # 4 is int32: the same bytes


def index_name(name: str) -> str:
    return f"{name.removesuffix('.bin')}.idx"


def index_bytes(starts: np.ndarray, tokens: int, dtype: np.dtype) -> bytes:
    """An index with one sequence to a document."""
    code = 8 if dtype.itemsize == 2 else 4
    arrays = (
        np.diff(starts, append=tokens).astype("<i4"),
        starts.astype("<i8") * dtype.itemsize,
        np.arange(len(starts) + 1, dtype="<i8"),
    )
    header = _HEADER.pack(MAGIC, 1, code, len(starts), len(starts) + 1)
    return header + b"".join(array.tobytes() for array in arrays)


@dataclass(frozen=True)
class MegatronIndex:
    folder: Folder
    name: str
    dtype: np.dtype
    sequences: int
    documents: int

    @classmethod
    def open(cls, folder: Folder, name: str, size: int, data_size: int) -> "MegatronIndex":
        head = folder.read(name, 0, min(size, _HEADER.size)).ljust(_HEADER.size, b"\0")
        magic, version, code, sequences, entries = _HEADER.unpack(head)
        place = folder.path(name)
        if (magic, version) != (MAGIC, 1) or code not in _TYPES:
            raise ShardmillError(f"{place} is not a Megatron index of version 1 over token ids")
        if size < _HEADER.size + 12 * sequences + 8 * entries:
            raise ShardmillError(f"{place} is truncated. Copy or make it again")
        index = cls(folder, name, np.dtype(_TYPES[code]), sequences, max(entries - 1, 0))
        if (expected := index._data_size()) != data_size:
            fault = "is truncated" if data_size < expected else "is too long"
            raise ShardmillError(
                f"the .bin file of {place} {fault}: it has {data_size:,} bytes, not {expected:,}"
            )
        return index

    def read(self, first: int, stop: int) -> np.ndarray:
        sequences = self._array(12 * self.sequences, "<i8", first, stop)
        sequences = sequences[sequences < self.sequences]  # an empty document at the very end
        if not len(sequences):
            return sequences
        low = int(sequences.min())
        offsets = self._array(4 * self.sequences, "<i8", low, int(sequences.max()) + 1)
        return offsets[sequences - low] // self.dtype.itemsize

    def _data_size(self) -> int:
        if not (count := self.sequences):
            return 0
        length = int(self._array(0, "<i4", count - 1, count)[0])
        return (
            int(self._array(4 * count, "<i8", count - 1, count)[0]) + length * self.dtype.itemsize
        )

    def _array(self, offset: int, dtype: str, first: int, stop: int) -> np.ndarray:
        start, width = _HEADER.size + offset, np.dtype(dtype).itemsize
        data = self.folder.read(self.name, start + first * width, start + stop * width)
        return np.frombuffer(data, dtype)
