"""Checks the layout of a fastText model's file, and reads its labels without loading it.

The library trusts every size in a file. Given a damaged one, it fills the memory, crashes, or
scores with weights that were never read.
"""

import mmap
import struct
from pathlib import Path

import numpy as np

from shardmill.errors import ShardmillError

_MAGIC = struct.pack("<i", 793712314)
_NEWEST_VERSION, _SUPERVISED = 12, 3
_LOSSES = (1, 2, 3, 4)
_CENTROIDS = 256  # in each part of a quantizer
_LONGEST_NGRAM = 64


class _Damaged(Exception):
    pass


class _Cursor:
    """Reads a file's fields in order."""

    def __init__(self, data: mmap.mmap) -> None:
        self.data, self.position = data, 0

    def skip(self, size: int) -> int:
        """Move past so many bytes, and return where they begin."""
        _require(0 <= size <= len(self.data) - self.position)
        self.position += size
        return self.position - size

    def read(self, layout: str) -> tuple:
        return struct.unpack_from(layout, self.data, self.skip(struct.calcsize(layout)))

    def word(self) -> bytes:
        start = self.skip(self.data.find(b"\0", self.position) - self.position)
        return self.data[start : self.skip(1)]


def read_labels(path: Path, name: str) -> list[str]:
    """Return the labels of a whole, supervised model. Messages call the file `name`."""
    with path.open("rb") as file:
        if file.read(len(_MAGIC)) != _MAGIC:
            raise ShardmillError(
                f"{name} is neither a fastText model nor a file from fit-classifier. For a "
                "transformers classifier, give its folder"
            )
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            try:
                return _read_model(_Cursor(data), name)
            except _Damaged:
                raise ShardmillError(
                    f"{name} is a fastText model that is damaged or cut short. Copy it again"
                ) from None


def _read_model(file: _Cursor, name: str) -> list[str]:
    version, width, word_ngrams, loss, kind, buckets, longest = file.read("<4xii16x4i4xi12x")
    if kind != _SUPERVISED:
        raise ShardmillError(f"{name} holds fastText's word vectors, and is no classifier")
    _require(version <= _NEWEST_VERSION and width > 0 and loss in _LOSSES and buckets >= 0)
    _require(0 <= longest <= _LONGEST_NGRAM and word_ngrams <= _LONGEST_NGRAM)
    _require(buckets > 0 or (word_ngrams <= 1 and not longest))

    entries, words, label_count, kept_buckets = file.read("<3i8xq")
    _require(words >= 0 and label_count > 0 and entries == words + label_count)
    labels = []
    for number in range(entries):
        word, (count, is_label) = file.word(), file.read("<qb")
        _require(count > 0 and is_label == (number >= words))
        if is_label:
            labels.append(word.decode(errors="replace"))
    if kept_buckets >= 0:  # a quantized model may keep only some, and lists the row of each
        start = file.skip(8 * kept_buckets)
        rows = np.frombuffer(file.data[start : file.position], "<u4")[1::2]
        _require(bool(np.all(rows < kept_buckets)))
        buckets = kept_buckets

    (is_quantized,) = file.read("?")
    _require(is_quantized or kept_buckets < 0)
    _skip_matrix(file, words + buckets, width, is_quantized)
    (is_output_quantized,) = file.read("?")
    _skip_matrix(file, label_count, width, is_quantized and is_output_quantized)
    _require(file.position == len(file.data))
    return labels


def _skip_matrix(file: _Cursor, rows: int, width: int, is_quantized: bool) -> None:
    if not is_quantized:
        _require(file.read("<qq") == (rows, width))
        file.skip(4 * rows * width)
        return
    has_norms, *shape, codes = file.read("<?qqi")
    file.skip(codes)
    _require(shape == [rows, width] and codes == rows * _skip_quantizer(file, width))
    if has_norms:
        file.skip(rows)
        _skip_quantizer(file, 1)


def _skip_quantizer(file: _Cursor, width: int) -> int:
    """Move past a product quantizer, and return into how many parts it cuts a row."""
    own_width, parts, part_width, last_width = file.read("<4i")
    _require(parts > 0 and 0 < last_width <= part_width)
    _require(own_width == width == (parts - 1) * part_width + last_width)
    file.skip(4 * _CENTROIDS * width)
    return parts


def _require(holds: bool) -> None:
    if not holds:
        raise _Damaged
