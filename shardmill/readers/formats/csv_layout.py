"""Finds the delimiter, the quoting and the header of a CSV file from its first rows."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from shardmill.readers.content import HEAD_BYTES, Content
from shardmill.readers.detection import suffix_of

_TITLE_ROWS = 20


@dataclass(frozen=True)
class Layout:
    delimiter: str
    quoting: Literal[0, 3]
    rows: list[list[str]]  # the first ones
    header: int = 0
    is_padded: bool = False  # a space follows each delimiter

    @property
    def names(self) -> list[str]:
        names = [cell.strip() for cell in self.rows[self.header]]
        return [
            name if name and name not in names[:n] else f"column{n + 1}"
            for n, name in enumerate(names)
        ]

    def reader(self, lines: Iterable[str]) -> Iterator[list[str]]:
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            quoting=self.quoting,
            skipinitialspace=self.is_padded,
            strict=True,
        )


def find_layout(content: Content, wanted: set[str]) -> Layout | None:
    head = content.head.decode(errors="replace")
    if not head.strip(" \t\r\n,;"):
        return None
    is_whole = len(content.head) < HEAD_BYTES
    delimiters = ",;\t|" if suffix_of(content.file.path) == ".csv" else "\t,;|"
    layouts = [_parse_head(head, delimiter, is_whole) for delimiter in delimiters]
    table = _with_likely_header(max(layouts, key=lambda layout: _regularity(layout.rows)))

    def is_credible(named: Layout) -> bool:
        """Cut at the wrong delimiter, a line inside a document can pass for the header."""
        if named.header == 0 or named.delimiter == table.delimiter:
            return True
        if len(named.names) == 1:
            return table.header > 0 or len(table.names) == 1 or _regularity(table.rows) < 0.9
        return _regularity(named.rows[named.header :]) >= _regularity(table.rows)

    found = (_with_named_header(layout, wanted) for layout in layouts)
    if named := [layout for layout in found if layout and is_credible(layout)]:
        return min(named, key=lambda it: (it.header, -len(it.names), _sentences_cut(it)))
    if len(table.names) == 1:
        columns = (layout for layout in map(_with_likely_header, layouts) if len(layout.names) == 1)
        return min(columns, key=lambda it: (it.header, _sentences_cut(it)))
    return table


def _with_likely_header(layout: Layout) -> Layout:
    width = _usual_width(layout.rows)
    tabular = (n for n, row in enumerate(layout.rows) if len(row) == width and _filled(row) > 1)
    first = next((n for n, row in enumerate(layout.rows) if _filled(row)), 0)
    header = next(tabular, first)
    is_sentence = any(cell.startswith(" ") for cell in layout.rows[header][1:])
    if header > _TITLE_ROWS or is_sentence or not _is_title(layout.rows[:header], width):
        header = first
    return Layout(layout.delimiter, layout.quoting, layout.rows, header)


def _parse_head(head: str, delimiter: str, is_whole: bool) -> Layout:
    def parse(quoting: Literal[0, 3]) -> tuple[Layout, int]:
        text = io.StringIO(head, newline="")
        reader = csv.reader(text, delimiter=delimiter, quoting=quoting, strict=True)
        rows: list[list[str]] = []
        errors = 0
        while len(rows) < 200:
            try:
                rows.append(next(reader))
            except StopIteration:
                break
            except csv.Error:
                rows.append([])
                errors += is_whole or text.tell() < len(head)
        return Layout(delimiter, quoting, rows if is_whole else rows[:-1] or rows), errors

    quoted, errors = parse(csv.QUOTE_MINIMAL)
    if errors and delimiter == "\t":  # much TSV has no quoting: a quote is just a character
        bare, _ = parse(csv.QUOTE_NONE)
        if _regularity(bare.rows) > 0.9 or all(len(row) <= 1 for row in bare.rows):
            return bare
    return quoted


def _with_named_header(layout: Layout, wanted: set[str]) -> Layout | None:
    for index, row in enumerate(layout.rows[:_TITLE_ROWS]):
        if any(cell.strip().lower() in wanted for cell in row):
            if _is_title(layout.rows[:index], len(row)):
                return Layout(layout.delimiter, layout.quoting, layout.rows, index)
            break
    return None


def _is_title(rows: list[list[str]], width: int) -> bool:
    """Whether rows can be a title above a table, and not the table's own beginning."""
    if rows and not _filled(rows[-1]):
        return True
    if width == 1:
        return len(rows) <= 1 or all(row and re.match(r"#|[\w ]+: ", row[0]) for row in rows)
    return all(_filled(row) < max(2, width - 1) or len(row) != width for row in rows)


def _sentences_cut(layout: Layout) -> int:
    """A table of one column does not show its delimiter, but a wrong one cuts its sentences."""
    width = len(layout.names)
    return sum(len(row) > width and row[width][:1] in ("", " ") for row in layout.rows)


def with_padding(layout: Layout) -> Layout:
    """Notice `id, text`. Spaces belong to the text unless the header and most rows agree."""
    header, *body = (row for row in layout.rows[layout.header :] if row)
    padded = sum(any(cell.startswith(" ") for cell in row[1:]) for row in body)
    has_spaces = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
    return replace(layout, is_padded=has_spaces and 2 * padded > len(body))


def _filled(row: Iterable[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _usual_width(rows: list[list[str]]) -> int:
    widths = Counter(len(row) for row in rows if row)
    return max(widths, key=lambda width: (widths[width], width), default=1)


def _regularity(rows: list[list[str]]) -> float:
    """The share of rows that have the usual number of columns, if that is more than one."""
    width, lengths = _usual_width(rows), [len(row) for row in rows if row]
    return lengths.count(width) / len(lengths) if width > 1 else 0
