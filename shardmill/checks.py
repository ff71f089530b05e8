"""Checks of one setting's value. Each returns the value in its proper type, or names the setting.

Numbers may come as text, as they do from a command line.
"""

import contextlib
import math
import numbers
import operator
import os
import re
from collections.abc import Callable, Collection
from decimal import Decimal
from typing import Any, TypeVar

from shardmill.errors import SettingError, named
from shardmill.urls import fault_of, is_url, redact, without_secrets

T = TypeVar("T")

_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}


def wrong_value(setting: str, value: Any, expected: str) -> SettingError:
    """Return the error for a value that is not what the setting takes."""
    return SettingError(f"{named(setting)}: {redact(repr(value)):.60} is not {expected}", setting)


def as_count(setting: str, value: Any, least: int = 1) -> int:
    """Return a whole number, from one such as 4096 or 1e6, or from text such as "100M"."""
    with contextlib.suppress(TypeError):  # exact at any size, and takes NumPy's and torch's too
        if not isinstance(value, bool) and operator.index(value) >= least:
            return operator.index(value)
    text = str(value).lower().replace("_", "")
    match = re.fullmatch(r"(\d+(?:\.\d+)?(?:e\+?\d\d?)?)([kmbgt]?)", text)
    count = Decimal(match[1]) * _SUFFIXES[match[2]] if match else Decimal(-1)
    if count < least or count != int(count):
        limit = {0: "", 1: " above zero"}.get(least, f" of {least} or more")
        raise wrong_value(setting, value, f"a count{limit}, such as 8 or 100M")
    return int(count)


def as_bytes(setting: str, value: Any) -> int:
    """Return a size in bytes, from a number or from text such as "200GB" or "1.5T"."""
    try:
        return as_count(setting, re.sub(r"(?i) ?([kmgt]?)b?$", r"\1", str(value), count=1))
    except SettingError:
        raise wrong_value(setting, value, "a size, such as 200GB") from None


def as_number(
    setting: str,
    value: Any,
    *,
    allow_zero: bool = False,
    below: float = math.inf,
    at_most: float = math.inf,
) -> float:
    """Return a finite number above 0, or with `allow_zero` from 0."""
    try:
        is_number = isinstance(value, numbers.Real | str) and not isinstance(value, bool)
        number = float(value) if is_number else math.nan
    except (ValueError, OverflowError):
        number = math.nan
    if (0 < number < below and number <= at_most) or (allow_zero and number == 0):
        return number
    limits = ["of 0 or more" if allow_zero else "above 0"]
    if below < math.inf:
        limits.append(f"below {below}")
    if at_most < math.inf:
        limits.append(f"at most {at_most}")
    raise wrong_value(setting, value, f"a number {' and '.join(limits)}")


def as_choice(setting: str, value: Any, choices: Collection[T]) -> T:
    """Return the choice that equals `value`. Neither 1 nor 1.0 counts as True."""
    for choice in choices:
        if (isinstance(value, str) or type(value) is type(choice)) and value == choice:
            return choice
    listed = ", ".join(str(choice) for choice in choices if choice is not None)
    raise wrong_value(setting, value, f"one of {listed}")


def as_bool(setting: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise wrong_value(setting, value, "True or False")
    return value


def as_text(setting: str, value: Any) -> str:
    if not isinstance(value, str):
        raise wrong_value(setting, value, "a string")
    return value


def as_token(setting: str, value: Any) -> str | int:
    """Return a token's name or its id."""
    if isinstance(value, bool) or not isinstance(value, str | numbers.Integral):
        raise wrong_value(setting, value, "a token's name or id")
    return value if isinstance(value, str) else int(value)


def as_function(setting: str, value: Any) -> Callable[..., Any]:
    if not callable(value):
        raise wrong_value(setting, value, "a function")
    return value


def as_path(setting: str, value: Any) -> str:
    """Return a path or a URL as a string."""
    if not isinstance(value, str | os.PathLike):
        raise wrong_value(setting, value, "a path")
    return safe_location(os.fsdecode(value))


def as_path_or_dataset(setting: str, value: Any) -> Any:
    """Return an open `Dataset` as it is, and a path or a URL as a string."""
    is_dataset = hasattr(type(value), "address")  # importing the class would slow --help down
    return value if is_dataset else as_path(setting, value)


def as_local_path(setting: str, value: Any) -> str:
    """Return a path as a string, and refuse a URL."""
    if is_url(path := as_path(setting, value)):
        problem = f"{without_secrets(path)} is a URL. Give a path on this machine"
        raise SettingError(f"{named(setting)}: {problem}", setting)
    return path


def as_run(setting: str, value: Any) -> str:
    """Return the path of a run or a model, from that path or from a `Run`."""
    is_run = hasattr(type(value), "metrics")  # importing the class would import torch
    return as_local_path(setting, value.path if is_run else value)


def safe_location(location: str) -> str:
    """Refuse a path or URL whose secrets would be stored, or be sent to another host."""
    if (fault := fault_of(location)) and not os.path.exists(location):
        raise SettingError(fault)
    return location
