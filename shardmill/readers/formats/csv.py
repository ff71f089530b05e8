"""CSV and TSV, as spreadsheets and scripts write them."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from shardmill.errors import ShardmillError
from shardmill.readers.content import HEAD_BYTES, FileContent, suffix_of
from shardmill.readers.fields import choose_selector, wanted_names
from shardmill.readers.options import ReadOptions
from shardmill.readers.rows import BATCH_BYTES, DamagedFileError, ParsedRow, RowBatch, in_batches
from shardmill.readers.values import (
    BLANK,
    MAX_ROW_BYTES,
    TOO_LARGE,
    Skip,
    decode,
    gather,
    record_of,
)

_TITLE_ROWS = 20
_NUMBER = re.compile(r"\s*[-+]?[\d.,]*\d([eE][-+]?\d+)?\s*")
_NAME = re.compile(r"[^\s,!?]{0,40}( [^\s,!?]+){0,3}(?<!\.)")
_UNDECODED = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class CsvLayout:
    """A table's delimiter, quoting and header, as found from its first rows."""

    delimiter: str
    quoting: Literal[0, 3]
    rows: list[list[str]]  # the first ones
    header: int = 0

    @property
    def names(self) -> list[str]:
        names = [cell.strip() for cell in self.rows[self.header]]
        return [
            name if name and name not in names[:n] else f"column{n + 1}"
            for n, name in enumerate(names)
        ]


def read(content: FileContent, options: ReadOptions, all_fields: bool) -> Iterator[RowBatch]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    path, wanted = content.file.path, wanted_names(options)
    layout = _find_layout(content, {name.lower() for name in wanted})
    if layout is None:
        nothing = ((0, BLANK, len(chunk)) for chunk in content.chunks)
        return in_batches(nothing, content.position, "line")
    header = [cell.strip() for cell in layout.rows[layout.header]]
    is_named = options.needs_fields or any(cell.lower() in wanted for cell in header)
    has_names = all(_NAME.fullmatch(cell) and not _NUMBER.fullmatch(cell) for cell in header)
    if not any(header) or not (is_named or has_names):
        raise ShardmillError(
            f"{path} seems to have no header: it begins {layout.delimiter.join(header)[:60]!r}. "
            "Add a first line that names the columns, or name one with --text-field"
        )
    body = layout.rows[layout.header + 1 :]
    # A column of numbers is not a candidate for the only text column, unless it is named as such.
    example = {
        name: "" if name.lower() in wanted or _holds_text(body, n) else 0
        for n, name in enumerate(layout.names)
    }
    select = choose_selector([example], None if all_fields else options, path)
    return in_batches(_parse_rows(content, layout), content.position, "line", select)


def _parse_rows(content: FileContent, layout: CsvLayout) -> Iterator[ParsedRow]:
    lines, names = _Lines(content), layout.names
    needed = max(n + 1 for n, cell in enumerate(layout.rows[layout.header]) if cell.strip())
    dialect: dict[str, Any] = {"quoting": layout.quoting, "skipinitialspace": _is_padded(layout)}
    reader = csv.reader(lines, delimiter=layout.delimiter, strict=True, **dialect)
    for index in itertools.count():
        line, lines.held = lines.count, 0
        try:
            value = _record(names, next(reader), needed)
        except StopIteration:
            return
        except csv.Error as error:
            problem = f"malformed CSV ({error}); check the quotes in this row"
            end = f", which runs to line {lines.count}" if lines.count > line + 1 else ""
            value = Skip("malformed", problem + end)
        except OverflowError:
            yield line, TOO_LARGE, BATCH_BYTES
            problem = "no row can be told from the next after one that large"
            raise DamagedFileError(problem) from None
        yield line, BLANK if index <= layout.header else value, lines.held


def _record(names: list[str], cells: list[str], needed: int) -> Any:
    if not any(cells) and len(cells) != 1:
        return BLANK
    if len(cells) < needed or any(cells[len(names) :]):
        if not "".join(cells).strip().strip("\x1a"):
            return BLANK
        return Skip("malformed", f"this row has {len(cells)} cells, and the header {len(names)}")
    if any(map(_UNDECODED.search, itertools.filterfalse(str.isascii, cells))):
        return record_of(names, (decode(cell.encode(errors="surrogateescape")) for cell in cells))
    return dict(zip(names, cells, strict=False))


class _Lines:
    """Lines with their ends as they are. Raises OverflowError once a row is past the limit."""

    def __init__(self, content: FileContent) -> None:
        self.count = 0
        self.held = 0  # characters in the current row
        self._text = io.TextIOWrapper(content.as_file(), "utf-8", "surrogateescape", newline="")

    def __iter__(self) -> Iterator[str]:
        while line := self._text.readline(BATCH_BYTES):
            self.count += 1
            if self.held > BATCH_BYTES or (len(line) == BATCH_BYTES and line[-1] not in "\r\n"):
                # The csv module would hold it all, at four bytes a character, before refusing it.
                data = gather(self._rest(line, self.held > 0), MAX_ROW_BYTES - self.held)
                if data is None:
                    raise OverflowError
                line = data.decode(errors="surrogateescape")
            self.held += len(line)
            yield line

    def _rest(self, part: str, in_quotes: bool) -> Iterator[bytes]:
        """The parts of a long line, or of a long quoted cell."""
        while part:
            yield part.encode(errors="surrogateescape")
            in_quotes = in_quotes and '"' not in part.replace('""', "")
            is_complete = part[-1] in "\r\n"
            if is_complete and not in_quotes:
                return
            part = self._text.readline(BATCH_BYTES)
            self.count += is_complete and bool(part)


def _holds_text(rows: list[list[str]], column: int) -> bool:
    cells = [row[column] for row in rows if column < len(row) and row[column].strip()]
    return not rows or not all(map(_NUMBER.fullmatch, cells))


def _find_layout(content: FileContent, wanted: set[str]) -> CsvLayout | None:
    head = content.head.decode(errors="replace")
    if not head.strip(" \t\r\n,;"):
        return None
    is_complete = len(content.head) < HEAD_BYTES
    delimiters = ",;\t|" if suffix_of(content.file.path) == ".csv" else "\t,;|"
    layouts = [_parse_head(head, delimiter, is_complete) for delimiter in delimiters]
    table = _with_likely_header(max(layouts, key=lambda layout: _regularity(layout.rows)))

    def is_credible(named: CsvLayout) -> bool:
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


def _with_likely_header(layout: CsvLayout) -> CsvLayout:
    width = _usual_width(layout.rows)
    tabular = (n for n, row in enumerate(layout.rows) if len(row) == width and _filled(row) > 1)
    first = next((n for n, row in enumerate(layout.rows) if _filled(row)), 0)
    header = next(tabular, first)
    is_sentence = any(cell.startswith(" ") for cell in layout.rows[header][1:])
    if header > _TITLE_ROWS or is_sentence or not _is_title(layout.rows[:header], width):
        header = first
    return replace(layout, header=header)


def _parse_head(head: str, delimiter: str, is_complete: bool) -> CsvLayout:
    def parse(quoting: Literal[0, 3]) -> tuple[CsvLayout, int]:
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
                errors += is_complete or text.tell() < len(head)
        return CsvLayout(delimiter, quoting, rows if is_complete else rows[:-1] or rows), errors

    quoted, errors = parse(csv.QUOTE_MINIMAL)
    if errors and delimiter == "\t":  # much TSV has no quoting: a quote is just a character
        bare, _ = parse(csv.QUOTE_NONE)
        if _regularity(bare.rows) > 0.9 or all(len(row) <= 1 for row in bare.rows):
            return bare
    return quoted


def _with_named_header(layout: CsvLayout, wanted: set[str]) -> CsvLayout | None:
    for index, row in enumerate(layout.rows[:_TITLE_ROWS]):
        if any(cell.strip().lower() in wanted for cell in row):
            if _is_title(layout.rows[:index], len(row)):
                return replace(layout, header=index)
            break
    return None


def _is_title(rows: list[list[str]], width: int) -> bool:
    """Whether rows can be a title above a table, and not the table's own beginning."""
    if rows and not _filled(rows[-1]):
        return True
    if width == 1:
        return len(rows) <= 1 or all(row and re.match(r"#|[\w ]+: ", row[0]) for row in rows)
    return all(_filled(row) < max(2, width - 1) or len(row) != width for row in rows)


def _sentences_cut(layout: CsvLayout) -> int:
    """A table of one column does not show its delimiter, but a wrong one cuts its sentences."""
    width = len(layout.names)
    return sum(len(row) > width and row[width][:1] in ("", " ") for row in layout.rows)


def _is_padded(layout: CsvLayout) -> bool:
    """Notice `id, text`. Spaces belong to the text unless the header and most rows agree."""
    header, *body = (row for row in layout.rows[layout.header :] if row)
    padded = sum(any(cell.startswith(" ") for cell in row[1:]) for row in body)
    has_spaces = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
    return has_spaces and 2 * padded > len(body)


def _filled(row: Iterable[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _usual_width(rows: list[list[str]]) -> int:
    widths = Counter(len(row) for row in rows if row)
    return max(widths, key=lambda width: (widths[width], width), default=1)


def _regularity(rows: list[list[str]]) -> float:
    """The share of rows that have the usual number of columns, if that is more than one."""
    width, lengths = _usual_width(rows), [len(row) for row in rows if row]
    return lengths.count(width) / len(lengths) if width > 1 else 0
