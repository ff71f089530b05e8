"""prep's `--where`: a condition on a row's fields.

Python's parser reads it, and each node becomes one of the few tests here. Nothing is run as code.
As in SQL, a test of a field that has no value is neither true nor false, and its row is left out.
"""

import ast
import contextlib
import datetime
import decimal
import functools
import math
import operator
import re
import struct
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

from shardmill.console import say_once
from shardmill.errors import SettingError, named
from shardmill.jobs.job import NoDataset
from shardmill.readers.fields.conversations import is_null, parsed_cell
from shardmill.readers.fields.sample import FieldPath
from shardmill.readers.values import Skip

_FALSE, _UNKNOWN = Skip("filtered"), Skip("with no value to filter by")
_HAS = "rows with "  # in a tally, this and a field's name
_ROWS_BEFORE_WARNING = 100_000
_LONGEST = 100_000

_NAME = r"(?:`[^`]+`|[^\W\d]\w*)"
_TOKEN = re.compile(
    r"""(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\d[\w.]*)"""
    rf"|(?P<field>{_NAME}(?:\.(?:{_NAME}|\d+)|\[-?\d+\]|\[(?:\"[^\"]*\"|'[^']*')\])*)"
)
_WORDS = {word: word for word in ("and", "or", "not", "in", "is")}
_WORDS |= {"true": "True", "false": "False", "null": "None", "none": "None"}
_ORDERS = {ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge}
_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?\s*", re.I)
_NO_VALUE = ("", "nan", "na", "n/a", "null", "none")  # what tables have in place of a number
_SPELLED = {"true": True, "false": False, "inf": math.inf, "-inf": -math.inf}
_KINDS: dict[Any, str] = {int | float: "a number", str: "text", datetime.date: "a date"}
_ABSENT = object()
_HELP = """Write comparisons, in, and, or and not, as in score >= 0.8 and lang in ["en", "de"]"""

Test = Callable[[list[Any]], Any]  # of the values of the fields. A condition gives None if unknown


class _Mismatch(Exception):
    """Two values cannot be compared."""


class Where:
    def __init__(self, text: str) -> None:
        self.text, self.names, self.paths = text, list[str](), list[FieldPath]()
        try:
            if len(text) > _LONGEST:
                raise SettingError(
                    f"{named('where')} may have {_LONGEST:,} characters: use Python's filter=",
                    "where",
                )
            source = _TOKEN.sub(self._placeholder, " ".join(text.splitlines())).strip()
            with warnings.catch_warnings(action="ignore"):  # of a backslash that escapes nothing
                self._test = self._condition(ast.parse(source, mode="eval").body)
        except SettingError:
            raise
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            is_assignment = re.search(r"[^=!<>]=[^=]", _TOKEN.sub("x", text))
            raise self._error("has = for ==" if is_assignment else "is no condition") from None
        if not self.names:
            raise self._error("names no field")

    def __reduce__(self) -> tuple:
        return Where, (self.text,)

    def rejection(self, row: Any, tally: Counter[str]) -> Skip | None:
        """Why a row gives no document, or None. Counts the fields that it has in `tally`."""
        values = [_look_up(row, path) for path in self.paths]
        for number, value in enumerate(values):
            if value is not _ABSENT:
                tally[_HAS + self.names[number]] += 1
            if value is _ABSENT or is_null(value):
                values[number] = None
        try:
            result = self._test(values)
        except _Mismatch as mismatch:
            return Skip("filter error", f"{named('where')} {self.text!r:.100} {mismatch}")
        return None if result else _UNKNOWN if result is None else _FALSE

    def check(self, fields: Callable[[], str], tally: Counter[str], is_complete: bool) -> None:
        """Only the last row settles that none has a field. `fields` lists those of the first."""
        for name in (name for name in self.names if not tally[_HAS + name]):
            if is_complete and tally["rows"]:
                raise NoDataset(
                    f"no row has the field {name!r}, which {named('where')} names. Text goes in "
                    f"quotes. The first rows have: {fields()}"
                )
            if tally["rows"] >= _ROWS_BEFORE_WARNING:
                say_once(
                    f"warning: no row so far has the field {name!r}, which {named('where')} names"
                )

    def _placeholder(self, match: re.Match[str]) -> str:
        """A field may have any name, even `class`, so Python sees only its number."""
        if (name := match["field"]) is None or name.lower() in _WORDS:
            return _WORDS.get(match[0].lower(), match[0])
        keys = re.findall(r"""`([^`]+)`|"([^"]*)"|'([^']*)'|(-?\w+)""", name)
        if (path := tuple(map("".join, keys))) not in self.paths:
            self.paths.append(path)
            self.names.append(".".join(path))
        return f" f{self.paths.index(path)} "

    def _condition(self, node: ast.expr) -> Test:
        match node:
            case ast.BoolOp(op, operands):
                tests, decisive = list(map(self._condition, operands)), isinstance(op, ast.Or)
                return lambda values: _joined(tests, decisive, values)
            case ast.UnaryOp(ast.Not(), operand):
                test = self._condition(operand)
                return lambda values: None if (result := test(values)) is None else not result
            case ast.Compare(left, operators, others):
                tests = list(map(self._comparison, [left, *others], operators, others))
                return tests[0] if len(tests) == 1 else lambda v: _joined(tests, False, v)
            case ast.Name():
                field = self._value(node)
                return lambda values: _truth(field(values))
        raise self._error("has something other than a condition")

    def _comparison(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> Test:
        is_search = isinstance(op, ast.In | ast.NotIn)
        if is_search and isinstance(right, ast.Constant | ast.UnaryOp):
            right = ast.List([right])  # SQL's ("en"), which to Python is no tuple
        first, second = self._value(left), self._value(right, is_search)
        if isinstance(left, ast.Name) and isinstance(right, ast.Name) and not is_search:
            first, second = _as_cell(first), _as_cell(second)
        is_negated = isinstance(op, ast.NotEq | ast.NotIn | ast.IsNot)
        compare: Callable[[Any, Any], bool | None] = _equal
        if is_search:
            compare = _contained
        elif order := _ORDERS.get(type(op)):
            compare = functools.partial(_ordered, order)
        elif any(isinstance(side, ast.Constant) and side.value is None for side in (left, right)):
            return lambda v: (first(v) in (None, "") and second(v) in (None, "")) != is_negated

        def test(values: list[Any]) -> bool | None:
            result = compare(first(values), second(values))
            return None if result is None else result != is_negated

        return test

    def _value(self, node: ast.expr, as_set: bool = False) -> Test:
        if isinstance(node, ast.Name):
            return operator.itemgetter(int(node.id.removeprefix("f")))
        if isinstance(node, ast.List | ast.Tuple | ast.Set):
            items = list(map(self._literal, node.elts))
            listed = frozenset(items) if as_set and {*map(type, items)} == {str} else items
            return lambda values: listed
        literal = self._literal(node)
        return lambda values: literal

    def _literal(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(str() | int() | float() | None as value):
                return value
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
                return -number
            case ast.Name(name):
                field = self.names[int(name.removeprefix("f"))]
                raise self._error(f"has {field} in a list, where text needs quotes")
        raise self._error("has something other than a field, a number, text in quotes or a list")

    def _error(self, fault: str) -> SettingError:
        return SettingError(f"{named('where')} {self.text!r:.200} {fault}. {_HELP}", "where")


def _look_up(row: Any, path: FieldPath) -> Any:
    """As for the text's field, a name may be in another case, or flattened as in a table."""
    value = row
    for key in path:
        value = _item(value, key)
    return _item(row, ".".join(path)) if value is _ABSENT and len(path) > 1 else value


def _item(value: Any, key: str) -> Any:
    value = parsed_cell(value)
    if isinstance(value, dict):
        if key in value:
            return value[key]
        return next((value[k] for k in value if str(k).strip().lower() == key.lower()), _ABSENT)
    with contextlib.suppress(IndexError, ValueError):
        return value[int(key)] if isinstance(value, list) else _ABSENT
    return _ABSENT


def _joined(tests: list[Test], decisive: bool, values: list[Any]) -> bool | None:
    """`or` if True is decisive, and else `and`."""
    result: bool | None = not decisive
    for test in tests:
        if (found := test(values)) is decisive:
            return decisive
        result = None if found is None else result
    return result


def _as_cell(field: Test) -> Test:
    """In a table, two fields are both text, and neither shows that the other is a number."""

    def value(values: list[Any]) -> Any:
        cell = field(values)
        is_number = isinstance(cell, str) and (not cell or _NUMBER.fullmatch(cell))
        return _parsed(cell, 0) if is_number else cell

    return value


def _truth(value: Any) -> bool | None:
    value = _like(value, True)
    if value is None or isinstance(value, int | float):
        return None if value is None else bool(value)
    raise _Mismatch(f"needs true or false, and finds {value!r:.60}")


def _equal(first: Any, second: Any) -> bool | None:
    first, second = _like(first, second), _like(second, first)
    if first is None or second is None:
        return None
    if _kind(first) != _kind(second):
        raise _mismatch(first, second)
    return bool(first == second)


def _ordered(order: Callable[[Any, Any], bool], first: Any, second: Any) -> bool | None:
    first, second = _like(first, second), _like(second, first)
    if first is None or second is None:
        return None
    try:
        return bool(order(first, second))
    except TypeError:
        raise _mismatch(first, second) from None


def _contained(item: Any, whole: Any) -> bool | None:
    if whole is None or item is None:
        return True if isinstance(whole, list) and None in whole else None
    if isinstance(item, str) and isinstance(whole, str | frozenset | dict):
        return item in whole
    if not isinstance(whole, list | frozenset):
        raise _mismatch(item, whole)
    results, mismatches = [], []
    for other in (other for other in whole if other is not None):
        try:
            results.append(_equal(item, other))
        except _Mismatch as mismatch:
            mismatches.append(mismatch)
    if mismatches and not results:  # a list may hold several kinds
        raise min(mismatches, key=str)
    return any(results) if any(results) or None not in results else None


def _kind(value: Any) -> str:
    if isinstance(value, datetime.datetime):
        return "a time with a zone" if value.tzinfo else "a time with no zone"
    kinds = (name for kind, name in _KINDS.items() if isinstance(value, kind))
    return next(kinds, type(value).__name__)


def _mismatch(*values: Any) -> _Mismatch:
    shown = [repr(value) if isinstance(value, str) else str(value) for value in values]
    first, second = (f"{text:.60} ({_kind(v)})" for text, v in zip(shown, values, strict=True))
    advice = '. To look in a list, write "a" in tags' * any(isinstance(v, list) for v in values)
    return _Mismatch(f"cannot compare {first} with {second}{advice}")


def _like(value: Any, other: Any) -> Any:
    """`value` as the kind of thing that `other` is, where files differ in how they store that."""
    if isinstance(value, decimal.Decimal):
        return float(value)
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, str):
        return value if isinstance(other, str | bytes) else _parsed(value, other)
    if type(value) is float and type(other) is float and not other.is_integer():
        with contextlib.suppress(OverflowError):
            # A float32 column holds 0.9 as 0.89999998.
            return other if value == struct.unpack("f", struct.pack("f", other))[0] else value
    return value


def _parsed(cell: str, other: Any) -> Any:
    if isinstance(other, int | float | decimal.Decimal):
        if _NUMBER.fullmatch(cell):
            with contextlib.suppress(ValueError):
                return int(cell)
            return float(cell)
        word = cell.strip().lower()
        return None if word in _NO_VALUE else _SPELLED.get(word, cell)
    if isinstance(other, datetime.date):
        with contextlib.suppress(ValueError):
            time = datetime.datetime.fromisoformat(cell)
            if not isinstance(other, datetime.datetime):
                return time.date()
            return time if time.tzinfo else time.replace(tzinfo=other.tzinfo)
    return cell
