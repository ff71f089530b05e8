"""A source that is a Python object: a `datasets.Dataset`, or any iterable of strings or rows.

The caller's process reads and filters the rows, and sends their texts to the workers in *chunks*.
Such a source has no name, so only its content tells whether an earlier run had the same one. Each
chunk therefore has a checksum, which the journal and the manifest keep like any other count.
"""

import functools
import itertools
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xxhash

from shardmill.errors import SettingError, ShardmillError, named
from shardmill.jobs.job import Inputs
from shardmill.jobs.journal import SegmentResult, read_journal
from shardmill.jobs.output.changes import refusal
from shardmill.jobs.tasks import PAST_THE_LIMIT, Task, task_bytes_for
from shardmill.ops.filter_function import rejection
from shardmill.ops.prepare.file_source import BYTES_PER_TOKEN
from shardmill.ops.prepare.kept_fields import KeptFields, Values
from shardmill.ops.prepare.options import PrepareOptions
from shardmill.ops.prepare.paths import PATHS_OR_TEXTS_ADVICE
from shardmill.ops.where import Where
from shardmill.readers import DocumentBatch, InputFile, Listing, ReadOptions
from shardmill.readers.fields.selector import choose_selector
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

NAME = "<source>"  # takes the place of a file's path, in messages and origins
CHECKSUM = "source_checksum"  # the key in a tally
CHUNK_BYTES = 1 << 20

_CHANGED = f"{NAME} has changed, or filter has"
_CHUNK_ROWS = 16384
_SAMPLE_ROWS, _SAMPLE_BYTES = 1000, 1 << 18  # the text field is chosen from this many first rows
_DATASET_BATCH_ROWS = 256

# A row's text as UTF-8, or its text with the split that it names, or why it gives no document.
RowValue = bytes | InSplit | Skip


@dataclass(frozen=True)
class RowChunk:
    """The rows of one task."""

    values: list[RowValue]
    rows_before: int
    size: int  # in bytes of text and of kept fields
    checksum: int  # of these rows and all before them. It has 40 bits, so that sums stay small.
    tally: dict[str, int]  # how many rows have each field that is asked for
    kept: list[Values]  # each row's kept fields, if any are kept
    input: int = 0  # the source is the job's only input

    def documents(self) -> DocumentBatch:
        values = [decode(value) if isinstance(value, bytes) else value for value in self.values]
        rows = RowBatch(values, np.arange(len(values)), len(values), self.size)
        documents = to_documents(rows, len(values), self.size)
        return replace(documents, tally=self.tally, kept=dict(enumerate(self.kept)))


class PythonSource:
    """Cuts an iterable into chunks, and checks them against those of an earlier run.

    Making one reads no row, so an error in another setting does not use up part of an iterator.
    """

    def __init__(self, reading: ReadOptions, options: PrepareOptions) -> None:
        for name in ("separator", "encoding", "header", "quoting"):
            if getattr(options, name) is not None:
                raise SettingError(f"{named(name)} is for files, and this source gives rows", name)
        self.reading, self._options, self._source = reading, options, options.source
        self.where = None if options.where is None else Where(options.where)
        self.kept = KeptFields(options.columns, options.split_by)
        self.listing = Listing()
        self.files: list[InputFile] = []
        self.file_filter = None  # the rows are filtered here, and not in the workers
        self.task_bytes = CHUNK_BYTES
        if options.max_tokens:
            wanted = task_bytes_for(options.max_tokens * BYTES_PER_TOKEN)
            self.task_bytes = min(wanted, CHUNK_BYTES)

        self._sample: list[Any] = []
        self._later_chunks = self.chunks()
        self._first_reading = self._counted_chunks()
        self._rows_read = self._checksum_sum = 0  # in the first reading

    def identity(self) -> list[str]:
        """Return what tells this source from another, for the default folder's name."""
        return [f"{self._first_chunk.checksum:010x}"]

    def inputs(self) -> Inputs:
        entries = [{"path": NAME, "size": 0, "version": self.identity()[0]}]
        if self._options.overwrite:
            # A change in the rows may show only midway, when it is too late to start again. So make
            # any earlier job look like another one, which is then replaced from the start.
            return Inputs(entries, update_recorded=lambda recorded: [])
        return Inputs(entries)

    def first_records(self) -> list[Any]:
        """Return the first few rows, to show in an error which fields they have."""
        return self._sample

    def check_same_as(self, writer: Writer, counts: dict[str, Any]) -> None:
        """Refuse a dataset that was already finished from other rows. This reads the source."""
        if self._rows_read >= counts["rows"]:  # this run has read it, and checked as it went
            return
        for _ in self._first_reading:
            if self._rows_read >= counts["rows"]:
                break
        hit_limit = PAST_THE_LIMIT in counts["skipped"]
        is_same = self._checksum_sum == counts.get(CHECKSUM)
        if not is_same or (not hit_limit and next(self._first_reading, None)):
            raise refusal(writer, "another dataset", [_CHANGED])

    def tasks(self, writer: Writer, first_input: int) -> Iterator[Task]:
        """Yield a task for each chunk, and check those that an earlier run has encoded.

        The job asks for the tasks a second time only if it must encode a lost part again.
        """
        if self._rows_read and isinstance(self._source, Iterator):
            raise ShardmillError(
                f"{writer.path} has lost a scratch file, and an iterator cannot give its rows "
                f"again. Start afresh with {named('overwrite', True)}"
            )
        unchecked = {
            record.id.task: record.tally[CHECKSUM]
            for record in read_journal(writer.work)
            if isinstance(record, SegmentResult) and CHECKSUM in record.tally
        }
        held_back, has_gap = [], False
        chunks = self.chunks() if self._rows_read else self._first_reading
        for number, chunk in enumerate(chunks):
            held_back.append(Task(input=0, piece=number, size=chunk.size, work=chunk))
            has_gap |= number not in unchecked
            if unchecked.pop(number, chunk.checksum) != chunk.checksum:
                raise refusal(writer, "an unfinished job", [_CHANGED])
            # If the earlier run skipped a chunk, only a later chunk's checksum can confirm it.
            if not (has_gap and unchecked):
                yield from held_back
                held_back = []
        if unchecked:  # the source is shorter than it was
            raise refusal(writer, "an unfinished job", [_CHANGED])

    @functools.cached_property
    def _first_chunk(self) -> RowChunk:
        if chunk := next(self._later_chunks, None):
            return chunk
        hint = ": an iterator can be read only once" if isinstance(self._source, Iterator) else ""
        raise ShardmillError(f"source has no rows{hint}")

    def _counted_chunks(self) -> Iterator[RowChunk]:
        for chunk in itertools.chain([self._first_chunk], self._later_chunks):
            self._rows_read += len(chunk.values)
            self._checksum_sum += chunk.checksum
            yield chunk

    def chunks(self) -> Iterator[RowChunk]:
        """Read the source from its start. Manifests store these checksums, so keep them as is."""
        hasher, rows_before, tally = xxhash.xxh3_64(), 0, Counter[str]()
        values = self._values(tally)
        while True:
            chunk, kept, size = [], [], 0
            for value, fields in values:
                chunk.append(value)
                if fields:
                    kept.append(fields)
                    spelled = repr(fields).encode()
                    size += len(spelled)
                    hasher.update(spelled)
                if isinstance(value, InSplit):
                    hasher.update(f"{value.split}:".encode())
                    value = value.text.encode(errors="surrogatepass")
                if isinstance(value, bytes):
                    size += len(value)
                    hasher.update(b"%d:" % len(value))
                    hasher.update(value)
                else:
                    hasher.update(f"{value.reason}:".encode())
                if size >= self.task_bytes or len(chunk) >= _CHUNK_ROWS:
                    break
            if not chunk:
                return
            checksum = (hasher.intdigest() >> 24) + 1  # never 0, which a tally would leave out
            yield RowChunk(chunk, rows_before, size, checksum, dict(tally), kept)
            tally.clear()
            rows_before += len(chunk)

    def _values(self, tally: Counter[str]) -> Iterator[tuple[RowValue, Values]]:
        """Filter each row, and take its text and its kept fields."""
        # Each row is copied before the next is asked for, since a generator may reuse one dict.
        rows = (self._copy_and_filter(row, tally) for row in _rows_of(self._source))
        sample, _ = peek(rows, lambda pair: len(str(pair[0])), _SAMPLE_BYTES, _SAMPLE_ROWS)
        self._sample = records = [record for record, _ in sample]
        if records and all(map(_is_path, records)):
            raise ShardmillError(
                f"source yields paths, such as {records[0]!r}. {PATHS_OR_TEXTS_ADVICE}"
            )
        from_arrow = _is_from_datasets(self._source, "Dataset", "IterableDataset")
        select = choose_selector(records, self.reading, NAME, from_arrow)
        if _is_from_datasets(self._source, "Dataset") and self._source.format["type"] != "custom":
            self.kept.check_schemas(map(dict.fromkeys, records[:1]))
        for record, skip in itertools.chain(sample, rows):
            value, fields = skip or select(record), ()
            if self.kept.paths:
                value, fields = self._with_fields(value, record, tally)
            if isinstance(value, Unsanitized):
                value = value.value
            if isinstance(value, str):
                value = value.encode(errors="surrogatepass")
            if isinstance(value, bytes) and len(value) > MAX_ROW_BYTES:
                value = TOO_LARGE
            yield value, fields

    def _with_fields(self, value: Any, record: Any, tally: Counter[str]) -> tuple[Any, Any]:
        """Return a row's value and its kept fields. A field that cannot be kept makes a bad row."""
        fields = self.kept.values({"text": record} if isinstance(record, str) else record, tally)
        if isinstance(fields, Skip):
            return value if isinstance(value, Skip) else fields, (None,)
        return value, fields

    def _copy_and_filter(self, row: Any, tally: Counter[str]) -> tuple[Any, Skip | None]:
        """Return a plain copy of a row, and the reason to skip it if there is one."""
        if row is None:
            return None, NULL
        record, skip = _as_json_types(row), None
        if self.where:
            fields = {"text": record} if isinstance(record, str) else record
            skip = self.where.rejection(fields, tally)
        if not skip and self._options.filter is not None:
            skip = rejection(self._options.filter, {"text": row} if isinstance(row, str) else row)
        return record, skip


def _rows_of(source: Any) -> Any:
    """Return the rows to iterate over. Refuse an object whose iteration gives something else."""
    if _is_from_datasets(source, "Dataset"):
        return _dataset_rows(source)
    kind = type(source).__name__
    if kind.endswith("DatasetDict"):
        splits = ", ".join(f"source[{str(name)!r}]" for name in source)
        fault = f"source is a {kind}: give one of its splits, which are {splits}"
    elif isinstance(source, Mapping) or hasattr(type(source), "columns"):
        fault = f"source is a {kind}, which iterates over columns: give its rows"
    elif isinstance(source, set | frozenset):
        fault = f"source is a {kind}, whose order varies: give sorted(source)"
    else:
        is_iterable = isinstance(source, Iterable) or hasattr(source, "__getitem__")
        if is_iterable and not isinstance(source, bytes | bytearray):
            return source
        fault = f"source: {source!r:.60} is not a path, or an iterable of texts or rows"
    raise SettingError(fault, "source")


def _is_from_datasets(source: Any, *classes: str) -> bool:
    """Whether `source` is of one of these classes of `datasets`, which is too slow to import."""
    datasets = sys.modules.get("datasets")
    return any(isinstance(source, getattr(datasets, name, ())) for name in classes)


def _dataset_rows(dataset: Any) -> Iterator[Any]:
    """Read through `datasets` itself, which alone knows what was selected or transformed."""
    format = dataset.format
    if format["type"] == "custom":  # a transform may give something else for a batch
        yield from dataset
        return
    columns = None if format["output_all_columns"] else format["columns"]
    for batch in dataset.with_format(None, columns=columns).iter(_DATASET_BATCH_ROWS):
        for cells in zip(*batch.values(), strict=True):
            yield dict(zip(batch, cells, strict=True))


def _is_path(row: Any) -> bool:
    return isinstance(row, os.PathLike) or (type(row) is str and os.path.isfile(row))


def _as_json_types(value: Any) -> Any:
    """Copy a value into the types that the readers know: dict, list and str, with no subclasses."""
    if type(value) in (str, int, float, bool, type(None)):
        return value
    if isinstance(value, Mapping):
        return {str(key): _as_json_types(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return _as_json_types(value.tolist())
    if isinstance(value, list | tuple):
        is_numbers = value and type(value[0]) in (int, float)  # such as token ids; copy them fast
        return list(value if is_numbers else map(_as_json_types, value))
    return str.__str__(value) if isinstance(value, str) else value
