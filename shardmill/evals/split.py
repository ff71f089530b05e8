"""Chooses the tokens of a dataset that `evaluate` scores, and puts them in batches.

Copies of a dataset in two vocabularies must be scored on the very same text. But llm.c's val split
ends in the middle of a document, and a retokenized copy's does not. So a split is taken to be the
whole documents that begin in it, and each of their tokens is scored once.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from shardmill.console import Progress, plural, say
from shardmill.errors import ShardmillError, named
from shardmill.evals.rows import Piece, cut_rows, group_rows, stack
from shardmill.model.objective import ModelBatch
from shardmill.shards import Dataset, open_dataset
from shardmill.shards.detect.discover import find_shards, split_by_name
from shardmill.tokenizer import Tokenizer

_CHUNK_TOKENS = 1 << 20  # how many are read at once


class EvalSplit:
    """The documents of one split, or only its first `limit` documents.

    If no `split` is given, this takes val. If the data has no val split, it takes the part that the
    model's training held out, or else all of it. `trained_on` and `met_unsplit_data` come from the
    model's lineage, and `hints` are keywords of `open_dataset`.
    """

    def __init__(
        self,
        path: str,
        split: str | None,
        limit: int | None,
        model_tokenizer: Tokenizer | None,
        trained_on: Sequence[str],
        met_unsplit_data: bool,
        **hints: Any,
    ) -> None:
        tokenizer = model_tokenizer  # it tells how many bytes each token stands for
        name = split or _default_split(path, hints["dtype"])
        data = open_dataset(path, name, verify=True, **hints)
        if tokenizer and data.vocabulary is None:
            say(f"{data.path} does not name its vocabulary: it is taken to be the model's")
            hints["tokenizer"] = tokenizer
            data = open_dataset(data.address, data.split, verify=True, **hints)
        if tokenizer is None and data.identity.source:
            tokenizer = data.tokenizer
        if tokenizer and (example := tokenizer.traits.round_trip_error):
            say(
                f"{tokenizer.name} does not keep all text as it is written. On text that it "
                f"simplifies, its bits per byte look too good. For example, {example}"
            )
        self.name, self.vocabulary, self.tokenizer = data.split, data.vocabulary, tokenizer
        self.delimiter = data.delimiter
        if tokenizer and self.delimiter is None:
            self.delimiter = tokenizer.delimiter

        if split is None and data.split == "train":
            if trained := _count_trained_tokens(data, trained_on):
                self.name, data = "val", data.section(trained, data.num_tokens)
            elif met_unsplit_data and not data.shards.is_unsplit:
                raise ShardmillError(
                    f"{data.path} has no val split, and the model may have been trained on its "
                    f"text. To score all of it, give {named('split', 'train')}"
                )
        self._sections = _whole_documents(data, limit)

    def batches(
        self, seq_len: int, packing: str, mask_documents: bool, batch_tokens: int
    ) -> Iterator[ModelBatch]:
        """Yield the tokens in rows of this kind, about `batch_tokens` at a time."""
        # Each conversation gets its own row, so that any model reads it by itself.
        if self._sections[0].mask is not None:
            packing, mask_documents = "one-per-row", False
        rows = cut_rows(self._pieces(), self.delimiter, seq_len, packing)
        total = sum(section.num_tokens for section in self._sections)
        with Progress(self.name, total, "tokens") as progress:
            for group, width in group_rows(rows, batch_tokens):
                yield stack(group, width, mask_documents)
                progress.advance(sum(len(row.x) for row in group))

    def _pieces(self) -> Iterator[Piece]:
        for section in self._sections:
            for start, tokens in section.tokens.chunks(_CHUNK_TOKENS):
                stop = start + len(tokens)
                mask = None if section.mask is None else section.mask.read(start, stop)
                if mask is not None and section.delimiter_side == "before":
                    # A chat template may write the delimiter inside a conversation too.
                    starts = section.section(start, stop).starts
                    is_start = np.isin(np.arange(len(tokens)), starts.read(0, len(starts)))
                else:
                    is_start = tokens == self.delimiter
                yield Piece(tokens, mask, is_start)


def _count_trained_tokens(data: Dataset, trained_on: Sequence[str]) -> int:
    """Return how many of the first tokens of `data` the model was trained on.

    `trained_on` names each source as a loader's state does: FINGERPRINT:TOKENS.
    """
    sizes = {int(source.rpartition(":")[2]) for source in trained_on}
    seen = (size for size in sizes if f"{data.section(0, size).fingerprint}:{size}" in trained_on)
    return max(seen, default=0)


def _default_split(path: str, dtype: str | None) -> str:
    shards = find_shards(path, dtype, lazily=True)
    if shards.is_unsplit:
        return split_by_name(shards.shards[0].name)
    has_val = "val" in shards.splits and shards.only("val").edges[-1] >= 2  # an input and a target
    return "val" if has_val else "train"


def _whole_documents(data: Dataset, limit: int | None) -> list[Dataset]:
    """Return the sections that hold the first `limit` documents which begin in `data`."""
    # A document may begin at the end of val, and continue at the start of train.
    may_cross = {"val", "train"} <= set(data.splits) and data.delimiter_side != "none"
    start = _document_start(data, 0) if may_cross and data.split == "train" else 0
    stop = _document_start(data, limit) if limit else data.num_tokens
    sections = [data.section(start, stop)]
    if may_cross and data.split == "val" and stop == data.num_tokens:
        train = data.other_split("train")
        if rest := _document_start(train, 0):
            say(f"val's last document ends in train: scoring its {plural(rest, 'token')} there too")
            sections.append(train.section(0, rest))
    return sections


def _document_start(data: Dataset, document: int) -> int:
    """Return the offset of a document's first token, or the data's length if it has no such one.

    It goes chunk by chunk, so that shards with no index are scanned no further than needed.
    """
    for first in range(0, data.num_tokens, _CHUNK_TOKENS):
        starts = data.section(first, first + _CHUNK_TOKENS).starts
        if document < len(starts):
            return first + int(starts.read(document, document + 1)[0])
        document -= len(starts)
    return data.num_tokens
