"""Decide whether each document is for training, is for validation, or stays out as test data.

The name of a file, or the `split` field of a row, may *state* a split. Otherwise a hash of the text
chooses val, so that copies of a document land on the same side, in every vocabulary. With
`--split-by`, prep gives a field's bytes to hash in place of the text's.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from shardmill.readers import (
    DocumentBatch,
    InputFile,
    Listing,
    ReadOptions,
    are_validation,
    plan_ranges,
    read_documents,
)
from shardmill.readers.splits import text_hashes
from shardmill.split_names import VAL_FRACTION
from shardmill.tokenizer.conversation import split_key

StatedSplits = list[str | None]  # for each document: "train", "val", "test", or None
Document = tuple[str, str | None]  # its text, and the split that its file or row states


class Splitter:
    """Follows the splits that files and rows state, and hashes the other documents."""

    def __init__(
        self,
        listing: Listing,
        files: Sequence[InputFile],
        val_fraction: float,
        *,
        hashes_stated_train: bool,
    ) -> None:
        """Hold out `val_fraction` by hash. The methods know a file by its index in `files`.

        With `hashes_stated_train`, that fraction is also taken from rows that say they are train.
        """
        self._val_fraction, self._hashes_stated_train = val_fraction, hashes_stated_train
        self.val_files = {n for n, file in enumerate(files) if listing.splits.get(file) == "val"}
        # The user named these files by themselves, so what their rows say does not count.
        self._asked_for = {n for n, file in enumerate(files) if file in listing.asked_for}

    def stated_splits(self, file: int, documents: DocumentBatch) -> StatedSplits:
        """Return the split that is stated for each of these documents of one file."""
        by_row: StatedSplits = [None] * len(documents.texts)
        if documents.splits and file not in self._asked_for:
            by_row = documents.splits
        if file in self.val_files:
            return ["test" if split == "test" else "val" for split in by_row]
        return by_row

    def without_test_rows(self, file: int, documents: DocumentBatch) -> DocumentBatch:
        """Count the test rows as skipped, and put the others' stated splits in `splits`."""
        if documents.splits is None and file not in self.val_files:
            return documents
        return replace(documents, splits=self.stated_splits(file, documents)).without_splits("test")

    def are_validation(
        self, keys: Iterable[bytes | memoryview], stated: StatedSplits
    ) -> np.ndarray:
        """Return whether each document is val. `keys` has the bytes to hash for each."""
        if self._val_fraction:
            is_val = are_validation(keys, self._val_fraction)
        else:
            is_val = np.zeros(len(stated), bool)
        if any(stated):
            splits = np.array(stated, object)
            if not self._hashes_stated_train:
                is_val &= splits != "train"
            is_val |= splits == "val"
        return is_val


class StreamSplitter(Splitter):
    """The splitter of `train --text`, which reads one split at a time.

    It holds out what prep does, and `val_fraction` is None where prep's flag is not given. It also
    drops the copies of val files' documents from the train split.
    """

    def __init__(self, listing: Listing, options: ReadOptions, val_fraction: float | None) -> None:
        self._listing, self._options = listing, options
        is_given = val_fraction is not None
        if val_fraction is None:
            val_fraction = 0.0 if listing.held_out("val") else VAL_FRACTION
        super().__init__(listing, listing.files, val_fraction, hashes_stated_train=is_given)

    @property
    def validates_only_on_val_files(self) -> bool:
        """Whether the val split can be read without opening the other files."""
        return bool(self.val_files) and not self._val_fraction

    def keys(self, texts: Iterable[str]) -> Iterable[bytes]:
        """Return the bytes to hash for each document. Copies of a document have the same."""
        return map(split_key if self._options.chat else str.encode, texts)

    def select(self, split: str, documents: Sequence[Document], skipped: Counter[str]) -> list[str]:
        """Return the texts that are in `split`. Count in `skipped` those that are in neither."""
        texts = [text for text, stated in documents if stated != "test"]
        stated_splits = [stated for _, stated in documents if stated != "test"]
        if len(texts) < len(documents):
            skipped["in the test split"] += len(documents) - len(texts)
        is_val = self.are_validation(self.keys(texts), stated_splits)
        if split == "train" and self.val_files:
            is_copy = self.are_in_val_files(texts)
            if is_copy.any():
                skipped["copy of a val document"] += int(is_copy.sum())
            is_val |= is_copy
        is_wanted = is_val if split == "val" else ~is_val
        return list(itertools.compress(texts, is_wanted.tolist()))

    def are_in_val_files(self, texts: Iterable[str]) -> np.ndarray:
        return np.isin(text_hashes(self.keys(texts)), self._hashes_of_val_files)

    @cached_property
    def _hashes_of_val_files(self) -> np.ndarray:
        parts = plan_ranges(self._listing.held_out("val"), self._options)
        batches = (batch for part in parts for batch in read_documents(part, self._options))
        return np.unique(text_hashes(self.keys(text for batch in batches for text in batch.texts)))


class LegacySplitter(StreamSplitter):
    """The rule of a loader state that has `legacy_split`. It is kept only so that those resume.

    It hashes all of a conversation, with its tools, weights and ids. It takes `val_fraction` even
    from rows that say they are train, and takes none if there are val files.
    """

    def __init__(self, listing: Listing, options: ReadOptions, val_fraction: float | None) -> None:
        if listing.held_out("val"):
            val_fraction = 0.0
        super().__init__(listing, options, VAL_FRACTION if val_fraction is None else val_fraction)

    def keys(self, texts: Iterable[str]) -> Iterable[bytes]:
        return map(str.encode, texts)


def stream_splitter(
    listing: Listing, options: ReadOptions, val_fraction: float | None, legacy_split: bool
) -> StreamSplitter:
    return (LegacySplitter if legacy_split else StreamSplitter)(listing, options, val_fraction)
