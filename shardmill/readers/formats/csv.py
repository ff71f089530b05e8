"""CSV and TSV, as spreadsheets and scripts write them. csv_layout.py finds the header."""

import csv
import io
import itertools
import re
from collections import deque
from collections.abc import Iterator
from typing import Any

from shardmill.errors import ShardmillError, named
from shardmill.readers.content import FileContent, suffix_of
from shardmill.readers.fields.selector import choose_selector, wanted_names
from shardmill.readers.formats.csv_layout import DELIMITER_HINT, CsvLayout, find_layout
from shardmill.readers.options import ReadOptions
from shardmill.readers.rows import BATCH_BYTES, DamagedFileError, ParsedRow, RowBatch, in_batches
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
_UNDECODED = re.compile("[\udc80-\udcff]")


def read(content: FileContent, options: ReadOptions, all_fields: bool) -> Iterator[RowBatch]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    layout = find_layout(content, options)
    if layout is None:
        nothing = ((0, BLANK, len(chunk)) for chunk in content.chunks)
        return in_batches(nothing, content.position, "line")
    # A column of numbers is not a candidate for the only text column, unless it is named as such.
    wanted = wanted_names(options)
    example = {
        name: "" if name.lower() in wanted or layout.holds_text(n) else 0
        for n, name in enumerate(layout.names)
    }
    try:
        select = choose_selector([example], None if all_fields else options, content.file.path)
    except ShardmillError as error:
        if options.header is None and any(row.follows_gap for row in layout.body[:5]):
            error.args = (
                f"{error}. If that row is a title, give the header's line with {named('header')}",
            )
        raise
    return in_batches(_parse_rows(content, layout, options), content.position, "line", select)


def _parse_rows(
    content: FileContent, layout: CsvLayout, options: ReadOptions
) -> Iterator[ParsedRow]:
    lines, names, needed = _Lines(content), layout.names, layout.needed
    splitter = _Splitter(content.file.path, lines, layout, options.quoting)
    body = layout.header.line + layout.has_header
    while True:
        number, lines.held = lines.count, 0
        try:
            if not (line := lines.read()):
                return
            if number >= body and len(names) == 1 and line.isspace() and line.strip("\r\n"):
                value = EMPTY  # a row of spaces looks empty, and only quotes make it a text
            elif number >= body:
                value = _record(names, splitter.cells(line), needed)
            elif number == layout.header.line:
                value, _ = BLANK, splitter.cells(line)
            else:
                value = _TITLE if line.strip() and not DELIMITER_HINT.match(line) else BLANK
        except csv.Error as error:
            end = f", which runs to line {lines.count}" if lines.count > number + 1 else ""
            advice = (
                f"check the quotes in this row{end}, or if they are text, give "
                f"{named('quoting', 'none')}"
            )
            value = Skip("malformed", f"malformed CSV ({error}); {advice}")
        except OverflowError:
            yield number, TOO_LARGE, BATCH_BYTES
            problem = "no row can be told from the next after one that large"
            raise DamagedFileError(problem) from None
        line = ""  # it may be huge
        yield number, value, lines.held


def _record(names: list[str], cells: list[str], needed: int) -> Any:
    if not cells or cells == ["\x1a"]:  # DOS ends a file with Ctrl-Z
        return BLANK
    if len(cells) > 1 and not any(cells):
        return EMPTY
    # In a table of one column, a delimiter at the end of a line may well be part of its text.
    if len(cells) < needed or any(cells[len(names) :]) or len(names) == 1 < len(cells):
        if not "".join(cells).strip().strip("\x1a"):
            return BLANK if len(cells) == 1 else EMPTY
        problem = f"this row has {len(cells)} cells, and the header {len(names)}"
        return Skip("malformed", problem + "; put its text in quotes" * (len(cells) > len(names)))
    if any(map(_UNDECODED.search, itertools.filterfalse(str.isascii, cells))):
        return record_of(names, (decode(cell.encode(errors="surrogateescape")) for cell in cells))
    return dict(zip(names, cells, strict=False))


class _Splitter:
    """Splits rows into cells. Much TSV has no quoting: there a quote is just a character.

    The two readings agree until a cell opens with a quote, and that is where it is settled.
    """

    def __init__(self, path: str, lines: "_Lines", layout: CsvLayout, quoting: str | None) -> None:
        self._path, self._lines, self._layout, self._quoting = path, lines, layout, quoting
        self._delimiter, self._is_padded = layout.delimiter, layout.is_padded
        self._has_stray_quote = False  # inside an unquoted cell, where no CSV writer leaves one
        self._reader = self._new_reader()
        edge, space = re.escape(layout.delimiter), " *" * self._is_padded
        self._opening = re.compile(rf'(?:^|{edge}){space}"')
        self._quoted_cell = re.compile(
            rf'(?<![^{edge}\r\n]){space}"([^"]*+(?:""[^"]*+)*+)(?:"(?![^{edge}\r\n])|(\Z))'
        )

    def cells(self, line: str) -> list[str]:
        """The cells of the row that begins with `line`."""
        if '"' in line and self._quoting is None:
            if self._opening.search(line):
                self._quoting = self._settle(line)
            self._has_stray_quote = True
        if '"' in line and self._quoting == "csv":
            self._lines.again = line
            cells = next(self._reader)
            if self._lines.held > BATCH_BYTES:  # it keeps four times its longest cell
                self._reader = self._new_reader()
            return cells
        cells = line.split(self._delimiter) if (line := line.rstrip("\r\n")) else []
        return [cell.lstrip(" ") for cell in cells] if self._is_padded else cells

    def _new_reader(self) -> Iterator[list[str]]:
        dialect: dict[str, Any] = {"skipinitialspace": self._is_padded, "strict": True}
        return csv.reader(iter(self._lines.read, ""), delimiter=self._delimiter, **dialect)

    def _settle(self, line: str) -> str:
        layout, number = self._layout, self._lines.count
        if layout.has_header and number == layout.header.line + 1:
            return "csv"
        text = line[:BATCH_BYTES] if len(line) >= BATCH_BYTES else line + self._lines.ahead()
        is_cut = len(text) >= BATCH_BYTES
        is_stray, is_quoted, end = self._has_stray_quote, False, 0
        for cell in self._quoted_cell.finditer(text):
            if cell[2] is None or is_cut:  # or it is never closed
                is_stray |= '"' in text[end : cell.start()]
                is_quoted = is_quoted or self._needs_quotes(cell)
                end = cell.end()
        is_stray |= '"' in text[end:]

        is_csv = suffix_of(self._path) == ".csv"
        if (layout.delimiter != "\t") if layout.width > 1 else is_csv:  # here quoting is the rule
            if is_quoted or not is_stray or not end:
                return "csv"
        elif is_quoted != is_stray:
            return "csv" if is_quoted else "none"
        start = self._opening.search(line).end() - 1  # type: ignore[union-attr]
        raise ShardmillError(
            f"{self._path}, line {number}: the quote in {line[start : start + 30].rstrip()!r} may "
            f"enclose a cell, or be part of its text. Say which with {named('quoting', 'csv')} or "
            f"{named('quoting', 'none')}"
        )

    def _needs_quotes(self, cell: re.Match[str]) -> bool:
        """Whether a quoted cell has doubled quotes, or would not fit the table if read as typed."""
        if '""' in cell[0]:
            return True
        if "\n" not in cell[1] and self._delimiter not in cell[1]:
            return False
        text = cell.string
        start, stop = text.rfind("\n", 0, cell.start()) + 1, text.find("\n", cell.end())
        lines = filter(None, re.split("[\r\n]", text[start : stop if stop > 0 else None]))
        widths = range(self._layout.needed, self._layout.width + 1)
        return any(line.count(self._delimiter) + 1 not in widths for line in lines)


class _Lines:
    """Lines with their ends as they are. Raises OverflowError once a row is past the limit."""

    def __init__(self, content: FileContent) -> None:
        self.count = 0
        self.held = 0  # characters in the current row
        self.again = ""  # a line that was read, and is to be given once more
        self._text = io.TextIOWrapper(content.as_file(), "utf-8", "surrogateescape", newline="")
        self._ahead: deque[str] = deque()
        self._damage: DamagedFileError | None = None  # met while looking ahead

    def read(self) -> str:
        """The next line, or nothing at the end."""
        if line := self.again:
            self.again = ""
        elif line := self._part():
            self.count += 1
            if self.held > BATCH_BYTES or (len(line) == BATCH_BYTES and line[-1] not in "\r\n"):
                # The csv module would hold it all, at four bytes a character, before refusing it.
                data = gather(self._rest(line, self.held > 0), MAX_ROW_BYTES - self.held)
                if data is None:
                    raise OverflowError
                line = data.decode(errors="surrogateescape")
            self.held += len(line)
        return line

    def ahead(self) -> str:
        """About a megabyte of what follows, which is still to be read."""
        size = 0
        try:
            while size < BATCH_BYTES and (part := self._text.readline(BATCH_BYTES)):
                self._ahead.append(part)
                size += len(part)
        except DamagedFileError as damage:
            self._damage = damage
        return "".join(self._ahead)

    def _part(self) -> str:
        if self._ahead:
            return self._ahead.popleft()
        if self._damage:
            raise self._damage
        return self._text.readline(BATCH_BYTES)

    def _rest(self, part: str, in_quotes: bool) -> Iterator[bytes]:
        """The parts of a long line, or of a long quoted cell."""
        while part:
            yield part.encode(errors="surrogateescape")
            in_quotes = in_quotes and '"' not in part.replace('""', "")
            is_complete = part[-1] in "\r\n"
            if is_complete and not in_quotes:
                return
            part = self._part()
            self.count += is_complete and bool(part)
