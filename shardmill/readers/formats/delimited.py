"""CSV and TSV, as spreadsheets and scripts write them."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import Any

from shardmill.errors import ShardmillError
from shardmill.readers.content import Content
from shardmill.readers.fields import choose_selector, wanted_names
from shardmill.readers.formats.csv_layout import Layout, find_layout, with_padding
from shardmill.readers.options import ReadOptions
from shardmill.readers.rows import (
    BATCH_BYTES,
    BLANK,
    MAX_ROW_BYTES,
    TOO_LARGE,
    DamagedFile,
    Entry,
    LongRow,
    Rows,
    Skip,
    Unclean,
    decode,
    in_batches,
)

_NUMBER = re.compile(r"\s*[-+]?[\d.,]*\d([eE][-+]?\d+)?\s*")
_NAME = re.compile(r"[^\s,!?]{0,40}( [^\s,!?]+){0,3}(?<!\.)")
_UNDECODED = re.compile("[\udc80-\udcff]")


def read(content: Content, options: ReadOptions, whole_records: bool) -> Iterator[Rows]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    path, wanted = content.file.path, wanted_names(options)
    layout = find_layout(content, {name.lower() for name in wanted})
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
    layout, body = with_padding(layout), layout.rows[layout.header + 1 :]
    # A column of numbers is not a candidate for the only text column, unless it is named as such.
    example = {
        name: "" if name.lower() in wanted or _holds_text(body, n) else 0
        for n, name in enumerate(layout.names)
    }
    select = choose_selector([example], None if whole_records else options, path)
    selected = ((line, select(value), size) for line, value, size in _entries(content, layout))
    return in_batches(selected, content.position, "line")


def _entries(content: Content, layout: Layout) -> Iterator[Entry]:
    lines, names = _Lines(content), layout.names
    header = layout.rows[layout.header]
    needed = max(n + 1 for n, cell in enumerate(header) if cell.strip())
    reader = layout.reader(lines)
    for index in itertools.count():
        line, lines.held = lines.count, 0
        value: Any
        try:
            cells = next(reader, None)
        except csv.Error as error:
            value = Skip("malformed", f"malformed CSV ({error}); check the quotes in this row")
            if lines.count > line + 1:
                value = Skip("malformed", f"{value.problem}, which runs to line {lines.count}")
        except OverflowError:
            yield line, TOO_LARGE, BATCH_BYTES
            raise DamagedFile("no row can be told from the next after one that large") from None
        else:
            if cells is None:
                return
            value = _record(names, cells, needed)
        yield line, BLANK if index <= layout.header else value, lines.held


def _record(names: list[str], cells: list[str], needed: int) -> Any:
    if not any(cells) and len(cells) != 1:
        return BLANK
    if len(cells) < needed or any(cells[len(names) :]):
        if not "".join(cells).strip().strip("\x1a"):
            return BLANK
        return Skip("malformed", f"this row has {len(cells)} cells, and the header {len(names)}")
    record, clean = dict(zip(names, cells, strict=False)), True
    for name, cell in record.items():
        if not cell.isascii() and _UNDECODED.search(cell):
            value = decode(cell.encode(errors="surrogateescape"))
            if not isinstance(value, Unclean):
                return value
            record[name], clean = value.value, False
    return record if clean else Unclean(record)


class _Lines:
    """Lines with their ends as they are. Raises OverflowError once a row is past the limit."""

    def __init__(self, content: Content) -> None:
        self.count = 0
        self.held = 0  # characters in the current row
        self._text = io.TextIOWrapper(content.as_file(), "utf-8", "surrogateescape", newline="")

    def __iter__(self) -> Iterator[str]:
        while line := self._text.readline(BATCH_BYTES):
            self.count += 1
            if self.held > BATCH_BYTES or (len(line) == BATCH_BYTES and line[-1] not in "\r\n"):
                line = self._gather(line, in_quotes=self.held > 0)
            self.held += len(line)
            yield line

    def _gather(self, part: str, in_quotes: bool) -> str:
        """The rest of a long line or of a long quoted cell, once it is known to be within bounds.

        The csv module would hold it all, at four bytes a character, before it could be refused.
        """
        row = LongRow()
        while part:
            row.add(part.encode(errors="surrogateescape"))
            if self.held + row.size > MAX_ROW_BYTES:
                raise OverflowError
            in_quotes = in_quotes and '"' not in part.replace('""', "")
            is_complete = part[-1] in "\r\n"
            if is_complete and not in_quotes:
                break
            part = self._text.readline(BATCH_BYTES)
            self.count += is_complete and bool(part)
        return row.take().decode(errors="surrogateescape")


def _holds_text(rows: list[list[str]], column: int) -> bool:
    cells = [row[column] for row in rows if column < len(row) and row[column].strip()]
    return not rows or not all(map(_NUMBER.fullmatch, cells))
