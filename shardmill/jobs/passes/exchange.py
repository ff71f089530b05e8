"""Rows from the tasks of one pass to those of the next, through the disk.

Each row names its *partition*. A sender writes *runs*: scratch files of rows, grouped by partition.
A receiver reads its piece of every run, in the order of sending. Where there are too many
partitions for the pieces to be worth a read, runs first group them coarsely, and each further round
of reading and writing splits every group again. So I/O stays sequential at any size.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shardmill.jobs.job import task_bytes_for
from shardmill.jobs.passes.runner import Passes
from shardmill.jobs.passes.scratch import Scratch
from shardmill.tokenizer import TokenBatch

RUN_BYTES = 16 << 20
FAN_OUT = 256  # pieces in a run
_SMALLEST_PARTITION = 1 << 20


class Parcel(NamedTuple):
    """Rows. If they have a field `size`, each has that many bytes of `data`, in order."""

    rows: np.ndarray
    data: np.ndarray = np.zeros(0, np.uint8)

    @classmethod
    def join(cls, parcels: Sequence["Parcel"]) -> "Parcel":
        # As bytes, which is many times faster than field by field.
        rows = np.concatenate([parcel.rows.view(np.uint8) for parcel in parcels])
        return cls(rows.view(parcels[0].rows.dtype), np.concatenate([p.data for p in parcels]))

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes + self.data.nbytes

    @property
    def offsets(self) -> np.ndarray:
        """(rows + 1,): where each row's bytes begin in `data`."""
        if not len(self.data):
            return np.zeros(len(self.rows) + 1, np.int64)
        return np.append(0, self.rows["size"].cumsum())

    def take(self, indices: np.ndarray) -> "Parcel":
        if not len(self.data):
            return Parcel(self.rows.take(indices))
        offsets = self.offsets
        data = TokenBatch.of_ranges(self.data, offsets[indices], offsets[indices + 1])
        return Parcel(self.rows.take(indices), data.tokens)


class Inbox(NamedTuple):
    """Where one partition's rows lie."""

    runs: list[str]
    piece: int


@dataclass(frozen=True)
class Exchange:
    scratch: Scratch
    name: str
    dtype: np.dtype  # of the rows, with a field `partition`
    partitions: int
    fan_out: int = FAN_OUT

    def send(self, task: int, parcels: Iterable[Parcel], stride: int | None = None) -> list[str]:
        """Returns the names of the runs. Each piece of theirs has `stride` partitions."""
        stride, runs = stride or self._first_stride, list[str]()
        count = min(-(-self.partitions // stride), self.fan_out)
        for parcel in in_runs(parcels):
            pieces = (parcel.rows["partition"] // stride % self.fan_out).astype(np.uint16)
            rows, data = parcel = parcel.take(np.argsort(pieces, kind="stable"))
            edges, offsets = np.bincount(pieces, minlength=count).cumsum().tolist(), parcel.offsets
            contents = [
                [np.array([b - a], "<i8"), rows[a:b], data[offsets[a] : offsets[b]]]
                for a, b in itertools.pairwise([0, *edges])
            ]
            runs.append(f"{self.name}/{stride}/{task}-{len(runs)}")
            self.scratch.write(runs[-1], *contents)
        return runs

    def receive(self, inbox: Inbox) -> Iterator[Parcel]:
        for piece in self.scratch.read_each(*inbox):
            rows = np.frombuffer(piece, self.dtype, int.from_bytes(piece[:8], "little"), 8)
            if len(rows):
                yield Parcel(rows, np.frombuffer(piece, np.uint8, offset=8 + rows.nbytes))

    def deliver(self, passes: Passes, sent: Iterable[list[str]]) -> list[Inbox]:
        """Each partition's inbox, given what `send` returned to each task."""
        groups, stride = [list(itertools.chain(*sent))], self._first_stride
        while stride > 1:
            inboxes, finer = self._inboxes(groups, stride), stride // self.fan_out
            shares = [
                (group, Inbox(runs[first : first + self.fan_out], piece))
                for group, (runs, piece) in enumerate(inboxes)
                for first in range(0, len(runs), self.fan_out)
            ]
            tasks = [(self, task, inbox, finer) for task, (_, inbox) in enumerate(shares)]
            results = passes.run(f"{self.name} by {finer}", _regroup, tasks)
            passes.discard(f"{self.name}/{stride}")
            groups, stride = [[] for _ in inboxes], finer
            for (group, _), runs in zip(shares, results, strict=True):
                groups[group] += runs
        return self._inboxes(groups, 1)

    def partition_of(self, hashes: np.ndarray) -> np.ndarray:
        """Shares out uniform 64-bit hashes evenly, and keeps their order."""
        return (hashes >> 32) * self.partitions >> 32

    @property
    def _first_stride(self) -> int:
        strides = (self.fan_out**rounds for rounds in itertools.count())
        return next(stride for stride in strides if stride * self.fan_out >= self.partitions)

    def _inboxes(self, groups: list[list[str]], stride: int) -> list[Inbox]:
        places = (divmod(number, self.fan_out) for number in range(-(-self.partitions // stride)))
        return [Inbox(groups[group], piece) for group, piece in places]


def partitions_for(size: int) -> int:
    """For rows of so many bytes: enough to keep workers busy, and each small enough to sort."""
    return -(-size // max(task_bytes_for(size), _SMALLEST_PARTITION))


def in_runs(parcels: Iterable[Parcel]) -> Iterator[Parcel]:
    """The same rows, in parcels of about RUN_BYTES."""
    held, size = [], 0
    for parcel in parcels:
        held.append(parcel)
        size += parcel.nbytes
        if size >= RUN_BYTES:
            joined, held, size = Parcel.join(held), [], 0
            yield joined
    if size:
        yield Parcel.join(held)


def _regroup(_: Any, exchange: Exchange, task: int, inbox: Inbox, stride: int) -> list[str]:
    return exchange.send(task, exchange.receive(inbox), stride)
