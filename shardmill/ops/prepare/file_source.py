"""A source that is files: which they are, and how they are cut into tasks."""

import functools
import itertools
import os
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, replace
from typing import Any

from shardmill.jobs.job import Inputs
from shardmill.jobs.tasks import Task, task_bytes_for
from shardmill.ops.filter_function import PortableFunction
from shardmill.ops.prepare.filtered_reading import FilteredReader, partition_fields, record_and_text
from shardmill.ops.prepare.kept_fields import KeptFields
from shardmill.ops.prepare.options import PrepareOptions
from shardmill.ops.prepare.recipes import DEFAULT_VERSION, STDLIB, Recipe, stdlib_paths
from shardmill.ops.where import Where
from shardmill.prefetch import Prefetcher
from shardmill.readers import FileRange, InputFile, Listing, ReadOptions, list_inputs, plan_ranges
from shardmill.readers.content import suffix_of
from shardmill.readers.formats import format_by_name
from shardmill.readers.reading import format_of, read_rows
from shardmill.shards.writer import Writer
from shardmill.storage.inputs import local_file
from shardmill.storage.stores import hub
from shardmill.urls import without_secrets

BYTES_PER_TOKEN = 4  # a guess, which only sets the size of tasks under --max-tokens

_FILES_AHEAD = 2
# Opening a file costs about as much as reading this many bytes of it.
_LOCAL_OVERHEAD, _REMOTE_OVERHEAD = 4 << 10, 1 << 20


class FileSource:
    """The files that the user or a recipe names. The workers read and filter them."""

    def __init__(
        self, paths: list[str], recipe: Recipe, reading: ReadOptions, options: PrepareOptions
    ) -> None:
        self.reading, self._max_tokens = reading, options.max_tokens
        self.where = None if options.where is None else Where(options.where)
        self._paths: list[str] = []  # the user's own, and none for a recipe's usual files
        if options.input is not None or not recipe.source:
            self._paths = paths if options.input is None else [options.input]
            self.listing = list_inputs(self._paths, reading)
        elif recipe.source == STDLIB:
            self.listing = Listing([local_file(path) for path in stdlib_paths()])
        else:
            version = options.version or DEFAULT_VERSION
            self.listing = list_inputs([recipe.source.format(version=version)], reading)
        # Val comes first, so that the job reaches it before --max-tokens.
        self.files = self.listing.held_out("val") + self.listing.for_training

        function = None if options.filter is None else PortableFunction(options.filter)
        implied = ["url"] if _has_web_archive(self.files, reading) else []
        self.kept = KeptFields(options.columns, options.split_by, implied)
        self.kept.check_schemas(map(self._example, self.files))
        self.file_filter = None
        if self.where or function or self.kept.paths:
            self.file_filter = FilteredReader(self.where, function, self.kept)
        size = sum(file.size for file in self.files)
        if options.max_tokens:
            size = min(size, options.max_tokens * BYTES_PER_TOKEN)
        self.task_bytes = task_bytes_for(size)

    def identity(self) -> list[str]:
        """Return what tells this source from another, for the default folder's name."""
        return [without_secrets(p) if ":" in p else os.path.abspath(p) for p in self._paths]

    def inputs(self) -> Inputs:
        return Inputs(
            [asdict(file) for file in self.files],
            hashed={number for number, file in enumerate(self.files) if not file.is_remote},
            update_recorded=functools.partial(hub.update_inputs, self.files),
            worker_env=hub.client_env(self.files),
        )

    def first_records(self) -> list[Any]:
        """Return the first few rows, to show in an error which fields they have."""
        file = self.files[0]
        reading = replace(self.reading, on_error="skip", with_records=True)
        batches = read_rows(FileRange(0, file, file.size), reading)
        rows = [row for batch in itertools.islice(batches, 1) for row in batch.values]
        return [record_and_text(row)[0] for row in rows]

    def tasks(self, writer: Writer, first_input: int) -> Iterator[Task | None]:
        """Yield tasks of about equal size: ranges of a large file, or several small files whole.

        Cutting a file into ranges means looking into it. So a remote file is cut in a thread, a
        little before its turn, and this yields None for as long as that thread is not done.
        """
        files, task_bytes = self.files, self.task_bytes
        files_ahead = 0 if self._max_tokens else _FILES_AHEAD  # the job may never reach them
        small: list[FileRange] = []
        small_cost = 0
        being_cut: dict[int, Prefetcher[FileRange]] = {}
        for number in range(first_input, len(files)):
            for ahead, file in enumerate(files[number : number + 1 + files_ahead], number):
                if file.is_remote and file.size > task_bytes and ahead not in being_cut:
                    being_cut[ahead] = Prefetcher(self._ranges(file), 1, join=False)
            file = files[number]
            cost = file.size + (_REMOTE_OVERHEAD if file.is_remote else _LOCAL_OVERHEAD)
            if small and small_cost + cost > task_bytes:
                yield _task_of(small, piece=0)
                small, small_cost = [], 0
            if file.size <= task_bytes:
                small.append(FileRange(number, file, file.size))
                small_cost += cost
                continue
            while number in being_cut and not being_cut[number].is_ready:
                yield None
            ranges = list(being_cut.pop(number) if number in being_cut else self._ranges(file))
            for piece, file_range in enumerate(ranges):
                yield _task_of([replace(file_range, input=number)], piece)
        if small:
            yield _task_of(small, piece=0)

    def _example(self, file: InputFile) -> dict[str, Any] | None:
        """Return a record with all of a file's fields, or None if only its rows can tell."""
        format, example = format_by_name(file.path), None
        if self.reading.plain_text or (format == "text" and not self.reading.needs_fields):
            example = {"text": 0}  # a number, since no field is looked for inside one
        elif format in ("parquet", "arrow", "csv", "warc"):
            reading = replace(self.reading, with_records=True, record_fields=())
            with closing(read_rows(FileRange(0, file, file.size), reading)) as batches:
                example = next((batch.example for batch in batches), None)
        return example and partition_fields(file.path) | example

    def _ranges(self, file: InputFile) -> Iterator[FileRange]:
        return plan_ranges([file], self.reading, self.task_bytes)


def _has_web_archive(files: list[InputFile], reading: ReadOptions) -> bool:
    """Whether a file is WARC or WET. Of each unknown extension, one file is opened."""
    by_kind = {suffix_of(file.path).rstrip("0123456789"): file for file in files}
    return any(
        (format_by_name(file.path) or format_of(file, reading)) == "warc"
        for file in by_kind.values()
    )


def _task_of(ranges: list[FileRange], piece: int) -> Task:
    return Task(
        input=ranges[0].input,
        piece=piece,
        size=sum(each.size for each in ranges),
        work=ranges,
        prefetch=any(each.file.is_remote and not each.splits_row_group for each in ranges),
        reach=ranges[0].reach,
    )
