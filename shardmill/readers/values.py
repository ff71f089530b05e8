"""What one row holds: a text or a record, perhaps in need of repair, or the reason for neither."""

import itertools
import re
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

MAX_ROW_BYTES = 500_000_000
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


@dataclass(frozen=True)
class InSplit:
    """The text of a row whose `split` field says "train", "val" or "test"."""

    text: Any
    split: str


INVALID_TEXT = "invalid UTF-8"
# --encoding holds for all files of a job, and would garble those that are UTF-8.
ENCODING_ADVICE = "save this file as UTF-8, or read it apart from any UTF-8 file with --encoding"
NULL = Skip("null")
EMPTY = Skip("empty")
MISSING = Skip("missing field")
BLANK = Skip("blank line")  # takes a line number, but is not a row
TOO_LARGE = Skip("too large", f"a document may take at most {MAX_ROW_BYTES // 10**6} MB")


def gather(parts: Iterator[bytes], limit: int = MAX_ROW_BYTES) -> bytes | None:
    """Join the parts of a row. Past `limit` it gives None, and leaves the rest of them unread.

    A very long row waits on disk, so that it can be refused without filling memory.
    """
    first, second = next(parts, b""), next(parts, None)
    if second is None and len(first) <= limit:
        return first
    with tempfile.SpooledTemporaryFile(32 << 20) as spool:
        for part in itertools.chain([first, second or b""], parts):
            if spool.tell() + len(part) > limit:
                return None
            spool.write(part)
        spool.seek(0)
        return spool.read()


def record_of(names: Iterable[str], cells: Iterable[Any]) -> Any:
    """A table's row as a record. A cell that is a Skip or Unsanitized makes all of it so."""
    record, clean = dict(zip(names, cells, strict=False)), True
    for name, value in record.items():
        if type(value) is Skip:
            return value
        if type(value) is Unsanitized:
            record[name], clean = value.value, False
    return record if clean else Unsanitized(record)


def decode(data: bytes) -> str | Unsanitized | Skip:
    try:
        return data.decode()
    except UnicodeDecodeError:
        pass
    try:
        return Unsanitized(data.decode(errors="surrogatepass"))
    except UnicodeDecodeError as error:
        where = f"byte 0x{data[error.start]:02X} at offset {error.start:,}"
        return Skip(INVALID_TEXT, f"{INVALID_TEXT} ({where}); {ENCODING_ADVICE}")


def repair(value: Any) -> Any:
    """Replace lone surrogates by U+FFFD. A text with none comes back as the same object."""
    if isinstance(value, dict):
        return {repair(key): repair(item) for key, item in value.items()}
    if isinstance(value, list):
        return [repair(item) for item in value]
    if isinstance(value, str) and _SURROGATE.search(value):
        return value.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    return value
