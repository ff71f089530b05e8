"""A table's delimiter and header, from its first rows.

The header is the first row of names, and only a title may stand above it. Where a row could also be
a document, the job stops and asks for --header.
"""

import csv
import io
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from shardmill.errors import ShardmillError, named
from shardmill.readers.content import HEAD_BYTES, FileContent, suffix_of
from shardmill.readers.fields.sample import TEXT_NAME
from shardmill.readers.fields.selector import wanted_names
from shardmill.readers.options import ReadOptions

DELIMITER_HINT = re.compile(r'"?sep=([^"\r\n])"?[,;\t]*(?:[\r\n]+|$)', re.I)  # Excel's first line

_TITLE_ROWS = 20
_COLUMN_TITLE_ROWS = 3
_SAMPLE_ROWS = 200
_NUMBER = re.compile(r"\s*[-+]?[\d.,]*\d([eE][-+]?\d+)?\s*")
_NAME = re.compile(r"[^\s,;|!?]{0,40}( [^\s,;|!?]+){0,3}(?<!\.)")


class SampleRow(NamedTuple):
    line: int  # from 0
    cells: list[str]
    follows_gap: bool  # there is a blank line above it

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def holds_names(self) -> bool:
        names = [cell.strip() for cell in self.cells]
        return all(_NAME.fullmatch(name) and not _NUMBER.fullmatch(name) for name in names)

    @property
    def names_text(self) -> bool:
        """Whether its one cell is a word such as `story` or `review_text`."""
        name = self.cells[0].strip()
        return self.filled == 1 and name.isidentifier() and bool(TEXT_NAME.fullmatch(name))

    @property
    def is_padded(self) -> bool:
        return any(cell.startswith(" ") for cell in self.cells[1:])

    def has_any(self, wanted: Collection[str]) -> bool:
        return any(cell.strip().lower() in wanted for cell in self.cells)


@dataclass(frozen=True)
class CsvLayout:
    """One reading of a table's first rows."""

    delimiter: str
    rows: list[SampleRow]  # without the blank ones
    start: int = 0  # the index of the header, or with none, of the first row
    has_header: bool = True

    @property
    def header(self) -> SampleRow:
        return self.rows[self.start]

    @property
    def body(self) -> list[SampleRow]:
        return self.rows[self.start + self.has_header :]

    @property
    def width(self) -> int:
        return len(self.header.cells)

    @property
    def names(self) -> list[str]:
        names: dict[str, None] = {}
        for n, cell in enumerate(self.header.cells, 1):
            name = cell.strip() if self.has_header else ""
            name = name if name and name not in names else f"column{n}"
            names[name + "_" * (name in names)] = None
        return list(names)

    @property
    def needed(self) -> int:
        """How many cells a row must have: trailing delimiters are optional."""
        cells = enumerate(self.header.cells, 1)
        return max((n for n, cell in cells if cell.strip()), default=1)

    @property
    def fits_body(self) -> bool:
        """Whether most rows below the header have its cells."""
        needed, width = self.needed, self.width
        fit = sum(needed <= len(row.cells) and not any(row.cells[width:]) for row in self.body)
        return 2 * fit > len(self.body)

    @property
    def is_padded(self) -> bool:
        """Notice `id, text`. Spaces belong to the text unless the header and most rows agree."""
        spaced = [cell.startswith(" ") for cell in self.header.cells[1:]]
        padded = sum(row.is_padded for row in self.body)
        return self.has_header and self.width > 1 and all(spaced) and 2 * padded > len(self.body)

    @property
    def has_numbers(self) -> bool:
        """Whether a column holds only numbers, above which names are no row of data."""
        columns = zip(*(row.cells for row in self.body), strict=False)
        return len(self.body) > 1 and any(all(map(_NUMBER.fullmatch, it)) for it in columns)

    def holds_text(self, column: int) -> bool:
        cells = [row.cells[column] for row in self.body if column < len(row.cells)]
        return not self.body or not all(map(_NUMBER.fullmatch, filter(str.strip, cells)))


def find_layout(content: FileContent, options: ReadOptions) -> CsvLayout | None:
    """None for a file with nothing in it."""
    path, head = content.file.path, content.head.decode(errors="replace")
    delimiters, first = ",;\t|" if suffix_of(path) == ".csv" else "\t,;|", 0
    if hint := DELIMITER_HINT.match(head):
        delimiters, first = hint[1], 1
    if isinstance(options.header, int):
        first = options.header - 1
    dialects = [(delimiter, options.quoting != "none") for delimiter in delimiters]
    dialects += [("\t", False)] if "\t" in delimiters and not options.quoting else []
    is_complete = len(content.head) < HEAD_BYTES
    layouts = [_sample(head, first, is_complete, *dialect) for dialect in dialects]
    if isinstance(options.header, int) and not any(row.line == first for row in layouts[0].rows):
        raise ShardmillError(
            f"{path}: {named('header')} {options.header} names a line that holds no row"
        )
    if not layouts[0].rows and is_complete:
        return None
    if not (layouts := [layout for layout in layouts if layout.rows]):
        raise ShardmillError(f"{path} begins with blank lines only: remove them")

    wanted = {name.lower() for name in wanted_names(options)}
    wanted |= {part for name in wanted for part in name.split(",")}
    if options.header is not None:
        tables = [layout for layout in layouts if layout.width > 1]
        if options.header == "none":
            layouts = [replace(layout, has_header=False) for layout in layouts]
            tables = [it for it in layouts if it.width > 1 and it.fits_body]
            tables = [it for it in tables if not it.header.is_padded]  # or it is a sentence
        return _best(tables, wanted) if tables else _one_column(layouts)
    tables = [table for layout in layouts if (table := _as_table(layout, wanted))]
    layout = _best(tables, wanted) if tables else _as_column(_one_column(layouts), wanted)
    if not _is_plain(layout, wanted):
        raise _in_doubt(path, layout)
    return layout


def _as_table(layout: CsvLayout, wanted: set[str]) -> CsvLayout | None:
    """Find the first row of several cells that the rows below it fit, and that is no title."""
    first, may_be_column = None, False
    for start, row in enumerate(layout.rows[:_TITLE_ROWS]):
        table, is_named = replace(layout, start=start), row.has_any(wanted)
        if len(row.cells) == 1:
            may_be_column |= is_named or row.names_text  # whose sentences have commas
            continue
        if not (table.fits_body or (start == 0 and (is_named or not table.body))):
            continue
        # A title may have as many cells as the table, as `Source,web` has above `id,text`.
        stands_out = row.holds_names and (row.follows_gap or table.has_numbers)
        if is_named and (stands_out or not first):
            return table
        # A spreadsheet pads a title with empty cells, and a sentence has a space after its comma.
        is_title = not row.cells[-1].strip() and row.filled < max(2, table.width - 1)
        is_sentence = row.is_padded and not (table.is_padded and row.holds_names)
        if not (first or is_title or is_sentence or (may_be_column and not stands_out)):
            first = table
    is_one_column = layout.width > 1 and layout.needed == 1  # with a delimiter after each cell
    return first or (layout if is_one_column and layout.fits_body else None)


def _as_column(layout: CsvLayout, wanted: set[str]) -> CsvLayout:
    """Find the row that names the text. With one column, nothing else shows a header."""
    rows = layout.rows[: _COLUMN_TITLE_ROWS + 1]
    headers = [n for n, row in enumerate(rows) if row.has_any(wanted)]
    headers += [n for n, row in enumerate(rows) if row.names_text]
    return replace(layout, start=headers[0] if headers else 0)


def _is_plain(layout: CsvLayout, wanted: set[str]) -> bool:
    """Whether the header is plainly no document, and each row above it plainly a title."""
    header, above = layout.header, layout.rows[: layout.start]
    is_names = header.names_text if layout.needed == 1 else header.holds_names
    if not (is_names or header.has_any(wanted)):
        return False
    if layout.has_numbers:
        return True
    if any(row.names_text for row in above):
        return False
    if layout.width == 1:  # a title is a phrase, or stands apart
        stands_apart = len(above) == 1 and header.follows_gap
        return stands_apart or all(" " in row.cells[0] for row in above)
    full = (row for row in above if row.filled == layout.width and not row.is_padded)
    return not any(row.holds_names for row in full)


def _in_doubt(path: str, layout: CsvLayout) -> ShardmillError:
    top, header = layout.rows[0], layout.header
    lines = " or ".join(f"{named('header')} {n}" for n in sorted({top.line + 1, header.line + 1}))
    shown = layout.delimiter.join(header.cells)[:40]
    return ShardmillError(
        f"{path}: cannot tell whether line {header.line + 1} ({shown!r}) is the header. If there "
        f"is no header, give {named('header', 'none')}, or else its line, such as {lines}"
    )


def _sample(head: str, first: int, is_complete: bool, delimiter: str, quoted: bool) -> CsvLayout:
    """The rows from line `first` on, as this dialect reads them."""
    lines = io.StringIO(head, newline="").readlines()[first:]
    quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting)  # type: ignore[arg-type]
    spacing = "\r\r\n" in head  # Python on Windows leaves a blank line after every row
    rows: list[SampleRow] = []
    line = filled_to = 0
    with suppress(csv.Error):
        for cells in reader:
            row = SampleRow(first + line, cells, line - filled_to > spacing)
            line = reader.line_num
            if len(rows) == _SAMPLE_ROWS or (rows and not is_complete and line == len(lines)):
                break
            if "".join(cells).strip(" \t,;"):
                rows.append(row)
                filled_to = line
    return CsvLayout(delimiter, rows)


def _best(tables: list[CsvLayout], wanted: set[str]) -> CsvLayout:
    return min(tables, key=lambda it: (it.header.line, not it.header.has_any(wanted), -it.width))


def _one_column(layouts: list[CsvLayout]) -> CsvLayout:
    """A table of one column does not show its delimiter, but a wrong one cuts its sentences."""

    def sentences_cut(layout: CsvLayout) -> int:
        return sum(len(row.cells) > 1 and row.cells[1][:1] in ("", " ") for row in layout.rows)

    return min(layouts, key=sentences_cut)
