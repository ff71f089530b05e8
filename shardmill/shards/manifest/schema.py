"""Checks the shape of stored JSON, with errors that name the key at fault.

A *check* is a function that takes a value, and raises `BadKey` if it does not fit. The functions
here build checks out of other checks. A schema library would not replace them: it would slow the
start of every command that opens shards, and its errors would still need rewording and escaping.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

Check = Callable[[Any], None]

_MOST_DIGITS = 1000


class BadKey(ValueError):
    """What is wrong with a value, and the keys that lead to it."""

    def __init__(self, problem: str, *keys: str | int) -> None:
        super().__init__(problem)
        self.problem, self.keys = problem, keys

    def __str__(self) -> str:
        path = "".join(
            f".{key}" if isinstance(key, str) and _is_word(key) else f"[{_quoted(key)}]"
            for key in self.keys
        )
        return f"{path.removeprefix('.') or 'it'} {self.problem}"


def parse_json(data: bytes) -> Any:
    """Parse JSON. Unlike `json.loads`, refuse a repeated key, and fail only with `BadKey`."""
    try:
        return json.loads(data, object_pairs_hook=_without_repeats, parse_int=_whole_number)
    except json.JSONDecodeError as error:
        raise BadKey(f"is not JSON, from line {error.lineno:,}") from None
    except UnicodeDecodeError as error:
        raise BadKey(f"is not UTF-8, at byte {error.start:,}") from None
    except RecursionError:
        raise BadKey("is nested too deeply") from None


def value(what: str, fits: Callable[[Any], Any]) -> Check:
    """Return a check that `fits` is true of a value. `what` names what is expected: "a count"."""

    def check(found: Any) -> None:
        if not fits(found):
            raise BadKey(f"is {_quoted(found)}, which is not {what}")

    return check


def text(what: str, pattern: str) -> Check:
    """Return a check for a string that matches a regex."""
    matches = re.compile(pattern, re.DOTALL).fullmatch
    return value(what, lambda found: isinstance(found, str) and matches(found))


def whole(least: int, most: int = 2**63 - 1) -> Check:
    """Return a check for a whole number in a range."""
    what = f"a whole number from {least} to {most:,}"
    return value(what, lambda found: type(found) is int and least <= found <= most)


def one_of(*choices: str) -> Check:
    return value(" or ".join(choices), lambda found: found in choices)


def or_null(check: Check) -> Check:
    return lambda found: None if found is None else check(found)


def list_of(item: Check, may_be_empty: bool = True) -> Check:
    def check(found: Any) -> None:
        _LIST(found)
        if not found and not may_be_empty:
            raise BadKey("is empty")
        for number, each in enumerate(found):
            _check_at(number, item, each)

    return check


def record(
    required: Mapping[str, Check],
    optional: Mapping[str, Check] = {},
    others: Check | None = None,
    keys: Check | None = None,
) -> Check:
    """Return a check for an object, from a check for each `required` and `optional` key.

    `others` checks the value of any other key. Without it, other keys are refused. `keys` checks
    the keys' names.
    """
    known = {**required, **optional}

    def check(found: Any) -> None:
        _OBJECT(found)
        require(found, required)
        for key, each in found.items():
            if (own := known.get(key, others)) is None:
                raise BadKey("is an unknown key", key)
            if keys:
                _check_at(key, keys, key)
            _check_at(key, own, each)

    return check


def require(found: Mapping[str, Any], keys: Iterable[str], *place: str) -> None:
    """Raise `BadKey` if an object lacks one of `keys`. `place` is the path to the object."""
    for key in keys:
        if key not in found:
            raise BadKey("is missing", *place, key)


_LIST = value("a list", lambda found: isinstance(found, list))
_OBJECT = value("an object", lambda found: isinstance(found, dict))


def _check_at(key: str | int, check: Check, found: Any) -> None:
    try:
        check(found)
    except BadKey as error:
        error.keys = (key, *error.keys)
        raise


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise BadKey("is there twice", Counter(key for key, _ in pairs).most_common(1)[0][0])
    return found


def _whole_number(digits: str) -> float:
    """Parse an integer. One too long for `int` becomes infinity, so a check names its key."""
    return int(digits) if len(digits) <= _MOST_DIGITS else math.inf


def _is_word(key: str) -> bool:
    return bool(re.fullmatch(r"\w{1,40}", key, re.ASCII))


def _quoted(found: Any) -> str:
    """Spell a value briefly and in ASCII, so that it cannot act on a terminal."""
    if isinstance(found, list | dict):
        return "a list" if isinstance(found, list) else "an object"
    spelled = json.dumps(found)
    return spelled if len(spelled) <= 60 else f"{spelled[:60]}..."
