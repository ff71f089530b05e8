"""A user's `filter=`: how it judges a row, reaches the workers, and is known on a resume."""

import importlib
import io
import pickle
import re
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any
from urllib.parse import unquote

from shardmill.console import printable
from shardmill.errors import SettingError, ShardmillError
from shardmill.ops.prepare.filter_digest import CodeDigest, is_library
from shardmill.ops.prepare.where import Where
from shardmill.readers import DocumentBatch, FileRange, ReadOptions, bad_row_error
from shardmill.readers.reading import read_rows
from shardmill.readers.rows import RowBatch, to_documents
from shardmill.readers.values import Skip, Unsanitized, repair

Predicate = Callable[[Any], Any]

_FILTERED = Skip("filtered")
_LONGEST_REASON = 80
_PARTITION = re.compile(r"/([^/=]+)=([^/]*)(?=/)")
ASKED_TWICE = 4  # rows of each batch, to catch a filter with state or chance


def rejection(keep: Predicate, row: Any) -> Skip | None:
    """Return why the filter gives no document for a row, or None if it keeps it."""
    try:
        answer = keep(row)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)[1:]
        own = [frame for frame in frames if not is_library(frame.filename)]
        line = f" in {own[-1].name}, line {own[-1].lineno}" if own else ""
        return Skip("filter error", f"the filter raised {error!r:.300}{line}")
    match answer:
        case tuple((verdict, str(reason))) if reason:  # as datatrove's filters answer
            return None if _truth(verdict) else Skip(printable(reason[:_LONGEST_REASON]))
        case tuple((verdict, None | "")):
            answer = verdict
    return None if _truth(answer) else _FILTERED


def _truth(answer: Any) -> bool:
    """Take what conditions give. A text or a score would count as true for nearly every row."""
    if getattr(answer, "shape", None) in ((), (1,)):  # from NumPy or torch
        answer = answer.item()
    if isinstance(answer, re.Match):
        return True
    if answer is None or (isinstance(answer, int | float | str) and answer in (0, 1, "")):
        return bool(answer)
    raise ShardmillError(
        f'filter returned {answer!r:.60}. It must return True, False or (False, "reason")'
    )


class PortableFilter:
    """A user's function that runs in the workers, each with a copy of its own."""

    def __init__(self, keep: Predicate) -> None:
        try:
            self._pickled = _pickle_by_value(keep)
        except Exception as error:
            raise SettingError(
                f"filter cannot be sent to the workers ({error}). Open or load that inside it"
            ) from None
        name = getattr(keep, "__name__", type(keep).__name__)
        digest = CodeDigest()
        self.setting = {"name": name, "digest": digest.of(keep).hex()}
        # These travel by name, so a worker gets what their files say now.
        self._imported = {where: _digest_at(*where) for where in digest.imported}

    @cached_property
    def keep(self) -> Predicate:
        try:
            keep = pickle.loads(self._pickled)
            changed = [at for at, digest in self._imported.items() if _digest_at(*at) != digest]
        except Exception as error:
            raise ShardmillError(
                f"a worker cannot load filter ({error!r}). Install what it imports on every node"
            ) from None
        if changed:
            raise ShardmillError(
                f"filter uses {'.'.join(min(changed))}, which is not what a worker gets by "
                "importing it. Reload that module, and pass what varies as an argument"
            )
        return keep


@dataclass(frozen=True)
class FileFilter:
    """`where` and then `filter`, over the rows of files."""

    where: Where | None
    function: PortableFilter | None

    def read(self, part: FileRange, options: ReadOptions) -> Iterator[RowBatch]:
        """Apart from `apply`, so that the filter never runs in a download's thread."""
        fields = tuple(self.where.paths) if self.where and not self.function else None
        options = replace(options, with_records=True, record_fields=fields)
        return read_rows(part, options, all_fields=False)

    def apply(
        self, batches: Iterator[RowBatch], part: FileRange, options: ReadOptions
    ) -> Iterator[DocumentBatch]:
        end = position = 0
        partition = _partition_fields(part.file.path)
        for rows in batches:
            values = self._judged(rows.values, partition, tally := Counter[str]())
            reached = max(position, min(rows.position, part.size))
            batch = to_documents(replace(rows, values=values), rows.end - end, reached - position)
            if batch.problems and options.on_error == "fail":
                raise bad_row_error(part, options, rows.unit, *batch.problems[0])
            end, position, batch.tally = rows.end, reached, tally
            yield batch

    def _judged(self, rows: list[Any], partition: dict[str, Any], tally: Counter[str]) -> list[Any]:
        values, kept = [], 0
        for row, text in map(record_and_text, rows):
            if partition and isinstance(row, dict):
                row = partition | row
            skip = row if isinstance(row, Skip) else self.where and self.where.rejection(row, tally)
            if not skip and self.function:
                skip = rejection(keep := self.function.keep, dict(row))
                if not skip and (kept := kept + 1) <= ASKED_TWICE and rejection(keep, row):
                    raise ShardmillError(
                        "filter gave two answers for one row, so the shards would depend on the "
                        "workers. For a filter with state or chance, give the rows as an iterable, "
                        "such as shardmill.stream.read(path)"
                    )
            values.append(skip or text)
        return values


def record_and_text(row: Any) -> tuple[Any, Any]:
    """A text file's documents come bare, and every other row as such a pair already."""
    if isinstance(row, Unsanitized):
        record, text = record_and_text(row.value)
        return repair(record), Unsanitized(text) if isinstance(text, str) else text
    if isinstance(row, str):
        return {"text": row}, row
    return (row, row) if isinstance(row, Skip) else row


def _partition_fields(path: str) -> dict[str, Any]:
    """Return the fields that folders such as lang=en stand for, as Spark and pyarrow write them."""
    return {
        unquote(name): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for name, value in _PARTITION.findall(path)
    }


def _digest_at(module: str, name: str) -> bytes:
    return CodeDigest().of(getattr(importlib.import_module(module), name, None))


def _pickle_by_value(function: Predicate) -> bytes:
    """With the code of whatever the user's script defines, since workers never import it."""
    import cloudpickle  # type: ignore[import-untyped]

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            # cloudpickle would send only the name of a cached function, such as a model's loader.
            if isinstance(value, type(lru_cache(len))) and value.__module__ == "__main__":
                return _cached, (value.__wrapped__, value.cache_parameters())
            return super().reducer_override(value)

    Pickler(file := io.BytesIO()).dump(function)
    return file.getvalue()


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Callable[..., Any]:
    return lru_cache(**parameters)(function)
