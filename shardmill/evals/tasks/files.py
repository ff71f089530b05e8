"""Reads a task's examples, from a file in any format of the readers or from a split on the Hub."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from shardmill.errors import ShardmillError, StoredMessage
from shardmill.evals.tasks.examples import Example
from shardmill.evals.tasks.fields import Fields
from shardmill.evals.tasks.layouts import LAYOUTS, Layout, Reading, answer_by_number
from shardmill.readers import FileRange, InputFile, ReadOptions, find_inputs
from shardmill.readers.reading import format_of, read_rows
from shardmill.readers.values import Skip, Unsanitized, repair
from shardmill.storage.inputs import local_file
from shardmill.urls import is_url

# The names help to find a table's header, and to see that a file called .txt holds JSON.
_OPTIONS = ReadOptions(all_fields=True, text_field=",".join(each.fields[0] for each in LAYOUTS))


class TaskFile(NamedTuple):
    examples: list[Example]
    layout: Layout


class _Row(NamedTuple):
    fields: Fields
    place: str  # its file and its line, for an error


def read_examples(source: str, layouts: Sequence[Layout] = LAYOUTS) -> TaskFile:
    """Read every row, since a late one may show what the answers mean, or be drawn as a shot."""
    rows = [row for file in _files(source) for row in _rows(file)]
    if not rows:
        raise ShardmillError(f"{_files(source)[0].path} is empty: give a file of examples")
    layout = _layout_of(rows[0], layouts)
    return TaskFile(_examples(rows, layout), layout)


def is_hub_dataset(source: str) -> bool:
    """Whether a source is hf:org/name:config:split or a part of that, and not a file's URL."""
    return source.startswith("hf:") and not is_url(source)


def _files(source: str) -> list[InputFile]:
    """Refuse what may hold several splits, since the scores would be of training data too."""
    if is_hub_dataset(source):
        if source.count(":") < 3:
            raise ShardmillError(f"{source}: name the split to score, as hf:org/name:config:split")
        return find_inputs([source])
    if not is_url(source) and not os.path.isdir(source):
        return [local_file(source)]
    if not is_url(source) or len(files := find_inputs([source])) > 1:
        raise ShardmillError(f"{source} is a folder: name the one file of the task to score")
    return files


def _rows(file: InputFile) -> Iterator[_Row]:
    options = _OPTIONS
    if not file.is_remote:  # Windows may save JSON as UTF-16
        with open(file.path, "rb") as data:
            options = replace(options, encoding=json.detect_encoding(data.read(4)))
    format = format_of(file, options) if file.size else "jsonl"
    if format == "text":
        raise ShardmillError(f"{file.path} has no fields: give JSONL, JSON, CSV, Parquet or Arrow")
    try:
        batches = list(read_rows(FileRange(0, file, file.size), options))
    except ShardmillError as error:
        if format != "csv" or file.is_remote:
            raise
        raise ShardmillError(
            f"{error}\nA task takes none of prep's flags. Save it as JSONL, or as CSV whose first "
            "line names the fields, such as question,A,B,C,D,answer"
        ) from None
    for batch in batches:
        for number, value in zip(batch.numbers.tolist(), batch.values, strict=True):
            place = f"{file.path}, {batch.unit} {number + 1}"
            if isinstance(value, Unsanitized):
                value = repair(value.value)
            if not isinstance(value, Skip):
                yield _Row(Fields(value), place)
            elif isinstance(value.problem, StoredMessage):  # its advice names a flag of prep
                cause = value.problem.partition("; ")[0]
                raise ShardmillError(f"{place}: {cause}. Save the task as JSONL, in UTF-8")
            elif value.problem:
                raise ShardmillError(f"{place}: {value.problem}. Correct the file")


def _layout_of(row: _Row, layouts: Sequence[Layout]) -> Layout:
    """Return the first layout that the row fits."""
    for layout in layouts:
        if layout.fits(row.fields):
            return layout
    nearest = max(
        (layout for layout in layouts if not layout.check),
        key=lambda layout: sum(name in row.fields for name in layout.fields),
    )
    found, wanted = (", ".join(map(repr, names)) for names in (row.fields.names, nearest.fields))
    raise ShardmillError(
        f"{row.place} is in no layout of a task: its fields are {found:.200}. The nearest layout "
        f"has {wanted}, and docs/reference/tasks.md lists all"
    )


def _examples(rows: list[_Row], layout: Layout) -> list[Example]:
    """Read the rows in the one way that fits them all. Stop if two ways fit, and disagree."""
    fitting: dict[Reading, list[Example]] = {}
    failures = []
    for reading in layout.readings:
        examples: list[Example] = []
        try:
            for row in rows:
                examples.append(reading(row.fields))
            fitting[reading] = examples
        except ValueError as error:
            failures.append((len(examples), f"{row.place}: {error}"))
    if not fitting:  # the reading that went furthest is the one that the file means
        raise ShardmillError(max(failures, key=lambda failure: failure[0])[1])
    for row, *found in zip(rows, *fitting.values(), strict=True):
        if len({example.answer for example in found}) > 1:
            raise ShardmillError(
                f"{row.place}: its 'answer', {row.fields.get('answer')!r}, may be a choice's text "
                "or its place in the list. Write the place from 0, in 'gold', and call the "
                "question 'query'"
            )
    reading, examples = next(iter(fitting.items()))
    if reading is answer_by_number and _may_count_from_one(examples):
        raise ShardmillError(
            f"{rows[0].place}: none of the {len(rows):,} answers is 0, so they may count from 0 or "
            "from 1. Write them as letters, with A for the first choice"
        )
    return examples


def _may_count_from_one(examples: list[Example]) -> bool:
    """Whether no answer is 0, in so many examples that chance would do that once in a hundred."""
    chance = math.prod(1 - 1 / len(example.pairs()) for example in examples)
    return chance < 0.01 and all(example.answer for example in examples)
