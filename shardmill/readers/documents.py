"""A batch of documents, with the account of the rows that gave none."""

from dataclasses import dataclass, field

import numpy as np

from shardmill.readers.rows import EMPTY, NULL, Rows, Skip, Unclean, repair


@dataclass
class Documents:
    texts: list[str]  # valid Unicode, none empty; the list itself may be empty
    rows: np.ndarray  # each text's row, from 0 at the start of the piece
    row_span: int  # row numbers that this batch used up, those of blank lines included
    input_bytes: int  # adds up to about the size of the piece
    unit: str = "row"  # what `rows` counts: "row" or "line"
    skipped: dict[str, int] = field(default_factory=dict)  # rows, by reason
    problems: list[tuple[int, str]] = field(default_factory=list)  # (row, what is wrong)
    repaired: int = 0  # documents in which lone surrogates became U+FFFD
    utf8: tuple[memoryview, np.ndarray] | None = None  # bytes and n + 1 offsets, if at hand

    @property
    def rows_read(self) -> int:
        return len(self.texts) + sum(self.skipped.values())


def sift(rows: Rows, row_span: int, input_bytes: int) -> Documents:
    """Keep the rows that hold a document, and count the rest."""
    batch = Documents(rows.values, rows.numbers, row_span, input_bytes, rows.unit)
    if set(map(type, rows.values)) == {str} and all(rows.values):
        batch.utf8 = rows.utf8
        return batch

    batch.texts, kept = [], []
    for number, value in zip(rows.numbers.tolist(), rows.values, strict=True):
        if isinstance(value, Unclean):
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
    batch.rows = np.array(kept, np.int64)
    return batch
