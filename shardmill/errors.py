"""The exception for a user's mistake, and how a message names a setting.

A command's user knows a setting as `--shard-size`, and a Python caller as `shard_size`. A message
calls `named("shard_size")`, which gives the spelling that its reader knows.
"""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import NamedTuple, Self

from shardmill.urls import redact


class ShardmillError(ValueError):
    """Bad input or settings. The message names the cause, the place and the way out."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redact(arg) if isinstance(arg, str) else arg for arg in args))


class SettingError(ShardmillError):
    """A setting that is wrong whatever the data. A command then ends with status 2.

    `setting` is its keyword, or the first of several that conflict.
    """

    def __init__(self, message: str, setting: str | None = None) -> None:
        super().__init__(message)
        self.setting = setting


class Spelling(NamedTuple):
    """How the user writes settings: as flags or as keywords, and which have another name."""

    as_flags: bool = False
    renamed: Mapping[str, str] = {}


# A command has its process to itself, so its spelling holds in every thread.
_command_spelling: Spelling | None = None
_call_spelling: ContextVar[Spelling | None] = ContextVar("spelling", default=None)


def named(setting: str, value: object = None) -> str:
    """Spell a setting for a message, with its value if one is given.

    | Call                        | In a command      | In Python         |
    | `named("seq_len", 64)`      | `--seq-len 64`    | `seq_len=64`      |
    | `named("on_error", "skip")` | `--on-error skip` | `on_error="skip"` |
    | `named("verify", False)`    | `--no-verify`     | `verify=False`    |
    """
    as_flags, renamed = current_spelling() or Spelling()
    if not as_flags:
        name = renamed.get(setting, setting)
        if value is None:
            return name
        return f'{name}="{value}"' if isinstance(value, str) else f"{name}={value}"
    name = renamed.get(setting, flag(setting))
    if value is None or value is True:
        return name
    return flag(f"no_{setting}") if value is False else f"{name} {value}"


def missing_extra(user: str, extra: str) -> ShardmillError:
    """Return the error for a feature whose optional libraries are not installed."""
    return ShardmillError(
        f"{user} needs the {extra} extra: in your clone of shardmill, run pip install '.[{extra}]'"
    )


def flag(setting: str) -> str:
    """Return the flag for a keyword: `--seq-len` for `seq_len`."""
    return "--" + setting.replace("_", "-")


class SettingName(NamedTuple):
    """A setting in a `StoredMessage`, with its value if the advice gives one."""

    name: str
    value: str | None = None

    def __str__(self) -> str:
        return flag(self.name) if self.value is None else f"{flag(self.name)} {self.value}"


class StoredMessage(str):
    """A message that names settings and is written to a file, as a bad row's is to skipped.jsonl.

    The string always spells them as flags, so a command and a Python call write the same bytes.
    To show it in an error, pass it through `for_reader`.

    >>> problem = StoredMessage("a quote is never closed; give ", SettingName("quoting", "none"))
    >>> problem
    'a quote is never closed; give --quoting none'
    >>> for_reader(problem)
    'a quote is never closed; give quoting="none"'
    """

    parts: tuple[str | SettingName, ...]

    def __new__(cls, *parts: str | SettingName) -> Self:
        message = super().__new__(cls, "".join(map(str, parts)))
        message.parts = parts
        return message


def for_reader(message: str) -> str:
    """Spell the settings in a `StoredMessage` as `named` does. Other text stays as it is."""
    if not isinstance(message, StoredMessage):
        return message
    parts = (named(*it) if isinstance(it, SettingName) else for_reader(it) for it in message.parts)
    return "".join(parts)


def current_spelling() -> Spelling | None:
    """Return the spelling of the command or public call that is running, if there is one."""
    return _call_spelling.get() or _command_spelling


def in_command() -> bool:
    """Whether a command is running, and not a call from Python."""
    return _command_spelling is not None


@contextlib.contextmanager
def call_spelling(spelling: Spelling | None) -> Iterator[None]:
    """Use this spelling in the current thread."""
    token = _call_spelling.set(spelling)
    try:
        yield
    finally:
        _call_spelling.reset(token)


def spelled_as(setting: str, other: str) -> contextlib.AbstractContextManager[None]:
    """Make messages name `other` for `setting`, while one option is passed on as another."""
    spelling = current_spelling() or Spelling()
    return call_spelling(spelling._replace(renamed={**spelling.renamed, setting: named(other)}))


@contextlib.contextmanager
def command_spelling(renamed: Mapping[str, str]) -> Iterator[None]:
    """Spell settings as flags in the whole process."""
    global _command_spelling
    before, _command_spelling = _command_spelling, Spelling(as_flags=True, renamed=renamed)
    try:
        yield
    finally:
        _command_spelling = before
