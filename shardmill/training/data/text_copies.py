"""Keeps a val row of streamed text out of validation if the run also trains on a copy of it.

A row that says it is val may lie anywhere, so the train loader cannot know it in time to skip its
copies. A run therefore does what it does with prep's shards: it searches the train split, and does
not score the copies. Only a small source is searched, and only once validation meets a val row.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import compress

import numpy as np

from shardmill.errors import ShardmillError, named
from shardmill.readers import Listing, ReadOptions, plan_ranges, read_documents
from shardmill.readers.splits import text_hashes
from shardmill.text.splitter import Document, StreamSplitter

SEARCHED_BYTES = 256 << 20  # counted as stored. Every rank searches, at every start of a run


class ValRowScreen:
    """Filters each buffer of one source's val loader. `copies` counts the rows that it dropped."""

    def __init__(
        self, name: str, listing: Listing, options: ReadOptions, val_fraction: float | None
    ) -> None:
        self.copies = 0
        self._name, self._listing, self._val_fraction = name, listing, val_fraction
        self._options = replace(options, on_error="skip")  # the loaders report bad rows
        self._splitter = StreamSplitter(listing, self._options, val_fraction)
        self._is_large = sum(file.size for file in listing.for_training) > SEARCHED_BYTES

    def __call__(self, documents: list[Document]) -> list[Document]:
        if self._splitter.validates_only_on_val_files:
            return documents
        if self._is_large:
            self._refuse_endless_reading(documents)
        val_rows = self._val_rows(documents)
        if not val_rows:
            return documents
        is_copy = np.isin(self._hashes(val_rows), self._hashes_of_copies).tolist()
        self.copies += sum(is_copy)
        copies = set(compress(val_rows, is_copy))
        return [(text, split) for text, split in documents if text not in copies]

    def _refuse_endless_reading(self, documents: list[Document]) -> None:
        """Stop if a buffer's rows all say train, or all the source might be read to find no val."""
        splits = {split for _, split in documents} - {"test"}
        if splits == {"train"} and self._val_fraction is None:
            raise ShardmillError(
                f"{self._name} has rows whose split field says train, and is too large to search "
                f"for val rows. To hold out a share of them, give {named('val_fraction', 0.01)}. "
                "To validate on its own val rows, run `shardmill prep` and train on the shards"
            )

    def _val_rows(self, documents: list[Document]) -> list[str]:
        """Return the texts that are stated to be val, without those whose copies train skips."""
        texts = [text for text, split in documents if split == "val"]
        if not texts:
            return []
        return list(compress(texts, (~self._splitter.are_in_val_files(texts)).tolist()))

    @cached_property
    def _hashes_of_copies(self) -> np.ndarray:
        """Read the source twice, so that only the hashes of its val rows are held."""
        if self._is_large:
            raise ShardmillError(
                f"{self._name} has rows whose split field says val, and is too large to search for "
                "copies of them among its train rows. Run `shardmill prep` and train on the "
                f"shards. If it has no copies, add {named('keep_val_copies', True)}"
            )
        val_rows = (text for batch in self._batches() for text in self._val_rows(batch))
        wanted = np.unique(text_hashes(self._splitter.keys(val_rows)))
        is_found = np.zeros(len(wanted), bool)
        for batch in self._batches():
            hashes = self._hashes(self._splitter.select("train", batch, Counter()))
            places = wanted.searchsorted(hashes).clip(max=len(wanted) - 1)
            is_found[places[wanted[places] == hashes]] = True
        return wanted[is_found]

    def _batches(self) -> Iterator[list[Document]]:
        """Yield the documents of the files that the run trains on."""
        numbers = {file: number for number, file in enumerate(self._listing.files)}
        for part in plan_ranges(self._listing.for_training, self._options):
            for batch in read_documents(part, self._options):
                stated = self._splitter.stated_splits(numbers[part.file], batch)
                yield list(zip(batch.texts, stated, strict=True))

    def _hashes(self, texts: list[str]) -> np.ndarray:
        return text_hashes(self._splitter.keys(texts))
