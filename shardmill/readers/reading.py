"""Cuts files into ranges, and reads a range in whatever format it has."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

from shardmill.errors import ShardmillError, for_reader, named
from shardmill.readers.content import FileContent, FileRange
from shardmill.readers.formats import (
    FORMATS,
    UNREADABLE,
    detect_format,
    is_binary,
    is_pointer,
    module_of,
)
from shardmill.readers.options import ReadOptions, unescape
from shardmill.readers.rows import (
    DamagedFileError,
    DocumentBatch,
    RowBatch,
    skipped_rows,
    to_documents,
)
from shardmill.readers.values import Skip, Unsanitized, repair
from shardmill.storage.files import InputFile
from shardmill.storage.inputs import is_seekable
from shardmill.storage.stores.hub import resolve_link, reuse_link


def plan_ranges(
    files: Iterable[InputFile], options: ReadOptions, range_bytes: int = 16 << 20
) -> Iterator[FileRange]:
    """Split files into ranges, in order. The documents are the same for any `range_bytes`."""
    for number, file in enumerate(files):
        whole_file = FileRange(number, file, file.size)
        if file.size <= range_bytes:
            yield whole_file
            continue
        ranges = _split(whole_file, options, range_bytes) or [whole_file]
        # Get the download link once. A request from each worker would hit the Hub's rate limit.
        link = resolve_link(file)
        yield from (replace(file_range, link=link) for file_range in ranges)


def read_documents(file_range: FileRange, options: ReadOptions) -> Iterator[DocumentBatch]:
    """Read a range in batches of about a megabyte of text."""
    return as_documents(read_rows(file_range, options), file_range, options)


def as_documents(
    batches: Iterable[RowBatch], file_range: FileRange, options: ReadOptions
) -> Iterator[DocumentBatch]:
    """Turn a range's rows into documents. Stop at a bad row, unless those are to be skipped."""
    end = position = 0
    for rows in batches:
        reached = max(position, min(rows.position, file_range.size))
        batch = to_documents(rows, row_span=rows.end - end, input_bytes=reached - position)
        if batch.problems and options.on_error == "fail":
            number, problem = batch.problems[0]
            raise bad_row_error(file_range, options, rows.unit, number, problem)
        end, position = rows.end, reached
        yield batch


class RecordBatch(NamedTuple):
    """A batch of rows with all their fields."""

    values: list[dict[str, Any]]
    numbers: list[int]  # each record's row, from 0 at the start of the range
    unit: str  # what `numbers` counts: "row", "line" or "record"
    bad_rows: int  # how many were skipped


def read_records(file_range: FileRange, options: ReadOptions) -> Iterator[RecordBatch]:
    """Read rows with all their fields. A document of a text file comes as {"text": ...}."""
    for rows in read_rows(file_range, replace(options, all_fields=True)):
        records, numbers, bad_rows = [], [], 0
        for number, value in zip(rows.numbers.tolist(), rows.values, strict=True):
            if not isinstance(value, Skip):
                records.append(repair(value.value) if isinstance(value, Unsanitized) else value)
                numbers.append(number)
            elif value.problem and options.on_error == "fail":
                raise bad_row_error(file_range, options, rows.unit, number, value.problem)
            elif value.problem:
                bad_rows += value.rows
        yield RecordBatch(records, numbers, rows.unit, bad_rows)


def read_rows(file_range: FileRange, options: ReadOptions) -> Generator[RowBatch, None, None]:
    """Read a range's rows, bad ones too."""
    reuse_link(file_range.file, file_range.link)
    end = 0
    try:
        with closing(FileContent(file_range)) as content:
            content.format = name = file_range.format or _detect(content, options)
            if name in UNREADABLE:
                yield skipped_rows(Skip("unreadable file", UNREADABLE[name]), 0, file_range.size)
                return
            if file_range.format and file_range.start == 0 and not FORMATS[name].ranges_in_rows:
                content.decompress().decode()  # to skip a byte order mark
            for rows in module_of(name).read(content, options):
                end = rows.end
                yield rows
    except MemoryError:
        raise out_of_memory_error(file_range.file) from None
    # Python may close this generator at shutdown, when only built-in names still exist.
    except Exception as error:
        if not isinstance(error, DamagedFileError):
            raise
        yield skipped_rows(error.as_skip(), end, file_range.size)


def format_of(file: InputFile, options: ReadOptions) -> str:
    """Return the format in which a file would be read. This reads its first bytes."""
    with closing(FileContent(FileRange(0, file, file.size))) as content:
        return _detect(content, options)


def out_of_memory_error(file: InputFile) -> ShardmillError:
    return ShardmillError(
        f"{file.path}: ran out of memory on a row of this file. "
        "Allow more memory, use fewer workers, or take its largest rows out"
    )


def bad_row_error(
    file_range: FileRange, options: ReadOptions, unit: str, number: int, problem: str
) -> ShardmillError:
    """Return the error for row `number` of a range. It gives the row or line in the whole file."""
    where = f"{file_range.file.path}, {unit} {_rows_before(file_range, options) + number + 1}"
    return ShardmillError(
        f"{where}: {for_reader(problem)}. To go on without it, use {named('on_error', 'skip')}"
    )


def _split(whole_file: FileRange, options: ReadOptions, range_bytes: int) -> list[FileRange]:
    """Return the ranges of a large file, or an empty list if it must be read from its start."""
    with closing(FileContent(whole_file)) as content:
        content.format = name = _detect(content, options)
    if name in UNREADABLE or not content.is_verbatim or not is_seekable(content.file):
        return []
    split = getattr(module_of(name), "split", None)
    return split(content, options, range_bytes) if split else []


def _detect(content: FileContent, options: ReadOptions) -> str:
    """Return the file's format. This also makes `content` plain UTF-8, unless it is binary."""
    if not is_binary(content.decompress().head):
        content.decode(options.encoding)
    if options.plain_text and not is_pointer(content.head):
        return "text"
    name = detect_format(content.file.path, content.head, options.needs_fields)
    if name == "wide" and "\0" in unescape(options.separator or ""):
        return "text"  # its many zero bytes are separators, so it is not UTF-16
    return name


def _rows_before(file_range: FileRange, options: ReadOptions) -> int:
    """Count the rows before a range. That reads the file up to there, so only errors call it."""
    name = file_range.format
    if not name or file_range.start == 0 or FORMATS[name].ranges_in_rows:
        return file_range.start
    if shortcut := getattr(module_of(name), "rows_before", None):
        return shortcut(file_range)
    before = replace(file_range, start=0, stop=file_range.start)
    return max((rows.end for rows in read_rows(before, options)), default=0)
