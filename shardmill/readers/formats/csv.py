"""Reads CSV and TSV as spreadsheets and scripts write them.

Python's `csv` parses the quoted rows. This module adds what it lacks: deciding whether quotes are
quoting or text, line numbers for bad rows, and the size limit. csv_layout.py finds the header.
"""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from shardmill.errors import SettingName, ShardmillError, StoredMessage, named
from shardmill.readers.content import FileContent, suffix_of
from shardmill.readers.fields.selector import choose_selector, wanted_names
from shardmill.readers.formats.csv_layout import DELIMITER_HINT, THOUSANDS, CsvLayout, find_layout
from shardmill.readers.options import ReadOptions
from shardmill.readers.rows import (
    BATCH_BYTES,
    DamagedFileError,
    ParsedRow,
    RowBatch,
    in_batches,
    peek,
)
from shardmill.readers.values import (
    BLANK,
    EMPTY,
    MAX_ROW_BYTES,
    TOO_LARGE,
    Skip,
    decode,
    gather,
    record_of,
)

_TITLE = Skip("above the header")
_UNDECODED = re.compile("[\udc80-\udcff]")  # what "surrogateescape" makes of invalid bytes


def read(content: FileContent, options: ReadOptions) -> Iterator[RowBatch]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    layout = find_layout(content, options)
    if layout is None:
        nothing = ((0, BLANK, len(chunk)) for chunk in content.chunks)
        return in_batches(nothing, content.position, "line")
    # Choose the text's column from an example record. A column of numbers gets a number there, so
    # that it is not taken for the text unless its name says so.
    wanted = wanted_names(options)
    example = {
        name: "" if name.lower() in wanted or layout.holds_text(n) else 0
        for n, name in enumerate(layout.names)
    }
    try:
        select = choose_selector([example], options, content.file.path)
    except ShardmillError as error:
        if options.header is None and any(row.follows_gap for row in layout.body[:5]):
            advice = f"If that row is a title, give the header's line with {named('header')}"
            raise ShardmillError(f"{error}. {advice}") from None
        raise
    select = replace(select, example=dict.fromkeys(layout.names, ""))
    rows = _parse_rows(content, layout, options)
    if unclear := layout.with_unclear_points(options.record_fields or ()):
        rows = _refusing_thousands(rows, unclear, content.file.path)
    batches = in_batches(rows, content.position, "line", select)
    return (replace(batch, has_types=False) for batch in batches)


def _parse_rows(
    content: FileContent, layout: CsvLayout, options: ReadOptions
) -> Iterator[ParsedRow]:
    lines, names, min_cells = _Lines(content), layout.names, layout.min_cells
    splitter = _Splitter(content.file.path, lines, layout, options.quoting)
    body = layout.header.line + (1 if layout.has_header else 0)  # the first line of data
    while True:
        number, lines.row_size = lines.count, 0
        try:
            if not (line := lines.read()):
                return
            if number >= body and len(names) == 1 and line.isspace() and line.strip("\r\n"):
                value = EMPTY  # a row of spaces is a text only if it is quoted
            elif number >= body:
                value = _record(names, splitter.cells(line), min_cells)
            elif number == layout.header.line:
                splitter.cells(line)  # a quoted header may take several lines
                value = BLANK
            else:
                value = _TITLE if line.strip() and not DELIMITER_HINT.match(line) else BLANK
        except csv.Error as error:
            end = f", which runs to line {lines.count}" if lines.count > number + 1 else ""
            advice = StoredMessage(
                f"check the quotes in this row{end}, or if they are text, give ",
                SettingName("quoting", "none"),
            )
            value = Skip("malformed", StoredMessage(f"malformed CSV ({error}); ", advice))
        except OverflowError:
            yield number, TOO_LARGE, BATCH_BYTES
            problem = "no row can be told from the next after one that large"
            raise DamagedFileError(problem) from None
        line = ""  # free it now, since it may be huge
        yield number, value, lines.row_size


def _refusing_thousands(
    rows: Iterator[ParsedRow], names: list[str], path: str
) -> Iterator[ParsedRow]:
    """Stop at a number such as 1.200 in these columns."""
    for row in rows:
        number, record, _ = row
        for name in names if isinstance(record, dict) else ():
            if THOUSANDS.fullmatch(cell := str(record.get(name)).strip()):
                raise ShardmillError(
                    f"{path}, line {number + 1}: the point in {name} = {cell} may mark thousands, "
                    "as it does in many tables with ; or decimal commas. Save the table with , "
                    "between its cells, and with numbers such as 1200 and 1.5"
                )
        yield row


def _record(names: list[str], cells: list[str], min_cells: int) -> Any:
    """Make a record of a row's cells, or a Skip if they are empty or do not fit the header."""
    if not cells or cells == ["\x1a"]:  # DOS ends a file with Ctrl-Z
        return BLANK
    if len(cells) > 1 and not any(cells):
        return EMPTY
    # In a table of one column, a delimiter at the end of a line may well be part of its text.
    if len(cells) < min_cells or any(cells[len(names) :]) or len(names) == 1 < len(cells):
        if not "".join(cells).strip().strip("\x1a"):
            return BLANK if len(cells) == 1 else EMPTY
        problem = f"this row has {len(cells)} cells, and the header {len(names)}"
        if len(cells) > len(names):
            problem += "; put its text in quotes"
        return Skip("malformed", problem)
    if any(map(_UNDECODED.search, itertools.filterfalse(str.isascii, cells))):
        return record_of(names, (decode(cell.encode(errors="surrogateescape")) for cell in cells))
    return dict(zip(names, cells, strict=False))


class _Splitter:
    """Splits rows into cells, and decides whether quotes enclose cells or are text.

    Many TSV files have no quoting. Both readings give the same cells until a cell begins with a
    quote, so the decision waits until then.
    """

    def __init__(self, path: str, lines: "_Lines", layout: CsvLayout, quoting: str | None) -> None:
        self._path, self._lines, self._layout, self._quoting = path, lines, layout, quoting
        self._delimiter, self._is_padded = layout.delimiter, layout.is_padded
        self._has_stray_quote = False  # one inside an unquoted cell, which no CSV writer produces
        self._reader = self._new_reader()
        edge = re.escape(layout.delimiter)
        space = " *" if self._is_padded else ""
        self._opening = re.compile(rf'(?:^|{edge}){space}"')
        # Group 1 is the cell's text. Group 2 matches if the text ends before a closing quote.
        self._quoted_cell = re.compile(
            rf'(?<![^{edge}\r\n]){space}"([^"]*+(?:""[^"]*+)*+)(?:"(?![^{edge}\r\n])|(\Z))'
        )

    def cells(self, line: str) -> list[str]:
        """Return the cells of the row that begins with `line`, and may span more lines."""
        if '"' in line and self._quoting is None:
            if self._opening.search(line):
                self._quoting = self._detect_quoting(line)
            self._has_stray_quote = True
        if '"' in line and self._quoting == "csv":
            self._lines.pushed_back = line
            cells = next(self._reader)
            if self._lines.row_size > BATCH_BYTES:  # free its buffer, 4 times the longest cell
                self._reader = self._new_reader()
            return cells
        line = line.rstrip("\r\n")
        cells = line.split(self._delimiter) if line else []
        return [cell.lstrip(" ") for cell in cells] if self._is_padded else cells

    def _new_reader(self) -> Iterator[list[str]]:
        return csv.reader(
            iter(self._lines.read, ""),
            delimiter=self._delimiter,
            skipinitialspace=self._is_padded,
            strict=True,
        )

    def _detect_quoting(self, line: str) -> str:
        """Return "csv" or "none" from this line and the megabyte after it, or stop if unclear."""
        layout, number = self._layout, self._lines.count
        if layout.has_header and number == layout.header.line + 1:
            return "csv"
        text = line[:BATCH_BYTES] if len(line) >= BATCH_BYTES else line + self._lines.ahead()
        is_cut = len(text) >= BATCH_BYTES
        # A stray quote shows that quotes are text. A cell that needs its quotes shows the opposite.
        has_stray, needs_quotes, end = self._has_stray_quote, False, 0
        for cell in self._quoted_cell.finditer(text):
            is_closed = cell[2] is None
            if is_closed or is_cut:
                has_stray |= '"' in text[end : cell.start()]
                needs_quotes = needs_quotes or self._needs_quotes(cell)
                end = cell.end()
        has_stray |= '"' in text[end:]

        is_named_csv = suffix_of(self._path) == ".csv"
        is_usually_quoted = layout.delimiter != "\t" if layout.width > 1 else is_named_csv
        if is_usually_quoted:
            if needs_quotes or not has_stray or not end:
                return "csv"
        elif needs_quotes != has_stray:
            return "csv" if needs_quotes else "none"
        start = self._opening.search(line).end() - 1  # type: ignore[union-attr]
        raise ShardmillError(
            f"{self._path}, line {number}: the quote in {line[start : start + 30].rstrip()!r} may "
            f"enclose a cell, or be part of its text. Say which with {named('quoting', 'csv')} or "
            f"{named('quoting', 'none')}"
        )

    def _needs_quotes(self, cell: re.Match[str]) -> bool:
        """Whether a cell has doubled quotes, or its rows fit the table only if it is quoted."""
        if '""' in cell[0]:
            return True
        if "\n" not in cell[1] and self._delimiter not in cell[1]:
            return False
        text = cell.string
        start, stop = text.rfind("\n", 0, cell.start()) + 1, text.find("\n", cell.end())
        lines = filter(None, re.split("[\r\n]", text[start : stop if stop > 0 else None]))
        widths = range(self._layout.min_cells, self._layout.width + 1)
        return any(line.count(self._delimiter) + 1 not in widths for line in lines)


class _Lines:
    """Reads lines with their line ends, and raises OverflowError once a row exceeds the limit."""

    def __init__(self, content: FileContent) -> None:
        self.count = 0  # lines read so far
        self.row_size = 0  # characters read of the current row
        self.pushed_back = ""  # a line that `read` must return once more
        text = io.TextIOWrapper(content.as_file(), "utf-8", "surrogateescape", newline="")
        # Each part is a line, or the next megabyte of a longer one.
        self._parts: Iterator[str] = iter(partial(text.readline, BATCH_BYTES), "")

    def read(self) -> str:
        """Return the next line, or "" at the end of the file."""
        if line := self.pushed_back:
            self.pushed_back = ""
        elif line := next(self._parts, ""):
            self.count += 1
            is_cut = len(line) == BATCH_BYTES and line[-1] not in "\r\n"
            if self.row_size > BATCH_BYTES or is_cut:
                # Check a long row's size here. `csv` would first hold it, at 4 bytes a character.
                parts = self._rest(line, in_quotes=self.row_size > 0)
                data = gather(parts, MAX_ROW_BYTES - self.row_size)
                if data is None:
                    raise OverflowError
                line = data.decode(errors="surrogateescape")
            self.row_size += len(line)
        return line

    def ahead(self) -> str:
        """Return about the next megabyte, without using it up."""
        first, rest = peek(self._parts, len, BATCH_BYTES)
        self._parts = itertools.chain(iter(first), rest)  # `iter` frees the list once it is read
        return "".join(first)

    def _rest(self, part: str, in_quotes: bool) -> Iterator[bytes]:
        """Yield the parts of a long line, or of a long quoted cell."""
        while part:
            yield part.encode(errors="surrogateescape")
            in_quotes = in_quotes and '"' not in part.replace('""', "")
            is_complete = part[-1] in "\r\n"
            if is_complete and not in_quotes:
                return
            part = next(self._parts, "")
            if is_complete and part:
                self.count += 1
