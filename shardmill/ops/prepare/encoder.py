"""prep's part of the job: in a worker, read a task's documents and turn them into tokens.

`shardmill.text` does the splitting and the encoding. This module adds what only prep needs: where
each document came from, the counts for the manifest, and errors that name the file and the row.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardmill.errors import ShardmillError, for_reader, named
from shardmill.jobs.tasks import SKIPPED, EncodedBatch, Problem
from shardmill.ops.prepare.filtered_reading import FilteredReader
from shardmill.ops.prepare.kept_fields import KeptFields, Values
from shardmill.ops.prepare.python_source import CHECKSUM, NAME, RowChunk
from shardmill.prefetch import Prefetcher
from shardmill.readers import (
    DocumentBatch,
    FileRange,
    ReadOptions,
    bad_row_error,
    out_of_memory_error,
    read_documents,
)
from shardmill.shards.manifest.manifest import ORIGIN, UNITS
from shardmill.storage.folder import shown
from shardmill.text.encoder import DocumentEncoder
from shardmill.text.splitter import Splitter, StatedSplits
from shardmill.tokenizer import TokenBatch
from shardmill.tokenizer.conversation import split_key
from shardmill.tokenizer.round_trip import LossError

Part = FileRange | RowChunk  # a range of a file, or some rows of a Python source
# The documents that are encoded in one call, each group with the part that it came from.
TextBatch = list[tuple[Part, DocumentBatch]]

STATED = "with_stated_split"  # this key counts the documents whose file or row states their split
NO_SPLIT_VALUE = "with_no_split_value"  # and this one those that lack the field of --split-by

# Small files are encoded together, until they have this many characters or are this many files.
_FEWEST_CHARACTERS = 1 << 18
_MOST_FILES = 1024
# How far a thread reads ahead in a remote file.
_BATCHES_AHEAD = 8
_BATCHES_AHEAD_ON_WEB = 2  # the HTTP client buffers several MB by itself


@dataclass(frozen=True)
class TextEncoder:
    """The job's `Encoder` for text. A task is some ranges of files, or a chunk of Python rows."""

    documents: DocumentEncoder
    options: ReadOptions
    splitter: Splitter
    filter: FilteredReader | None
    kept: KeptFields

    def start(self) -> str | None:
        return self.documents.tokenizer.start_engine().note

    def read(self, work: list[FileRange] | RowChunk) -> Iterator[TextBatch]:
        if isinstance(work, RowChunk):
            documents = work.documents()
            if documents.problems:
                row, problem = documents.problems[0]
                self._stop_unless_skipping(work, documents.unit, row, problem)
            return iter([[(work, documents)]])
        readers = [(part, self._reader(part)) for part in work]  # this starts their downloads
        return _gathered((part, batch) for part, reader in readers for batch in reader)

    def encode(self, batch: TextBatch) -> EncodedBatch:
        try:
            return self._encode(batch)
        except MemoryError:
            largest, _ = max(batch, key=lambda read: sum(map(len, read[1].texts)))
            if isinstance(largest, FileRange):
                raise out_of_memory_error(largest.file) from None
            raise

    def _encode(self, batch: TextBatch) -> EncodedBatch:
        batch = [(part, self.splitter.without_test_rows(part.input, read)) for part, read in batch]
        tally, problems, origins = _counts(batch), _bad_rows(batch), _origins(batch)
        texts: list[str] = []
        stated: StatedSplits = []
        for _, documents in batch:
            texts += documents.texts
            stated += documents.splits or [None] * len(documents.texts)
        if any(stated):
            tally[STATED] = len(stated) - stated.count(None)

        try:
            tokens, refused = self.documents.encode(texts, tally)
        except LossError as error:
            if self.documents.chat:  # then the error's index is that of a message
                raise
            part = _part_of(batch, origins["file"][error.index])
            name = shown(part.file.path) if isinstance(part, FileRange) else NAME
            raise ShardmillError(f"{name}: {error}") from None

        keys: Iterable[bytes | memoryview]
        if self.documents.chat:
            keys, text_bytes = map(split_key, texts), self._rendered_bytes(tokens)
        else:
            keys = [text for _, documents in batch for text in _utf8(documents)]
            text_bytes = np.fromiter(map(len, keys), np.int64)
        fields = _kept_fields(batch) if self.kept.paths else []
        if self.kept.splits:
            by_field = self.kept.split_keys(fields)
            tally[NO_SPLIT_VALUE] = by_field.count(None)
            keys = [own or key for own, key in zip(by_field, keys, strict=True)]
        is_val = self.splitter.are_validation(keys, stated)
        if refused:
            problems += [self._refusal(batch, origins[n], why) for n, why in refused.items()]
            tally[f"{SKIPPED}refused by the chat template"] = len(refused)
            origins, is_val = np.delete(origins, list(refused)), np.delete(is_val, list(refused))
            fields = [values for n, values in enumerate(fields) if n not in refused]
        return EncodedBatch(
            tokens,
            is_val,
            origins,
            text_bytes,
            begins=np.ones(len(origins), bool),
            input_size=sum(documents.input_bytes for _, documents in batch),
            row_span=sum(documents.row_span for _, documents in batch),
            tally=tally,
            problems=sorted(problems),
            columns=self._table(fields) if self.kept.columns else None,
        )

    def _table(self, fields: list[Values]) -> Any:
        from shardmill.shards.column_types import table_of

        return table_of(self.kept.columns, fields)

    def _reader(self, part: FileRange) -> Iterator[DocumentBatch]:
        read = self.filter.read if self.filter else read_documents
        batches: Iterator[Any] = read(part, self.options)
        if part.file.is_remote:
            depth = _BATCHES_AHEAD_ON_WEB if part.file.is_on_web else _BATCHES_AHEAD
            batches = Prefetcher(batches, depth, join=False)
        return self.filter.apply(batches, part, self.options) if self.filter else batches

    def _rendered_bytes(self, conversations: TokenBatch) -> np.ndarray:
        """Return the size of each conversation's text, as the chat template rendered it."""
        token_bytes = self.documents.tokenizer.byte_lengths[conversations.tokens]
        bytes_before = np.cumsum(np.append(0, token_bytes))
        return np.diff(bytes_before[conversations.offsets])

    def _refusal(self, batch: TextBatch, origin: np.void, why: str) -> Problem:
        """Stop at a conversation that the template refused, or return it as a skipped row."""
        file, unit, number = origin.tolist()
        self._stop_unless_skipping(_part_of(batch, file), UNITS[unit], number - 1, why)
        return Problem(file, UNITS[unit], number, why)

    def _stop_unless_skipping(self, part: Part, unit: str, row: int, problem: str) -> None:
        if self.options.on_error == "skip":
            return
        if isinstance(part, FileRange):
            raise bad_row_error(part, self.options, unit, row, problem)
        raise ShardmillError(
            f"{NAME}, row {part.rows_before + row + 1}: {for_reader(problem)}. "
            f"To go on without it, use {named('on_error', 'skip')}"
        )


def _gathered(reads: Iterator[tuple[FileRange, DocumentBatch]]) -> Iterator[TextBatch]:
    """Group the documents of small files, because each call of the tokenizer has a fixed cost."""
    batch: TextBatch = []
    characters = 0
    for part, documents in reads:
        batch.append((part, documents))
        characters += max(sum(map(len, documents.texts)), documents.input_bytes)
        if characters >= _FEWEST_CHARACTERS or len(batch) >= _MOST_FILES:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _part_of(batch: TextBatch, file: int) -> Part:
    return next(part for part, _ in batch if part.input == file)


def _counts(batch: TextBatch) -> Counter[str]:
    """Add up what the readers and the filter have counted."""
    tally: Counter[str] = Counter()
    for part, documents in batch:
        tally["rows"] += documents.rows_read
        tally["repaired"] += documents.repaired
        tally.update(documents.tally)
        tally[CHECKSUM] += part.checksum if isinstance(part, RowChunk) else 0
        for reason, rows in documents.skipped.items():
            tally[SKIPPED + reason] += rows
    return tally


def _bad_rows(batch: TextBatch) -> list[Problem]:
    return [
        Problem(part.input, documents.unit, row + 1, why)
        for part, documents in batch
        for row, why in documents.problems
    ]


def _origins(batch: TextBatch) -> np.ndarray:
    """Return the file and the row that each document came from."""
    counts = [len(documents.rows) for _, documents in batch]
    origins = np.empty(sum(counts), ORIGIN)
    origins["file"] = np.repeat([part.input for part, _ in batch], counts)
    origins["unit"] = np.repeat([UNITS.index(documents.unit) for _, documents in batch], counts)
    origins["number"] = np.concatenate([documents.rows for _, documents in batch]) + 1
    return origins


def _kept_fields(batch: TextBatch) -> list[Values]:
    return [documents.kept[row] for _, documents in batch for row in documents.rows.tolist()]


def _utf8(documents: DocumentBatch) -> Iterator[bytes | memoryview]:
    """Return each text's UTF-8, with no copy if the reader still has the file's bytes."""
    if documents.utf8 is None:
        return map(str.encode, documents.texts)
    data, offsets = documents.utf8
    edges = offsets.tolist()
    return map(data.__getitem__, map(slice, edges, edges[1:]))
