"""Batches of rows, good and bad, as the formats give them, and the documents that they hold."""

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
ParsedRow = tuple[int, Any, int]  # row number, value, bytes in the file


class DamagedFileError(Exception):
    """Nothing can be read past this point."""

    def as_skip(self) -> Skip:
        return Skip("damaged file", str(self))


@dataclass
class RowBatch:
    """About a megabyte of rows, in the order of the file."""

    values: list[Any]  # each a text or a record, perhaps Unsanitized, or a Skip
    numbers: np.ndarray  # (n,), from 0 at the start of the range
    end: int  # the first row number that is still unused
    position: int  # bytes of the range read so far
    unit: str = "row"
    utf8: tuple[memoryview, np.ndarray] | None = None
    text_field: str | None = None  # if the reader chose it


def skipped_rows(skip: Skip, first: int, position: int) -> RowBatch:
    return RowBatch([skip], np.array([first], np.int64), first + skip.rows, position)


def in_batches(
    rows: Iterable[ParsedRow],
    position: Callable[[], int],
    unit: str,
    select: Callable | None = None,
) -> Iterator[RowBatch]:
    """Group what a Selector takes of each row."""
    values: list[Any] = []
    numbers: list[int] = []
    held, number = 0, -1

    def batch() -> RowBatch:
        chosen, rows = getattr(select, "text_field", None), np.array(numbers, np.int64)
        return RowBatch(values, rows, number + 1, position(), unit, text_field=chosen)

    try:
        for number, value, size in rows:
            if value is not BLANK:
                values.append(select(value) if select else value)
                numbers.append(number)
            held += size
            if held >= BATCH_BYTES or len(values) >= _BATCH_ROWS:
                yield batch()
                values, numbers, held = [], [], 0
    except DamagedFileError as damage:
        number += 1
        values.append(damage.as_skip())
        numbers.append(number)
    if values or held:
        yield batch()


def peek(
    items: Iterator[T], size_of: Callable[[T], int], max_bytes: int, max_items: float = math.inf
) -> tuple[list[T], Iterator[T]]:
    """The first items, and the rest. Damage among the first is raised only by the rest."""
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
    """A batch of documents, with the account of the rows that gave none."""

    texts: list[str]  # valid Unicode, none empty; the list itself may be empty
    rows: np.ndarray  # (n,): each text's row, from 0 at the start of the range
    row_span: int  # row numbers that this batch used up, those of blank lines included
    input_bytes: int  # adds up to about the size of the range
    unit: str = "row"  # what `rows` counts: "row" or "line"
    skipped: dict[str, int] = field(default_factory=dict)  # rows, by reason
    problems: list[tuple[int, str]] = field(default_factory=list)  # (row, what is wrong)
    repaired: int = 0  # documents in which lone surrogates became U+FFFD
    utf8: tuple[memoryview, np.ndarray] | None = None  # bytes and n + 1 offsets, if at hand
    tally: Mapping[str, int] = field(default_factory=dict)  # what a filter has counted
    splits: list[str | None] | None = None  # for each text, what its row says, if any row does

    @property
    def rows_read(self) -> int:
        return len(self.texts) + sum(self.skipped.values())

    def without_splits(self, *splits: str) -> "DocumentBatch":
        """Count the rows that say they are in these splits as skipped."""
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
    if set(map(type, rows.values)) == {str} and all(rows.values):
        batch.utf8 = rows.utf8
        return batch

    batch.texts, kept, splits = [], [], []
    for number, value in zip(rows.numbers.tolist(), rows.values, strict=True):
        split = None
        if isinstance(value, InSplit):
            split, value = value.split, Unsanitized(value.text)
        if isinstance(value, Unsanitized):
            text = repair(value.value)
            batch.repaired += text is not value.value
            value = text
        value = NULL if value is None else value or EMPTY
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
