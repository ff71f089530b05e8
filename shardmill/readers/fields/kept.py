"""The values of the fields that are kept beside a text, in the same form from every format."""

import datetime
import decimal
import enum
import json
import math
import os
import re
import uuid
from typing import Any

from shardmill.readers.values import repair

# What tables have in place of a number, in lower case.
NO_VALUE = ("", "nan", "na", "n/a", "#n/a", "null", "none")
SPELLED = {"true": True, "false": False, "inf": math.inf, "-inf": -math.inf}
EXACT_IN_A_FLOAT = 2**53  # a float holds every whole number up to this one

_MOST_LEVELS = 100
# A leading zero or plus sign marks a code, such as 00123 or a telephone number.
_WHOLE = re.compile(r"-?(0|[1-9][0-9]{0,18})")
_FRACTION = re.compile(r"-?(?=.*[.e])((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?")


class Cell(str):
    """Text from a place that has no types, such as a CSV file. It may spell a number."""


def cell_value(cell: str) -> Any:
    """Return the number, truth value or null that a cell spells, or else its text."""
    word = cell.strip().lower()
    if _WHOLE.fullmatch(word):
        return int(word)
    if _FRACTION.fullmatch(word) and math.isfinite(float(word)):
        return float(word)
    return None if word in NO_VALUE else SPELLED.get(word, str(cell))


def plain(value: Any, level: int = 0) -> Any:
    """Copy a value into the types that a column holds. Raise ValueError if it has no such form."""
    if isinstance(value, str):
        return value if value.isascii() else repair(value)  # a Cell stays one, unless repaired
    if value is None or type(value) in (bool, int, bytes, datetime.date):
        return value
    if isinstance(value, float | datetime.datetime) and value != value:  # pandas' NaN and NaT
        return None
    if isinstance(value, float):
        return float(value)
    if isinstance(value, datetime.datetime):
        return _plain_time(value)
    if isinstance(value, decimal.Decimal):
        return str(value) if level else Cell(value)
    if isinstance(value, datetime.time | datetime.timedelta | uuid.UUID | os.PathLike | enum.Enum):
        return str(value)
    if level == _MOST_LEVELS:
        raise ValueError(f"is nested more than {_MOST_LEVELS} levels deep")
    if isinstance(value, list):
        return [plain(item, level + 1) for item in value]
    if isinstance(value, dict):
        return {plain(str(key)): plain(item, level + 1) for key, item in value.items()}
    raise ValueError(f"holds a {type(value).__name__}, which no column can store")


def as_text(value: Any) -> str | None:
    """Spell a plain value as text, and a list or a dict as JSON. Equal values give equal text."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, datetime.date):
        return value.isoformat()
    value = _with_whole_numbers(value)
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, sort_keys=True, default=as_text)
    return str(value)


def _plain_time(time: datetime.datetime) -> datetime.datetime | str:
    """Return a time in UTC if it has a zone, or its text if microseconds do not hold it."""
    if getattr(time, "nanosecond", 0):
        return time.isoformat()
    exact = datetime.datetime.combine(time.date(), time.timetz())
    return exact.astimezone(datetime.UTC) if exact.tzinfo else exact


def _with_whole_numbers(value: Any) -> Any:
    """Turn 1.0 into 1, since a column of fractions holds the two alike."""
    if isinstance(value, list):
        return list(map(_with_whole_numbers, value))
    if isinstance(value, dict):
        return {key: _with_whole_numbers(item) for key, item in value.items()}
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) <= EXACT_IN_A_FLOAT
    return int(value) if is_whole else value
