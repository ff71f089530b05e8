"""A user's `filter=`: how it judges a row, reaches the workers, and is known on a resume."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import unquote

from shardmill.errors import ShardmillError
from shardmill.ops.prepare.where import Where
from shardmill.ops.user_filter import ASKED_TWICE, PortableFilter, rejection
from shardmill.readers import DocumentBatch, FileRange, ReadOptions, bad_row_error
from shardmill.readers.reading import read_rows
from shardmill.readers.rows import RowBatch, to_documents
from shardmill.readers.values import Skip, Unsanitized, repair

_PARTITION = re.compile(r"/([^/=]+)=([^/]*)(?=/)")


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
