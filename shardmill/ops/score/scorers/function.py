"""A user's Python function of a list of texts, as a scorer."""

from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any

import pyarrow as pa

from shardmill.console import plural
from shardmill.ops.curate.workspace import Texts
from shardmill.ops.filter_function import PortableFunction, what_was_raised
from shardmill.ops.score.scorers.base import BatchFailed, Scorer


class FunctionScorer(Scorer):
    task_tokens = 1 << 18  # it may run a slow model

    def __init__(self, column: str, function: Callable[[list[str]], Any]) -> None:
        self._function = PortableFunction(function, f"the function for {column}", "scorers")
        self.name, self.digest = self._function.setting["name"], self._function.setting["digest"]

    def score(self, texts: Texts) -> pa.Array:
        function, strings = self._function.call, texts.strings()
        try:
            answer = _plain(function(strings))
            if isinstance(answer, Iterable) and not isinstance(answer, str | bytes | Mapping | Set):
                answer = list(map(_one_value, answer))  # a generator does its work only now
        except Exception as error:
            raise BatchFailed(f"its function {what_was_raised(error)}") from None
        if not isinstance(answer, list) or len(answer) != len(texts.starts):
            found = plural(len(answer), "value") if isinstance(answer, list) else f"{answer!r:.60}"
            raise BatchFailed(
                f"its function returned {found} for a list of {len(texts.starts):,} texts. It must "
                "return a list with one value for each"
            )
        return _as_array(answer)


def _plain(value: Any) -> Any:
    """Turn what NumPy, torch, pandas or Arrow returns into Python's own lists and values."""
    if isinstance(value, pa.Array | pa.ChunkedArray):
        return value.to_pylist()
    return value.tolist() if hasattr(value, "tolist") else value


def _one_value(value: Any) -> Any:
    """Return a text's value. A model with one output gives it as a row of one."""
    value = _plain(value)
    is_row = isinstance(value, list) and len(value) == 1 and isinstance(value[0], float)
    return value[0] if is_row else value


def _as_array(values: list[Any]) -> pa.Array:
    """Return values of one kind as an array, in which NaN is null."""
    examples = {}  # one of each kind
    for value in values:
        if not isinstance(value, int | float | str | None):
            raise BatchFailed(
                f"its function returned {value!r:.60} for a text. It must return a number, a "
                "string, True, False or None for each"
            )
        if value is not None and value == value:
            examples[isinstance(value, str), isinstance(value, bool)] = value
    if len(examples) > 1:
        both = " and ".join(f"{value!r:.40}" for value in examples.values())
        raise BatchFailed(f"its function returned {both}. A column holds one kind of value")
    try:
        return pa.array(values, from_pandas=True)
    except (OverflowError, ValueError) as error:
        raise BatchFailed(f"its function returned what a column cannot hold: {error}") from None
