"""Text files as a sequence of bounded buffers, each a pure function of a small bookmark.

A file counts as some stretches of about equal size. Each epoch shuffles the stretches of all files,
for which no file need be opened. A few of them are read at a time, and take turns to add a document
to the buffer.
"""

import itertools
import posixpath
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shardmill.loader.order import Permutation
from shardmill.readers import FileRange, InputFile, ReadOptions, plan_pieces, read_documents
from shardmill.readers.compression import SUFFIXES as COMPRESSED

# Every saved state depends on these numbers. Changing one needs a new state version.
_STRETCH_BYTES = 8 << 20
_REMOTE_PIECE_BYTES = 1 << 20  # a server sends all that is asked for, even if we stop reading
_STRETCHES_AT_ONCE = 4
_BUFFER_CHARACTERS = 2 << 20
# What these count as, so that a buffer holds neither too many documents nor too many downloads.
_CHARACTERS_FOR_A_DOCUMENT = 128
_CHARACTERS_FOR_A_STRETCH = 8 << 10
_LEAST_PIECES_FOR_A_RANK = 4


class Bookmark(NamedTuple):
    """Where in an epoch a buffer begins."""

    begun: int = 0  # how many of this rank's stretches have been opened
    lanes: tuple[tuple[int, int], ...] = ()  # for each open one: its turn, and the documents read


@dataclass
class _Lane:
    turn: int
    read: int
    texts: Iterator[str]


class TextBuffers:
    """One rank's documents of one source."""

    def __init__(
        self, files: Sequence[InputFile], options: ReadOptions, seed: int, rank: int, ranks: int
    ) -> None:
        self._files, self._options, self._seed = files, options, seed
        self._rank, self._ranks = rank, ranks
        self._firsts = np.cumsum([0, *map(_stretches_in, files)])

    @cached_property
    def is_dealt_out(self) -> bool:
        """Whether each rank reads stretches of its own. If there are too few, each reads all."""
        if self._ranks == 1:
            return False
        wanted = _LEAST_PIECES_FOR_A_RANK * self._ranks
        if self._firsts[-1] < wanted:
            return False
        # Only a look inside tells whether a large file can be read from its middle.
        usable = (min(_stretches_in(file), len(self._pieces(file))) for file in self._files)
        return any(total >= wanted for total in itertools.accumulate(usable))

    def read(
        self, epoch: int, start: Bookmark, skipped: Counter[str]
    ) -> Iterator[tuple[Bookmark, list[str]]]:
        """Each buffer to the end of the epoch, with its own bookmark. Adds to `skipped`."""
        order = Permutation(int(self._firsts[-1]), self._seed, epoch)
        turns = range(len(order))
        if self.is_dealt_out:
            turns = turns[self._rank :: self._ranks]

        def open_lane(turn: int, read: int) -> _Lane:
            stretch = int(order[np.array(turns[turn])])
            return _Lane(turn, read, self._texts(stretch, read, skipped))

        begun, lanes = start.begun, deque(open_lane(*lane) for lane in start.lanes)
        while lanes or begun < len(turns):
            bookmark = Bookmark(begun, tuple((lane.turn, lane.read) for lane in lanes))
            texts, room = [], _BUFFER_CHARACTERS
            while room > 0 and (lanes or begun < len(turns)):
                if len(lanes) < _STRETCHES_AT_ONCE and begun < len(turns):
                    lanes.append(open_lane(begun, 0))
                    begun, room = begun + 1, room - _CHARACTERS_FOR_A_STRETCH
                elif (text := next(lanes[0].texts, None)) is None:
                    lanes.popleft()
                else:
                    texts.append(text)
                    room -= len(text) + _CHARACTERS_FOR_A_DOCUMENT
                    lanes[0].read += 1
                    lanes.rotate(-1)
            yield bookmark, texts

    def _texts(self, stretch: int, first: int, skipped: Counter[str]) -> Iterator[str]:
        """The documents of a stretch, from number `first` on."""
        number = int(self._firsts.searchsorted(stretch, "right")) - 1
        file, index = self._files[number], stretch - int(self._firsts[number])
        pieces, stretches = self._pieces(file), _stretches_in(file)
        start, stop = (edge * len(pieces) // stretches for edge in (index, index + 1))
        for piece in pieces[start:stop]:
            for batch in read_documents(piece, self._options):
                if first == 0:
                    skipped.update(batch.skipped)
                yield from batch.texts[first:]
                first = max(first - len(batch.texts), 0)

    def _pieces(self, file: InputFile) -> list[FileRange]:
        piece_bytes = _REMOTE_PIECE_BYTES if file.is_remote else _STRETCH_BYTES
        return list(plan_pieces([file], self._options, piece_bytes))


def _stretches_in(file: InputFile) -> int:
    """Where a file turns out to have fewer pieces than this, some of its stretches are empty."""
    if posixpath.splitext(file.path.lower())[1] in COMPRESSED:
        return 1
    return max(-(-file.size // _STRETCH_BYTES), 1)
