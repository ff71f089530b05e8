"""Scoring shards so that two vocabularies are judged on the very same text.

A split of llm.c's ends in the middle of a document, and its retokenized copy does not. So a split
is taken to be the documents that begin in it, whole, and each of their tokens is scored once.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import torch

from shardmill.errors import ShardmillError
from shardmill.evals.loss import Score, validate
from shardmill.io.console import Progress, plural, say
from shardmill.loader.batch import IGNORE_INDEX, empty_rows
from shardmill.model.device import Device
from shardmill.model.objective import Objective, Rows
from shardmill.shards import Dataset, open_dataset
from shardmill.shards.discover import find_shards, split_by_name
from shardmill.shards.stream import Stream
from shardmill.tokenizer import Tokenizer
from shardmill.training.run import Trained

Row = tuple[np.ndarray, np.ndarray]  # inputs and targets

_SEARCH_TOKENS = 1 << 20


@dataclass(frozen=True)
class Passage:
    """Consecutive tokens to be scored."""

    place: str
    split: str
    tokens: Stream
    mask: Stream | None
    delimiter: int | None
    tokenizer: Tokenizer | None


def open_passage(
    path: str, split: str | None, limit: int | None, trained: Trained, hints: dict[str, Any]
) -> Passage:
    """A split, or its first `limit` documents. `hints` are those of `open_dataset`."""
    data = open_dataset(path, split or _default_split(path, hints["dtype"]), **hints)
    if data.vocabulary is None and trained.tokenizer:
        say(f"{path} does not name its vocabulary: it is taken to be that of {trained.name}")
        hints = hints | {"tokenizer": trained.tokenizer}
        data = open_dataset(data.path, data.split, **hints)
    if trained.vocabulary and data.vocabulary not in (None, trained.vocabulary):
        raise ShardmillError(
            f"{path} is not in the vocabulary of {trained.name}: convert it with "
            f"`python -m retokenize {path} DST {trained.tokenizer_name}`"
        )
    tokenizer = trained.tokenizer
    with contextlib.suppress(ShardmillError):  # with none, there is still the loss
        tokenizer = tokenizer or data.tokenizer
    if tokenizer and (example := tokenizer.traits.loses):
        say(f"{tokenizer.name} loses text ({example}), so its bits per byte may look too good")

    parts = _whole_documents(data, limit, hints)
    tokens = _joined([part.tokens for part in parts])
    masks = [part.mask for part in parts if part.mask is not None]
    delimiter = tokenizer.delimiter if tokenizer and data.delimiter is None else data.delimiter
    return Passage(
        path, data.split, tokens, _joined(masks) if masks else None, delimiter, tokenizer
    )


def score_passage(passage: Passage, trained: Trained, device: Device, batch_tokens: int) -> Score:
    vocab_size = (passage.tokenizer or trained.model.config).vocab_size
    # A reply makes no sense without its question, so conversations are kept whole too.
    rows = _rows(passage, trained.seq_len, trained.whole_documents or passage.mask is not None)
    leading_spaces, surplus_bytes = _leading_spaces(passage), 0

    def batches(progress: Progress) -> Iterator[Rows]:
        nonlocal surplus_bytes
        while batch := list(islice(rows, max(batch_tokens // trained.seq_len, 1))):
            x, y = _stacked(batch)
            if (largest := max(x.max(), y.max())) >= vocab_size:
                raise ShardmillError(
                    f"{passage.place} holds id {largest:,}, which {trained.name} does not have: "
                    "give shards in the model's vocabulary"
                )
            opens = x == passage.delimiter
            if leading_spaces is not None:
                surplus_bytes += int(leading_spaces[y[opens & (y != IGNORE_INDEX)]].sum())
            yield Rows(*map(torch.from_numpy, (x, y, _positions(opens))))
            progress.advance(sum(len(inputs) for inputs, _ in batch))

    objective = Objective(trained.model, trained.document_mask).eval()
    with Progress(passage.split, len(passage.tokens), "tokens") as progress:
        score = validate(objective, batches(progress), device, _byte_lengths(passage))
    if not score.tokens:
        raise ShardmillError(f"{passage.place} has nothing to score in its {passage.split} split")
    return replace(score, text_bytes=score.text_bytes - surplus_bytes)


def _default_split(path: str, dtype: str | None) -> str:
    shards = find_shards(path, dtype)
    if shards.is_single_file:
        return split_by_name(shards.shards[0].name)
    if "val" not in shards.splits:
        say(f"{path} has no val split: scoring train, which the model may have seen")
    return "val" if "val" in shards.splits else "train"


def _whole_documents(data: Dataset, limit: int | None, hints: dict[str, Any]) -> list[Dataset]:
    """Sections that hold the documents which begin in `data`."""
    crosses = {"val", "train"} <= set(data.splits) and data.delimiter_side != "none"
    start = _start_of(data, 0) if crosses and data.split == "train" else 0
    stop = _start_of(data, limit) if limit else data.num_tokens
    parts = [data.section(start, stop)]
    if crosses and data.split == "val" and stop == data.num_tokens:
        train = open_dataset(data.path, "train", **hints)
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


def _rows(passage: Passage, seq_len: int, keep_whole: bool) -> Iterator[Row]:
    """With `keep_whole`, a row ends where the last document that fits in it does."""
    tokens, mask = passage.tokens, passage.mask
    if not len(tokens):
        return
    # Text that no delimiter opens gets one, or its first token could not be scored.
    start, before = 1, int(tokens.read(0, 1)[0])
    if passage.delimiter not in (None, before):
        start, before = 0, passage.delimiter
    while start < len(tokens):
        y = tokens.read(start, min(start + seq_len, len(tokens))).astype(np.int64)
        ends = np.flatnonzero(y == passage.delimiter)
        if keep_whole and len(ends) and start + len(y) < len(tokens):
            y = y[: ends[-1] + 1]
        x, before, stop = np.concatenate([[before], y[:-1]]), int(y[-1]), start + len(y)
        yield x, y if mask is None else np.where(mask.read(start, stop), y, IGNORE_INDEX)
        start = stop


def _stacked(rows: list[Row]) -> tuple[np.ndarray, np.ndarray]:
    x, y = empty_rows(len(rows), max(len(inputs) for inputs, _ in rows))
    for number, (inputs, targets) in enumerate(rows):
        x[number, : len(inputs)], y[number, : len(targets)] = inputs, targets
    return x, y


def _positions(opens: np.ndarray) -> np.ndarray:
    """Each token's place in its document, given which tokens open one."""
    columns = np.arange(opens.shape[1])
    return columns - np.maximum.accumulate(columns * opens, axis=1)


def _byte_lengths(passage: Passage) -> np.ndarray | None:
    if passage.tokenizer is None:
        return None
    lengths = passage.tokenizer.byte_lengths
    return np.where(np.arange(len(lengths)) == passage.delimiter, 0, lengths)


def _leading_spaces(passage: Passage) -> np.ndarray | None:
    """For each id, the bytes that it loses at the start of a document, as SentencePiece's do."""
    if passage.tokenizer is None or not (table := passage.tokenizer.table).opening:
        return None
    in_the_middle, at_the_start = np.diff(table.offsets).reshape(2, -1)
    return np.where(passage.tokenizer.byte_lengths > 0, in_the_middle - at_the_start, 0)
