"""prep's side of a worker: pieces of files in, tokens out."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from prep.read_ahead import read_ahead
from shardmill.jobs.job import SKIPPED, Encoded, Problem
from shardmill.store.manifest import ORIGIN, UNITS
from shardmill.text import Documents, Piece, ReadOptions, read_documents
from shardmill.text.reading import bad_row
from shardmill.validation import is_validation
from shardmill.vocab import TokenBatch, Tokenizer

if TYPE_CHECKING:
    from shardmill.text.chat import ChatEncoder


@dataclass(frozen=True)
class TextEncoder:
    tokenizer: Tokenizer
    options: ReadOptions
    val_fraction: float
    chat: "ChatEncoder | None"

    def start(self) -> str | None:
        return self.tokenizer.start_engine().note

    def read(self, work: list[Piece]) -> Iterator[tuple[Piece, Documents]]:
        batches = ((p, batch) for p in work for batch in read_documents(p, self.options))
        return read_ahead(batches) if work[0].file.is_remote else batches

    def encode(self, batch: tuple[Piece, Documents]) -> Encoded:
        piece, documents = batch
        tally = Counter({SKIPPED + reason: n for reason, n in documents.skipped.items()})
        tally.update(rows=documents.rows_read, repaired=documents.repaired)
        text_bytes, is_val = self._measure(documents)
        rows, problems = documents.rows, documents.problems
        if self.chat is None:
            tokens = self.tokenizer.encode_documents(documents.texts)
        else:
            tokens, refused = self.chat.encode(documents.texts)
            problems = sorted(problems + [(int(rows[n]), why) for n, why in refused.items()])
            if refused and self.options.on_error == "fail":
                raise bad_row(piece, self.options, documents.unit, *problems[0])
            tally[f"{SKIPPED}refused by the chat template"] = len(refused)
            rows, is_val = (np.delete(array, list(refused)) for array in (rows, is_val))
            text_bytes = self._rendered_bytes(tokens)

        origins = np.empty(len(rows), ORIGIN)
        origins["file"], origins["unit"] = piece.input, UNITS.index(documents.unit)
        origins["number"] = rows + 1
        return Encoded(
            tokens,
            is_val,
            origins,
            text_bytes,
            begins=np.ones(len(rows), bool),
            input_size=documents.input_bytes,
            row_span=documents.row_span,
            tally=tally,
            problems=[Problem(piece.input, documents.unit, row + 1, why) for row, why in problems],
        )

    def _measure(self, documents: Documents) -> tuple[np.ndarray, np.ndarray]:
        """Each document's size in bytes, and whether it is held out."""
        encoded: Iterator[bytes | memoryview] = (text.encode() for text in documents.texts)
        if documents.utf8 is not None:
            data, offsets = documents.utf8
            encoded = (data[start:stop] for start, stop in itertools.pairwise(offsets.tolist()))
        fraction = self.val_fraction
        pairs = [(len(utf8), fraction > 0 and is_validation(utf8, fraction)) for utf8 in encoded]
        sizes, is_val = np.array(pairs, np.int64).reshape(-1, 2).T
        return sizes, is_val.astype(bool)

    def _rendered_bytes(self, tokens: TokenBatch) -> np.ndarray:
        sums = np.cumsum(np.append(0, self.tokenizer.byte_lengths[tokens.tokens]))
        return np.diff(sums[tokens.offsets])
