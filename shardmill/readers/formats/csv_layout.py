"""Finds a table's delimiter and header from its first rows.

The header is the first row of names, and only a title may be above it. If that row could also be a
document, the job stops and asks for --header. `csv.Sniffer` is not used, because it always guesses
and knows nothing of titles. Here `wanted` is always the lower-case names of the fields that the
options look for.
"""

import csv
import io
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from shardmill.errors import ShardmillError, named
from shardmill.readers.content import HEAD_BYTES, FileContent, suffix_of
from shardmill.readers.fields.sample import TEXT_NAME
from shardmill.readers.fields.selector import wanted_names
from shardmill.readers.options import ReadOptions

DELIMITER_HINT = re.compile(r'"?sep=([^"\r\n])"?[,;\t]*(?:[\r\n]+|$)', re.I)  # Excel's first line
THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}")  # 1.200 is 1200 in much of Europe

_TITLE_ROWS = 20  # the header must be among this many rows
_COLUMN_TITLE_ROWS = 3  # in a table of one column, at most this many rows are above it
_SAMPLE_ROWS = 200
_NUMBER = re.compile(r"\s*[-+]?[\d.,]*\d([eE][-+]?\d+)?\s*")
_DECIMAL_POINT = re.compile(r"[-+]?\d*\.\d+([eE][-+]?\d+)?")
_DECIMAL_COMMA = re.compile(r"[-+]?[\d.]+,(\d{1,2}|\d{4,})")
# A column's name has at most four words, and no punctuation of a sentence.
_NAME = re.compile(r"[^\s,;|!?]{0,40}( [^\s,;|!?]+){0,3}(?<!\.)")


class SampleRow(NamedTuple):
    """One of a table's first rows."""

    line: int  # from 0
    cells: list[str]
    follows_gap: bool  # there is a blank line above it

    @property
    def filled(self) -> int:
        """The number of cells that are not blank."""
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def holds_names(self) -> bool:
        """Whether every cell looks like a column's name."""
        names = [cell.strip() for cell in self.cells]
        return all(_NAME.fullmatch(name) and not _NUMBER.fullmatch(name) for name in names)

    @property
    def names_text(self) -> bool:
        """Whether its one cell is a word such as `story` or `review_text`."""
        name = self.cells[0].strip()
        return self.filled == 1 and name.isidentifier() and bool(TEXT_NAME.fullmatch(name))

    @property
    def is_padded(self) -> bool:
        """Whether a space follows one of its delimiters."""
        return any(cell.startswith(" ") for cell in self.cells[1:])

    def has_any(self, wanted: Collection[str]) -> bool:
        return any(cell.strip().lower() in wanted for cell in self.cells)


@dataclass(frozen=True)
class CsvLayout:
    """One way to read a table's first rows: with this delimiter, and this row as the header."""

    delimiter: str
    rows: list[SampleRow]  # without the blank ones
    start: int = 0  # the header's index in `rows`, or the first row's if there is no header
    has_header: bool = True

    @property
    def header(self) -> SampleRow:
        return self.rows[self.start]

    @property
    def body(self) -> list[SampleRow]:
        return self.rows[self.start + 1 :] if self.has_header else self.rows[self.start :]

    @property
    def width(self) -> int:
        return len(self.header.cells)

    @property
    def names(self) -> list[str]:
        """The columns' names. A missing or repeated name becomes column1, column2 and so on."""
        names: dict[str, None] = {}
        for n, cell in enumerate(self.header.cells, 1):
            name = cell.strip() if self.has_header else ""
            if not name or name in names:
                name = f"column{n}"
            if name in names:
                name += "_"
            names[name] = None
        return list(names)

    def with_unclear_points(self, fields: Collection[Sequence[str]]) -> list[str]:
        """Return the columns among these fields in which a point may mark thousands.

        A table with ; or decimal commas suggests that, unless the column has a number such as 0.5.
        """
        wanted, unclear = {".".join(path).lower() for path in fields}, []
        cells = [cell.strip() for row in self.body for cell in row.cells] if wanted else []
        if self.delimiter != ";" and not any(map(_DECIMAL_COMMA.fullmatch, cells)):
            return []
        for n, name in enumerate(self.names):
            own = (row.cells[n].strip() for row in self.body if n < len(row.cells))
            fractions = filter(_DECIMAL_POINT.fullmatch, own)
            if name.lower() in wanted and all(map(THOUSANDS.fullmatch, fractions)):
                unclear.append(name)
        return unclear

    @property
    def min_cells(self) -> int:
        """How many cells a row must have. Columns with no name at the header's end are optional."""
        cells = enumerate(self.header.cells, 1)
        return max((n for n, cell in cells if cell.strip()), default=1)

    @property
    def fits_body(self) -> bool:
        """Whether most rows below the header have the right number of cells."""
        min_cells, width = self.min_cells, self.width
        fit = sum(min_cells <= len(row.cells) and not any(row.cells[width:]) for row in self.body)
        return 2 * fit > len(self.body)

    @property
    def is_padded(self) -> bool:
        """Whether a space follows each delimiter, as in `id, text`, in the header and most rows."""
        spaced = [cell.startswith(" ") for cell in self.header.cells[1:]]
        padded = sum(row.is_padded for row in self.body)
        return self.has_header and self.width > 1 and all(spaced) and 2 * padded > len(self.body)

    @property
    def has_numbers(self) -> bool:
        """Whether some column holds only numbers. A row of names above it cannot be data."""
        columns = zip(*(row.cells for row in self.body), strict=False)
        return len(self.body) > 1 and any(all(map(_NUMBER.fullmatch, it)) for it in columns)

    def holds_text(self, column: int) -> bool:
        """Whether a column may hold text, and not only numbers."""
        cells = [row.cells[column] for row in self.body if column < len(row.cells)]
        return not self.body or not all(map(_NUMBER.fullmatch, filter(str.strip, cells)))


def find_layout(content: FileContent, options: ReadOptions) -> CsvLayout | None:
    """Return the table's layout, or None if the file is empty."""
    layouts = _candidates(content, options)
    if not layouts:
        return None
    wanted = {name.lower() for name in wanted_names(options)}
    wanted |= {part for name in wanted for part in name.split(",")}
    if options.header == "none":
        layouts = [replace(layout, has_header=False) for layout in layouts]
        # A first row with spaces after its delimiters is a sentence, and not several cells.
        tables = [it for it in layouts if it.width > 1 and it.fits_body and not it.header.is_padded]
    elif options.header is not None:
        tables = [layout for layout in layouts if layout.width > 1]
    else:
        tables = [table for layout in layouts if (table := _as_table(layout, wanted))]
    # Prefer the earliest header, then one that has a wanted name, then the widest.
    tables.sort(key=lambda it: (it.header.line, not it.header.has_any(wanted), -it.width))
    layout = tables[0] if tables else min(layouts, key=_sentences_cut)
    if options.header is None:
        layout = layout if tables else _as_column(layout, wanted)
        if not _is_unambiguous(layout, wanted):
            raise _ambiguity_error(content.file.path, layout)
    return layout


def _candidates(content: FileContent, options: ReadOptions) -> list[CsvLayout]:
    """Read the first rows in each dialect that the file may have, the likeliest first."""
    path, head = content.file.path, content.head.decode(errors="replace")
    delimiters = ",;\t|" if suffix_of(path) == ".csv" else "\t,;|"
    first = 0  # the line at which to start
    if hint := DELIMITER_HINT.match(head):
        delimiters, first = hint[1], 1
    if isinstance(options.header, int):
        first = options.header - 1
    dialects = [(delimiter, options.quoting != "none") for delimiter in delimiters]
    if "\t" in delimiters and not options.quoting:
        dialects.append(("\t", False))  # many TSV files have no quoting
    is_complete = len(content.head) < HEAD_BYTES
    layouts = [_sample(head, first, is_complete, mark, quoted) for mark, quoted in dialects]

    if isinstance(options.header, int) and not any(row.line == first for row in layouts[0].rows):
        raise ShardmillError(
            f"{path}: {named('header', options.header)} names a line that holds no row"
        )
    if not layouts[0].rows and is_complete:
        return []
    layouts = [layout for layout in layouts if layout.rows]
    if not layouts:
        raise ShardmillError(f"{path} begins with blank lines only: remove them")
    return layouts


def _as_table(layout: CsvLayout, wanted: set[str]) -> CsvLayout | None:
    """Find the header of a table with several columns: the first row that fits and is no title."""
    first, may_be_column = None, False
    for start, row in enumerate(layout.rows[:_TITLE_ROWS]):
        table, is_named = replace(layout, start=start), row.has_any(wanted)
        if len(row.cells) == 1:
            may_be_column |= is_named or row.names_text  # later commas may be in its sentences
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
    is_one_column = layout.width > 1 and layout.min_cells == 1  # with a delimiter after each cell
    return first or (layout if is_one_column and layout.fits_body else None)


def _as_column(layout: CsvLayout, wanted: set[str]) -> CsvLayout:
    """Find the header of a table with one column, which only a name such as `text` can show."""
    rows = layout.rows[: _COLUMN_TITLE_ROWS + 1]
    headers = [n for n, row in enumerate(rows) if row.has_any(wanted)]
    headers += [n for n, row in enumerate(rows) if row.names_text]
    return replace(layout, start=headers[0] if headers else 0)


def _is_unambiguous(layout: CsvLayout, wanted: set[str]) -> bool:
    """Whether the header cannot be a document, and each row above it is clearly a title."""
    header, above = layout.header, layout.rows[: layout.start]
    is_names = header.names_text if layout.min_cells == 1 else header.holds_names
    if not (is_names or header.has_any(wanted)):
        return False
    if layout.has_numbers:
        return True
    if any(row.names_text for row in above):
        return False
    if layout.width == 1:  # a title has several words, or a blank line below it
        stands_apart = len(above) == 1 and header.follows_gap
        return stands_apart or all(" " in row.cells[0] for row in above)
    full = (row for row in above if row.filled == layout.width and not row.is_padded)
    return not any(row.holds_names for row in full)


def _ambiguity_error(path: str, layout: CsvLayout) -> ShardmillError:
    top, header = layout.rows[0], layout.header
    lines = " or ".join(named("header", n) for n in sorted({top.line + 1, header.line + 1}))
    shown = layout.delimiter.join(header.cells)[:40]
    return ShardmillError(
        f"{path}: cannot tell whether line {header.line + 1} ({shown!r}) is the header. If there "
        f"is no header, give {named('header', 'none')}, or else its line, such as {lines}"
    )


def _sample(head: str, first: int, is_complete: bool, delimiter: str, quoted: bool) -> CsvLayout:
    """Read the rows from line `first` on in one dialect. `is_complete` says that `head` is all."""
    lines = io.StringIO(head, newline="").readlines()[first:]
    quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting)  # type: ignore[arg-type]
    # Python on Windows can leave a blank line after every row, which does not count as a gap.
    spacing = 1 if "\r\r\n" in head else 0
    rows: list[SampleRow] = []
    line = filled_to = 0
    with suppress(csv.Error):
        for cells in reader:
            row = SampleRow(first + line, cells, follows_gap=line - filled_to > spacing)
            line = reader.line_num
            may_be_cut = not is_complete and line == len(lines)
            if len(rows) == _SAMPLE_ROWS or (rows and may_be_cut):
                break
            if "".join(cells).strip(" \t,;"):
                rows.append(row)
                filled_to = line
    return CsvLayout(delimiter, rows)


def _sentences_cut(layout: CsvLayout) -> int:
    """Count the rows that a delimiter cuts as if it were punctuation in a table of one column."""
    return sum(len(row.cells) > 1 and row.cells[1][:1] in ("", " ") for row in layout.rows)
