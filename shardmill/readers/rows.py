"""Batches of rows, good and bad, as the formats give them, and the documents that they hold."""

import math
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import xxhash

T = TypeVar("T")

BATCH_BYTES = 1 << 20
MAX_ROW_BYTES = 500_000_000
MAX_NESTING = 1024  # orjson's own limit
_BATCH_ROWS = 16384
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Skip:
    """Stands for a row that gives no document. With a `problem`, it is an error."""

    reason: str
    problem: str | None = None
    rows: int = 1


@dataclass(frozen=True)
class Unsanitized:
    """A value that may hold lone surrogates. Marking these few spares all others the search."""

    value: Any


class DamagedFileError(Exception):
    """Nothing can be read past this point."""

    def as_skip(self) -> Skip:
        return Skip("damaged file", str(self))


INVALID_TEXT = "invalid UTF-8"
NULL = Skip("null")
EMPTY = Skip("empty")
MISSING = Skip("missing field")
BLANK = Skip("blank line")  # takes a line number, but is not a row
TOO_LARGE = Skip("too large", f"a document may take at most {MAX_ROW_BYTES // 10**6} MB")

ParsedRow = tuple[int, Any, int]  # row number, value, bytes in the file


@dataclass
class RowBatch:
    """About a megabyte of rows, in the order of the file."""

    values: list[Any]  # each a text or a record, perhaps Unsanitized, or a Skip
    numbers: np.ndarray  # (n,), from 0 at the start of the range
    end: int  # the first row number that is still unused
    position: int  # bytes of the range read so far
    unit: str = "row"
    utf8: tuple[memoryview, np.ndarray] | None = None


def skipped_rows(skip: Skip, first: int, position: int) -> RowBatch:
    return RowBatch([skip], np.array([first], np.int64), first + skip.rows, position)


def in_batches(
    rows: Iterable[ParsedRow], position: Callable[[], int], unit: str
) -> Iterator[RowBatch]:
    """Group rows. Unfinished jobs resume by batch number, so these boundaries must never move."""
    values: list[Any] = []
    numbers: list[int] = []
    held, number = 0, -1
    try:
        for number, value, size in rows:
            if value is not BLANK:
                values.append(value)
                numbers.append(number)
            held += size
            if held >= BATCH_BYTES or len(values) >= _BATCH_ROWS:
                yield RowBatch(values, np.array(numbers, np.int64), number + 1, position(), unit)
                values, numbers, held = [], [], 0
    except DamagedFileError as damage:
        number += 1
        values.append(damage.as_skip())
        numbers.append(number)
    if values or held:
        yield RowBatch(values, np.array(numbers, np.int64), number + 1, position(), unit)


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


class RowBuffer:
    """Gathers a row that spans many reads.

    A very long one waits on disk, so that a row past the limit is refused without filling memory.
    """

    def __init__(self) -> None:
        self._spool = tempfile.SpooledTemporaryFile(32 << 20)  # noqa: SIM115
        self.size = 0

    def add(self, data: bytes) -> None:
        self.size += len(data)
        if self.too_large:
            self._spool.close()
        else:
            self._spool.write(data)

    @property
    def too_large(self) -> bool:
        return self.size > MAX_ROW_BYTES

    def take(self) -> bytes:
        with self._spool as spool:
            spool.seek(0)
            return spool.read(self.size)

    def __del__(self) -> None:
        self._spool.close()


def decode(data: bytes) -> str | Unsanitized | Skip:
    try:
        return data.decode()
    except UnicodeDecodeError:
        pass
    try:
        return Unsanitized(data.decode(errors="surrogatepass"))
    except UnicodeDecodeError as error:
        where = f"byte 0x{data[error.start]:02X} at offset {error.start:,}"
        advice = "name the file's encoding with --encoding, such as cp1252"
        return Skip(INVALID_TEXT, f"{INVALID_TEXT} ({where}); {advice}")


def repair(value: Any) -> Any:
    """Replace lone surrogates by U+FFFD. A text with none comes back as the same object."""
    if isinstance(value, dict):
        return {repair(key): repair(item) for key, item in value.items()}
    if isinstance(value, list):
        return [repair(item) for item in value]
    if isinstance(value, str) and _SURROGATE.search(value):
        return value.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    return value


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

    @property
    def rows_read(self) -> int:
        return len(self.texts) + sum(self.skipped.values())


def to_documents(rows: RowBatch, row_span: int, input_bytes: int) -> DocumentBatch:
    """Keep the rows that hold a document, and count the rest."""
    batch = DocumentBatch(rows.values, rows.numbers, row_span, input_bytes, rows.unit)
    if set(map(type, rows.values)) == {str} and all(rows.values):
        batch.utf8 = rows.utf8
        return batch

    batch.texts, kept = [], []
    for number, value in zip(rows.numbers.tolist(), rows.values, strict=True):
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
    batch.rows = np.array(kept, np.int64)
    return batch


def are_validation(documents: Iterable[bytes | memoryview], fraction: float) -> np.ndarray:
    """Which documents are held out: by the text alone, so copies fall on one side."""
    hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, documents), np.uint64)
    return hashes < np.uint64(math.ceil(fraction * 2**64))


Unclean = Unsanitized  # MOVED: shardmill.readers.rows.Unsanitized
Rows = RowBatch  # MOVED: shardmill.readers.rows.RowBatch
