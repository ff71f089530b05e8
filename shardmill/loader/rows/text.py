"""Rows from text files, which are tokenized one buffer at a time."""

import copy
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shardmill.console import plural, say
from shardmill.errors import ShardmillError, for_reader, named
from shardmill.loader.batch import IGNORE_INDEX, next_tokens, stack_rows
from shardmill.loader.order import Permutation
from shardmill.loader.packing.conversations import LeftOut, LeftOutCounter, first_rows
from shardmill.loader.packing.layout import split_by_document
from shardmill.loader.packing.packers import Packer, TokenSlice
from shardmill.loader.rows.partitions import Partitions, TextCursor
from shardmill.loader.rows.source import PlannedRows, RowRanges, RowSource, hash_of_files
from shardmill.loader.settings import TextSettings, cuts_conversations
from shardmill.readers import InputFile, Listing, ReadOptions
from shardmill.storage.checksums import file_checksum
from shardmill.storage.inputs import check_unchanged
from shardmill.text.encoder import DocumentEncoder
from shardmill.text.splitter import Document, stream_splitter
from shardmill.tokenizer import TokenBatch, Tokenizer

# Local files of up to this size in all get a checksum. Every rank reads them for its first state.
_HASHED_BYTES = 1 << 30
# By chance, all the partitions that a rank gets in an epoch may be empty or of another split.
_EMPTY_EPOCHS_BY_CHANCE = 8
_DOCUMENT_SHUFFLE, _ROW_SHUFFLE = 0, 1  # the keys of a buffer's two shuffles

Screen = Callable[[list[Document]], list[Document]]  # it returns the documents of a buffer to keep


class _TokenBuffer(NamedTuple):
    """A buffer's documents end to end, with their targets, in arrays."""

    x: np.ndarray  # (tokens,)
    y: np.ndarray  # (tokens,)
    offsets: np.ndarray  # (documents + 1,)
    first_document: int  # the number of the first one
    stops: np.ndarray  # (documents,): where best-fit ends each, which may cut a conversation short


class TextSource(RowSource):
    """One rank's rows. A buffer's documents are shuffled and packed, and its rows are shuffled."""

    start = TextCursor()
    cursor_keys = ("epoch", "begun", "lanes", "documents", "lent", "row")

    def __init__(
        self,
        name: str,
        listing: Listing,
        tokenizer: Tokenizer,
        options: ReadOptions,
        settings: TextSettings,
    ) -> None:
        self.name, self.listing, self.text_files = name, listing, listing.files
        self.quiet = False
        self._tokenizer, self._options = tokenizer, options
        self._checksum: str | None = None
        self._skips_reported = 0
        self._use_settings(settings)

    def _use_settings(self, settings: TextSettings) -> None:
        self._settings = settings
        self._splitter = stream_splitter(
            self.listing, self._options, settings.val_fraction, settings.legacy_split
        )
        self._partitions = Partitions(self.listing, self._options, settings, self._splitter)
        self._left_out = LeftOutCounter(self.name, settings.seq_len)
        self._documents_counted = 0  # by `_left_out`

    @cached_property
    def fingerprint(self) -> str:
        return hash_of_files(self.text_files, [file.version for file in self.text_files])

    @property
    def checksum(self) -> str | None:
        """A hash of local files' bytes. A copy or a `touch` changes only the fingerprint."""
        local_bytes = sum(file.size for file in self.text_files if not file.is_remote)
        if not 0 < local_bytes <= _HASHED_BYTES:
            return None
        if self._checksum is None:
            versions = list(map(_content_version, self.text_files))
            self._checksum = hash_of_files(self.text_files, versions)
        return self._checksum

    def matches(self, fingerprint: str, checksum: str | None) -> bool:
        if fingerprint == self.fingerprint:
            self._checksum = self._checksum or checksum  # which saves reading the files again
            return True
        return checksum is not None and checksum == self.checksum

    @property
    def left_out(self) -> LeftOut:
        """What this rank has left out of long conversations since it started."""
        return self._left_out.total

    def with_settings(self, settings: TextSettings) -> "TextSource":
        source = copy.copy(self)  # which keeps the checksum
        source._use_settings(settings)
        return source

    def each_document(
        self, screen: Screen | None = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
        """Yield one epoch's documents whole, each as its tokens and its loss mask."""
        for _, buffer in self._buffers(self.start, epochs=1, screen=screen):
            mask = np.roll(buffer.y != IGNORE_INDEX, 1)
            for start, stop in itertools.pairwise(buffer.offsets.tolist()):
                yield buffer.x[start:stop], mask[start:stop] if self._options.chat else None

    def plan(self, cursor: TextCursor, epochs: int | None) -> Iterator[PlannedRows]:
        rows = self._rows(cursor, epochs)
        if not self._partitions.are_divided_among_ranks:
            # All ranks make the same rows, and each keeps one in every `world_size`.
            world_size = self._settings.world_size
            first = self._settings.rank if cursor == self.start else world_size - 1
            rows = itertools.islice(rows, first, None, world_size)
        for row, after in rows:
            size = sum(stop - start for _, start, stop in row)
            # Every id is 0, because a streamed row cannot be asked for again.
            yield PlannedRows([0], [size], after, row)

    def read(self, rows: RowRanges, indices: np.ndarray, x: np.ndarray, y: np.ndarray) -> None:
        parts = [
            [(buffer.x[start:stop], buffer.y[start:stop]) for buffer, start, stop in row.layout]
            for row, _, _ in rows
        ]
        x[indices], y[indices] = stack_rows(parts, self._settings.seq_len)

    def documents(self, rows: RowRanges) -> list[list[tuple[int, int]]]:
        return [
            [
                part
                for buffer, start, stop in row.layout
                for part in split_by_document(buffer.offsets, buffer.first_document, start, stop)
            ]
            for row, _, _ in rows
        ]

    def _rows(
        self, cursor: TextCursor, epochs: int | None
    ) -> Iterator[tuple[list[TokenSlice], TextCursor]]:
        """Yield each row, with the cursor after it.

        Under concat, the next buffer fills a buffer's short last row, even across epochs.
        """
        packer = Packer(self._settings.packing, self._settings.seq_len)
        carried, rows_used = cursor.carried, cursor.row
        for at, buffer in self._buffers(cursor, epochs):
            if self._settings.packing == "concat":
                slices = [(buffer, carried, len(buffer.x))]
            else:
                bounds = zip(buffer.offsets[:-1].tolist(), buffer.stops.tolist(), strict=True)
                slices = [(buffer, start, stop) for start, stop in bounds]
            missing = packer.room if packer.unfinished else 0
            rows = packer.add(slices)
            if missing and rows:  # the first row is the previous buffer's, so it is not shuffled
                carried = missing
                yield rows.pop(0), at._replace(carried=carried)
            order = self._shuffled(len(rows), at, _ROW_SHUFFLE)
            for position in range(rows_used, len(rows)):
                yield rows[order[position]], at._replace(carried=carried, row=position + 1)
            carried = rows_used = 0
        if packer.unfinished:
            documents = at.documents + len(buffer.offsets) - 1
            yield packer.unfinished, TextCursor(at.epoch + 1, documents=documents)

    def _buffers(
        self, cursor: TextCursor, epochs: int | None, screen: Screen | None = None
    ) -> Iterator[tuple[TextCursor, _TokenBuffer]]:
        """Yield each tokenized buffer from that of `cursor` on, with the cursor at its start."""
        documents, empty_epochs = cursor.documents, 0
        while epochs is None or cursor.epoch < epochs:
            skipped: Counter[str] = Counter()
            for at, buffer in self._partitions.buffers(cursor, skipped):
                at = at._replace(documents=documents)
                batch = self._tokenize(screen(buffer) if screen else buffer, at, skipped)
                self._report_skipped(skipped, above=10 * self._skips_reported)
                targets = next_tokens(batch.tokens, batch.mask)
                stops = self._cut_conversations(targets, batch.offsets, documents)
                yield at, _TokenBuffer(batch.tokens, targets, batch.offsets, documents, stops)
                documents += len(batch)

            sees_all_data = not self._partitions.are_divided_among_ranks
            if sees_all_data:  # otherwise another rank may have the replies that fit in a row
                self._left_out.require_targets()
            self._report_skipped(skipped, above=self._skips_reported)
            empty_epochs = empty_epochs + 1 if documents == cursor.documents else 0
            if epochs is None and empty_epochs > (0 if sees_all_data else _EMPTY_EPOCHS_BY_CHANCE):
                raise ShardmillError(
                    f"{self.name} has no documents in its {self._settings.split} split: give more "
                    f"text, cut it with {named('separator')}, or change {named('val_fraction')}"
                )
            cursor = TextCursor(cursor.epoch + 1, documents=documents)

    def _tokenize(
        self, buffer: list[Document], at: TextCursor, skipped: Counter[str]
    ) -> TokenBatch:
        """Keep the documents of the loader's split, shuffle them, and encode them."""
        texts = self._splitter.select(self._settings.split, buffer, skipped)
        texts = [texts[n] for n in self._shuffled(len(texts), at, _DOCUMENT_SHUFFLE)]
        batch, refused = self._encoder.encode(texts)
        if refused:
            if self._options.on_error == "fail":
                problem = for_reader(refused[min(refused)])
                raise ShardmillError(
                    f"{self.name} has a conversation that cannot be used: {problem}. "
                    f"To go on without it, use {named('on_error', 'skip')}"
                )
            skipped["unusable conversation"] += len(refused)
        return batch

    @cached_property
    def _encoder(self) -> DocumentEncoder:
        return DocumentEncoder(self._tokenizer, chat=self._options.chat)

    def _shuffled(self, size: int, at: TextCursor, key: int) -> list[int]:
        order = Permutation(size, self._settings.seed, at.epoch, at.documents, key)
        return order[np.arange(size)].tolist()

    def _cut_conversations(
        self, y: np.ndarray, offsets: np.ndarray, first_document: int
    ) -> np.ndarray:
        """Return where each document of a buffer stops, and count what that leaves out."""
        settings = self._settings
        if not (self._options.chat and cuts_conversations(settings)):
            return offsets[1:]
        stops, left_out = first_rows(y != IGNORE_INDEX, offsets[:-1], offsets[1:], settings.seq_len)
        # A loader that was closed makes its buffer again, which must not count twice.
        if first_document >= self._documents_counted:
            self._documents_counted = first_document + len(stops)
            self._left_out.add(left_out)
        if not self.quiet and self._left_out.is_worth_a_note:
            say(self._left_out.describe())
            self.quiet = True
        return stops

    def _report_skipped(self, skipped: Counter[str], above: int) -> None:
        """Print the skipped rows by reason, if there are more than `above`."""
        if self._settings.split == "train" and skipped.total() > above:
            self._skips_reported = skipped.total()
            reasons = ", ".join(f"{number:,} {reason}" for reason, number in skipped.items())
            say(f"{self.name}: skipped {plural(skipped.total(), 'row')} so far ({reasons})")


def _content_version(file: InputFile) -> str:
    """Return a local file's checksum, or a remote file's version."""
    if file.is_remote:
        return file.version
    checksum = file_checksum(file.path)
    check_unchanged(file)
    return checksum
