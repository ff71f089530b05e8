"""Scoring shards so that two vocabularies are judged on the very same text.

A split of llm.c's ends in the middle of a document, and its retokenized copy does not. So a split
is taken to be the documents that begin in it, whole, and each of their tokens is scored once.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from shardmill.console import Progress, plural, say
from shardmill.errors import ShardmillError, named
from shardmill.evals.rows import ROW_ENDS, Piece, Row, cut_rows, stack
from shardmill.model.objective import ModelBatch
from shardmill.shards import Dataset, open_dataset
from shardmill.shards.detect.discover import find_shards, split_by_name
from shardmill.tokenizer import Tokenizer

_SEARCH_TOKENS = 1 << 20


class EvalSplit:
    """The tokens of a split, or of its first `limit` documents, for a model of tokenizer `own`.

    `trained_on` says how much of which train splits the model has met, as `trained_tokens` reads
    it, and `may_have_met` whether it may have met others that have no val split. `hints` are
    those of `open_dataset`.
    """

    def __init__(
        self,
        path: str,
        split: str | None,
        limit: int | None,
        own: Tokenizer | None,
        trained_on: Sequence[str],
        may_have_met: bool,
        **hints: Any,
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
        if split is None and data.split == "train":
            if trained := trained_tokens(data, trained_on):
                self.name, data = "val", data.section(trained, data.num_tokens)
            elif may_have_met and not data.shards.is_unsplit:
                raise ShardmillError(
                    f"{data.path} has no val split, and the model may have been trained on its "
                    f"text. To score all of it, give {named('split', 'train')}"
                )
        self._parts, self._has_mask = _whole_documents(data, limit), data.mask is not None

    def batches(
        self, seq_len: int, batch_tokens: int, packing: str, mask_documents: bool
    ) -> Iterator[ModelBatch]:
        """A conversation always begins a row of its own, so that any model reads it alone."""
        if self._has_mask:
            packing, mask_documents = "one-per-row", False
        rows = cut_rows(self._pieces(), self.delimiter, seq_len, ROW_ENDS[packing])
        total = sum(part.num_tokens for part in self._parts)
        with Progress(self.name, total, "tokens") as progress:
            for group, width in _groups(rows, batch_tokens):
                yield stack(group, width, mask_documents)
                progress.advance(sum(len(row.x) for row in group))

    def _pieces(self) -> Iterator[Piece]:
        for part in self._parts:
            for start, tokens in part.tokens.chunks(_SEARCH_TOKENS):
                stop, opens = start + len(tokens), tokens == self.delimiter
                mask = None if part.mask is None else part.mask.read(start, stop)
                # A template may write the delimiter inside a conversation too.
                if mask is not None and part.delimiter_side == "before":
                    starts = part.section(start, stop).starts
                    opens = np.isin(np.arange(len(tokens)), starts.read(0, len(starts)))
                yield Piece(tokens, mask, opens)


def _groups(rows: Iterator[Row], tokens: int) -> Iterator[tuple[list[Row], int]]:
    """Yield as many rows at a time as fit in `tokens` once they are padded, and their width."""
    group, width = list[Row](), 0
    for row in rows:
        if group and (len(group) + 1) * max(width, len(row.x)) > tokens:
            yield group, width
            group, width = [], 0
        group.append(row)
        width = max(width, len(row.x))
    if group:
        yield group, width


def _default_split(path: str, dtype: str | None) -> str:
    shards = find_shards(path, dtype, lazily=True)
    if shards.is_unsplit:
        return split_by_name(shards.shards[0].name)
    has_val = "val" in shards.splits and shards.only("val").edges[-1] >= 2
    return "val" if has_val else "train"


def trained_tokens(data: Dataset, trained_on: Sequence[str]) -> int:
    """Return how many of the first tokens of `data` a model was trained on.

    Each of `trained_on` is a source as a loader's state names it: FINGERPRINT:TOKENS.
    """
    sizes = {int(source.rpartition(":")[2]) for source in trained_on}
    met = (size for size in sizes if f"{data.section(0, size).fingerprint}:{size}" in trained_on)
    return max(met, default=0)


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
