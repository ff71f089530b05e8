"""Text as a sequence of rows, tokenized a buffer at a time."""

import itertools
import json
import posixpath
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xxhash

from shardmill.errors import ShardmillError
from shardmill.io.console import plural, say
from shardmill.io.hub import commit_of
from shardmill.loader.encoding import chat_encoder
from shardmill.loader.examples import padded
from shardmill.loader.order import Permutation
from shardmill.loader.plan import Shape
from shardmill.loader.source import Rows, Run, Source
from shardmill.loader.state import count
from shardmill.loader.text_buffers import Bookmark, TextBuffers
from shardmill.loader.text_tokens import Span, TextTokens, size_of
from shardmill.readers import ReadOptions, find_inputs
from shardmill.readers.held_out import are_validation
from shardmill.tokenizer import TokenBatch, Tokenizer

_UNNUMBERED = 0  # the id of every row: streamed rows cannot be asked for again
_EMPTY_EPOCHS_BY_CHANCE = 8  # a rank may be dealt only stretches that hold nothing for it


class TextCursor(NamedTuple):
    """A buffer, and how much of it is used up."""

    epoch: int = 0
    begun: int = 0  # this and `lanes` are the buffer's bookmark
    lanes: tuple[tuple[int, int], ...] = ()
    documents: int = 0  # in all the buffers before it
    lent: int = 0  # its tokens that went to fill the last row of the buffer before
    row: int = 0


@dataclass(frozen=True)
class TextSettings:
    """What all the sources of a TextLoader have in common."""

    tokenizer: Tokenizer
    options: ReadOptions
    split: str
    val_fraction: float
    packing: str
    seed: int
    shape: Shape


class TextSource(Source):
    """The documents of each buffer are shuffled and packed, and then its rows are shuffled."""

    def __init__(self, name: str, location: str, weight: float, settings: TextSettings) -> None:
        self.name, self.weight, self.start = name, weight, TextCursor()
        self._settings, self._files = settings, find_inputs([location])
        self._seq_len, shape = settings.shape.seq_len, settings.shape
        self._buffers = TextBuffers(
            self._files, settings.options, settings.seed, shape.rank, shape.world_size
        )
        self._skips_told = 0

    @cached_property
    def fingerprint(self) -> str:
        return self._hash([file.version for file in self._files])

    def matches(self, fingerprint: str) -> bool:
        # The first release knew a Hub file by its commit.
        commits = [commit_of(file) or file.version for file in self._files]
        return fingerprint in (self.fingerprint, self._hash(commits))

    def _hash(self, versions: list[str]) -> str:
        pairs = zip(self._files, versions, strict=True)
        files = [(posixpath.basename(file.path), file.size, version) for file, version in pairs]
        return xxhash.xxh3_64_hexdigest(json.dumps(files).encode())

    def runs(self, cursor: TextCursor, epochs: int | None) -> Iterator[Run]:
        rows = self._rows_of_reader(cursor, epochs)
        if not self._buffers.is_dealt_out:  # all ranks make the same rows, and take turns at them
            rank, ranks = self._settings.shape.rank, self._settings.shape.world_size
            rows = itertools.islice(rows, rank if cursor == self.start else ranks - 1, None, ranks)
        for spans, after in rows:
            yield Run([_UNNUMBERED], [size_of(spans)], after, spans)  # one row to a run

    def read(self, rows: Rows, places: np.ndarray, x: np.ndarray, y: np.ndarray) -> None:
        examples = [[span.example() for span in run.pieces] for run, _, _ in rows]
        x[places], y[places] = padded(examples, self._seq_len)

    def documents(self, rows: Rows) -> list[list[tuple[int, int]]]:
        return [[d for span in run.pieces for d in span.documents()] for run, _, _ in rows]

    def parse_cursor(self, saved: Mapping[str, Any]) -> TextCursor:
        lanes = tuple((count(turn), count(read)) for turn, read in saved["lanes"])
        counts = {name: count(saved[name]) for name in TextCursor._fields if name != "lanes"}
        return TextCursor(lanes=lanes, **counts)

    def _rows_of_reader(
        self, cursor: TextCursor, epochs: int | None
    ) -> Iterator[tuple[list[Span], TextCursor]]:
        """Under concat, a buffer's short last row is filled from the next, also across epochs."""
        short: list[Span] = []
        lent, done = cursor.lent, cursor.row
        for at, tokens in self._tokenized(cursor, epochs):
            if short:
                lent = min(self._seq_len - size_of(short), len(tokens))
                short += [Span(tokens, 0, lent)] if lent else []
                if size_of(short) < self._seq_len:
                    continue
                yield short, at._replace(lent=lent)
            if self._settings.packing == "concat":
                rows, short = tokens.concat_rows(lent, self._seq_len)
            else:
                rows = tokens.best_fit_rows(self._seq_len)
            for row, number in enumerate(self._order(len(rows), at, 1)[done:], done + 1):
                yield rows[number], at._replace(lent=lent, row=row)
            lent = done = 0
        if short:
            yield short, TextCursor(at.epoch + 1, documents=tokens.next_document)

    def _tokenized(
        self, cursor: TextCursor, epochs: int | None
    ) -> Iterator[tuple[TextCursor, TextTokens]]:
        """Each buffer from that of `cursor` on: the cursor at its start, and its documents."""
        documents, start = cursor.documents, Bookmark(cursor.begun, cursor.lanes)
        empty_epochs, epoch = 0, cursor.epoch
        while epochs is None or epoch < epochs:
            skipped: Counter[str] = Counter()
            before = documents
            for bookmark, texts in self._buffers.read(epoch, start, skipped):
                at = TextCursor(epoch, *bookmark, documents)
                texts = self._in_split(texts)
                shuffled = [texts[index] for index in self._order(len(texts), at, 0)]
                tokens = TextTokens(self._encode(shuffled, skipped), documents)
                self._tell_skipped(skipped, above=10 * self._skips_told)
                yield at, tokens
                documents = tokens.next_document
            self._tell_skipped(skipped, above=self._skips_told)
            empty_epochs = empty_epochs + 1 if documents == before else 0
            if epochs is None:
                self._refuse_endless_nothing(empty_epochs)
            epoch, start = epoch + 1, Bookmark()

    def _order(self, size: int, at: TextCursor, part: int) -> list[int]:
        order = Permutation(size, self._settings.seed, at.epoch, at.documents, part)
        return order[np.arange(size)].tolist()

    def _in_split(self, texts: list[str]) -> list[str]:
        fraction, wanted = self._settings.val_fraction, self._settings.split == "val"
        held_out = are_validation(map(str.encode, texts), fraction)
        return [
            text for text, is_val in zip(texts, held_out.tolist(), strict=True) if is_val == wanted
        ]

    def _encode(self, texts: list[str], skipped: Counter[str]) -> TokenBatch:
        if not self._settings.options.chat:
            return self._settings.tokenizer.encode_documents(texts)
        batch, refused = self._chat.encode(texts)
        if refused and self._settings.options.on_error == "fail":
            raise ShardmillError(
                f"{self.name} has a conversation that cannot be used: {min(refused.items())[1]}. "
                "To go on without it, use --on-error skip"
            )
        skipped.update(["unusable conversation"] * len(refused))
        return batch

    @cached_property
    def _chat(self) -> Any:
        return chat_encoder(self._settings.tokenizer)

    def _tell_skipped(self, skipped: Counter[str], above: int) -> None:
        if self._settings.split == "train" and skipped.total() > above:
            self._skips_told = skipped.total()
            reasons = ", ".join(f"{number:,} {reason}" for reason, number in skipped.items())
            say(f"{self.name}: skipped {plural(skipped.total(), 'row')} so far ({reasons})")

    def _refuse_endless_nothing(self, empty_epochs: int) -> None:
        if empty_epochs > (_EMPTY_EPOCHS_BY_CHANCE if self._buffers.is_dealt_out else 0):
            raise ShardmillError(
                f"{self.name} has no documents in its {self._settings.split} split: give more "
                "text, cut it with --separator, or change --val-fraction"
            )
