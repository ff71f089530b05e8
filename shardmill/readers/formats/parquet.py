"""Reads Parquet. Its ranges count rows, and hold whole row groups or a slice of a giant one.

A row group is read in *batches* of a fixed number of rows. Jobs resume by batch, so that number
depends only on the file. Where a value that is stored once may fill many rows, a batch is decoded
in smaller *pieces*, so that it cannot fill memory.
"""

import bisect
import itertools
import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.readers.content import FileContent, FileRange
from shardmill.readers.fields.selector import Selector
from shardmill.readers.formats.arrow import as_damage, selector_for, to_rows
from shardmill.readers.options import ReadOptions
from shardmill.readers.rows import BATCH_BYTES, DamagedFileError, RowBatch, skipped_rows
from shardmill.readers.values import MAX_ROW_BYTES, TOO_LARGE, Skip
from shardmill.storage.caches.shared import SharedCache
from shardmill.storage.files import InputFile
from shardmill.storage.inputs import RangeReader, check_unchanged, is_seekable

_BATCH_ROWS = 1024
_PIECES_PER_BATCH = 8
_PIECE_BYTES = 64 << 20
_EXPANSION_BYTES = 16 << 20  # how much more than its whole row group a batch may hold
_SMALLEST_REMOTE_SLICE = 64 << 20  # large, as each worker downloads the whole row group
_LARGEST_TAIL = 8 << 20  # bytes fetched from a remote file's end, in the hope of getting its footer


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
        typed = (field.name for field in self.schema if "dictionary<" in str(field.type))
        self.dictionary_columns = {n for name in typed for n in self._under(name)}

    def columns(self, select: Selector) -> list[int]:
        """Return the indices of the stored columns that hold the selected fields."""
        if select.paths is None:
            return list(range(len(self._leaves)))
        found = set()
        for path in select.paths:  # a path may lead into a list or a JSON string, so try prefixes
            prefixes = (".".join(path[:length]) for length in range(len(path), 0, -1))
            found.update(next(filter(None, map(self._under, prefixes)), []))
        return sorted(found)

    def _under(self, prefix: str) -> list[int]:
        """Return the indices of the stored columns of a field and its nested fields."""
        return [n for n, leaf in enumerate(self._leaves) if f"{leaf}.".startswith(f"{prefix}.")]


# A row group can only be decoded from its start. So a worker keeps its place in a giant one from
# one range to the next, and decodes it only once. The key is the file, the group and the columns.
# The value is the first row of the piece that was decoded last, that piece, and the later ones.
_paused: dict[tuple[Any, ...], tuple[int, list[pa.RecordBatch], Iterator[pa.RecordBatch]]] = {}


def split(content: FileContent, options: ReadOptions, range_bytes: int) -> list[FileRange]:
    """Cut between row groups, and inside any that is over twice `range_bytes`."""
    try:
        footer = _footer_of(content.file)
    except DamagedFileError:
        return []  # the reader reports it, and knows whether to fail or skip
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
    inner = edges.difference(footer.starts)

    def bytes_before(row: int) -> int:
        return content.file.size * row // (footer.starts[-1] or 1)  # an estimate

    def reach(stop: int) -> int:
        group = footer.groups[bisect.bisect_left(footer.starts, stop) - 1]
        return _byte_range(group.column(footer.metadata.num_columns - 1))[1]

    return [
        content.subrange(
            start,
            stop,
            size=bytes_before(stop) - bytes_before(start),
            splits_row_group=bool({start, stop} & inner),
            reach=reach(stop),
        )
        for start, stop in itertools.pairwise(sorted(edges))
    ]


def read(content: FileContent, options: ReadOptions) -> Iterator[RowBatch]:
    """Read a range. Parquet's footer is at its end, so a file that cannot seek is copied first."""
    if content.range.format or (content.is_verbatim and is_seekable(content.file)):
        content.close()
        yield from _read_range(content.range, options)
        return
    with tempfile.NamedTemporaryFile(prefix="shardmill-") as copy:
        copy.writelines(content.chunks)
        copy.flush()
        yield from _read_range(content.range, options, copy.name)


def _read_range(
    file_range: FileRange, options: ReadOptions, copy: str | None = None
) -> Iterator[RowBatch]:
    """Read a range's rows, from the local file `copy` if there is one."""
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
    wanted = (_byte_range(footer.groups[group].column(n)) for group in groups for n in columns)
    reader = pq.ParquetFile(
        copy or _open(file, list(wanted)),
        metadata=footer.metadata,
        buffer_size=BATCH_BYTES,
        pre_buffer=False,
        page_checksum_verification=True,
    ).reader
    for group in groups:
        rows = range(max(footer.starts[group], start), min(footer.starts[group + 1], stop))
        if not rows:
            continue
        stored = _RowGroup(footer, group, columns)
        pieces = _read_group(file, reader, stored, rows)
        for batch, edge in _in_batches(pieces, select, stored, rows, start):
            batch.position = file_range.size * (edge - start) // (stop - start)
            yield batch


class _RowGroup:
    """The wanted columns of one row group, and the number of rows in each of its batches."""

    def __init__(self, footer: _Footer, number: int, columns: list[int]) -> None:
        self.number, self.columns = number, columns
        self.rows = range(footer.starts[number], footer.starts[number + 1])
        chunks = [footer.groups[number].column(n) for n in columns]
        self.size = sum(chunk.total_uncompressed_size for chunk in chunks)
        rows_that_fit = BATCH_BYTES * len(self.rows) // max(self.size, 1)
        self.batch_rows = min(max(rows_that_fit, 1), _BATCH_ROWS)
        encodings = " ".join(itertools.chain(*(chunk.encodings for chunk in chunks)))
        self._may_expand = (
            ("DICTIONARY" in encodings or "DELTA_BYTE_ARRAY" in encodings)
            and self.size * self.batch_rows > _PIECE_BYTES
            and not footer.dictionary_columns.intersection(columns)  # these stay unexpanded
        )

    def decode(self, reader: Any) -> Iterator[pa.RecordBatch]:
        """Yield whole batches, or smaller pieces if the rows may be far larger than stored."""
        # This many rows fit in a piece even if each is as large as the whole stored group.
        safe = max(_PIECE_BYTES // (self.size + 1), 1)
        count = min(safe, self.batch_rows) if self._may_expand else self.batch_rows
        row = decoded = 0
        for piece in reader.iter_batches(count, [self.number], self.columns, use_threads=False):
            yield piece
            if not self._may_expand:
                continue
            size = piece.get_total_buffer_size() + 1
            row, decoded = row + len(piece), decoded + size
            count = max(self.batch_rows // _PIECES_PER_BATCH, safe)
            # Once many rows have had the size that the footer implies, pieces only cost time.
            if row >= 4 * _BATCH_ROWS and 0.5 < decoded * len(self.rows) / row / self.size < 2:
                count = self.batch_rows
            rows_that_fit = 4 * BATCH_BYTES * len(piece) // size + 1
            rows_left_in_batch = self.batch_rows - row % self.batch_rows
            reader.set_batch_size(min(count, rows_that_fit, rows_left_in_batch))


def _in_batches(
    pieces: Iterator[pa.RecordBatch | Skip],
    select: Selector,
    group: _RowGroup,
    rows: range,
    range_start: int,
) -> Iterator[tuple[RowBatch, int]]:
    """Join pieces into batches. Yield each RowBatch, and the row of the file at which it ends.

    A batch whose rows expand too much comes in several parts, which all give the batch's end.
    """
    held: list[pa.RecordBatch] = []
    first = row = rows.start
    size = 0
    for piece in pieces:
        if isinstance(piece, Skip):
            skip = replace(piece, rows=rows.stop - first)
            yield skipped_rows(skip, first - range_start, 0), rows.stop
            return
        into_batch = (first - group.rows.start) % group.batch_rows
        edge = min(first - into_batch + group.batch_rows, rows.stop)
        held.append(piece)
        row, size = row + len(piece), size + piece.get_total_buffer_size()
        if row < edge and size < group.size + _EXPANSION_BYTES:
            continue
        joined = piece if len(held) == 1 else pa.concat_batches(held)
        begin = first
        held, size = [], 0
        for batch in to_rows(joined, select, first - range_start, 0):
            if row < edge and batch.end == row - range_start and first > begin:
                held = [joined.slice(first - begin)]  # this last slice continues in the next piece
            else:
                first = batch.end + range_start
                yield batch, edge


def _read_group(
    file: InputFile, reader: Any, group: _RowGroup, rows: range
) -> Iterator[pa.RecordBatch | Skip]:
    """Decode some rows of one row group. At damage, yield one Skip for all the remaining rows."""
    if group.size > MAX_ROW_BYTES * len(group.rows):
        yield TOO_LARGE
        return
    key, row = (file, group.number, *group.columns), rows.start
    at, last, batches = _paused.pop(key, (rows.stop, [], iter(())))
    try:
        if at > row:  # nothing was paused, or it is already past these rows
            at, last, batches = group.rows.start, [], group.decode(reader)
        for batch in itertools.chain(last, batches):
            if at + len(batch) > row:
                yield batch.slice(row - at, rows.stop - row)
                row = min(at + len(batch), rows.stop)
            if row == rows.stop:
                break
            at += len(batch)
        else:
            raise OSError("it has fewer rows than the footer says")
    # Python may close this generator at shutdown, when only built-in names still exist.
    except Exception as error:
        yield as_damage(error, "the rest of this row group is damaged").as_skip()
        return
    if rows.stop < group.rows.stop:
        _paused.clear()
        _paused[key] = (at, [batch], batches)


def _read_footer(file: InputFile) -> _Footer:
    # Guess the footer's size. That usually saves the request that would ask for it.
    tail = min(file.size // 256, _LARGEST_TAIL)
    return _Footer(_open(file, [(file.size - tail, file.size)]))


_footer_of = SharedCache[InputFile, _Footer](_read_footer, size=8)


def _open(file: InputFile, wanted: list[tuple[int, int]]) -> Any:
    return RangeReader(file, wanted) if file.is_remote else pa.OSFile(os.fsencode(file.path))


def _byte_range(chunk: pq.ColumnChunkMetaData) -> tuple[int, int]:
    """Return where one column of one row group is in the file."""
    start = min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)), default=0)
    return start, start + chunk.total_compressed_size
