"""prep's side of a worker: pieces of files in, tokens out."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from shardmill.io.read_ahead import ReadAhead
from shardmill.jobs.job import SKIPPED, Encoded, Problem
from shardmill.readers import Documents, FileRange, ReadOptions, read_documents
from shardmill.readers.held_out import are_validation
from shardmill.readers.reading import bad_row
from shardmill.shards.manifest import ORIGIN, UNITS
from shardmill.tokenizer import TokenBatch, Tokenizer

if TYPE_CHECKING:
    from shardmill.tokenizer.chat import ChatEncoder

Batch = list[tuple[FileRange, Documents]]

_FEWEST_CHARACTERS = 1 << 18
_MOST_FILES = 1024
_BATCHES_AHEAD = 8
_BATCHES_AHEAD_ON_WEB = 2  # the HTTP client buffers several MB by itself


@dataclass(frozen=True)
class TextEncoder:
    tokenizer: Tokenizer
    options: ReadOptions
    val_fraction: float
    chat: "ChatEncoder | None"

    def start(self) -> str | None:
        return self.tokenizer.start_engine().note

    def read(self, work: list[FileRange]) -> Iterator[Batch]:
        readers = [(piece, self._reader(piece)) for piece in work]
        return _gathered((piece, batch) for piece, reader in readers for batch in reader)

    def encode(self, batch: Batch) -> Encoded:
        tally: Counter[str] = Counter()
        texts, problems = [], []
        for piece, documents in batch:
            texts += documents.texts
            tally["rows"] += documents.rows_read
            tally["repaired"] += documents.repaired
            for reason, rows in documents.skipped.items():
                tally[SKIPPED + reason] += rows
            for row, why in documents.problems:
                problems.append(Problem(piece.input, documents.unit, row + 1, why))
        origins = _origins(batch)
        text_bytes, is_val = self._measure(batch)

        if self.chat is None:
            tokens = self.tokenizer.encode_documents(texts)
        else:
            tokens, refused = self.chat.encode(texts)
            problems += [self._refusal(batch, origins[n], why) for n, why in refused.items()]
            tally[f"{SKIPPED}refused by the chat template"] = len(refused)
            origins, is_val = (np.delete(array, list(refused)) for array in (origins, is_val))
            text_bytes = self._rendered_bytes(tokens)
        return Encoded(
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

    def _reader(self, piece: FileRange) -> Iterator[Documents]:
        batches = read_documents(piece, self.options)
        depth = _BATCHES_AHEAD_ON_WEB if piece.file.is_on_web else _BATCHES_AHEAD
        return ReadAhead(batches, depth) if piece.file.is_remote else batches

    def _refusal(self, batch: Batch, origin: np.void, why: str) -> Problem:
        file, unit, number = origin.tolist()
        if self.options.on_error == "fail":
            piece = next(piece for piece, _ in batch if piece.input == file)
            raise bad_row(piece, self.options, UNITS[unit], number - 1, why)
        return Problem(file, UNITS[unit], number, why)

    def _measure(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """Each document's size in bytes, and whether it is held out."""
        encoded = [utf8 for _, documents in batch for utf8 in _utf8(documents)]
        return np.fromiter(map(len, encoded), np.int64), are_validation(encoded, self.val_fraction)

    def _rendered_bytes(self, tokens: TokenBatch) -> np.ndarray:
        sums = np.cumsum(np.append(0, self.tokenizer.byte_lengths[tokens.tokens]))
        return np.diff(sums[tokens.offsets])


def _gathered(reads: Iterator[tuple[FileRange, Documents]]) -> Iterator[Batch]:
    """Small files are encoded together, since each call has a cost of its own."""
    batch, characters = [], 0
    for piece, documents in reads:
        batch.append((piece, documents))
        characters += max(sum(map(len, documents.texts)), documents.input_bytes)
        if characters >= _FEWEST_CHARACTERS or len(batch) >= _MOST_FILES:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _origins(batch: Batch) -> np.ndarray:
    counts = [len(documents.rows) for _, documents in batch]
    origins = np.empty(sum(counts), ORIGIN)
    origins["file"] = np.repeat([piece.input for piece, _ in batch], counts)
    origins["unit"] = np.repeat([UNITS.index(documents.unit) for _, documents in batch], counts)
    origins["number"] = np.concatenate([documents.rows for _, documents in batch]) + 1
    return origins


def _utf8(documents: Documents) -> Iterator[bytes | memoryview]:
    if documents.utf8 is None:
        return map(str.encode, documents.texts)
    data, offsets = documents.utf8
    edges = offsets.tolist()
    return map(data.__getitem__, map(slice, edges, edges[1:]))
