"""A user's mistakes: the exception, the checks of settings, and how a message names a setting.

Messages are written with flags, such as `--shard-size`. A Python caller reads `shard_size`.
"""

import functools
import glob
import inspect
import math
import numbers
import os
import re
from collections.abc import Callable, Collection, Mapping
from contextvars import ContextVar
from decimal import Decimal
from typing import Any, Literal, ParamSpec, TypeVar, get_args, get_origin

from shardmill.urls import fault_of, is_url, redact, redact_error, without_secrets

P = ParamSpec("P")
T = TypeVar("T")

_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_PROXIES = ("http_proxy", "https_proxy", "all_proxy")
_SERVERS = ("HF_ENDPOINT", "AWS_ENDPOINT_URL", *_PROXIES, *map(str.upper, _PROXIES))
# Commands in backticks, and the user's text in quotes, are matched whole, and so stay as they are.
_QUOTED = r"""`[^`\n]*`|(?<![^\s(\[{=])b?(?:'(?:\\.|[^'\\\n])*'|"(?:\\.|[^"\\\n])*")"""
_WORD_END = r"(?![\w/=-]|[.:,]\w)"
_FLAG = rf"(?<![^\s(])(?P<flag>--[a-z][a-z\d-]*){_WORD_END}(?: (?P<value>[\w.]*\w){_WORD_END})?"

# By flag, the keywords of the outermost call. A command sets it to be empty.
KEYWORDS: ContextVar[Mapping[str, str] | None] = ContextVar("keywords", default=None)
_ARGUMENTS: ContextVar[Collection[Any]] = ContextVar("arguments", default=())


class ShardmillError(ValueError):
    """Bad input or settings. The message names the cause, the place and the way out."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redact(arg) if isinstance(arg, str) else arg for arg in args))


class SettingError(ShardmillError):
    """A setting that is wrong whatever the data. A command then ends with status 2."""


def flag(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def reworded(message: str) -> str:
    """`message` with the names by which the caller knows the settings.

    What is the user's own stays as it is: text in quotes, the call's arguments, and paths.
    """
    if not (keywords := KEYWORDS.get()) or "--" not in message:
        return message

    def keyword(match: re.Match[str]) -> str:
        name, value = keywords.get(match["flag"]), match["value"]
        if name is None or _ends_in_path(message[: match.end("flag")]):
            return match[0]
        if message.startswith(": ", match.end("flag")):  # its value follows
            return name.removesuffix("=True")
        if value is None or match[0] in keywords:
            return keywords[match[0]]
        if "=" in name or not re.fullmatch(r"[\d.]+[kKMBT]?", value):
            return f"{name} {value}"
        return f"{name}={value}" if value[-1].isdigit() else f'{name}="{value}"'

    own = [re.escape(text) for text in _strings(_ARGUMENTS.get()) if re.search(".--|--.* ", text)]
    return re.sub("|".join([*own, _QUOTED, _FLAG]), keyword, message)


def _strings(arguments: Collection[Any]) -> list[str]:
    lists = (item if isinstance(item, list | tuple | dict) else [item] for item in arguments)
    return [str(item) for items in lists for item in items if isinstance(item, str | os.PathLike)]


def _ends_in_path(text: str) -> bool:
    """Whether the last two or more words of `text` are how a path on the disk begins."""
    words = text[-1024:].rpartition("\0")[2].split(" ")
    starts = (" ".join(words[first:]).lstrip("(") for first in range(len(words) - 1))
    return any(glob.glob(glob.escape(start) + "*") for start in starts)


def names_keywords(
    more: Mapping[str, str] | None = None,
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Decorate a public call, so that its errors and notes name its keywords instead of flags.

    No exception leaves the call with a URL's secrets in it.
    `more` maps the flags that do not follow from the signature, as in {"--from": "src_tokenizer"}.
    With a `Literal` annotation, `--on-error skip` becomes `on_error="skip"`.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        keywords = {}
        for name, parameter in inspect.signature(function).parameters.items():
            keywords[flag(name)] = f"{name}=True" if parameter.default is False else name
            if get_origin(parameter.annotation) is Literal:
                choices = get_args(parameter.annotation)
                keywords |= {f"{flag(name)} {choice}": f'{name}="{choice}"' for choice in choices}
        keywords |= more or {}

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            if KEYWORDS.get() is not None:
                return function(*args, **kwargs)
            tokens = KEYWORDS.set(keywords), _ARGUMENTS.set((*args, *kwargs.values()))
            try:
                check_servers()
                return function(*args, **kwargs)
            except Exception as error:
                if isinstance(error, ShardmillError):
                    error.args = (reworded(str(error)),)
                redact_error(error)
                raise
            finally:
                KEYWORDS.reset(tokens[0])
                _ARGUMENTS.reset(tokens[1])

        return call

    return decorate


def as_count(keyword: str, value: Any, least: int = 1) -> int:
    """A whole number, from one such as 4096 or 1e6, or from text such as "100M" or "1.5B"."""
    text = str(value).lower().replace("_", "")
    match = re.fullmatch(r"(\d+(?:\.\d+)?(?:e\+?\d\d?)?)([kmbgt]?)", text)
    count = Decimal(match[1]) * _SUFFIXES[match[2]] if match else Decimal(-1)
    if count < least or count != int(count):
        kind = {0: "", 1: " above zero"}.get(least, f" of {least} or more")
        raise SettingError(f"{flag(keyword)}: {value!r} is not a count{kind}, such as 8 or 100M")
    return int(count)


def as_bytes(keyword: str, value: Any) -> int:
    """A size, from a number or from text such as "200GB" or "1.5T"."""
    try:
        return as_count(keyword, re.sub(r"(?i) ?([kmgt]?)b?$", r"\1", str(value), count=1))
    except SettingError:
        raise SettingError(f"{flag(keyword)}: {value!r} is not a size, such as 200GB") from None


def as_number(
    keyword: str, value: Any, *, zero: bool = False, below: float = math.inf, most: float = math.inf
) -> float:
    """A finite number above 0 (or with `zero`, from 0), from a number or from text."""
    try:
        is_number = isinstance(value, numbers.Real | str) and not isinstance(value, bool)
        number = float(value) if is_number else math.nan
    except (ValueError, OverflowError):
        number = math.nan
    if not (0 < number < below and number <= most) and not (zero and number == 0):
        limits = "of 0 or more" if zero else "above 0"
        limits += f" and below {below}" * (below < math.inf)
        limits += f" and at most {most}" * (most < math.inf)
        raise SettingError(f"{flag(keyword)}: {value!r} is not a number {limits}")
    return number


def as_choice(keyword: str, value: Any, choices: Collection[T]) -> T:
    """The one of `choices` that `value` is. Neither 1 nor 1.0 counts as True."""
    for choice in choices:
        if (isinstance(value, str) or type(value) is type(choice)) and value == choice:
            return choice
    listed = ", ".join(str(choice) for choice in choices if choice is not None)
    raise SettingError(f"{flag(keyword)}: {value!r} is not one of {listed}")


def as_path(keyword: str, value: Any) -> str:
    """A path or a URL as a string, from a string or a `Path`."""
    if not isinstance(value, str | os.PathLike):
        raise SettingError(f"{flag(keyword)}: {redact(repr(value)):.60} is not a path")
    return safe_location(os.fsdecode(value))


def as_local_path(name: str, value: str | os.PathLike[str]) -> str:
    """Refuse a URL where only a disk will do. `name` is the flag, or what the path is of."""
    if is_url(path := safe_location(os.fsdecode(value))):
        raise SettingError(f"{name}: {without_secrets(path)} is a URL. Give a path on this machine")
    return path


def safe_location(location: str) -> str:
    """Refuse a path or URL whose secrets would be stored, or be sent to another host."""
    if (fault := fault_of(location)) and not os.path.exists(location):
        raise SettingError(fault)
    return location


def check_servers() -> None:
    """Refuse an endpoint or a proxy in the environment, if its password would be misread.

    Libraries take part of such a password for the port, and print it, even as they are imported.
    """
    for name in _SERVERS:
        value = os.environ.get(name, "")
        if "@" in value and (fault := fault_of(value if is_url(value) else f"http://{value}")):
            raise ShardmillError(f"{name}: {fault}")
