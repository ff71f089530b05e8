"""Parquet. A FileRange counts rows: it holds row groups, or a slice of a giant one."""

import bisect
import itertools
import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.io.files import InputFile
from shardmill.io.inputs import RangeReader, check_unchanged, is_seekable
from shardmill.io.retries import SharedCache
from shardmill.readers.content import FileContent, FileRange
from shardmill.readers.fields import Selector
from shardmill.readers.formats.arrow import as_damage, selector_for, to_rows
from shardmill.readers.options import ReadOptions
from shardmill.readers.rows import BATCH_BYTES, DamagedFileError, RowBatch, skipped_rows
from shardmill.readers.values import MAX_ROW_BYTES, TOO_LARGE, Skip

_BATCH_ROWS = 1024  # also bounds a batch of repeated documents, which the footer makes look small
_SMALLEST_REMOTE_SLICE = 64 << 20  # each worker that shares a row group downloads it
_LARGEST_TAIL = 8 << 20


class _Footer:
    """A file's schema and row groups."""

    def __init__(self, source: Any) -> None:
        try:
            with pq.ParquetFile(source) as file:
                self.metadata, self.schema = file.metadata, file.schema_arrow
        except Exception as error:
            raise as_damage(error, "this Parquet file is truncated or damaged") from None
        self.groups = [self.metadata.row_group(n) for n in range(self.metadata.num_row_groups)]
        self.starts = [0, *itertools.accumulate(group.num_rows for group in self.groups)]
        self._leaves = [column.path for column in self.metadata.schema]

    def columns(self, select: Selector) -> list[int]:
        """The stored columns that hold the selected fields."""
        if select.paths is None:
            return list(range(len(self._leaves)))
        found = set()
        for path in select.paths:
            prefixes = (".".join(path[:length]) for length in range(len(path), 0, -1))
            found.update(next(filter(None, map(self._under, prefixes)), []))
        return sorted(found)

    def _under(self, prefix: str) -> list[int]:
        return [n for n, leaf in enumerate(self._leaves) if f"{leaf}.".startswith(f"{prefix}.")]


# A row group can only be decoded from its start. A worker therefore keeps its position in a giant
# one between ranges, and passes through it once in all, not once for each range.
# By file, group and columns: the row at which the last batch began, that batch, and the later ones.
_paused: dict[tuple[Any, ...], tuple[int, list[pa.RecordBatch], Iterator[pa.RecordBatch]]] = {}


def split(content: FileContent, options: ReadOptions, range_bytes: int) -> list[FileRange]:
    try:
        footer = _footer_of(content.file)
    except DamagedFileError:
        return []  # for the reader to report, which knows whether to fail or skip
    slice_bytes = max(range_bytes, _SMALLEST_REMOTE_SLICE if content.file.is_remote else 0)
    edges, held = {0, footer.starts[-1]}, 0
    for group, start in zip(footer.groups, footer.starts, strict=False):
        if held + group.total_byte_size > range_bytes:
            edges.add(start)
            held = 0
        held += group.total_byte_size
        if group.total_byte_size > 2 * slice_bytes:
            count = min(group.total_byte_size // slice_bytes, group.num_rows)
            edges.update(start + group.num_rows * n // count for n in range(count))
    share = [(row, content.file.size * row // (footer.starts[-1] or 1)) for row in sorted(edges)]
    inner = edges.difference(footer.starts)
    return [
        content.subrange(
            start, stop, size=end - begin, splits_row_group=bool({start, stop} & inner)
        )
        for (start, begin), (stop, end) in itertools.pairwise(share)
    ]


def read(content: FileContent, options: ReadOptions, all_fields: bool) -> Iterator[RowBatch]:
    """Parquet is read from its end, so what only comes as a stream is copied to disk first."""
    wanted = None if all_fields else options
    if content.range.format or (content.is_verbatim and is_seekable(content.file)):
        content.close()
        yield from _read_range(content.range, wanted)
        return
    with tempfile.NamedTemporaryFile(prefix="shardmill-") as copy:
        copy.writelines(content.chunks)
        copy.flush()
        yield from _read_range(content.range, wanted, copy.name)


def _read_range(
    file_range: FileRange, options: ReadOptions | None, copy: str | None = None
) -> Iterator[RowBatch]:
    file, start = file_range.file, file_range.start
    check_unchanged(file)
    footer = _Footer(copy) if copy else _footer_of(file)
    stop = footer.starts[-1] if file_range.stop is None else file_range.stop
    if stop == start:
        return
    select = selector_for(footer.schema, options, file.path)
    columns = footer.columns(select)
    first = bisect.bisect_right(footer.starts, start) - 1
    groups = range(first, bisect.bisect_left(footer.starts, stop))
    source = copy or _open(file, _byte_ranges(footer, groups, columns))
    reader = pq.ParquetFile(
        source,
        metadata=footer.metadata,
        buffer_size=BATCH_BYTES,
        pre_buffer=False,
        page_checksum_verification=True,
    ).reader
    done = 0
    for group in groups:
        rows = range(start + done, min(footer.starts[group + 1], stop))
        for batch in _read_group(file, footer, reader, group, columns, rows):
            count = batch.rows if isinstance(batch, Skip) else len(batch)
            position = file_range.size * (done + count) // (stop - start)
            if isinstance(batch, Skip):
                yield skipped_rows(batch, done, position)
            else:
                yield from to_rows(batch, select, done, position)
            done += count


def _read_group(
    file: InputFile, footer: _Footer, reader: Any, group: int, columns: list[int], rows: range
) -> Iterator[pa.RecordBatch | Skip]:
    """Decode some rows of one row group."""
    if not rows:
        return
    stored = footer.groups[group]
    size = sum(stored.column(n).total_uncompressed_size for n in columns)
    if size > MAX_ROW_BYTES * stored.num_rows:
        yield replace(TOO_LARGE, rows=len(rows))
        return
    key, row = (file, group, *columns), rows.start
    at, last, batches = _paused.pop(key, (rows.stop, [], iter(())))
    try:
        if at > row:
            count = min(max(BATCH_BYTES * stored.num_rows // max(size, 1), 1), _BATCH_ROWS)
            batches = reader.iter_batches(count, [group], columns, use_threads=False)
            at, last = footer.starts[group], []
        for batch in itertools.chain(last, batches):
            if at + len(batch) > row:
                yield batch.slice(row - at, rows.stop - row)
                row = min(at + len(batch), rows.stop)
            if row == rows.stop:
                break
            at += len(batch)
        else:
            raise OSError("it has fewer rows than the footer says")
    except Exception as error:  # a builtin, since this may be closed while Python shuts down
        damage = as_damage(error, "the rest of this row group is damaged")
        yield replace(damage.as_skip(), rows=rows.stop - row)
        return
    if rows.stop < footer.starts[group + 1]:
        _paused.clear()
        _paused[key] = at, [batch], batches


def _read_footer(file: InputFile) -> _Footer:
    # A guess at its size, which usually spares the request that would find it out.
    tail = min(file.size // 256, _LARGEST_TAIL)
    return _Footer(_open(file, [(file.size - tail, file.size)]))


_footer_of = SharedCache(_read_footer, size=8)


def _open(file: InputFile, wanted: list[tuple[int, int]]) -> Any:
    return RangeReader(file, wanted) if file.is_remote else pa.OSFile(os.fsencode(file.path))


def _byte_ranges(footer: _Footer, groups: range, columns: list[int]) -> list[tuple[int, int]]:
    ranges = []
    for group, column in itertools.product(groups, columns):
        chunk = footer.groups[group].column(column)
        start = min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)), default=0)
        ranges.append((start, start + chunk.total_compressed_size))
    return ranges
