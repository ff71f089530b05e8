"""Scratch files between encoding and assembly: tokens, then mask, starts and origins.

They are checksummed and never synced: making a lost one again is cheaper than syncing them all.
"""

from typing import BinaryIO

import numpy as np

from shardmill.jobs.job import Encoded
from shardmill.jobs.orders import Part, Segment
from shardmill.shards.manifest import ORIGIN, ChecksumWriter, checksum
from shardmill.shards.writer import Chunk, Writer


class PartWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._tokens = ChecksumWriter(file), 0
        self._masks: list[np.ndarray] = []
        self._starts: list[np.ndarray] = []
        self._origins: list[np.ndarray] = []

    def add(self, encoded: Encoded, chosen: np.ndarray) -> None:
        batch = encoded.tokens
        edges = np.flatnonzero(np.diff(chosen, prepend=False, append=False))
        for start, stop in batch.offsets[edges].reshape(-1, 2).tolist():
            self._file.write(batch.tokens[start:stop])
            if batch.mask is not None:
                self._masks.append(batch.mask[start:stop])
        lengths = np.diff(batch.offsets)[chosen]
        starts = self._tokens + np.cumsum(lengths) - lengths
        self._starts.append(starts[encoded.begins[chosen]].astype("<i8"))
        self._origins.append(encoded.origins[chosen & encoded.begins])
        self._tokens += int(lengths.sum())

    def finish(self) -> Part:
        for array in (*self._masks, *self._starts, *self._origins):
            self._file.write(array)
        return Part(self._tokens, sum(map(len, self._starts)), self._file.checksum)


def read_part(writer: Writer, segment: Segment) -> Chunk | None:
    """The whole part that a segment lies in, or None if it is gone or damaged."""
    part, data = segment.part, writer.work.read_if_present(segment.name)
    if data is None or checksum(data) != part.xxh3:
        return None
    layout = [
        (writer.vocabulary.dtype, part.tokens),
        (np.dtype("u1"), part.tokens * writer.has_mask),
        (np.dtype("<i8"), part.documents),
        (ORIGIN, part.documents),
    ]
    arrays, offset = [], 0
    for dtype, count in layout:
        arrays.append(np.frombuffer(data, dtype, count, offset))
        offset += arrays[-1].nbytes
    tokens, mask, starts, origins = arrays
    return Chunk(tokens, starts, origins, mask if writer.has_mask else None)


def cut_out(part: Chunk, segment: Segment) -> Chunk:
    tokens = slice(segment.start, segment.stop)
    documents = slice(*part.starts.searchsorted([segment.start, segment.stop]))
    origins = part.origins[documents].copy()
    origins["number"] += segment.rows_before
    mask = None if part.mask is None else part.mask[tokens]
    return Chunk(part.tokens[tokens], part.starts[documents] - segment.start, origins, mask)
