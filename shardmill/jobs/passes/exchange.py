"""An exchange regroups rows between the tasks of one pass and those of the next, on the disk.

Each row names its *partition*. A sender writes *spill files*: scratch files with one piece for each
partition. A receiver reads its piece of every spill file, so it gets rows in the order of sending.

With very many partitions, the pieces would be too small to read efficiently. A piece then holds a
group of partitions, and each further round of reading and writing splits every group again. So
reads and writes stay large at any size of data.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shardmill.jobs.passes.runner import Passes
from shardmill.jobs.passes.scratch import Scratch
from shardmill.jobs.tasks import task_bytes_for

SPILL_BYTES = 16 << 20  # the usual size of a spill file
FAN_OUT = 256  # the most pieces that a spill file has
_SMALLEST_PARTITION = 1 << 20  # bytes


class RowChunk(NamedTuple):
    """Some rows of an exchange. If they have a field `size`, each owns so many bytes of `data`."""

    rows: np.ndarray
    data: np.ndarray = np.zeros(0, np.uint8)

    @classmethod
    def join(cls, chunks: Sequence["RowChunk"]) -> "RowChunk":
        # Joining the rows as bytes is many times faster than joining them field by field.
        rows = np.concatenate([chunk.rows.view(np.uint8) for chunk in chunks])
        data = np.concatenate([chunk.data for chunk in chunks])
        return cls(rows.view(chunks[0].rows.dtype), data)

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes + self.data.nbytes

    @property
    def offsets(self) -> np.ndarray:
        """Return where each row's bytes begin in `data`, and then where the last row's end."""
        if not len(self.data):
            return np.zeros(len(self.rows) + 1, np.int64)
        return np.append(0, self.rows["size"].cumsum())

    def take(self, indices: np.ndarray) -> "RowChunk":
        """Return a copy of the rows at these indices, with their data."""
        if not len(self.data):
            return RowChunk(self.rows.take(indices))
        offsets = self.offsets
        ranges = map(slice, offsets[indices].tolist(), offsets[indices + 1].tolist())
        data = bytearray().join(map(self.data.data.__getitem__, ranges))
        return RowChunk(self.rows.take(indices), np.frombuffer(data, np.uint8))


class Inbox(NamedTuple):
    """Where one partition's rows are: in the same piece of each of these spill files."""

    exchange: "Exchange"
    partition: int  # or, before the last round, the number of a group of partitions
    files: list[str]

    def receive(self) -> Iterator[RowChunk]:
        """Yield the rows, in the order in which they were sent."""
        for piece in self.exchange.scratch.read_each(self.files, self.partition % FAN_OUT):
            if count := int.from_bytes(piece[:8], "little"):
                rows = np.frombuffer(piece, self.exchange.dtype, count, offset=8)
                yield RowChunk(rows, np.frombuffer(piece, np.uint8, offset=8 + rows.nbytes))


@dataclass(frozen=True)
class Exchange:
    """One pass's tasks `send`, the driver calls `deliver`, and the next pass reads each inbox."""

    scratch: Scratch
    name: str  # of its folder in `scratch`
    dtype: np.dtype  # of the rows, which have a field `partition`
    partitions: int

    def send(self, task: int, chunks: Iterable[RowChunk], stride: int | None = None) -> list[str]:
        """Write rows to spill files, and return their names. A piece holds `stride` partitions."""
        stride = stride or self._first_stride
        piece_count = min(-(-self.partitions // stride), FAN_OUT)
        files: list[str] = []
        for chunk in in_large_chunks(chunks):
            pieces = (chunk.rows["partition"] // stride % FAN_OUT).astype(np.uint16)
            chunk = chunk.take(np.argsort(pieces, kind="stable"))
            rows, data, offsets = chunk.rows, chunk.data, chunk.offsets
            stops = np.bincount(pieces, minlength=piece_count).cumsum().tolist()
            # A piece holds the number of its rows, then the rows, then their data.
            contents = [
                [np.array([b - a], "<i8"), rows[a:b], data[offsets[a] : offsets[b]]]
                for a, b in itertools.pairwise([0, *stops])
            ]
            files.append(f"{self.name}/{stride}/{task}-{len(files)}")
            self.scratch.write(files[-1], *contents)
        return files

    def deliver(self, passes: Passes, sent: Iterable[list[str]]) -> list[Inbox]:
        """Return each partition's inbox, given what `send` returned in each task.

        If pieces still hold groups of partitions, this first runs the passes that split them.
        """
        files_by_group, stride = [list(itertools.chain(*sent))], self._first_stride
        while True:
            groups = range(-(-self.partitions // stride))
            inboxes = [Inbox(self, group, files_by_group[group // FAN_OUT]) for group in groups]
            if stride == 1:
                return inboxes
            # A task splits one group's piece of at most FAN_OUT files.
            shares = [
                inbox._replace(files=inbox.files[first : first + FAN_OUT])
                for inbox in inboxes
                for first in range(0, len(inbox.files), FAN_OUT)
            ]
            finer = stride // FAN_OUT
            tasks = [(task, share, finer) for task, share in enumerate(shares)]
            results = passes.run(f"{self.name} by {finer}", _split_group, tasks)
            passes.discard(f"{self.name}/{stride}")
            files_by_group, stride = [[] for _ in groups], finer
            for share, files in zip(shares, results, strict=True):
                files_by_group[share.partition] += files

    def partition_of(self, hashes: np.ndarray) -> np.ndarray:
        """Spread 64-bit hashes evenly over the partitions, with the lowest in the first."""
        return (hashes >> 32) * self.partitions >> 32

    @property
    def _first_stride(self) -> int:
        """Return how many partitions a sender's piece holds. It is a power of FAN_OUT."""
        stride = 1
        while stride * FAN_OUT < self.partitions:
            stride *= FAN_OUT
        return stride


def partitions_for(size: int) -> int:
    """Return how many partitions suit rows of `size` bytes in all.

    They are enough to keep the workers busy, and each is small enough to sort in memory.
    """
    return -(-size // max(task_bytes_for(size), _SMALLEST_PARTITION))


def in_large_chunks(chunks: Iterable[RowChunk]) -> Iterator[RowChunk]:
    """Yield the same rows, joined into chunks of about SPILL_BYTES."""
    held, size = [], 0
    for chunk in chunks:
        held.append(chunk)
        size += chunk.nbytes
        if size >= SPILL_BYTES:
            joined = RowChunk.join(held)
            held, size = [], 0  # frees the small chunks while the caller works
            yield joined
    if size:
        yield RowChunk.join(held)


def _split_group(_: Any, task: int, inbox: Inbox, stride: int) -> list[str]:
    return inbox.exchange.send(task, inbox.receive(), stride)
