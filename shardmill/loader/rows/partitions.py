"""Read text files in a shuffled order, one bounded buffer of documents at a time.

Each file counts as some *partitions* of about equal size. An epoch shuffles the partitions of all
files, which needs no file to be opened. A few partitions are open at once, and they take turns to
add a document to the buffer. So a buffer is a pure function of a small cursor.
"""

import itertools
import math
import posixpath
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shardmill.loader.order import Permutation
from shardmill.loader.settings import TextSettings
from shardmill.readers import (
    COMPRESSED_SUFFIXES,
    FileRange,
    InputFile,
    Listing,
    ReadOptions,
    plan_ranges,
    read_documents,
)
from shardmill.text.splitter import Document, StreamSplitter

# Every saved state depends on these numbers. Changing one needs a new state version.
_PARTITION_BYTES = 8 << 20
_REMOTE_RANGE_BYTES = 1 << 20  # smaller, since a server sends a whole range even if we stop reading
_OPEN_PARTITIONS = 4
_MIN_PARTITIONS_PER_RANK = 4
_BUFFER_CHARACTERS = 2 << 20
# Each document and each opened partition also uses up some of a buffer's room. That limits the
# number of short documents in a buffer, and the number of small files that it must download.
_CHARACTERS_PER_DOCUMENT = 128
_CHARACTERS_PER_PARTITION = 8 << 10


class TextCursor(NamedTuple):
    """Where a buffer begins, and how much of it has been used."""

    epoch: int = 0
    opened: int = 0  # how many of this rank's partitions had been opened
    readers: tuple[tuple[int, int], ...] = ()  # the `turn` and `done` of each open partition
    documents: int = 0  # in all earlier buffers
    carried: int = 0  # how many of this buffer's tokens filled the last row of the previous buffer
    row: int = 0  # how many of this buffer's rows have been used


@dataclass
class _OpenPartition:
    turn: int  # its position in this rank's order
    done: int  # how many of its documents have been read
    documents: Iterator[Document]


class Partitions:
    """The partitions of one source's files, as one rank reads them."""

    def __init__(
        self,
        listing: Listing,
        options: ReadOptions,
        settings: TextSettings,
        splitter: StreamSplitter,
    ) -> None:
        self._listing, self._options = listing, options
        self._settings, self._splitter = settings, splitter
        # The files of other splits count too. Their partitions give no documents.
        self._partitions_before = np.cumsum([0, *map(_num_partitions, listing.files)])
        self._total = int(self._partitions_before[-1])

    @cached_property
    def are_divided_among_ranks(self) -> bool:
        """Whether each rank has its own partitions. If there are too few, each reads them all."""
        wanted = _MIN_PARTITIONS_PER_RANK * self._settings.world_size
        if self._settings.world_size == 1 or self._total < wanted:
            return False
        # Only a look inside a large file tells whether it can be read from its middle.
        files = self._listing.files
        usable = (min(_num_partitions(file), len(self._ranges(file))) for file in files)
        return any(total >= wanted for total in itertools.accumulate(usable))

    def buffers(
        self, cursor: TextCursor, skipped: Counter[str]
    ) -> Iterator[tuple[TextCursor, list[Document]]]:
        """Yield each buffer from `cursor` to the end of its epoch, with the cursor at its start.

        Rows that hold no document are counted in `skipped`.
        """
        order = Permutation(self._total, self._settings.seed, cursor.epoch)
        turns = range(self._total)
        if self.are_divided_among_ranks:
            turns = turns[self._settings.rank :: self._settings.world_size]

        def open_partition(turn: int, done: int) -> _OpenPartition:
            partition = int(order[np.array(turns[turn])])
            return _OpenPartition(turn, done, self._documents(partition, done, skipped))

        opened = cursor.opened
        readers = deque(open_partition(turn, done) for turn, done in cursor.readers)
        while readers or opened < len(turns):
            start = TextCursor(cursor.epoch, opened, tuple((r.turn, r.done) for r in readers))
            buffer, room = [], _BUFFER_CHARACTERS
            while room > 0 and (readers or opened < len(turns)):
                if len(readers) < _OPEN_PARTITIONS and opened < len(turns):
                    readers.append(open_partition(opened, done=0))
                    opened += 1
                    room -= _CHARACTERS_PER_PARTITION
                elif (document := next(readers[0].documents, None)) is None:
                    readers.popleft()
                else:
                    buffer.append(document)
                    room -= len(document[0]) + _CHARACTERS_PER_DOCUMENT
                    readers[0].done += 1
                    readers.rotate(-1)
            yield start, buffer

    def _documents(self, partition: int, skip: int, skipped: Counter[str]) -> Iterator[Document]:
        """Yield the documents of a partition, after the first `skip` of them."""
        number = int(self._partitions_before.searchsorted(partition, "right")) - 1
        file = self._listing.files[number]
        if not self._may_hold_split(file):
            return
        index = partition - int(self._partitions_before[number])
        ranges, partitions = self._ranges(file), _num_partitions(file)
        start = index * len(ranges) // partitions
        stop = (index + 1) * len(ranges) // partitions
        for part in ranges[start:stop]:
            for batch in read_documents(part, self._options):
                if skip == 0:
                    skipped.update(batch.skipped)
                stated = self._splitter.stated_splits(number, batch)
                yield from zip(batch.texts[skip:], stated[skip:], strict=True)
                skip = max(skip - len(batch.texts), 0)

    def _may_hold_split(self, file: InputFile) -> bool:
        """Return whether to read this file for the loader's split."""
        if file in self._listing.splits:  # its name says that it is val or test
            return self._listing.splits[file] == self._settings.split
        return self._settings.split == "train" or not self._splitter.validates_only_on_val_files

    def _ranges(self, file: InputFile) -> list[FileRange]:
        range_bytes = _REMOTE_RANGE_BYTES if file.is_remote else _PARTITION_BYTES
        return list(plan_ranges([file], self._options, range_bytes))


def _num_partitions(file: InputFile) -> int:
    """Count a file's partitions by its size. If it has fewer ranges than that, some are empty."""
    if posixpath.splitext(file.path.lower())[1] in COMPRESSED_SUFFIXES:
        return 1
    return max(math.ceil(file.size / _PARTITION_BYTES), 1)
