"""`--where`: a condition on a row's fields in prep, and on a document's columns in curate.

Python's parser reads the condition, and each node of its tree becomes one of the few tests here.
Nothing is run as code. As in SQL, a test of a field that has no value is *unknown*, which is None
here. A row is kept only if its whole condition is true.
"""

import ast
import contextlib
import datetime
import decimal
import functools
import operator
import re
import struct
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

from shardmill.console import say_once
from shardmill.errors import SettingError, SettingName, StoredMessage, named
from shardmill.jobs.job import NoDataset, Totals
from shardmill.readers.fields.conversations import is_null, parsed_cell
from shardmill.readers.fields.kept import NO_VALUE, SPELLED
from shardmill.readers.fields.sample import FieldPath, SampledFields
from shardmill.readers.values import Skip

_FALSE, UNKNOWN = Skip("filtered"), Skip("with no value to filter by")
_HAS = "rows with "  # followed by a field's name, this key counts the rows that have the field
_ROWS_BEFORE_WARNING = 100_000
_MOST_CHARACTERS = 100_000

_NAME = r"(?:`[^`]+`|[^\W\d]\w*)"
_FIELD = rf"{_NAME}(?:\.(?:{_NAME}|\d+)|\[-?\d+\]|\[(?:\"[^\"]*\"|'[^']*')\])*"
# Matches a string, a number, or a field such as meta.tags[0]. Only fields are then replaced.
_TOKEN = re.compile(rf"""(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\d[\w.]*)|(?P<field>{_FIELD})""")
# The words that are not fields, in any case, and how Python spells them.
_WORDS = {word: word for word in ("and", "or", "not", "in", "is")}
_WORDS |= {"true": "True", "false": "False", "null": "None", "none": "None"}
_ORDERS = {ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge}
_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?\s*", re.I)
_KINDS: dict[Any, str] = {int | float: "a number", str: "text", datetime.date: "a date"}
ABSENT = object()  # what `look_up` gives for a field that a row lacks
_HELP = """Write comparisons, in, and, or and not, as in score >= 0.8 and lang in ["en", "de"]"""

# A compiled node. It gets one row's value for each field, and returns a value or a truth value.
Test = Callable[[list[Any]], Any]


class _Mismatch(Exception):
    """Two values cannot be compared."""


class Where:
    """A parsed condition. `paths` lists the fields that it uses."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.paths: list[FieldPath] = []
        self.names: list[str] = []  # the same fields, as messages show them
        if len(text) > _MOST_CHARACTERS:
            raise SettingError(
                f"{named('where')} may have {_MOST_CHARACTERS:,} characters: use Python's filter=",
                "where",
            )
        try:
            source = _TOKEN.sub(self._placeholder, " ".join(text.splitlines())).strip()
            with warnings.catch_warnings(action="ignore"):  # about a backslash that escapes nothing
                self._test = self._condition(ast.parse(source, mode="eval").body)
        except SettingError:
            raise
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            is_assignment = re.search(r"[^=!<>]=[^=]", _TOKEN.sub("x", text))
            raise self._error("has = for ==" if is_assignment else "is no condition") from None
        if not self.names:
            raise self._error("names no field")

    def __reduce__(self) -> tuple:
        return Where, (self.text,)  # the tests are lambdas, so a worker parses the text again

    def rejection(self, row: Any, tally: Counter[str]) -> Skip | None:
        """Return why a row is left out, or None to keep it. Count in `tally` the fields it has."""
        values = [look_up(row, path) for path in self.paths]
        for number, value in enumerate(values):
            if value is not ABSENT:
                tally[_HAS + self.names[number]] += 1
            if value is ABSENT or is_null(value):
                values[number] = None
        try:
            result = self._test(values)
        except _Mismatch as mismatch:
            problem = StoredMessage(SettingName("where"), f" {self.text!r:.100} {mismatch}")
            return Skip("filter error", problem)
        if result is None:
            return UNKNOWN
        return None if result else _FALSE

    def unseen_fields(self, tally: Counter[str]) -> list[str]:
        """Return the names of the fields that no row had, given the tally of `rejection`."""
        return [name for name in self.names if not tally[_HAS + name]]

    def check_fields_exist(self, totals: Totals, first_records: Callable[[], list[Any]]) -> None:
        for name in self.unseen_fields(totals.tally):
            refuse_unseen_field(name, "where", totals, first_records)

    def _placeholder(self, match: re.Match[str]) -> str:
        """Replace a field by f0, f1 and so on, since it may have any name, even `class`."""
        name = match["field"]
        if name is None or name.lower() in _WORDS:
            return _WORDS.get(match[0].lower(), match[0])
        path = field_path(name)
        if path not in self.paths:
            self.paths.append(path)
            self.names.append(".".join(path))
        return f" f{self.paths.index(path)} "

    def _condition(self, node: ast.expr) -> Test:
        match node:
            case ast.BoolOp(op, operands):
                tests = [self._condition(operand) for operand in operands]
                return functools.partial(_any_or_all, tests, isinstance(op, ast.Or))
            case ast.UnaryOp(ast.Not(), operand):
                test = self._condition(operand)
                return lambda values: None if (result := test(values)) is None else not result
            case ast.Compare(left, operators, others):  # it may be a chain, as in 0 < x < 1
                tests = list(map(self._comparison, [left, *others], operators, others))
                return tests[0] if len(tests) == 1 else functools.partial(_any_or_all, tests, False)
            case ast.Name():
                field = self._value(node)
                return lambda values: _truth(field(values))
        raise self._error("has something other than a condition")

    def _comparison(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> Test:
        is_in = isinstance(op, ast.In | ast.NotIn)
        if is_in and isinstance(right, ast.Constant | ast.UnaryOp):
            right = ast.List([right])  # SQL writes a list of one as ("en")
        first, second = self._value(left), self._value(right, as_set=is_in)
        if isinstance(left, ast.Name) and isinstance(right, ast.Name) and not is_in:
            first, second = _with_numbers_parsed(first), _with_numbers_parsed(second)
        is_negated = isinstance(op, ast.NotEq | ast.NotIn | ast.IsNot)
        compare: Callable[[Any, Any], bool | None] = functools.partial(_compare, operator.eq)
        if is_in:
            compare = _contained
        elif order := _ORDERS.get(type(op)):
            compare = functools.partial(_compare, order)
        elif any(isinstance(side, ast.Constant) and side.value is None for side in (left, right)):
            # A comparison with null is never unknown, and an empty cell counts as null.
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
            are_strings = set(map(type, items)) == {str}
            listed = frozenset(items) if as_set and are_strings else items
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


def field_path(name: str) -> FieldPath:
    """Split a field such as meta.tags[0] into its keys. Alone, an odd name needs no backticks."""
    if not re.fullmatch(_FIELD, name):
        return tuple(name.split("."))
    keys = re.findall(r"""`([^`]+)`|"([^"]*)"|'([^']*)'|(-?\w+)""", name)
    return tuple(map("".join, keys))  # in each match, only one of the four groups has text


def refuse_unseen_field(
    name: str, setting: str, totals: Totals, first_records: Callable[[], list[Any]]
) -> None:
    """Refuse a field that no row has had. Until the last row has been read, only warn of it."""
    rows = totals.tally["rows"]
    if totals.is_complete and rows:
        raise no_field_error(name, setting, first_records())
    if rows >= _ROWS_BEFORE_WARNING:
        say_once(f"warning: no row so far has the field {name!r}, which {named(setting)} names")


def no_field_error(name: str, setting: str, rows: list[Any]) -> NoDataset:
    records = [row if isinstance(row, dict) else {"text": row} for row in rows]
    advice = {"where": " Text goes in quotes.", "split_by": " An empty value does not count."}
    if "," in name:
        advice["columns"] = " Give each field by itself, with no comma."
    return NoDataset(
        f"no row has the field {name!r}, which {named(setting)} names.{advice.get(setting, '')} "
        f"The first rows have: {SampledFields(records, '').listing()}"
    )


def look_up(row: Any, path: FieldPath) -> Any:
    """Return a field's value. Its name may be in another case, or be one column such as a.b."""
    value = row
    for key in path:
        value = _item(value, key)
    return _item(row, ".".join(path)) if value is ABSENT and len(path) > 1 else value


def _item(value: Any, key: str) -> Any:
    value = parsed_cell(value)
    if isinstance(value, dict):
        if key in value:
            return value[key]
        return next((value[k] for k in value if str(k).strip().lower() == key.lower()), ABSENT)
    with contextlib.suppress(IndexError, ValueError):
        return value[int(key)] if isinstance(value, list) else ABSENT
    return ABSENT


def _any_or_all(tests: list[Test], is_or: bool, values: list[Any]) -> bool | None:
    """Return SQL's `or`, or else its `and`. One true test decides `or`, and one false `and`."""
    result: bool | None = not is_or
    for test in tests:
        found = test(values)
        if found is is_or:
            return found
        if found is None:
            result = None
    return result


def _with_numbers_parsed(field: Test) -> Test:
    """Read a cell as a number if it looks like one. This is for comparing two fields of a table."""

    def value(values: list[Any]) -> Any:
        cell = field(values)
        is_number = isinstance(cell, str) and (not cell or _NUMBER.fullmatch(cell))
        return _parse_cell(cell, 0) if is_number else cell

    return value


def _truth(value: Any) -> bool | None:
    value = _converted(value, True)
    if value is None or isinstance(value, int | float):
        return None if value is None else bool(value)
    raise _Mismatch(f"needs true or false, and finds {value!r:.60}")


def _compare(holds: Callable[[Any, Any], bool], first: Any, second: Any) -> bool | None:
    """Apply == or one of the `_ORDERS`, or return None if a value is missing."""
    first, second = _converted(first, second), _converted(second, first)
    if first is None or second is None:
        return None
    if holds is operator.eq and _kind(first) != _kind(second):  # Python would just say False
        raise _mismatch(first, second)
    try:
        return bool(holds(first, second))
    except TypeError:
        raise _mismatch(first, second) from None


def _contained(item: Any, whole: Any) -> bool | None:
    """Return `item in whole`, for a list, a text or a dict's keys."""
    if whole is None or item is None:
        return True if isinstance(whole, list) and None in whole else None
    if isinstance(item, str) and isinstance(whole, str | frozenset | dict):
        return item in whole
    if not isinstance(whole, list | frozenset):
        raise _mismatch(item, whole)
    results, mismatches = [], []
    for other in whole:
        try:
            if other is not None:
                results.append(_compare(operator.eq, item, other))
        except _Mismatch as mismatch:
            mismatches.append(mismatch)
    if mismatches and not results:  # a list may mix kinds, so one comparable item is enough
        raise min(mismatches, key=str)
    if any(results):
        return True
    return None if None in results else False


def _kind(value: Any) -> str:
    if isinstance(value, datetime.datetime):
        return "a time with a zone" if value.tzinfo else "a time with no zone"
    kinds = (name for kind, name in _KINDS.items() if isinstance(value, kind))
    return next(kinds, type(value).__name__)


def _mismatch(first: Any, second: Any) -> _Mismatch:
    def described(value: Any) -> str:
        text = repr(value) if isinstance(value, str) else str(value)
        return f"{text:.60} ({_kind(value)})"

    message = f"cannot compare {described(first)} with {described(second)}"
    if isinstance(first, list) or isinstance(second, list):
        message += '. To look in a list, write "a" in tags'
    return _Mismatch(message)


def _converted(value: Any, other: Any) -> Any:
    """Convert `value` to the kind of `other`, since formats store one value in different ways."""
    if isinstance(value, decimal.Decimal):
        return float(value)
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, str):
        return value if isinstance(other, str | bytes) else _parse_cell(value, other)
    if type(value) is float and type(other) is float and not other.is_integer():
        with contextlib.suppress(OverflowError):
            # A float32 column holds 0.9 as 0.89999998.
            return other if value == struct.unpack("f", struct.pack("f", other))[0] else value
    return value


def _parse_cell(cell: str, other: Any) -> Any:
    """Read text as a number or a date if `other` is one. Return it as it is if that fails."""
    if isinstance(other, int | float | decimal.Decimal):
        if _NUMBER.fullmatch(cell):
            with contextlib.suppress(ValueError):
                return int(cell)
            return float(cell)
        word = cell.strip().lower()
        return None if word in NO_VALUE else SPELLED.get(word, cell)
    if isinstance(other, datetime.date):
        with contextlib.suppress(ValueError):
            time = datetime.datetime.fromisoformat(cell)
            if not isinstance(other, datetime.datetime):
                return time.date()
            return time if time.tzinfo else time.replace(tzinfo=other.tzinfo)
    return cell
