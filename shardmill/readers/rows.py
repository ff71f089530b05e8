"""What the readers of all formats produce: batches of rows, good and bad."""

import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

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
class Unclean:
    """A value that may hold lone surrogates. Marking these few spares all others the search."""

    value: Any


class DamagedFile(Exception):
    """Nothing can be read past this point."""

    def as_skip(self) -> Skip:
        return Skip("damaged file", str(self))


NULL = Skip("null")
EMPTY = Skip("empty")
MISSING = Skip("missing field")
BLANK = Skip("blank line")  # takes a line number, but is not a row
TOO_LARGE = Skip("too large", f"a document may take at most {MAX_ROW_BYTES // 10**6} MB")

Entry = tuple[int, Any, int]  # row number, value, bytes in the file


@dataclass
class Rows:
    values: list[Any]  # each a text or a record, perhaps Unclean, or a Skip
    numbers: np.ndarray  # from 0 at the start of the piece
    end: int  # the first row number that is still unused
    position: int  # bytes of the piece read so far
    unit: str = "row"
    utf8: tuple[memoryview, np.ndarray] | None = None


def in_batches(entries: Iterable[Entry], position: Callable[[], int], unit: str) -> Iterator[Rows]:
    values: list[Any] = []
    numbers: list[int] = []
    held, number = 0, -1
    try:
        for number, value, size in entries:
            if value is not BLANK:
                values.append(value)
                numbers.append(number)
            held += size
            if held >= BATCH_BYTES or len(values) >= _BATCH_ROWS:
                yield Rows(values, np.array(numbers, np.int64), number + 1, position(), unit)
                values, numbers, held = [], [], 0
    except DamagedFile as damage:
        number += 1
        values.append(damage.as_skip())
        numbers.append(number)
    if values or held:
        yield Rows(values, np.array(numbers, np.int64), number + 1, position(), unit)


class LongRow:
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


def decode(data: bytes) -> str | Unclean | Skip:
    try:
        return data.decode()
    except UnicodeDecodeError:
        pass
    try:
        return Unclean(data.decode(errors="surrogatepass"))
    except UnicodeDecodeError as error:
        where = f"byte 0x{data[error.start]:02X} at offset {error.start:,}"
        return Skip("invalid UTF-8", f"invalid UTF-8 ({where}); save the file as UTF-8")


def repair(value: Any) -> Any:
    """Replace lone surrogates by U+FFFD. A text with none comes back as the same object."""
    if isinstance(value, dict):
        return {repair(key): repair(item) for key, item in value.items()}
    if isinstance(value, list):
        return [repair(item) for item in value]
    if isinstance(value, str) and _SURROGATE.search(value):
        return value.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    return value
