"""Options are data: one frozen dataclass gives a command its flags, keywords, checks and help.

    @dataclass(frozen=True)
    class CountOptions(Options):
        '''What `--help` says first.'''

        path: str = argument("a dataset", metavar="PATH", check=as_path)
        limit: int | None = option(None, "count only the first N documents")

A field's type says how it is checked. `cli/parser.py` makes the flags from the fields, and
`calls.py` the keywords. A module that declares options imports nothing slow, so `--help` is quick.
"""

import difflib
import functools
import inspect
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, Field, dataclass, field, fields
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, ClassVar, Literal, Self, Union, get_args, get_origin

from shardmill import checks
from shardmill.errors import SettingError

REQUIRED: Any = MISSING  # the default of an option that must be given


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class About:
    """All that is declared of an option, besides its name, type and default."""

    help: str = ""

    # Checks. `check(name, value)` takes the place of the check that the type implies.
    check: Callable[[str, Any], Any] | None = None
    allow_zero: bool = False  # a number may be 0; otherwise it must be above 0
    below: float = math.inf
    at_most: float = math.inf
    bare: Any = None  # the value of the flag given alone, for which Python has True

    # The command line.
    group: str = ""  # its heading in --help
    metavar: str = ""
    flag: str = ""  # if it does not follow from the name
    is_argument: bool = False  # it is given by position, with no flag
    several: Literal["", "words", "repeats"] = ""  # `--task a b`, or `--stop a --stop b`
    from_flag: Callable[[Any], Any] | None = None  # converts what was typed

    only: Literal["", "command", "python"] = ""  # where it can be given, if not in both


def option(default: Any, help: str, *, by_position: bool = False, **about: Any) -> Any:
    """Declare a flag and keyword. With `by_position`, Python also takes it without its name."""
    return as_field(default, About(help=help, **about), by_position)


def as_field(default: Any, about: About, by_position: bool = False) -> Any:
    return field(default=default, kw_only=not by_position, metadata={"about": about})


def argument(help: str, **about: Any) -> Any:
    """Declare a required value that both the command and Python take by position."""
    return option(REQUIRED, help, by_position=True, is_argument=True, **about)


def about(declared: Field[Any]) -> About:
    return declared.metadata.get("about") or About()


@dataclass(frozen=True)
class Options:
    """The base of all options. Making them checks each value."""

    usage: ClassVar[str] = ""  # for --help, where the arguments alone do not say it
    examples: ClassVar[Sequence[str]] = ()  # for the end of --help
    # Settings that its errors may advise though it lacks them, each with the command that has it.
    borrowed: ClassVar[Mapping[str, str]] = {}

    def __post_init__(self) -> None:
        for declared in fields(self):
            value = getattr(self, declared.name)
            # None may stand for "nothing" or "off", but never for a value such as "gpt2".
            if value is None and any(declared.default is empty for empty in (None, False, ())):
                value = declared.default
            else:
                value = checked(declared, value)
            object.__setattr__(self, declared.name, value)
        self.check_conflicts()

    def check_conflicts(self) -> None:
        """Refuse options that conflict. A subclass adds its own checks here."""

    @classmethod
    def declared(cls) -> dict[str, Field[Any]]:
        """Return the fields by name: positional ones, the class's own, then each base's."""
        by_name = {declared.name: declared for declared in fields(cls)}
        names = [name for name, declared in by_name.items() if not declared.kw_only]
        names += [name for base in cls.__mro__ for name in inspect.get_annotations(base)]
        return {name: by_name[name] for name in names if name in by_name}

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any], *arguments: Any) -> Self:
        """Make the options from a Python call or a file, whose names may be misspelt."""
        known = [each.name for each in fields(cls) if about(each).only != "command"]
        for name in keywords:
            if name not in known:
                close = difflib.get_close_matches(name, known, n=1)
                advice = f"did you mean {close[0]}?" if close else "`help()` and `--help` list them"
                raise SettingError(f"{name} is not a setting: {advice}", name)
        return cls(*arguments, **keywords)


def type_of(declared: Field[Any]) -> Any:
    """Return a field's type without its `| None`."""
    if get_origin(declared.type) not in (Union, UnionType):
        return declared.type
    kinds = [kind for kind in get_args(declared.type) if kind is not NoneType]
    return functools.reduce(operator.or_, kinds)


def checked(declared: Field[Any], value: Any) -> Any:
    """Return `value` in the type of its field. One item may stand for a tuple of one."""
    kind = type_of(declared)
    if get_origin(kind) is not tuple:
        return _checked_item(declared, kind, value)
    is_list = isinstance(value, Sequence) and not isinstance(value, str)
    items = value if is_list else [value]
    return tuple(_checked_item(declared, get_args(kind)[0], item) for item in items)


def _checked_item(declared: Field[Any], kind: Any, value: Any) -> Any:
    name, limits = declared.name, about(declared)
    if limits.bare is not None and isinstance(value, bool):
        return limits.bare if value else None
    if limits.check:
        return limits.check(name, value)
    if get_origin(kind) is Literal:
        return checks.as_choice(name, value, get_args(kind))
    if kind is bool:
        return checks.as_bool(name, value)
    if kind is int:
        count = checks.as_count(name, value, least=0 if limits.allow_zero else 1)
        checks.as_number(
            name, count, allow_zero=limits.allow_zero, below=limits.below, at_most=limits.at_most
        )
        return count
    if kind is float:
        return checks.as_number(
            name, value, allow_zero=limits.allow_zero, below=limits.below, at_most=limits.at_most
        )
    if kind is str:
        return checks.as_text(name, value)
    if kind is Path:
        return Path(checks.as_local_path(name, value))
    return value  # an object, such as a tokenizer, which the code that uses it checks
