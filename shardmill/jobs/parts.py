"""Parts: the scratch files that hold encoded tokens until they are assembled into shards.

A part holds its tokens, then their loss mask, then each document's start and origin, and then any
columns. It has a checksum and is never synced, because encoding a lost part again is cheaper than
syncing them all.
"""

from typing import Any, BinaryIO, NamedTuple

import numpy as np

from shardmill.jobs.calls import LostWork
from shardmill.jobs.journal import Part, SegmentId
from shardmill.jobs.tasks import EncodedBatch
from shardmill.shards.manifest.manifest import ORIGIN
from shardmill.shards.writer import Chunk, Writer
from shardmill.storage.checksums import ChecksumWriter, checksum


class PartSlice(NamedTuple):
    """A range of one part's tokens."""

    segment: SegmentId
    split: str  # the part's split. With --val-tokens, a slice of a train part may go to val.
    part: Part
    start: int
    stop: int
    rows_before: int  # the rows in earlier pieces of its file, to add to its origins

    @property
    def name(self) -> str:
        return self.segment.part_name(self.split)


class LostParts(LostWork):
    """Parts are gone or damaged, as after a power cut. The arguments are their `PartSlice`s."""


class PartWriter:
    """Writes one part. Tokens go to the file at once, and the rest when it is finished."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = ChecksumWriter(file)
        self._tokens = 0
        self._masks: list[np.ndarray] = []
        self._starts: list[np.ndarray] = []
        self._origins: list[np.ndarray] = []
        self._columns: list[Any] = []

    def add(self, encoded: EncodedBatch, chosen: np.ndarray) -> None:
        """Append the documents for which `chosen` is true."""
        batch = encoded.tokens
        # Each run of chosen documents is written in one call.
        run_edges = np.flatnonzero(np.diff(chosen, prepend=False, append=False))
        for start, stop in batch.offsets[run_edges].reshape(-1, 2).tolist():
            self._file.write(batch.tokens[start:stop])
            if batch.mask is not None:
                self._masks.append(batch.mask[start:stop])
        lengths = np.diff(batch.offsets)[chosen]
        starts = self._tokens + np.cumsum(lengths) - lengths
        self._starts.append(starts[encoded.begins[chosen]].astype("<i8"))
        self._origins.append(encoded.origins[chosen & encoded.begins])
        if encoded.columns is not None:
            self._columns.append(encoded.columns.filter(chosen[encoded.begins]))
        self._tokens += int(lengths.sum())

    def finish(self) -> Part:
        for array in (*self._masks, *self._starts, *self._origins):
            self._file.write(array)
        if self._columns:
            from shardmill.shards import columns

            self._file.write(columns.to_bytes(columns.joined(self._columns)))
        return Part(self._tokens, sum(map(len, self._starts)), self._file.checksum)


def read_part(writer: Writer, part_slice: PartSlice) -> Chunk | None:
    """Read the whole part that a slice lies in. Return None if it is gone or damaged."""
    part, data = part_slice.part, writer.work.read_if_present(part_slice.name)
    if data is None or checksum(data) != part.xxh3:
        return None
    layout = [
        (writer.vocabulary.dtype, part.tokens),
        (np.dtype("u1"), part.tokens if writer.has_mask else 0),
        (np.dtype("<i8"), part.documents),
        (ORIGIN, part.documents),
    ]
    arrays, offset = [], 0
    for dtype, count in layout:
        arrays.append(np.frombuffer(data, dtype, count, offset))
        offset += arrays[-1].nbytes
    tokens, mask, starts, origins = arrays
    chunk = Chunk(tokens, starts, origins, mask if writer.has_mask else None)
    if writer.columns:
        from shardmill.shards import columns

        return chunk._replace(columns=columns.from_bytes(data[offset:]))
    return chunk


def cut_part(whole: Chunk, part_slice: PartSlice) -> Chunk:
    """Return a slice's tokens, and the documents that begin among them."""
    start, stop = part_slice.start, part_slice.stop
    first, end = whole.starts.searchsorted([start, stop])
    origins = whole.origins[first:end].copy()
    origins["number"] += part_slice.rows_before
    mask = None if whole.mask is None else whole.mask[start:stop]
    columns = None if whole.columns is None else whole.columns[first:end]
    return Chunk(whole.tokens[start:stop], whole.starts[first:end] - start, origins, mask, columns)
