"""The values that a row can have besides a plain text or record, and decoding bytes into them."""

import itertools
import re
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from shardmill.errors import SettingName, StoredMessage

MAX_ROW_BYTES = 500_000_000
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Skip:
    """Stands for a row that gives no document, and is counted under `reason`.

    A row with a `problem` is a bad row. It stops the job, or with `--on-error skip` its problem
    goes into skipped.jsonl. So a problem that names a setting must be a `StoredMessage`.
    """

    reason: str
    problem: str | None = None
    rows: int = 1  # more where damage takes several rows


@dataclass(frozen=True)
class Unsanitized:
    """Marks a value that may hold lone surrogates, so that only such values need `repair`."""

    value: Any


@dataclass(frozen=True)
class InSplit:
    """The text of a row whose `split` field says "train", "val" or "test"."""

    text: Any
    split: str


INVALID_TEXT = "invalid UTF-8"
# --encoding applies to all files of a job, and would garble those that are UTF-8.
ENCODING_ADVICE = StoredMessage(
    "save this file as UTF-8, or read it apart from any UTF-8 file with ", SettingName("encoding")
)
NULL = Skip("null")
EMPTY = Skip("empty")
MISSING = Skip("missing field")
BLANK = Skip("blank line")  # takes a line's or record's number, but is not a row
TOO_LARGE = Skip("too large", f"a document may take at most {MAX_ROW_BYTES // 10**6} MB")


def gather(parts: Iterator[bytes], limit: int = MAX_ROW_BYTES) -> bytes | None:
    """Join the parts of a row. If it exceeds `limit`, return None and leave the rest unread.

    A very long row goes into a temporary file first, so that refusing it does not fill memory.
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
    """Make a record of a table's row. One cell that is a Skip or Unsanitized marks the record."""
    record, clean = dict(zip(names, cells, strict=False)), True
    for name, value in record.items():
        if type(value) is Skip:
            return value
        if type(value) is Unsanitized:
            record[name], clean = value.value, False
    return record if clean else Unsanitized(record)


def decode(data: bytes) -> str | Unsanitized | Skip:
    """Decode UTF-8. Lone surrogates pass, marked for `repair`. Other invalid bytes give a Skip."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        pass
    try:
        return Unsanitized(data.decode(errors="surrogatepass"))
    except UnicodeDecodeError as error:
        where = f"byte 0x{data[error.start]:02X} at offset {error.start:,}"
        return Skip(INVALID_TEXT, StoredMessage(f"{INVALID_TEXT} ({where}); ", ENCODING_ADVICE))


def repair(value: Any) -> Any:
    """Replace lone surrogates by U+FFFD. A text with none comes back as the same object."""
    if isinstance(value, dict):
        return {repair(key): repair(item) for key, item in value.items()}
    if isinstance(value, list):
        return [repair(item) for item in value]
    if isinstance(value, str) and _SURROGATE.search(value):
        return value.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    return value
