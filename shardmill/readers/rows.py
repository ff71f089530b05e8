"""Batches of rows as the formats parse them, and batches of the documents that those rows hold."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from shardmill.readers.values import BLANK, EMPTY, NULL, InSplit, Skip, Unsanitized, repair

T = TypeVar("T")

BATCH_BYTES = 1 << 20
_BATCH_ROWS = 16384
ParsedRow = tuple[int, Any, int]  # a row's number, its value, and its size in bytes


class DamagedFileError(Exception):
    """The file cannot be read past this point."""

    def as_skip(self) -> Skip:
        return Skip("damaged file", str(self))


@dataclass
class RowBatch:
    """About a megabyte of rows, in the order of the file."""

    values: list[Any]  # each is a text, a record, or one of the types in values.py
    numbers: np.ndarray  # (n,): each value's row, from 0 at the start of the range
    end: int  # the number of the first row after this batch
    position: int  # how many bytes of the range have been read
    unit: str = "row"  # what `numbers` counts: "row", "line" or "record"
    utf8: tuple[memoryview, np.ndarray] | None = None  # as in DocumentBatch
    text_field: str | None = None  # the field that holds the text, if the reader chose it
    example: dict[str, Any] | None = None  # a made-up record, if a schema or header gives one
    has_types: bool = True  # False if every field is text, as in CSV


def skipped_rows(skip: Skip, first: int, position: int) -> RowBatch:
    """Return a batch of only this Skip, which covers the rows from `first` on."""
    return RowBatch([skip], np.array([first], np.int64), first + skip.rows, position)


def in_batches(
    rows: Iterable[ParsedRow],
    position: Callable[[], int],
    unit: str,
    select: Callable | None = None,
) -> Iterator[RowBatch]:
    """Group rows into batches. `select` is a Selector, which takes the wanted part of each row.

    `position` returns how many bytes have been read. Damage ends the last batch with a Skip.
    """
    values: list[Any] = []
    numbers: list[int] = []
    batch_bytes, number = 0, -1

    def batch() -> RowBatch:
        return RowBatch(
            values,
            np.array(numbers, np.int64),
            end=number + 1,
            position=position(),
            unit=unit,
            text_field=getattr(select, "text_field", None),
            example=getattr(select, "example", None),
        )

    try:
        for number, value, size in rows:
            if value is not BLANK:
                values.append(select(value) if select else value)
                numbers.append(number)
            batch_bytes += size
            if batch_bytes >= BATCH_BYTES or len(values) >= _BATCH_ROWS:
                yield batch()
                values, numbers, batch_bytes = [], [], 0
    except DamagedFileError as damage:
        number += 1
        values.append(damage.as_skip())
        numbers.append(number)
    if values or batch_bytes:
        yield batch()


def peek(
    items: Iterator[T], size_of: Callable[[T], int], max_bytes: int, max_items: float = math.inf
) -> tuple[list[T], Iterator[T]]:
    """Return the first items as a list, and an iterator of the rest.

    If the file is damaged among the first items, the iterator raises that error. So the caller
    still gets the items before the damage.
    """
    first: list[T] = []

    def raising(damage: DamagedFileError) -> Iterator[T]:
        yield from ()
        raise damage

    try:
        for item in items:
            first.append(item)
            max_bytes -= size_of(item)
            if max_bytes <= 0 or len(first) >= max_items:
                break
    except DamagedFileError as damage:
        return first, raising(damage)
    return first, items


@dataclass
class DocumentBatch:
    """A batch of documents, with counts of the rows that gave none."""

    texts: list[str]  # each is valid Unicode and not empty, but the list may be empty
    rows: np.ndarray  # (n,): each text's row, from 0 at the start of the range
    row_span: int  # how many row numbers the batch covers, blank lines included
    input_bytes: int  # over all batches of a range, this adds up to about its size
    unit: str = "row"  # what `rows` counts: "row", "line" or "record"
    skipped: dict[str, int] = field(default_factory=dict)  # the number of rows, by reason
    problems: list[tuple[int, str]] = field(default_factory=list)  # (row, what is wrong)
    repaired: int = 0  # documents in which lone surrogates became U+FFFD
    # The texts' UTF-8 and its n + 1 offsets, where the format has them ready, as Arrow does.
    utf8: tuple[memoryview, np.ndarray] | None = None
    tally: Mapping[str, int] = field(default_factory=dict)  # what a filter has counted
    splits: list[str | None] | None = None  # each text's `split` field; None if no row has one
    kept: Mapping[int, Any] = field(default_factory=dict)  # what a caller took of each row, by row

    @property
    def rows_read(self) -> int:
        return len(self.texts) + sum(self.skipped.values())

    def without_splits(self, *splits: str) -> "DocumentBatch":
        """Drop the rows whose `split` field names one of these, and count them as skipped."""
        if self.splits is None:
            return self
        keep = [split not in splits for split in self.splits]
        dropped = Counter(f"in the {split} split" for split in self.splits if split in splits)
        return replace(
            self,
            texts=list(itertools.compress(self.texts, keep)),
            rows=self.rows[keep],
            splits=list(itertools.compress(self.splits, keep)),
            skipped={**self.skipped, **dropped},
        )


def to_documents(rows: RowBatch, row_span: int, input_bytes: int) -> DocumentBatch:
    """Keep the rows that hold a document, and count the rest."""
    batch = DocumentBatch(rows.values, rows.numbers, row_span, input_bytes, rows.unit)
    if set(map(type, rows.values)) == {str} and all(rows.values):  # the usual case: all are kept
        batch.utf8 = rows.utf8
        return batch

    batch.texts, kept, splits = [], [], []
    for number, value in zip(rows.numbers.tolist(), rows.values, strict=True):
        split = None
        if isinstance(value, InSplit):
            split, value = value.split, Unsanitized(value.text)
        if isinstance(value, Unsanitized):
            text = repair(value.value)
            if text is not value.value:
                batch.repaired += 1
            value = text
        if not value:
            value = NULL if value is None else EMPTY
        if isinstance(value, Skip):
            batch.skipped[value.reason] = batch.skipped.get(value.reason, 0) + value.rows
            if value.problem:
                batch.problems.append((number, value.problem))
        else:
            batch.texts.append(value)
            kept.append(number)
            splits.append(split)
    batch.rows = np.array(kept, np.int64)
    batch.splits = splits if any(splits) else None
    return batch
