"""`prepare`'s `filter=`: how it judges a row, reaches the workers, and is known on a resume."""

import copyreg
import dis
import io
import os
import pickle
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, lru_cache
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import xxhash

from shardmill.errors import SettingError, ShardmillError
from shardmill.readers import DocumentBatch, FileRange, InputFile, ReadOptions, bad_row_error
from shardmill.readers.fields import Selector, choose_selector
from shardmill.readers.reading import read_rows
from shardmill.readers.rows import RowBatch, Skip, Unsanitized, repair, to_documents

Predicate = Callable[[Any], Any]

SAMPLE_ROWS, SAMPLE_BYTES = 1000, 1 << 18  # by which the text field is chosen
_FILTERED = Skip("filtered")
_ROWS_ASKED_TWICE = 4  # of each batch


def rejection(keep: Predicate, row: Any) -> Skip | None:
    """Why the filter gives no document for a row, or None if it keeps it."""
    try:
        return None if keep(row) else _FILTERED
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)[1:]
        own = [frame for frame in frames if not _is_library(frame.filename)]
        line = f" in {own[-1].name}, line {own[-1].lineno}" if own else ""
        return Skip("filter error", f"the filter raised {error!r:.300}{line}")


class FileFilter:
    """A filter over the rows of files. It runs in the workers, each with a copy of its own."""

    def __init__(self, keep: Predicate) -> None:
        try:
            self._pickled = _pickle_by_value(keep)
        except Exception as error:
            raise SettingError(
                f"--filter cannot be sent to the workers ({error}). Open or load that inside it"
            ) from None
        name = getattr(keep, "__name__", type(keep).__name__)
        self.setting = {"name": name, "digest": _digest(keep, {}).hex()}

    def read(self, part: FileRange, options: ReadOptions) -> Iterator[RowBatch]:
        """Whole rows, apart from `apply` so that the filter never runs in a download's thread."""
        return read_rows(part, options, all_fields=True)

    def apply(
        self, batches: Iterator[RowBatch], part: FileRange, options: ReadOptions
    ) -> Iterator[DocumentBatch]:
        select = _selector_of(part.file, options) if part.format == "jsonl" else None
        end = position = 0
        for rows in batches:
            if select is None and not all(isinstance(row, Skip) for row in rows.values):
                select = choose_selector(rows.values[:SAMPLE_ROWS], options, part.file.path)
            values = self._judged(rows.values, select) if select else rows.values
            reached = max(position, min(rows.position, part.size))
            batch = to_documents(replace(rows, values=values), rows.end - end, reached - position)
            if batch.problems and options.on_error == "fail":
                raise bad_row_error(part, options, rows.unit, *batch.problems[0])
            end, position = rows.end, reached
            yield batch

    def _judged(self, records: list[Any], select: Selector) -> list[Any]:
        values, kept = [], 0
        for record in records:
            values.append(select(record))
            if isinstance(record, Skip):
                continue
            row = repair(record.value) if isinstance(record, Unsanitized) else record
            if skip := rejection(self._keep, dict(row)):
                values[-1] = skip
            elif (kept := kept + 1) <= _ROWS_ASKED_TWICE and rejection(self._keep, row):
                raise ShardmillError(
                    "--filter gave two answers for one row, so the shards would depend on the "
                    "workers. For a filter with state or chance, give the rows as an iterable, "
                    "such as shardmill.stream.read(path)"
                )
        return values

    @cached_property
    def _keep(self) -> Predicate:
        try:
            return pickle.loads(self._pickled)
        except Exception as error:
            raise ShardmillError(
                f"a worker cannot load --filter ({error!r}). Install what it imports on every node"
            ) from None


def _pickle_by_value(function: Predicate) -> bytes:
    """With the code of whatever the user's script defines, since workers never import it."""
    import cloudpickle  # type: ignore[import-untyped]

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            # cloudpickle would send only the name of a cached function, such as a model's loader.
            if isinstance(value, type(_selector_of)) and value.__module__ == "__main__":
                return _cached, (value.__wrapped__, value.cache_parameters())
            return super().reducer_override(value)

    Pickler(file := io.BytesIO()).dump(function)
    return file.getvalue()


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Callable[..., Any]:
    return lru_cache(**parameters)(function)


@lru_cache(maxsize=64)
def _selector_of(file: InputFile, options: ReadOptions) -> Selector:
    """All parts of a JSONL file go by its first lines, so that they choose the same field."""
    head = FileRange(0, file, SAMPLE_BYTES, "jsonl", 0, min(SAMPLE_BYTES, file.size))
    sample = [row for rows in read_rows(head, options, all_fields=True) for row in rows.values]
    return choose_selector(sample[:SAMPLE_ROWS], options, file.path)


def _digest(value: Any, seen: dict[int, tuple[Any, bytes]]) -> bytes:
    """A hash of a function or a value, and of all that it refers to.

    A pickle's hash would not do. It varies with line numbers and the order of sets, and it holds
    only the name of a function that the user imports from a file of their own.
    """
    if type(value) in (str, int, float, bool, type(None)):
        return xxhash.xxh3_128_digest(ascii(value).encode())
    if type(value) is bytes:
        return xxhash.xxh3_128_digest(value, seed=1)
    if id(value) not in seen:
        seen[id(value)] = (value, b"a cycle")
        digests = [_digest(part, seen) for part in _parts(value)]
        if isinstance(value, set | frozenset):
            digests.sort()
        kind = type(value).__qualname__.encode()
        seen[id(value)] = (value, xxhash.xxh3_128_digest(b"".join([kind, *digests])))
    return seen[id(value)][1]


def _parts(value: Any) -> list[Any]:
    """What decides how `value` behaves. Installed libraries count by name only."""
    if type(value) in (list, tuple) or isinstance(value, set | frozenset):
        return list(value)
    if type(value) is dict:
        return [part for pair in value.items() for part in pair]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names, value.co_exceptiontable]
    if isinstance(value, FunctionType):
        return _function_parts(value)
    if isinstance(value, ModuleType):
        return [value.__name__]
    if isinstance(value, type):
        if _is_installed(sys.modules.get(value.__module__)):
            return [value.__module__, value.__qualname__]
        members = [(k, v) for k, v in vars(value).items() if k[:2] != "__" or callable(v)]
        return [value.__bases__, members]
    if isinstance(value, property):
        return [value.fget]
    try:
        if hasattr(type(value), "detach") and hasattr(type(value), "numpy"):
            return [value.detach().cpu().float().numpy()]  # a tensor's pickle holds an address
        if hasattr(value, "__wrapped__"):
            return [value.__wrapped__]
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:
        return []  # such as a lock or an open file
    if isinstance(reduced, str):
        return [reduced]
    return [*reduced[:3], *(list(items or ()) for items in reduced[3:5])]


def _function_parts(function: FunctionType) -> list[Any]:
    cells = [cell.cell_contents for cell in function.__closure__ or () if cell != CellType()]
    given = [function.__defaults__, function.__kwdefaults__, cells]
    if _is_library(function.__code__.co_filename):
        return [function.__module__, function.__qualname__, *given]
    codes = [function.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    steps = [step for code in codes for step in dis.get_instructions(code)]
    names = sorted({step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")})
    used = [*cells, *map(function.__globals__.get, names)]
    attributes, opened = sorted({name for code in codes for name in code.co_names}), set()
    for value in used:  # which grows by what is taken from the user's modules, as in config.LIMIT
        if isinstance(value, ModuleType) and not _is_installed(value) and value not in opened:
            opened.add(value)
            used += map(vars(value).get, attributes)
    return [function.__code__, *given, used]


def _is_installed(module: ModuleType | None) -> bool:
    if module is None or module.__name__ == "__main__":
        return False
    file = getattr(module, "__file__", None)
    return _is_library(file) if file else not hasattr(module, "__path__")


def _is_library(file: str) -> bool:
    in_packages = not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))
    return in_packages or file.startswith((sysconfig.get_path("stdlib"), "<frozen"))
