"""Scoring shards so that two vocabularies are judged on the very same text.

A split of llm.c's ends in the middle of a document, and its retokenized copy does not. So a split
is taken to be the documents that begin in it, whole, and each of their tokens is scored once.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch

from shardmill.console import Progress, plural, say
from shardmill.loader.batch import IGNORE_INDEX
from shardmill.model.objective import ModelBatch
from shardmill.shards import Dataset, open_dataset
from shardmill.shards.discover import find_shards, split_by_name
from shardmill.shards.stream import Stream
from shardmill.tokenizer import Tokenizer

_SEARCH_TOKENS = 1 << 20


class EvalSplit:
    """The tokens of a split, or of its first `limit` documents, for a model of tokenizer `own`.

    `hints` are those of `open_dataset`.
    """

    def __init__(
        self, path: str, split: str | None, limit: int | None, own: Tokenizer | None, **hints: Any
    ) -> None:
        hints["verify"] = True
        data = open_dataset(path, split or _default_split(path, hints["dtype"]), **hints)
        if data.vocabulary is None and own:
            say(f"{data.path} does not name its vocabulary: it is taken to be the model's")
            hints["tokenizer"] = own
            data = open_dataset(data.address, data.split, **hints)
        if own is None and data.identity.source:  # with none, there is still the loss
            own = data.tokenizer
        if own and (example := own.traits.round_trip_error):
            say(
                f"{own.name} does not keep all text as it is written. On text that it simplifies, "
                f"its bits per byte look too good. For example, {example}"
            )
        self.name, self.vocabulary, self.tokenizer = data.split, data.vocabulary, own
        self.delimiter = own.delimiter if own and data.delimiter is None else data.delimiter
        parts = _whole_documents(data, limit)
        masks = [part.mask for part in parts if part.mask is not None]
        self.tokens = _joined([part.tokens for part in parts])
        self.mask = _joined(masks) if masks else None

    def batches(
        self, seq_len: int, batch_size: int, keep_whole: bool, mask_documents: bool, vocab_size: int
    ) -> Iterator[ModelBatch]:
        """With `keep_whole`, a row ends where the last document that fits in it does."""
        # A reply makes no sense without its question, so conversations are kept whole too.
        rows = self._rows(seq_len, keep_whole or self.mask is not None)
        with Progress(self.name, len(self.tokens), "tokens") as progress:
            while batch := list(islice(rows, batch_size)):
                columns = np.arange(max(len(inputs) for inputs, _ in batch))
                x, y = (np.full((len(batch), len(columns)), pad) for pad in (0, IGNORE_INDEX))
                for row, (inputs, targets) in enumerate(batch):
                    x[row, : len(inputs)], y[row, : len(targets)] = inputs, targets
                starts = np.maximum.accumulate(columns * (x == self.delimiter), axis=1)
                positions = torch.from_numpy(columns - starts) if mask_documents else None
                tensors = ModelBatch(torch.from_numpy(x), torch.from_numpy(y), positions)
                tensors.check_vocabulary(vocab_size)
                yield tensors
                progress.advance(sum(len(inputs) for inputs, _ in batch))

    def _rows(self, seq_len: int, keep_whole: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        tokens, mask = self.tokens, self.mask
        if not len(tokens):
            return
        # Text that no delimiter opens gets one, or its first token could not be scored.
        start, before = 1, int(tokens.read(0, 1)[0])
        if self.delimiter not in (None, before):
            start, before = 0, self.delimiter
        while start < len(tokens):
            y = tokens.read(start, min(start + seq_len, len(tokens))).astype(np.int64)
            ends = np.flatnonzero(y == self.delimiter)
            if keep_whole and len(ends) and start + len(y) < len(tokens):
                y = y[: ends[-1] + 1]
            x, before, stop = np.concatenate([[before], y[:-1]]), int(y[-1]), start + len(y)
            yield x, y if mask is None else np.where(mask.read(start, stop), y, IGNORE_INDEX)
            start = stop


def _default_split(path: str, dtype: str | None) -> str:
    shards = find_shards(path, dtype, lazily=True)
    if shards.is_unsplit:
        return split_by_name(shards.shards[0].name)
    if "val" not in shards.splits:
        say(f"{shards.path} has no val split: scoring train, which the model may have seen")
    return "val" if "val" in shards.splits else "train"


def _whole_documents(data: Dataset, limit: int | None) -> list[Dataset]:
    """Sections that hold the documents which begin in `data`."""
    crosses = {"val", "train"} <= set(data.splits) and data.delimiter_side != "none"
    start = _start_of(data, 0) if crosses and data.split == "train" else 0
    stop = _start_of(data, limit) if limit else data.num_tokens
    parts = [data.section(start, stop)]
    if crosses and data.split == "val" and stop == data.num_tokens:
        train = data.other_split("train")
        if rest := _start_of(train, 0):
            say(f"val's last document ends in train: scoring its {plural(rest, 'token')} there too")
            parts.append(train.section(0, rest))
    return parts


def _start_of(data: Dataset, document: int) -> int:
    """Or the end, if there is no such document. This scans no more of the shards than it must."""
    for first in range(0, data.num_tokens, _SEARCH_TOKENS):
        starts = data.section(first, first + _SEARCH_TOKENS).starts
        if document < len(starts):
            return first + int(starts.read(document, document + 1)[0])
        document -= len(starts)
    return data.num_tokens


def _joined(streams: list[Stream]) -> Stream:
    return Stream([extent for stream in streams for extent in stream.extents], streams[0].dtype)
