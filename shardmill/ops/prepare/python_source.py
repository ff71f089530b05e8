"""A source that is a Python object: a `datasets.Dataset`, or any iterable of strings or rows.

The caller's process reads it, filters it and takes the text, and sends that to the workers in
chunks. Only its content tells whether it is the source of an earlier run. So each chunk has a
checksum, which the job's journal and manifest keep as they keep any other count.
"""

import functools
import glob
import itertools
import os
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xxhash

from shardmill.errors import SettingError, ShardmillError, named
from shardmill.jobs.job import Inputs, Plan
from shardmill.jobs.journal import SegmentResult, read_journal
from shardmill.jobs.tasks import PAST_THE_LIMIT, SKIPPED, Task
from shardmill.ops.prepare.recipes import RECIPES, PathList
from shardmill.ops.prepare.where import Where
from shardmill.ops.user_filter import Predicate, rejection
from shardmill.readers import DocumentBatch, ReadOptions
from shardmill.readers.fields.selector import choose_selector
from shardmill.readers.formats import format_by_name
from shardmill.readers.rows import RowBatch, peek, to_documents
from shardmill.readers.values import (
    MAX_ROW_BYTES,
    NULL,
    TOO_LARGE,
    InSplit,
    Skip,
    Unsanitized,
    decode,
)
from shardmill.shards.writer import Writer

NAME = "<source>"  # stands where a file's path would, in messages and origins
CHECKSUM = "source_checksum"
CHUNK_BYTES = 1 << 20

_CHUNK_ROWS = 16384
_SAMPLE_ROWS, _SAMPLE_BYTES = 1000, 1 << 18  # by which the text field is chosen
_DATASET_BATCH_ROWS = 256
_REMOTE = re.compile(r"(hf:|[A-Za-z][A-Za-z0-9+]+://)\S+")
_PATH_LIKE = re.compile(r"[!-~]*|.*\S/\S.*|[/~].*")  # one ASCII word, or anything with folders
_ADVICE = 'Give files as a list of Path objects, or texts as rows: {"text": ...}'


def paths_in(source: Any) -> list[str] | None:
    """What `source` names for prep to read, or None if it holds the rows itself."""
    items = [source] if isinstance(source, str | os.PathLike) else source
    if not isinstance(items, list | tuple) or not items:
        return None
    if not all(isinstance(item, str | os.PathLike) for item in items):
        return None
    has_path = any(isinstance(item, os.PathLike) for item in items)
    if not (has_path or isinstance(source, str | PathList) or _are_paths(items)):
        return None
    # A Path is never a recipe.
    return [
        item if isinstance(item, str) else "./" * (str(item) in RECIPES) + os.fsdecode(item)
        for item in items
    ]


def _are_paths(strings: list[str] | tuple[str, ...]) -> bool:
    """Whether these are paths, or else texts. Where they might be either, it is an error."""
    if any("\n" in text or "\0" in text or len(text) > 4096 for text in strings):
        return False
    missing = [text for text in strings if not _is_source(text)]
    if not missing or (len(strings) == 1 and strings[0] in RECIPES):
        return True
    if len(missing) < len(strings):
        fault = f"{next(filter(_is_source, strings))!r} is a path, and {missing[0]!r:.80} is not"
    elif file := next(filter(format_by_name, strings), None):
        fault = f"there is no file {file!r:.80}"
    elif all(map(_PATH_LIKE.fullmatch, strings)) and any(strings):
        fault = f"there is no file or folder {max(strings, key=bool)!r:.80}"
    else:
        return False
    raise ShardmillError(f"source may be a list of paths or of texts: {fault}. {_ADVICE}")


def _is_source(text: str) -> bool:
    path = os.path.expanduser(text) if text.startswith("~") else text
    is_pattern = " " not in text and glob.has_magic(text) and re.search(r"[./]", text)
    return bool(_REMOTE.fullmatch(text) or os.path.exists(path) or (is_pattern and glob.glob(path)))


@dataclass(frozen=True)
class RowChunk:
    """The rows of one task."""

    # For each row: its text as UTF-8, or with the split that it names, or why it has none.
    values: list[bytes | InSplit | Skip]
    rows_before: int
    size: int  # in bytes of text
    checksum: int  # of these rows and all before them. It has 40 bits, so that sums stay small.
    tally: dict[str, int]  # what --where has counted
    input: int = 0  # the job has no other

    def documents(self) -> DocumentBatch:
        values = [decode(value) if isinstance(value, bytes) else value for value in self.values]
        rows = RowBatch(values, np.arange(len(values)), len(values), self.size)
        return replace(to_documents(rows, len(values), self.size), tally=self.tally)


class PythonSource:
    """Cuts an iterable into chunks, and checks them against those of an earlier run."""

    def __init__(
        self,
        source: Any,
        options: ReadOptions,
        where: Where | None,
        keep: Predicate | None,
        chunk_bytes: int,
    ) -> None:
        self._source, self._options, self._where, self._keep = source, options, where, keep
        self.first_records: list[Any] = []
        self._chunk_bytes = chunk_bytes
        chunks = self._chunks()
        if (first := next(chunks, None)) is None:
            hint = ": an iterator can be read only once" * isinstance(source, Iterator)
            raise ShardmillError(f"source has no rows{hint}")
        self._first_pass = self._counted(itertools.chain([first], chunks))
        self._rows_read = self._checksums = 0  # in that pass
        self.input: dict[str, Any] = {"path": NAME, "size": 0, "version": f"{first.checksum:010x}"}

    def inputs(self, overwrite: bool) -> Inputs:
        # A difference may show only midway, too late to start again. So `overwrite` always does.
        return Inputs([self.input], update_recorded=lambda recorded: [] if overwrite else recorded)

    def plan(self, writer: Writer) -> Plan:
        return Plan(functools.partial(self._tasks, writer))

    def _tasks(self, writer: Writer, first_input: int) -> Iterator[Task]:
        """A task for each chunk. No new work is given out before all that was done is checked."""
        if self._rows_read and isinstance(self._source, Iterator):
            raise ShardmillError(
                f"{writer.path} has lost a scratch file, and an iterator cannot give its rows "
                f"again. Start afresh with {named('overwrite', True)}"
            )
        steps = (
            record for record in read_journal(writer.work) if isinstance(record, SegmentResult)
        )
        done = {step.id.task: step.tally[CHECKSUM] for step in steps if CHECKSUM in step.tally}
        waiting, has_gap = [], False
        for number, chunk in enumerate(self._chunks() if self._rows_read else self._first_pass):
            waiting.append(Task(0, number, chunk.size, chunk))
            has_gap |= number not in done  # only a later chunk's checksum vouches for this one
            if done.pop(number, chunk.checksum) != chunk.checksum:
                raise _refusal(writer, "an unfinished job")
            if not (done and has_gap):
                yield from waiting
                waiting = []
        if done:
            raise _refusal(writer, "an unfinished job")

    def check_same_as(self, writer: Writer, counts: dict[str, Any]) -> None:
        """Unless this run has read the source, compare it with the finished dataset's."""
        if self._rows_read >= counts["rows"]:
            return
        for _ in self._first_pass:
            if self._rows_read >= counts["rows"]:
                break
        hit_limit = PAST_THE_LIMIT.removeprefix(SKIPPED) in counts["skipped"]
        is_same = self._checksums == counts.get(CHECKSUM)
        if not is_same or (not hit_limit and next(self._first_pass, None)):
            raise _refusal(writer, "another dataset")

    def _counted(self, chunks: Iterator[RowChunk]) -> Iterator[RowChunk]:
        for chunk in chunks:
            self._rows_read += len(chunk.values)
            self._checksums += chunk.checksum
            yield chunk

    def _chunks(self) -> Iterator[RowChunk]:
        hasher, rows_before, tally = xxhash.xxh3_64(), 0, Counter[str]()
        values = self._values(tally)
        while True:
            chunk, size = [], 0
            for value in values:
                chunk.append(value)
                if isinstance(value, InSplit):
                    hasher.update(f"{value.split}:".encode())
                    value = value.text.encode(errors="surrogatepass")
                if isinstance(value, bytes):
                    size += len(value)
                    hasher.update(b"%d:" % len(value))
                    hasher.update(value)
                else:
                    hasher.update(f"{value.reason}:".encode())
                if size >= self._chunk_bytes or len(chunk) >= _CHUNK_ROWS:
                    break
            if not chunk:
                return
            yield RowChunk(chunk, rows_before, size, (hasher.intdigest() >> 24) + 1, dict(tally))
            tally.clear()
            rows_before += len(chunk)

    def _values(self, tally: Counter[str]) -> Iterator[bytes | InSplit | Skip]:
        # Each row is copied before the next is asked for, since a generator may reuse one dict.
        rows = (self._judged(row, tally) for row in _rows_of(self._source))
        sample, _ = peek(rows, lambda judged: len(str(judged[0])), _SAMPLE_BYTES, _SAMPLE_ROWS)
        self.first_records = records = [record for record, _ in sample]
        if records and all(
            isinstance(item, os.PathLike) or (type(item) is str and os.path.isfile(item))
            for item in records
        ):
            raise ShardmillError(f"source yields paths, such as {records[0]!r}. {_ADVICE}")
        select = choose_selector(records, self._options, NAME, _is_from_datasets(self._source))
        for record, skip in itertools.chain(sample, rows):
            value = skip or select(record)
            value = value.value if isinstance(value, Unsanitized) else value
            if isinstance(value, str):
                value = value.encode(errors="surrogatepass")
            yield TOO_LARGE if isinstance(value, bytes) and len(value) > MAX_ROW_BYTES else value

    def _judged(self, row: Any, tally: Counter[str]) -> tuple[Any, Skip | None]:
        if row is None:
            return None, NULL
        record = _as_json_types(row)
        fields = {"text": record} if isinstance(record, str) else record
        skip = self._where.rejection(fields, tally) if self._where else None
        if skip or self._keep is None:
            return record, skip
        return record, rejection(self._keep, {"text": row} if isinstance(row, str) else row)


def _rows_of(source: Any) -> Any:
    datasets, kind = sys.modules.get("datasets"), type(source).__name__
    if datasets and isinstance(source, getattr(datasets, "Dataset", ())):
        return _dataset_rows(source)
    if kind.endswith("DatasetDict"):
        splits = ", ".join(f"source[{str(name)!r}]" for name in source)
        raise SettingError(f"source is a {kind}: give one of its splits, which are {splits}")
    if isinstance(source, Mapping) or hasattr(type(source), "columns"):
        raise SettingError(f"source is a {kind}, which iterates over columns: give its rows")
    if isinstance(source, set | frozenset):
        raise SettingError(f"source is a {kind}, whose order varies: give sorted(source)")
    is_iterable = isinstance(source, Iterable) or hasattr(source, "__getitem__")
    if isinstance(source, bytes | bytearray) or not is_iterable:
        raise SettingError(f"source: {source!r:.60} is not a path, or an iterable of texts or rows")
    return source


def _is_from_datasets(source: Any) -> bool:
    datasets = sys.modules.get("datasets")
    return isinstance(
        source, tuple(getattr(datasets, k, ()) for k in ("Dataset", "IterableDataset"))
    )


def _dataset_rows(dataset: Any) -> Iterator[Any]:
    """Through `datasets` itself, which alone knows what was selected, renamed or transformed."""
    shown = dataset.format
    if shown["type"] == "custom":  # a transform may give something else for a batch
        yield from dataset
        return
    columns = None if shown["output_all_columns"] else shown["columns"]
    for batch in dataset.with_format(None, columns=columns).iter(_DATASET_BATCH_ROWS):
        for cells in zip(*batch.values(), strict=True):
            yield dict(zip(batch, cells, strict=True))


def _as_json_types(value: Any) -> Any:
    """A copy in the types that the readers know: dict, list and str, with no subclasses."""
    if type(value) in (str, int, float, bool, type(None)):
        return value
    if isinstance(value, Mapping):
        return {str(key): _as_json_types(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return _as_json_types(value.tolist())
    if isinstance(value, list | tuple):
        is_numbers = value and type(value[0]) in (int, float)  # such as token ids
        return list(value if is_numbers else map(_as_json_types, value))
    return str.__str__(value) if isinstance(value, str) else value


def _refusal(writer: Writer, what: str) -> ShardmillError:
    return ShardmillError(
        f"{writer.path} holds {what}: {NAME} has changed, or filter has. Write somewhere else, "
        f"or add {named('overwrite', True)} to replace it"
    )
