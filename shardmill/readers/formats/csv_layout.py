"""A table's delimiter and header, from its first rows.

The header is the first row that can be one. Only a title may stand above it, and where a row
could be either, the user is asked.
"""

import csv
import io
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from shardmill.errors import ShardmillError
from shardmill.readers.content import HEAD_BYTES, FileContent, suffix_of
from shardmill.readers.field_sample import TEXT_FIELDS
from shardmill.readers.fields import wanted_names
from shardmill.readers.options import ReadOptions

DELIMITER_HINT = re.compile(r'"?sep=([^"\r\n])"?[,;\t]*(?:[\r\n]+|$)', re.I)  # Excel's first line

_TITLE_ROWS = 20
_SAMPLE_ROWS = 200
_NUMBER = re.compile(r"\s*[-+]?[\d.,]*\d([eE][-+]?\d+)?\s*")
_NAME = re.compile(r"[^\s,;|!?]{0,40}( [^\s,;|!?]+){0,3}(?<!\.)")
_REMARK = re.compile(r"#|[\w ]+: ")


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
    def is_word(self) -> bool:
        """One word in lower case: how columns are named, and titles are not."""
        return self.cells[0].islower() and self.cells[0].isidentifier() and len(self.cells) == 1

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
        raise ShardmillError(f"{path}: --header {options.header} names a line that holds no row")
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
    search = _HeaderSearch(path, wanted, delimiters[0])
    layout = search.table(layouts) or search.column(_one_column(layouts))
    if not (layout.header.has_any(wanted) or layout.header.holds_names or options.needs_fields):
        raise ShardmillError(
            f"{path} seems to have no header: {_shown(layout)} is not a row of names. "
            f"Give --header none, or if it is the header, --header {layout.header.line + 1}"
        )
    return layout


@dataclass(frozen=True)
class _HeaderSearch:
    path: str
    wanted: set[str]  # the names of the text's field, in lower case
    usual_delimiter: str

    def table(self, layouts: list[CsvLayout]) -> CsvLayout | None:
        """The reading with several columns, if there is a credible one."""
        found = list(filter(None, map(self._first_wide_row, layouts)))
        if not found:
            return None
        table = _best(found, self.wanted)
        if table.start == 0:
            return self._unless_preamble(table)
        top, header = replace(table, start=0), table.header
        is_named = header.has_any(self.wanted)
        if any(row.has_any(self.wanted) for row in table.rows[: table.start]):
            return None
        if header.is_padded and not is_named and not (header.holds_names and header.follows_gap):
            return None  # sentences, cut at their commas
        # Nobody quotes the semicolons of a CSV, so these may all be cells of a single column.
        is_meagre = table.delimiter != self.usual_delimiter and not is_named and not table.body[1:]
        may_be_column = (is_meagre or top.header.is_word) and not table.has_numbers
        if may_be_column or not (is_named or header.holds_names):
            raise self._ambiguous(top, table)
        return self._unless_preamble(table)

    def column(self, layout: CsvLayout) -> CsvLayout:
        """With one column, a title has the shape of a header, and so has a short document."""
        rows, top = layout.rows[:_TITLE_ROWS], layout.header
        is_remark = [bool(_REMARK.match(row.cells[0])) for row in rows]
        is_phrase = " " in top.cells[0].strip()
        names_text = top.holds_names and top.cells[0].lower().rpartition(" ")[2] in TEXT_FIELDS
        named = [n for n, row in enumerate(rows) if row.has_any(self.wanted)]
        others = (
            n
            for n, row in enumerate(rows[:4])
            if row.holds_names and not is_remark[n]
            if n and (all(is_remark[:n]) or (is_phrase and row.follows_gap))
        )
        if not (start := named[0] if named else next(others, 0)):
            return layout
        lower, has_gap = replace(layout, start=start), rows[start].follows_gap
        if all(is_remark[1:start]):
            is_title = not top.holds_names or (is_phrase and (has_gap or start > 1))
            is_title &= not names_text  # as "Review text" does
            if (named and is_title) or (is_remark[0] and (named or has_gap or start > 1)):
                return lower
        elif not has_gap or top.is_word:
            return layout
        raise self._ambiguous(layout, lower)

    def _first_wide_row(self, layout: CsvLayout) -> CsvLayout | None:
        for start, row in enumerate(layout.rows[:_TITLE_ROWS]):
            if len(row.cells) == 1:
                continue
            table, is_named = replace(layout, start=start), row.has_any(self.wanted)
            # A spreadsheet pads a title with empty cells.
            is_title = not row.cells[-1].strip() and row.filled < max(2, table.width - 1)
            if start == 0 and (is_named or not table.body):
                return table
            if table.fits_body and (is_named or not is_title):
                return table
        # Then what seemed a padded title is a header, with a delimiter at the end of each line.
        return layout if layout.width > 1 and layout.fits_body else None

    def _unless_preamble(self, table: CsvLayout) -> CsvLayout:
        """A title may have as many cells as the table, as `Source,web` has above `id,text`."""
        top = table.header
        if top.has_any(self.wanted):
            return table
        for start in range(table.start + 1, min(len(table.rows), _TITLE_ROWS)):
            lower = replace(table, start=start)
            row = lower.header
            if not row.holds_names or not lower.fits_body:
                continue
            if top.is_padded and not row.is_padded and start == table.start + 1:  # a sentence
                if row.follows_gap or lower.has_numbers:
                    return lower
            elif row.follows_gap and row.has_any(self.wanted):
                if top.holds_names and lower.width == table.width and not lower.has_numbers:
                    raise self._ambiguous(table, lower)
                return lower
        return table

    def _ambiguous(self, upper: CsvLayout, lower: CsvLayout) -> ShardmillError:
        return ShardmillError(
            f"{self.path}: the header may be {_shown(upper)} or {_shown(lower)}. Say which with "
            f"--header {upper.header.line + 1} or --header {lower.header.line + 1}"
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


def _shown(layout: CsvLayout) -> str:
    return f"line {layout.header.line + 1} ({layout.delimiter.join(layout.header.cells)[:40]!r})"
