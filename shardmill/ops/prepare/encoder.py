"""prep's encoder, which turns text into tokens in the workers."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from shardmill.checks import as_local_path
from shardmill.errors import SettingError, ShardmillError, named
from shardmill.jobs.tasks import SKIPPED, EncodedBatch, Problem
from shardmill.ops.prepare.python_source import CHECKSUM, NAME, RowChunk
from shardmill.ops.prepare.row_filter import FileFilter
from shardmill.ops.prepare.splitter import Splitter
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
from shardmill.tokenizer import Tokenizer
from shardmill.tokenizer.conversation import split_key
from shardmill.tokenizer.round_trip import LossError

if TYPE_CHECKING:
    from shardmill.tokenizer.chat import ChatEncoder

# Documents that are encoded in one call, each group with the part of the input that it came from.
TextBatch = list[tuple[FileRange | RowChunk, DocumentBatch]]

_FEWEST_CHARACTERS = 1 << 18
_MOST_FILES = 1024
_BATCHES_AHEAD = 8
_BATCHES_AHEAD_ON_WEB = 2  # the HTTP client buffers several MB by itself


def for_chat(
    tokenizer: Tokenizer,
    chat: bool,
    template_file: str | os.PathLike[str] | None,
    delimiter: str | int | None,
) -> tuple[Tokenizer, "ChatEncoder | None"]:
    """The tokenizer as the shards will have it, and its encoder. `delimiter` is as it was given."""
    if template_file and not chat:
        raise ShardmillError(f"{named('chat_template')} goes with {named('chat', True)}")
    if not chat:
        return tokenizer, None
    from shardmill.tokenizer.chat import ChatEncoder

    if path := os.fspath(template_file or ""):
        if "{{" in path or "{%" in path:
            raise SettingError(
                f"{named('chat_template')} names a file: save the template in one", "chat_template"
            )
        try:
            template = Path(as_local_path("chat_template", path)).read_text("utf-8-sig")
        except UnicodeDecodeError:
            raise ShardmillError(f"{named('chat_template')} {path} is not UTF-8 text") from None
        # As part of the tokenizer, it reaches the model that is trained on these shards.
        tokenizer = tokenizer.with_chat_template(template)
    encoder = ChatEncoder(tokenizer, f"the chat template in {path}" if path else None)
    if encoder.bos is not None and encoder.bos != tokenizer.delimiter:
        if delimiter is not None:
            raise ShardmillError(
                f"{encoder.description} begins with its own BOS, "
                f"{tokenizer.decode([encoder.bos])}, and nothing may go before that: leave out "
                f"{named('delimiter')}"
            )
        tokenizer = tokenizer.with_delimiter(encoder.bos)
        encoder = ChatEncoder(tokenizer, encoder.description)
    encoder.check_trains_stop()
    return tokenizer, encoder


@dataclass(frozen=True)
class TextEncoder:
    """Reads parts of files, or takes a chunk of a Python source's rows, and tokenizes them."""

    tokenizer: Tokenizer
    options: ReadOptions
    splitter: Splitter
    chat: "ChatEncoder | None"
    filter: FileFilter | None

    def start(self) -> str | None:
        return self.tokenizer.start_engine().note

    def read(self, work: list[FileRange] | RowChunk) -> Iterator[TextBatch]:
        if isinstance(work, RowChunk):
            documents = work.documents()
            if documents.problems:
                self._stop_unless_skipping(work, documents.unit, *documents.problems[0])
            return iter([[(work, documents)]])
        readers = [(part, self._reader(part)) for part in work]
        return _gathered((part, batch) for part, reader in readers for batch in reader)

    def encode(self, batch: TextBatch) -> EncodedBatch:
        try:
            return self._encode(batch)
        except MemoryError:
            part, _ = max(batch, key=lambda read: sum(map(len, read[1].texts)))
            if isinstance(part, FileRange):
                raise out_of_memory_error(part.file) from None
            raise

    def _encode(self, batch: TextBatch) -> EncodedBatch:
        tally: Counter[str] = Counter()
        texts, problems, stated = [], [], []
        batch = [(part, self.splitter.with_splits(part.input, read)) for part, read in batch]
        for part, documents in batch:
            texts += documents.texts
            stated += documents.splits or [None] * len(documents.texts)
            tally["rows"] += documents.rows_read
            tally["repaired"] += documents.repaired
            tally.update(documents.tally)
            tally[CHECKSUM] += part.checksum if isinstance(part, RowChunk) else 0
            for reason, rows in documents.skipped.items():
                tally[SKIPPED + reason] += rows
            for row, why in documents.problems:
                problems.append(Problem(part.input, documents.unit, row + 1, why))
        origins = _origins(batch)

        if self.chat is None:
            encoded = [utf8 for _, documents in batch for utf8 in _utf8(documents)]
            text_bytes = np.fromiter(map(len, encoded), np.int64)
            is_val = self.splitter.are_validation(encoded, stated, tally)
            try:
                tokens = self.tokenizer.encode_documents(texts)
            except LossError as error:
                part = next(p for p, _ in batch if p.input == origins["file"][error.index])
                name = shown(part.file.path) if isinstance(part, FileRange) else NAME
                raise ShardmillError(f"{name}: {error}") from None
        else:
            is_val = self.splitter.are_validation(map(split_key, texts), stated, tally)
            tokens, refused = self.chat.encode(texts, tally)
            problems += [self._refusal(batch, origins[n], why) for n, why in refused.items()]
            tally[f"{SKIPPED}refused by the chat template"] = len(refused)
            origins, is_val = (np.delete(array, list(refused)) for array in (origins, is_val))
            sums = np.cumsum(np.append(0, self.tokenizer.byte_lengths[tokens.tokens]))
            text_bytes = np.diff(sums[tokens.offsets])  # of the text as it was rendered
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
        )

    def _reader(self, part: FileRange) -> Iterator[DocumentBatch]:
        read = self.filter.read if self.filter else read_documents
        batches: Iterator[Any] = read(part, self.options)
        if part.file.is_remote:
            depth = _BATCHES_AHEAD_ON_WEB if part.file.is_on_web else _BATCHES_AHEAD
            batches = Prefetcher(batches, depth, join=False)
        return self.filter.apply(batches, part, self.options) if self.filter else batches

    def _refusal(self, batch: TextBatch, origin: np.void, why: str) -> Problem:
        file, unit, number = origin.tolist()
        part = next(part for part, _ in batch if part.input == file)
        self._stop_unless_skipping(part, UNITS[unit], number - 1, why)
        return Problem(file, UNITS[unit], number, why)

    def _stop_unless_skipping(
        self, part: FileRange | RowChunk, unit: str, row: int, problem: str
    ) -> None:
        if self.options.on_error == "skip":
            return
        if isinstance(part, FileRange):
            raise bad_row_error(part, self.options, unit, row, problem)
        raise ShardmillError(
            f"{NAME}, row {part.rows_before + row + 1}: {problem}. To go on without it, use "
            f"{named('on_error', 'skip')}"
        )


def _gathered(reads: Iterator[tuple[FileRange, DocumentBatch]]) -> Iterator[TextBatch]:
    """Small files are encoded together, since each call has a cost of its own."""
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


def _origins(batch: TextBatch) -> np.ndarray:
    counts = [len(documents.rows) for _, documents in batch]
    origins = np.empty(sum(counts), ORIGIN)
    origins["file"] = np.repeat([part.input for part, _ in batch], counts)
    origins["unit"] = np.repeat([UNITS.index(documents.unit) for _, documents in batch], counts)
    origins["number"] = np.concatenate([documents.rows for _, documents in batch]) + 1
    return origins


def _utf8(documents: DocumentBatch) -> Iterator[bytes | memoryview]:
    if documents.utf8 is None:
        return map(str.encode, documents.texts)
    data, offsets = documents.utf8
    edges = offsets.tolist()
    return map(data.__getitem__, map(slice, edges, edges[1:]))
