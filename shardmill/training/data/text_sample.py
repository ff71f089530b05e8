"""Estimates from a sample how many tokens some text has, and how long its conversations are."""

import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from shardmill.loader.packing.conversations import LeftOut, first_rows
from shardmill.readers import (
    FileRange,
    InputFile,
    ReadOptions,
    are_validation,
    list_inputs,
    plan_ranges,
    read_documents,
)
from shardmill.tokenizer import TokenBatch, Tokenizer
from shardmill.tokenizer.chat import ChatEncoder

_SAMPLE_BYTES = 4 << 20  # counted as stored. A source up to this size is read whole
_PLACES = 8  # the sample is taken from this many places in a source
_MOST_RANGES = 1024  # a file is cut into at most this many ranges, to pick places from


class TextSample:
    """The train documents from a few places of a source, or all of a small one."""

    def __init__(
        self, source: str, tokenizer: Tokenizer, options: ReadOptions, val_fraction: float
    ) -> None:
        self._listing, self._tokenizer = list_inputs([source], options), tokenizer
        self._options, self._val_fraction = replace(options, on_error="skip"), val_fraction
        self._chat = ChatEncoder(tokenizer) if options.chat else None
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
            if part.file not in self._listing.asked_for:
                batch = batch.without_splits("val", "test")
            encoded = self._encode(batch.texts)
            self._tokens += len(encoded.tokens)
            if len(encoded):
                stop = min(stop, self._bytes + most_bytes)
            self._bytes += batch.input_bytes

    def _encode(self, texts: list[str]) -> TokenBatch:
        if not self._listing.held_out("val"):
            is_val = are_validation(map(str.encode, texts), self._val_fraction)
            texts = list(itertools.compress(texts, (~is_val).tolist()))
        if not self._chat or not texts:
            return self._tokenizer.encode_documents(texts)
        self._conversations.append(self._chat.encode(texts)[0])
        return self._conversations[-1]


def _spread(files: list[InputFile], options: ReadOptions) -> Iterator[FileRange]:
    """Go through the files in a shuffled order, and yield evenly spaced ranges of each."""
    rng, places = random.Random(0), math.ceil(_PLACES / len(files))
    for file in rng.sample(files, len(files)):
        size = max(_SAMPLE_BYTES // _PLACES, file.size // _MOST_RANGES)
        ranges, first = list(plan_ranges([file], options, size)), rng.random()
        numbers = {int((place + first) * len(ranges) / places) for place in range(places)}
        yield from (ranges[number] for number in sorted(numbers))
