"""A user's mistakes: the exception, the checks of settings, and how a message names a setting.

Messages are written with flags, such as `--shard-size`. A Python caller reads `shard_size`.
"""

import functools
import inspect
import math
import numbers
import re
from collections.abc import Callable, Collection, Mapping
from contextvars import ContextVar
from decimal import Decimal
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
# A command in backticks is matched whole, so that its flags stay as they are.
_FLAG = re.compile(r"`[^`\n]*`|(?<![^\s(])(--[a-z][a-z\d-]*)(?![\w/])( [\d.]*\d(?![\w:/]))?")

# By flag, the keywords of the outermost call. A command sets it to be empty.
KEYWORDS: ContextVar[Mapping[str, str] | None] = ContextVar("keywords", default=None)


class ShardmillError(ValueError):
    """Bad input or settings. The message names the cause, the place and the way out."""


class SettingError(ShardmillError):
    """A setting that is wrong whatever the data. A command then ends with status 2."""


def flag(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def reworded(message: str) -> str:
    """`message` with the names by which the caller knows the settings."""
    if not (keywords := KEYWORDS.get()):
        return message

    def keyword(match: re.Match[str]) -> str:
        if (name := keywords.get(match[1])) is None:
            return match[0]
        return (
            f"{name}={match[2].strip()}"
            if match[2] and "=" not in name
            else name + (match[2] or "")
        )

    return _FLAG.sub(keyword, message)


def names_keywords(
    more: Mapping[str, str] | None = None,
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Decorate a public call, so that its errors and notes name its keywords instead of flags.

    `more` maps the flags that do not follow from the signature, as in {"--from": "src_tokenizer"}.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        keywords = {
            flag(name): f"{name}=True" if parameter.default is False else name
            for name, parameter in inspect.signature(function).parameters.items()
        } | dict(more or {})

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            if KEYWORDS.get() is not None:
                return function(*args, **kwargs)
            token = KEYWORDS.set(keywords)
            try:
                return function(*args, **kwargs)
            except ShardmillError as error:
                error.args = (reworded(str(error)),)
                raise
            finally:
                KEYWORDS.reset(token)

        return call

    return decorate


def as_count(keyword: str, value: Any, least: int = 1) -> int:
    """A whole number, from one such as 4096 or 1e6, or from text such as "100M" or "1.5B"."""
    text = str(value).lower().replace("_", "")
    match = re.fullmatch(r"(\d+(?:\.\d+)?(?:e\+?\d\d?)?)([kmbgt]?)", text)
    count = Decimal(match[1]) * _SUFFIXES[match[2]] if match else Decimal(-1)
    if count < least or count != int(count):
        kind = "a count above zero" if least else "a count"
        raise SettingError(f"{flag(keyword)}: {value!r} is not {kind}, such as 8 or 100M")
    return int(count)


def as_number(
    keyword: str, value: Any, *, zero: bool = False, below: float = math.inf, most: float = math.inf
) -> float:
    """A finite number above 0 (or with `zero`, from 0), from a number or from text."""
    try:
        is_number = isinstance(value, numbers.Real | str) and not isinstance(value, bool)
        number = float(value) if is_number else math.nan
    except ValueError:
        number = math.nan
    if not (0 < number < below and number <= most) and not (zero and number == 0):
        limits = "of 0 or more" if zero else "above 0"
        limits += f" and below {below}" * (below < math.inf) + f" and at most {most}" * (
            most < math.inf
        )
        raise SettingError(f"{flag(keyword)}: {value!r} is not a number {limits}")
    return number


def as_choice(keyword: str, value: Any, choices: Collection[T]) -> T:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        listed = ", ".join(map(str, choices))
        raise SettingError(f"{flag(keyword)}: {value!r} is not one of {listed}")
    return value
