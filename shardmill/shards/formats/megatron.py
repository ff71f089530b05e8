"""Megatron's pair: bare tokens in X.bin, and where its sequences and documents begin in X.idx."""

import struct
from dataclasses import dataclass

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.shards.formats.base import Candidate, Format, Shard, Vocabulary, check_length
from shardmill.storage.folder import Folder

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type, sequences, documents + 1
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<u4", 5: "<i8", 8: "<u2"}  # 4 is int32: the same bytes


@dataclass(frozen=True)
class MegatronIndex:
    """An .idx file. After its header come three arrays.

    They hold each sequence's length (int32), its byte offset (int64), and each document's first
    sequence (int64).
    """

    folder: Folder
    name: str
    dtype: np.dtype
    sequences: int
    listed_documents: int  # 0 if its writer never ended one. Each sequence is then a document.

    @property
    def documents(self) -> int:
        return self.listed_documents or self.sequences

    def read(self, first: int, stop: int) -> np.ndarray:
        if self.listed_documents:
            sequences = self._array(12 * self.sequences, "<i8", first, stop)
        else:
            sequences = np.arange(first, stop)
        sequences = sequences[sequences < self.sequences]  # drop an empty document at the very end
        if not len(sequences):
            return sequences
        low = int(sequences.min())
        offsets = self._array(4 * self.sequences, "<i8", low, int(sequences.max()) + 1)
        return offsets[sequences - low] // self.dtype.itemsize

    def data_bytes(self) -> int:
        """Return the size that the .bin file should have."""
        if not (count := self.sequences):
            return 0
        offset = int(self._array(4 * count, "<i8", count - 1, count)[0])
        return offset + int(self._array(0, "<i4", count - 1, count)[0]) * self.dtype.itemsize

    def _array(self, offset: int, dtype: str, first: int, stop: int) -> np.ndarray:
        """Read items `first` up to `stop` of the array that lies `offset` bytes past the header."""
        start, width = _HEADER.size + offset, np.dtype(dtype).itemsize
        data = self.folder.read(self.name, start + first * width, start + stop * width)
        return np.frombuffer(data, dtype)


def _detect(file: Candidate) -> Shard | None:
    (name,) = FORMAT.companion_names(file.name)
    if name not in file.files:
        return None
    path, size = file.folder.path(name), file.files[name].size
    head = file.folder.read(name, 0, min(size, _HEADER.size)).ljust(_HEADER.size, b"\0")
    magic, version, code, sequences, entries = _HEADER.unpack(head)
    if magic.startswith(b"TNTIDX"):
        raise ShardmillError(
            f"{path} is an index of fairseq's and old Megatron's `lazy` or `cached` kind, which "
            "is not read. Make the pair again with `--dataset-impl mmap`"
        )
    if (magic, version) != (_MAGIC, 1) or code not in _TYPES:
        raise ShardmillError(f"{path} is not a Megatron index of version 1 over token ids")
    if size < _HEADER.size + 12 * sequences + 8 * entries:
        raise ShardmillError(f"{path} is truncated. Copy or make it again")
    index = MegatronIndex(file.folder, name, np.dtype(_TYPES[code]), sequences, max(entries - 1, 0))
    check_length(file.path, file.size, index.data_bytes(), name, "bytes")
    return file.as_shard("megatron", index.dtype, index=index, side_files=file.stats(name))


def _companions(edges: np.ndarray, vocabulary: Vocabulary) -> list[bytes]:
    """Return an .idx file in which each document is one sequence."""
    width, documents = vocabulary.dtype.itemsize, len(edges) - 1
    arrays = (
        np.diff(edges).astype("<i4"),
        edges[:-1].astype("<i8") * width,
        np.arange(documents + 1, dtype="<i8"),
    )
    header = _HEADER.pack(_MAGIC, 1, 8 if width == 2 else 4, documents, documents + 1)
    return [header + b"".join(array.tobytes() for array in arrays)]


FORMAT = Format(
    "megatron",
    ".bin",
    _detect,
    companion_suffixes=(".idx",),
    stem=lambda name: name.removesuffix(".bin"),
    companions=_companions,
)
