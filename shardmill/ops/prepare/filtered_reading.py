"""Reads the rows of files in a worker, and keeps those that pass `--where` and then `filter=`.

This only applies the two tests, which are in ../where.py and ../filter_function.py, and takes the
fields that kept_fields.py asks for.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import unquote

from shardmill.errors import ShardmillError
from shardmill.ops.filter_function import ASKED_TWICE, PortableFunction, rejection
from shardmill.ops.prepare.kept_fields import KeptFields, Values
from shardmill.ops.where import Where
from shardmill.readers import DocumentBatch, FileRange, ReadOptions
from shardmill.readers.fields.kept import Cell
from shardmill.readers.reading import as_documents, read_rows
from shardmill.readers.rows import RowBatch
from shardmill.readers.values import Skip, Unsanitized, repair

_PARTITION = re.compile(r"/([^/=]+)=([^/]*)(?=/)")


@dataclass(frozen=True)
class FilteredReader:
    """Reads whole rows, and keeps the text of those that pass.

    `read` and `apply` are separate, so that the user's function never runs in a download's thread.
    """

    where: Where | None
    function: PortableFunction | None
    kept: KeptFields

    def read(self, part: FileRange, options: ReadOptions) -> Iterator[RowBatch]:
        """Read each row's text, and the fields that are needed. A function gets them all."""
        paths = (*(self.where.paths if self.where else ()), *self.kept.paths)
        options = replace(
            options,
            with_records=True,
            record_fields=None if self.function else paths,
            exact_numbers=bool(self.kept.paths),
        )
        return read_rows(part, options)

    def apply(
        self, batches: Iterator[RowBatch], part: FileRange, options: ReadOptions
    ) -> Iterator[DocumentBatch]:
        """Yield the documents of the batches that `read` gave."""
        partition, tally = partition_fields(part.file.path), Counter[str]()
        kept: dict[int, Values] = {}
        filtered = (self._filtered(rows, partition, tally, kept) for rows in batches)
        for documents in as_documents(filtered, part, options):
            yield replace(documents, tally=dict(tally), kept=dict(kept))
            tally.clear()
            kept.clear()

    def _filtered(
        self,
        rows: RowBatch,
        partition: dict[str, Any],
        tally: Counter[str],
        kept: dict[int, Values],
    ) -> RowBatch:
        """Return each row's text or Skip, and put its kept fields in `kept`, by its number."""
        pairs = list(map(record_and_text, rows.values))
        if not self.kept.paths:
            return replace(rows, values=self._texts_or_skips(pairs, partition, tally))
        # The fields are taken first, since a user's function may change those that are nested.
        in_folders, taken = _as_cells(partition), []
        for record, _ in pairs:
            fields = record if isinstance(record, dict) else {}
            fields = fields if rows.has_types else _as_cells(fields)
            taken.append(self.kept.values(in_folders | fields, tally))
        texts = self._texts_or_skips(pairs, partition, tally)
        for at, (number, values) in enumerate(zip(rows.numbers.tolist(), taken, strict=True)):
            if not isinstance(values, Skip):
                kept[number] = values
            elif not isinstance(texts[at], Skip):
                texts[at] = values
        return replace(rows, values=texts)

    def _texts_or_skips(
        self, rows: list[tuple[Any, Any]], partition: dict[str, Any], tally: Counter[str]
    ) -> list[Any]:
        if not (self.where or self.function):
            return [text for _, text in rows]
        values, asked_twice = [], 0
        for record, text in rows:
            if partition and isinstance(record, dict):
                record = partition | record
            skip = record if isinstance(record, Skip) else None
            if not skip and self.where:
                skip = self.where.rejection(record, tally)
            if not skip and self.function:
                skip = rejection(self.function.call, dict(record))  # it may change its copy
                if not skip and asked_twice < ASKED_TWICE:
                    asked_twice += 1
                    _check_still_kept(self.function, record)
            values.append(skip or text)
        return values


def record_and_text(row: Any) -> tuple[Any, Any]:
    """Return a row's fields and its text. Most readers already give such a pair."""
    if isinstance(row, Unsanitized):
        record, text = record_and_text(row.value)
        return repair(record), Unsanitized(text) if isinstance(text, str) else text
    if isinstance(row, str):  # a document of a text file
        return {"text": row}, row
    return (row, row) if isinstance(row, Skip) else row


def _check_still_kept(function: PortableFunction, record: Any) -> None:
    if rejection(function.call, record):
        raise ShardmillError(
            "filter gave two answers for one row, so the shards would depend on the workers. For "
            "a filter with state or randomness, give the rows as an iterable, such as "
            "shardmill.stream.read(path)"
        )


def _as_cells(record: dict[str, Any]) -> dict[str, Any]:
    return {name: Cell(text) if text else None for name, text in record.items()}


def partition_fields(path: str) -> dict[str, Any]:
    """Return the fields that folders such as lang=en stand for, as Spark and pyarrow write them."""
    return {
        unquote(name): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for name, value in _PARTITION.findall(path)
    }
