"""`Sample`, which is all that a report holds in memory of one dataset."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.console import Progress
from shardmill.ops.examples.examples import place_name
from shardmill.ops.examples.excerpts import Excerpt, excerpt_of, text_of
from shardmill.ops.inspect.info import describe
from shardmill.shards.column_types import conformed
from shardmill.shards.documents import scan_starts
from shardmill.shards.open import OpenedShards, without_large_downloads
from shardmill.shards.stream import Stream

_MOST_DOCUMENTS = 100_000
_MOST_COLUMNS = 24
_VALUE_CHARACTERS = 200  # that are kept of a text in a column
_EXCERPT_CHARACTERS = 280
_TOKENS_READ = 2048  # of each document


class Sample:
    """All of a small dataset's documents, or a uniform sample of a large one's, val and train.

    Its *rows* are those documents in their order, counted from 0.
    """

    def __init__(self, opened: OpenedShards) -> None:
        self._identity, self._shards = opened.identity, without_large_downloads(opened.shards)
        reader = opened.reader
        starts = scan_starts(reader, range(reader.length), " and ".join(reader.shards.splits))
        self.info = describe(reader, opened.identity, (chunk for _, chunk in starts.chunks()))
        self._numbers = pick(range(self.info.documents), _MOST_DOCUMENTS)
        numbers = np.array(self._numbers, np.int64)
        self._starts = _take(starts, numbers, reader.length)
        self.lengths = _take(starts, numbers + 1, reader.length) - self._starts
        self.column_entries = dict(list(self._shards.columns.items())[:_MOST_COLUMNS])
        self.columns = self._read_columns() if self.column_entries and len(self) else pa.table({})
        self.has_text = opened.identity.source is not None and len(self) > 0

    def __len__(self) -> int:
        return len(self._numbers)

    @property
    def notes(self) -> list[str]:
        """What the report cannot show of this dataset, and why."""
        shards, notes = self._shards, []
        if shards.gap:
            notes.append(f"{shards.path} seems to lack {shards.gap}")
        if not len(self):
            notes.append(f"{shards.path} is one run of tokens, with no documents to describe")
        elif not self.has_text:
            notes.append(f"no text can be shown: {self._identity.why_unknown}")
        if len(shards.columns) > _MOST_COLUMNS:
            notes.append(f"only the first {_MOST_COLUMNS} columns of {shards.path} are shown")
        return notes

    def texts(self, rows: Sequence[int]) -> list[str]:
        """Return the start of the text of each of these rows."""
        lengths = np.minimum(self.lengths[list(rows)], _TOKENS_READ)
        tokens = self._shards.tokens.gather(self._starts[list(rows)], lengths)
        documents = np.split(tokens, lengths.cumsum())[:-1]
        return [text_of(each, self._identity.tokenizer, self.info.delimiter) for each in documents]

    def excerpt(self, row: int, first_column: dict[str, Any]) -> Excerpt:
        """Quote a row's document, and list this column before its others."""
        split, number = "val", self._numbers[row]
        in_val = self.info.splits["val"].documents if "val" in self.info.splits else 0
        if number >= in_val:
            split, number = "train", number - in_val
        columns = {name: self.columns[name][row].as_py() for name in self.columns.column_names}
        (text,) = self.texts([row])
        place = place_name(self.info.path, split, number)
        return excerpt_of(place, text, _EXCERPT_CHARACTERS, columns=first_column | columns)

    def _read_columns(self) -> pa.Table:
        tables = []
        with Progress("columns", len(self), "documents") as progress:
            for table in self._shards.column_reader.picked(self._numbers, [*self.column_entries]):
                tables.append(_shortened(table))
                progress.advance(len(table))
        return pa.concat_tables(tables)


def pick(items: Sequence[int], count: int, seed: str = "") -> list[int]:
    """Choose at most `count` items at random, always the same ones, and return them in order."""
    return sorted(random.Random(seed).sample(items, count) if count < len(items) else items)


def _take(stream: Stream, numbers: np.ndarray, past_the_end: int) -> np.ndarray:
    """Return a stream's items with these sorted numbers."""
    found = np.full(len(numbers), past_the_end, np.int64)
    for first, chunk in stream.chunks():
        inside = slice(*numbers.searchsorted([first, first + len(chunk)]))
        found[inside] = chunk[numbers[inside] - first]
    return found


def _shortened(table: pa.Table) -> pa.Table:
    """Keep the columns of numbers and of true or false, and turn all others into short texts."""
    columns = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean)
        if any(test(column.type) for test in tests):
            columns[name] = column
        else:
            texts = conformed(table, pa.schema({name: pa.string()}))[name]
            columns[name] = pc.utf8_slice_codeunits(texts, 0, _VALUE_CHARACTERS)
    return pa.table(columns)
