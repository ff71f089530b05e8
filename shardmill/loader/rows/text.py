"""Text files as a sequence of rows, tokenized a bounded buffer at a time.

A file counts as some *partitions* of about equal size. Each epoch shuffles the partitions of all
files, for which no file need be opened. A few of them are open at a time, and take turns to add a
document to the buffer. So a buffer is a pure function of a small cursor.
"""

import copy
import itertools
import json
import posixpath
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xxhash

from shardmill.console import plural, say
from shardmill.errors import ShardmillError, named
from shardmill.loader.batch import IGNORE_INDEX, next_tokens, stack_rows
from shardmill.loader.mixing import PlannedRows, RowRanges, RowSource
from shardmill.loader.order import Permutation
from shardmill.loader.packing.conversations import LeftOut, Tally, first_rows
from shardmill.loader.packing.packers import Packer, TokenSlice, split_by_document
from shardmill.readers import (
    COMPRESSED_SUFFIXES,
    FileRange,
    InputFile,
    Listing,
    ReadOptions,
    are_validation,
    plan_ranges,
    read_documents,
)
from shardmill.readers.splits import text_hashes
from shardmill.storage.checksums import file_checksum
from shardmill.storage.inputs import check_unchanged
from shardmill.storage.stores.hub import commit_of
from shardmill.tokenizer import TokenBatch, Tokenizer

# Every saved state depends on these numbers. Changing one needs a new state version.
_PARTITION_BYTES = 8 << 20
_REMOTE_RANGE_BYTES = 1 << 20  # a server sends all that is asked for, even if we stop reading
_OPEN_PARTITIONS = 4
_MIN_PARTITIONS_PER_RANK = 4
_BUFFER_CHARACTERS = 2 << 20
# What these count as, so that a buffer holds neither too many documents nor too many downloads.
_CHARACTERS_PER_DOCUMENT = 128
_CHARACTERS_PER_PARTITION = 8 << 10

_HASHED_BYTES = 1 << 30  # every rank reads this much before its first state is saved
_EMPTY_EPOCHS_BY_CHANCE = 8  # a rank may get only partitions that hold nothing for it

_Document = tuple[str, str | None]  # its text, and the split that its row names


class TextCursor(NamedTuple):
    """Where a buffer begins, and how much of it is used up."""

    epoch: int = 0
    opened: int = 0  # how many of this rank's partitions have been opened
    readers: tuple[tuple[int, int], ...] = ()  # for each open one: its turn, and the documents read
    documents: int = 0  # in all the buffers before it
    carried: int = 0  # its tokens that went to fill the last row of the buffer before
    row: int = 0


class _TokenBuffer(NamedTuple):
    """Documents end to end, with their targets. It holds no Python object for each."""

    x: np.ndarray  # (tokens,)
    y: np.ndarray  # (tokens,)
    offsets: np.ndarray  # (documents + 1,)
    first_document: int
    stops: np.ndarray  # (documents,): where best-fit ends each, which may cut a conversation


@dataclass
class TextSource(RowSource):
    """One rank's rows. A buffer's documents are shuffled and packed, and its rows are shuffled."""

    name: str
    listing: Listing
    tokenizer: Tokenizer
    options: ReadOptions
    split: str
    val_fraction: float
    packing: str
    seq_len: int
    seed: int
    rank: int
    world_size: int
    continue_conversations: bool
    quiet: bool

    start, cursor_keys = TextCursor(), ("epoch", "begun", "lanes", "documents", "lent", "row")

    def __post_init__(self) -> None:
        self.files = self.listing.files  # those of other splits too, as partitions with nothing
        self._has_val_files = bool(self.listing.held_out("val"))
        self._first_partitions = np.cumsum([0, *map(_num_partitions, self.files)])  # (files + 1,)
        self._skips_reported = 0
        self._checksum: str | None = None
        self._tally, self._documents_counted = Tally(self.name, self.seq_len), 0

    @cached_property
    def fingerprint(self) -> str:
        return self._hash([file.version for file in self.files])

    @property
    def identity(self) -> dict[str, str]:
        """The checksum of local files outlasts a copy or a touch, which changes the fingerprint."""
        if not 0 < sum(file.size for file in self.files if not file.is_remote) <= _HASHED_BYTES:
            return super().identity
        self._checksum = self._checksum or self._hash(list(map(_content_version, self.files)))
        return super().identity | {"checksum": self._checksum}

    def matches(self, saved: Mapping[str, Any]) -> bool:
        fingerprint = saved["fingerprint"].removesuffix("-2")  # which version 0.1 put on some
        if fingerprint == self.fingerprint:
            self._checksum = self._checksum or saved.get("checksum")
            return True
        # Version 0.1 kept an ETag as the server sent it, which may be weak or without quotes.
        tags = [file.version for file in self.files]
        weak = [f"W/{tag}" if tag.startswith('"') else tag for tag in tags]
        if fingerprint in (self._hash(weak), self._hash([tag.strip('"') for tag in tags])):
            return True
        if "checksum" in saved:
            return saved["checksum"] == self.identity.get("checksum")
        # The oldest states know a Hub file by its commit.
        return fingerprint == self._hash([commit_of(file) or file.version for file in self.files])

    @property
    def left_out(self) -> LeftOut:
        """What was left out of the conversations that this rank has read since it started."""
        return self._tally.left_out

    def repacked(self, packing: str, continue_conversations: bool) -> "TextSource":
        source = copy.copy(self)  # which keeps the checksum of its files
        source.packing, source.continue_conversations = packing, continue_conversations
        source._tally, source._documents_counted = Tally(self.name, self.seq_len), 0
        return source

    def each_document(self) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
        """Yield one epoch's documents whole, each as its tokens and its loss mask."""
        for _, buffer in self._buffers(self.start, epochs=1):
            is_target = np.roll(buffer.y != IGNORE_INDEX, 1)
            for start, stop in itertools.pairwise(buffer.offsets.tolist()):
                yield buffer.x[start:stop], is_target[start:stop] if self.options.chat else None

    def plan(self, cursor: TextCursor, epochs: int | None) -> Iterator[PlannedRows]:
        rows = self._rows(cursor, epochs)
        if not self._is_sharded:  # all ranks make the same rows, and take turns at them
            first = self.rank if cursor == self.start else self.world_size - 1
            rows = itertools.islice(rows, first, None, self.world_size)
        for row, after in rows:
            # One at a time, and all with id 0: streamed rows cannot be asked for again.
            yield PlannedRows([0], [sum(stop - start for _, start, stop in row)], after, row)

    def read(self, rows: RowRanges, indices: np.ndarray, x: np.ndarray, y: np.ndarray) -> None:
        parts = [((b.x[i:j], b.y[i:j]) for b, i, j in row.layout) for row, _, _ in rows]
        x[indices], y[indices] = stack_rows(parts, self.seq_len)

    def documents(self, rows: RowRanges) -> list[list[tuple[int, int]]]:
        return [
            [
                part
                for buffer, start, stop in row.layout
                for part in split_by_document(buffer.offsets, buffer.first_document, start, stop)
            ]
            for row, _, _ in rows
        ]

    def _hash(self, versions: list[str]) -> str:
        pairs = zip(self.files, versions, strict=True)
        files = [(posixpath.basename(file.path), file.size, version) for file, version in pairs]
        return xxhash.xxh3_64_hexdigest(json.dumps(files).encode())

    @cached_property
    def _is_sharded(self) -> bool:
        """Whether each rank reads partitions of its own. If there are too few, each reads all."""
        wanted = _MIN_PARTITIONS_PER_RANK * self.world_size
        if self.world_size == 1 or self._first_partitions[-1] < wanted:
            return False
        # Only a look inside tells whether a large file can be read from its middle.
        usable = (min(_num_partitions(file), len(self._ranges(file))) for file in self.files)
        return any(total >= wanted for total in itertools.accumulate(usable))

    def _rows(
        self, cursor: TextCursor, epochs: int | None
    ) -> Iterator[tuple[list[TokenSlice], TextCursor]]:
        """Under concat, a buffer's short last row is filled from the next, also across epochs."""
        packer, carried, done = Packer(self.packing, self.seq_len), cursor.carried, cursor.row
        is_concat = self.packing == "concat"  # which takes a buffer as one slice
        for at, buffer in self._buffers(cursor, epochs):
            starts = [carried] if is_concat else buffer.offsets[:-1].tolist()
            stops = [len(buffer.x)] if is_concat else buffer.stops.tolist()
            missing = packer.room if packer.unfinished else 0
            rows = packer.add([(buffer, *bounds) for bounds in zip(starts, stops, strict=True)])
            if missing and rows:
                carried = missing
                yield rows.pop(0), at._replace(carried=carried)
            for row, number in enumerate(self._order(len(rows), at, 1)[done:], done + 1):
                yield rows[number], at._replace(carried=carried, row=row)
            carried = done = 0
        if packer.unfinished:
            documents = at.documents + len(buffer.offsets) - 1
            yield packer.unfinished, TextCursor(at.epoch + 1, documents=documents)

    def _buffers(
        self, cursor: TextCursor, epochs: int | None
    ) -> Iterator[tuple[TextCursor, _TokenBuffer]]:
        """Each buffer from that of `cursor` on, with the cursor at its start."""
        documents, empty_epochs = cursor.documents, 0
        while epochs is None or cursor.epoch < epochs:
            skipped: Counter[str] = Counter()
            for at, read in self._text_buffers(cursor, skipped):
                at, texts = at._replace(documents=documents), self._in_split(read, skipped)
                batch = self._encode([texts[n] for n in self._order(len(texts), at, 0)], skipped)
                self._report_skipped(skipped, above=10 * self._skips_reported)
                targets = next_tokens(batch.tokens, batch.mask)
                stops = self._cut_conversations(targets, batch.offsets, documents)
                yield at, _TokenBuffer(batch.tokens, targets, batch.offsets, documents, stops)
                documents += len(batch)
            if not self._is_sharded:  # or else another rank may have the replies that fit
                self._tally.require_targets()
            self._report_skipped(skipped, above=self._skips_reported)
            empty_epochs = empty_epochs + 1 if documents == cursor.documents else 0
            if epochs is None and empty_epochs > _EMPTY_EPOCHS_BY_CHANCE * self._is_sharded:
                raise ShardmillError(
                    f"{self.name} has no documents in its {self.split} split: give more text, cut "
                    f"it with {named('separator')}, or change {named('val_fraction')}"
                )
            cursor = TextCursor(cursor.epoch + 1, documents=documents)

    def _cut_conversations(self, y: np.ndarray, offsets: np.ndarray, first: int) -> np.ndarray:
        """Return where each document of a buffer stops, and count what that leaves out."""
        if not self.options.chat or self.packing == "concat" or self.continue_conversations:
            return offsets[1:]
        stops, left_out = first_rows(y != IGNORE_INDEX, offsets[:-1], offsets[1:], self.seq_len)
        if first >= self._documents_counted:  # a loader that was closed makes its buffer again
            self._documents_counted = first + len(stops)
            self._tally.add(left_out)
        if not self.quiet and self.left_out.conversations and self.left_out.kept_targets:
            say(self._tally.describe())
            self.quiet = True
        return stops

    def _text_buffers(
        self, cursor: TextCursor, skipped: Counter[str]
    ) -> Iterator[tuple[TextCursor, list[_Document]]]:
        """The texts of each buffer to the end of the epoch. Adds to `skipped`."""
        order = Permutation(int(self._first_partitions[-1]), self.seed, cursor.epoch)
        turns = range(len(order))
        if self._is_sharded:
            turns = turns[self.rank :: self.world_size]

        def open_reader(turn: int, done: int) -> _PartitionReader:
            partition = int(order[np.array(turns[turn])])
            return _PartitionReader(turn, done, self._texts(partition, done, skipped))

        opened, readers = cursor.opened, deque(itertools.starmap(open_reader, cursor.readers))
        while readers or opened < len(turns):
            at = TextCursor(cursor.epoch, opened, tuple((r.turn, r.done) for r in readers))
            texts, room = [], _BUFFER_CHARACTERS
            while room > 0 and (readers or opened < len(turns)):
                if len(readers) < _OPEN_PARTITIONS and opened < len(turns):
                    readers.append(open_reader(opened, 0))
                    opened, room = opened + 1, room - _CHARACTERS_PER_PARTITION
                elif (document := next(readers[0].texts, None)) is None:
                    readers.popleft()
                else:
                    texts.append(document)
                    room -= len(document[0]) + _CHARACTERS_PER_DOCUMENT
                    readers[0].done += 1
                    readers.rotate(-1)
            yield at, texts

    def _texts(self, partition: int, first: int, skipped: Counter[str]) -> Iterator[_Document]:
        """The documents of a partition, from number `first` on."""
        number = int(self._first_partitions.searchsorted(partition, "right")) - 1
        file, index = self.files[number], partition - int(self._first_partitions[number])
        own_split = self.listing.splits.get(file, "train" if self._has_val_files else self.split)
        if own_split != self.split:
            return
        ranges, partitions = self._ranges(file), _num_partitions(file)
        start, stop = (edge * len(ranges) // partitions for edge in (index, index + 1))
        for part in ranges[start:stop]:
            for batch in read_documents(part, self.options):
                if first == 0:
                    skipped.update(batch.skipped)
                stated = None if file in self.listing.asked_for else batch.splits
                splits = stated or [None] * len(batch.texts)
                yield from zip(batch.texts[first:], splits[first:], strict=True)
                first = max(first - len(batch.texts), 0)

    def _ranges(self, file: InputFile) -> list[FileRange]:
        range_bytes = _REMOTE_RANGE_BYTES if file.is_remote else _PARTITION_BYTES
        return list(plan_ranges([file], self.options, range_bytes))

    def _order(self, size: int, at: TextCursor, key: int) -> list[int]:
        return Permutation(size, self.seed, at.epoch, at.documents, key)[np.arange(size)].tolist()

    def _in_split(self, documents: list[_Document], skipped: Counter[str]) -> list[str]:
        skipped.update("in the test split" for _, stated in documents if stated == "test")
        documents = [document for document in documents if document[1] != "test"]
        texts, stated = [text for text, _ in documents], [split for _, split in documents]
        if not self._has_val_files:
            is_val = are_validation(map(str.encode, texts), self.val_fraction)
        elif self.split == "val":
            return texts
        else:
            is_val = np.isin(text_hashes(map(str.encode, texts)), self._val_hashes)
            skipped.update(["copy of a val document"] * int(is_val.sum()))
        is_val |= np.array([split == "val" for split in stated], bool)
        return list(itertools.compress(texts, (is_val == (self.split == "val")).tolist()))

    @cached_property
    def _val_hashes(self) -> np.ndarray:
        parts = plan_ranges(self.listing.held_out("val"), self.options)
        batches = (batch for part in parts for batch in read_documents(part, self.options))
        return np.unique(text_hashes(text.encode() for batch in batches for text in batch.texts))

    def _encode(self, texts: list[str], skipped: Counter[str]) -> TokenBatch:
        if not self.options.chat:
            return self.tokenizer.encode_documents(texts)
        batch, refused = self._chat_encoder.encode(texts)
        if refused and self.options.on_error == "fail":
            raise ShardmillError(
                f"{self.name} has a conversation that cannot be used: {min(refused.items())[1]}. "
                f"To go on without it, use {named('on_error', 'skip')}"
            )
        skipped.update(["unusable conversation"] * len(refused))
        return batch

    @cached_property
    def _chat_encoder(self) -> Any:
        from shardmill.tokenizer.chat import ChatEncoder

        return ChatEncoder(self.tokenizer)

    def _report_skipped(self, skipped: Counter[str], above: int) -> None:
        if self.split == "train" and skipped.total() > above:
            self._skips_reported = skipped.total()
            reasons = ", ".join(f"{number:,} {reason}" for reason, number in skipped.items())
            say(f"{self.name}: skipped {plural(skipped.total(), 'row')} so far ({reasons})")


@dataclass
class _PartitionReader:
    """An open partition."""

    turn: int  # its position in this rank's order
    done: int  # documents read
    texts: Iterator[_Document]


def _num_partitions(file: InputFile) -> int:
    """Where a file turns out to have fewer ranges than this, some of its partitions are empty."""
    if posixpath.splitext(file.path.lower())[1] in COMPRESSED_SUFFIXES:
        return 1
    return max(-(-file.size // _PARTITION_BYTES), 1)


def _content_version(file: InputFile) -> str:
    if file.is_remote:
        return file.version
    checksum = file_checksum(file.path)
    check_unchanged(file)
    return checksum
