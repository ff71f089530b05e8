"""Makes a command's flags and `--help` from its options, and the options from what was typed."""

import argparse
import functools
import inspect
import re
from collections.abc import Sequence
from dataclasses import Field
from typing import Any, Literal, NoReturn, get_args, get_origin

from shardmill.errors import flag
from shardmill.options import REQUIRED, Options, about, type_of
from shardmill.urls import redact


class Parser(argparse.ArgumentParser):
    """An argument parser whose errors take one line, and which drops no repeated flag."""

    def __init__(self, prog: str, description: str | None = None, epilog: str = "") -> None:
        # Abbreviations would stop working whenever a later release adds a similar flag.
        super().__init__(
            prog=prog,
            description=description,
            epilog=epilog or None,
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        self._values: dict[str, Any] = {}
        self.register("action", None, _Store)
        self.register("action", argparse.BooleanOptionalAction, _Switch)

    def refuse_other_value(self, action: argparse.Action, value: Any) -> None:
        """Refuse a repeated flag, of which argparse would keep only the last."""
        if action.option_strings and self._values.setdefault(action.dest, value) != value:
            self.error(f"{action.option_strings[0]} is given twice, with different values")

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {redact(message)} (see {self.prog} --help)\n")


class _Store(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        parser.refuse_other_value(self, values)
        setattr(namespace, self.dest, values)


class _Switch(argparse.BooleanOptionalAction):
    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        super().__call__(parser, namespace, values, flag)
        parser.refuse_other_value(self, getattr(namespace, self.dest))


def parse(options: type[Options], prog: str, words: Sequence[str]) -> Options:
    """Return the options that a command line gives, or exit with its help or an error."""
    parser, declared = _parser(options, prog), _flags_of(options)
    words = _join_negative_values(words, declared)
    if any(about(each).is_argument and _several(each) for each in declared.values()):
        typed = parser.parse_intermixed_args(words)  # flags may stand between the arguments
    else:
        typed = parser.parse_args(words)
    given = {}
    for name, value in vars(typed).items():
        convert = about(declared[name]).from_flag
        if value not in (None, []):
            given[name] = convert(value) if convert else value
    return options(**given)


def spellings(options: type[Options]) -> dict[str, str]:
    """Return how each option is written in a command: its flag, or an argument's placeholder."""
    borrowed = {name: f"{command}'s {flag(name)}" for name, command in options.borrowed.items()}
    return borrowed | {name: _spelling(declared) for name, declared in _flags_of(options).items()}


def _flags_of(options: type[Options]) -> dict[str, Field[Any]]:
    return {name: each for name, each in options.declared().items() if about(each).only != "python"}


def _parser(options: type[Options], prog: str) -> Parser:
    examples = "".join(f"\n  {line}" for line in options.examples)
    parser = Parser(prog, inspect.getdoc(options), examples and f"examples:{examples}")
    parser.usage = f"%(prog)s {options.usage or _usage(options)}"
    group = functools.cache(parser.add_argument_group)  # one for each heading
    for name, declared in _flags_of(options).items():
        heading = about(declared).group
        add = (group(heading) if heading else parser).add_argument
        if about(declared).is_argument:
            several = "+" if declared.default is REQUIRED else "*"
            count = several if _several(declared) else None
            add(name, nargs=count, metavar=_spelling(declared), help=_help(declared))
        else:
            add(_spelling(declared), dest=name, help=_help(declared), **_flag_form(declared))
    return parser


def _usage(options: type[Options]) -> str:
    """List the arguments, and the flags that must be given."""
    words = []
    for declared in _flags_of(options).values():
        if about(declared).is_argument:
            words.append(_spelling(declared) + ("..." if _several(declared) else ""))
        elif declared.default is REQUIRED:
            words += [_spelling(declared), _metavar(declared)]
    return " ".join([*words, "[options]"])


def _flag_form(declared: Field[Any]) -> dict[str, Any]:
    """Return argparse's keywords for how a flag takes its values."""
    if type_of(declared) is bool:
        is_switch = declared.default is False
        return {"action": "store_true" if is_switch else argparse.BooleanOptionalAction}
    form: dict[str, Any] = {"metavar": _metavar(declared), "required": declared.default is REQUIRED}
    if _several(declared) == "words":
        form |= {"nargs": "+", "action": "extend"}
    elif _several(declared) == "repeats":
        form |= {"action": "append"}
    elif about(declared).bare is not None:
        form |= {"nargs": "?", "const": str(about(declared).bare)}
    return form


def _several(declared: Field[Any]) -> str:
    is_tuple = get_origin(type_of(declared)) is tuple
    return about(declared).several or ("words" if is_tuple else "")


def _spelling(declared: Field[Any]) -> str:
    if about(declared).is_argument:
        return _metavar(declared)
    return about(declared).flag or flag(declared.name)


def _metavar(declared: Field[Any]) -> str:
    kind = type_of(declared)
    if about(declared).metavar:
        return about(declared).metavar
    if get_origin(kind) is Literal:
        return "|".join(get_args(kind))
    return {int: "N", float: "X"}.get(kind, declared.name.upper())


def _help(declared: Field[Any]) -> str:
    text, default = about(declared).help, declared.default
    if isinstance(default, bool):
        text += " (default: on)" if default else ""
    elif isinstance(default, int | float | str) and default != "" and "(default" not in text:
        text += f" (default: {default})"
    return text.replace("%", "%%")


def _join_negative_values(words: Sequence[str], declared: dict[str, Field[Any]]) -> list[str]:
    """Write `--doc -3:` as `--doc=-3:`, since argparse would take `-3:` for a flag."""
    takes_one = {
        _spelling(each)
        for each in declared.values()
        if not about(each).is_argument and type_of(each) is not bool and _several(each) != "words"
    }
    joined: list[str] = []
    for word in words:
        if joined and joined[-1] in takes_one and re.match(r"-\d", word):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined
