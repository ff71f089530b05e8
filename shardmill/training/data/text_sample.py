"""Estimates from a sample how many tokens some text has, and how long its conversations are."""

import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from shardmill.loader.packing.conversations import LeftOut, first_rows
from shardmill.readers import (
    DocumentBatch,
    FileRange,
    InputFile,
    ReadOptions,
    list_inputs,
    plan_ranges,
    read_documents,
)
from shardmill.text.encoder import DocumentEncoder
from shardmill.text.splitter import stream_splitter
from shardmill.tokenizer import TokenBatch, Tokenizer

_SAMPLE_BYTES = 4 << 20  # counted as stored. A source up to this size is read whole
_PLACES = 8  # the sample is taken from this many places in a source
_MOST_RANGES = 1024  # a file is cut into at most this many ranges, to pick places from


class TextSample:
    """The train documents from a few places of a source, or all of a small one."""

    def __init__(
        self,
        source: str,
        tokenizer: Tokenizer,
        options: ReadOptions,
        val_fraction: float | None,
        legacy_split: bool,
    ) -> None:
        self._listing = list_inputs([source], options)
        self._options = replace(options, on_error="skip")
        self._splitter = stream_splitter(self._listing, options, val_fraction, legacy_split)
        self._encoder = DocumentEncoder(tokenizer, chat=options.chat)
        self._file_numbers = {file: n for n, file in enumerate(self._listing.files)}
        self._conversations: list[TokenBatch] = []
        self._tokens = self._bytes = 0
        files = self._listing.for_training
        total = sum(file.size for file in files)
        is_small = total <= _SAMPLE_BYTES
        for part in plan_ranges(files, options) if is_small else _spread(files, options):
            # A file that cannot be cut into ranges gives more, as it is read in only one place.
            most = _SAMPLE_BYTES / (2 if part.size == part.file.size else _PLACES)
            self._read(part, math.inf if is_small else most)
            if not is_small and self._tokens and self._bytes >= 2 * _SAMPLE_BYTES:
                break
        self._scale = 1 if is_small else max(total / max(self._bytes, 1), 1)

    @property
    def tokens(self) -> int:
        """Estimate the whole source's tokens. An empty one counts 1, and the loader refuses it."""
        return max(round(self._tokens * self._scale), 1)

    @property
    def longest_conversation(self) -> int:
        lengths = (np.diff(batch.offsets).max(initial=0) for batch in self._conversations)
        return int(max(lengths, default=0))

    def left_out(self, seq_len: int) -> LeftOut:
        """Estimate what rows of this length crop from the whole source."""
        total = LeftOut()
        for batch in self._conversations:
            assert batch.mask is not None
            is_target = np.roll(batch.mask > 0, -1)
            _, cropped = first_rows(is_target, batch.offsets[:-1], batch.offsets[1:], seq_len)
            total = total.plus(cropped)
        return total if self._scale == 1 else total.scaled(self._scale)

    def _read(self, part: FileRange, most_bytes: float) -> None:
        """Read `most_bytes`, counted from the first train document. Test rows may come first."""
        stop = math.inf
        for batch in read_documents(part, self._options):
            # A compressed file is one range, whose bytes are counted when a chunk is begun.
            if self._bytes >= stop and batch.input_bytes:
                return
            batch = self._splitter.without_test_rows(self._file_numbers[part.file], batch)
            encoded = self._encode_train(batch)
            self._tokens += len(encoded.tokens)
            if len(encoded):
                stop = min(stop, self._bytes + most_bytes)
            self._bytes += batch.input_bytes

    def _encode_train(self, batch: DocumentBatch) -> TokenBatch:
        stated = batch.splits or [None] * len(batch.texts)
        is_val = self._splitter.are_validation(self._splitter.keys(batch.texts), stated)
        texts = list(itertools.compress(batch.texts, (~is_val).tolist()))
        tokens, _ = self._encoder.encode(texts)
        if self._encoder.chat and texts:
            self._conversations.append(tokens)
        return tokens


def _spread(files: list[InputFile], options: ReadOptions) -> Iterator[FileRange]:
    """Go through the files in a shuffled order, and yield evenly spaced ranges of each."""
    rng, places = random.Random(0), math.ceil(_PLACES / len(files))
    for file in rng.sample(files, len(files)):
        size = max(_SAMPLE_BYTES // _PLACES, file.size // _MOST_RANGES)
        ranges, first = list(plan_ranges([file], options, size)), rng.random()
        numbers = {int((place + first) * len(ranges) / places) for place in range(places)}
        yield from (ranges[number] for number in sorted(numbers))
