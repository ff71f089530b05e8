"""The `filter=` function of prepare and curate: how it is called, and sent to the workers.

filter_digest.py hashes it, so that a job refuses to resume with another function. A function that
is given to `score` is sent and hashed in the same way.
"""

import importlib
import io
import pickle
import re
import traceback
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

from shardmill.console import printable
from shardmill.errors import SettingError, ShardmillError
from shardmill.ops.filter_digest import CodeDigest, is_library
from shardmill.readers.values import Skip

Predicate = Callable[[Any], Any]

# This many kept rows of each batch are judged twice, to catch a filter with state or randomness.
ASKED_TWICE = 4

_FILTERED = Skip("filtered")
_LONGEST_REASON = 80


def rejection(keep: Predicate, row: Any) -> Skip | None:
    """Return why the filter drops a row, or None if it keeps the row."""
    try:
        answer = keep(row)
    except Exception as error:
        return Skip("filter error", f"the filter {what_was_raised(error)}")
    match answer:
        case tuple((verdict, str(reason))) if reason:  # as datatrove's filters answer
            return None if _as_bool(verdict) else Skip(printable(reason[:_LONGEST_REASON]))
        case tuple((verdict, None | "")):
            answer = verdict
    return None if _as_bool(answer) else _FILTERED


def what_was_raised(error: Exception) -> str:
    """Describe an exception from a user's function, with the last line of theirs that it passed."""
    frames = traceback.extract_tb(error.__traceback__)[1:]
    users = [frame for frame in frames if not is_library(frame.filename)]
    line = f" in {users[-1].name}, line {users[-1].lineno}" if users else ""
    return f"raised {error!r:.300}{line}"


def _as_bool(answer: Any) -> bool:
    """Accept what a condition gives. Refuse a text or a score, which is nearly always true."""
    if getattr(answer, "shape", None) in ((), (1,)):  # from NumPy or torch
        answer = answer.item()
    if isinstance(answer, re.Match):
        return True
    if answer is None or (isinstance(answer, int | float | str) and answer in (0, 1, "")):
        return bool(answer)
    raise ShardmillError(
        f'filter returned {answer!r:.60}. It must return True, False or (False, "reason")'
    )


class PortableFunction:
    """A user's function that runs in the workers. Each worker gets a copy of its own.

    `called` is what messages call it, and `keyword` is the setting that it was given to.
    """

    def __init__(
        self, function: Callable[..., Any], called: str = "filter", keyword: str = "filter"
    ) -> None:
        self._called = called
        try:
            self._pickled = _pickle_by_value(function)
        except Exception as error:
            raise SettingError(
                f"{called} cannot be sent to the workers ({error}). Open or load that inside it",
                keyword,
            ) from None
        name = getattr(function, "__name__", type(function).__name__)
        digest = CodeDigest()
        self.setting = {"name": name, "digest": digest.of(function).hex()}  # for the manifest
        # A worker imports the user's modules afresh, so it may see other values than the caller.
        self._imported = {place: _digest_of_import(*place) for place in digest.imported}

    @cached_property
    def call(self) -> Callable[..., Any]:
        """Load the function in a worker, and check that it imports what the caller had."""
        try:
            function = pickle.loads(self._pickled)
            changed = [
                place
                for place, digest in self._imported.items()
                if _digest_of_import(*place) != digest
            ]
        except Exception as error:
            raise ShardmillError(
                f"a worker cannot load {self._called} ({error!r}). Install what it imports on "
                "every node"
            ) from None
        if changed:
            raise ShardmillError(
                f"{self._called} uses {'.'.join(min(changed))}, which is not what a worker gets "
                "by importing it. Reload that module, and pass what varies as an argument"
            )
        return function


def _digest_of_import(module: str, name: str) -> bytes:
    return CodeDigest().of(getattr(importlib.import_module(module), name, None))


def _pickle_by_value(function: Callable[..., Any]) -> bytes:
    """Pickle a function with the code that the user's script defines. Workers never import that."""
    import cloudpickle  # type: ignore[import-untyped]

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            # cloudpickle would send only the name of a cached function, such as a model's loader.
            if isinstance(value, type(lru_cache(len))) and value.__module__ == "__main__":
                return _cached, (value.__wrapped__, value.cache_parameters())
            return super().reducer_override(value)

    file = io.BytesIO()
    Pickler(file).dump(function)
    return file.getvalue()


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Callable[..., Any]:
    return lru_cache(**parameters)(function)
