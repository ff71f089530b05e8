"""Cutting files into pieces, and reading a piece in whatever format it has."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.io.files import FileRange, InputFile
from shardmill.io.retries import retried
from shardmill.readers.content import Content, is_seekable
from shardmill.readers.detection import detect_format
from shardmill.readers.documents import Documents, sift
from shardmill.readers.formats import delimited, plain
from shardmill.readers.options import ReadOptions
from shardmill.readers.rows import Rows, Skip, Unclean, repair

_UNREADABLE = {
    "archive": "this is an archive; unpack it and give the folder",
    "binary": "this is not text, Parquet, Arrow, JSON or CSV; convert it to one of them",
}


def plan_pieces(
    files: Iterable[InputFile], options: ReadOptions, piece_bytes: int = 16 << 20
) -> Iterator[FileRange]:
    """Cut files into pieces, in order. The documents are the same for any `piece_bytes`."""
    for number, file in enumerate(files):
        whole = FileRange(number, file, file.size)
        pieces = (file.size > piece_bytes and _cut(whole, options, piece_bytes)) or [whole]
        if file.is_on_hub and file.size > piece_bytes:
            from shardmill.io.web import link_of

            # Were each worker to ask for its own, a cluster would run into the Hub's rate limit.
            link = retried(functools.partial(link_of, file.address), file.path)
            pieces = [replace(piece, link=link) for piece in pieces]
        yield from pieces


def read_documents(piece: FileRange, options: ReadOptions) -> Iterator[Documents]:
    """Read a piece in batches of about a megabyte of text."""
    end = position = 0
    for rows in _read_rows(piece, options, whole_records=False):
        reached = max(position, min(rows.position, piece.size))
        batch = sift(rows, rows.end - end, reached - position)
        if batch.problems and options.on_error == "fail":
            raise bad_row(piece, options, rows.unit, *batch.problems[0])
        end, position = rows.end, reached
        yield batch


def read_records(piece: FileRange, options: ReadOptions) -> Iterator[list[dict[str, Any]]]:
    """Read whole rows. A document of a text file comes as {"text": ...}."""
    for rows in _read_rows(piece, options, whole_records=True):
        records = []
        for number, value in zip(rows.numbers.tolist(), rows.values, strict=True):
            if not isinstance(value, Skip):
                records.append(repair(value.value) if isinstance(value, Unclean) else value)
            elif value.problem and options.on_error == "fail":
                raise bad_row(piece, options, rows.unit, number, value.problem)
        if records:
            yield records


def _cut(whole: FileRange, options: ReadOptions, piece_bytes: int) -> list[FileRange]:
    """The pieces of a large file, or none if it can only be read from its start."""
    file = whole.file
    with Content(file) as content:
        kind = _format_of(content, options)
    if not content.is_verbatim or not is_seekable(file):
        return []
    if kind == "parquet":
        from shardmill.readers.formats import parquet

        return parquet.cut(whole, piece_bytes)
    if kind == "arrow" and not file.is_remote:
        from shardmill.readers.formats import arrow

        return arrow.cut(whole, content.head, piece_bytes)
    if kind == "jsonl" or (kind == "text" and options.separator is not None):
        count = -(-file.size // piece_bytes)
        edges = [file.size * n // count for n in range(count + 1)]
        return [
            FileRange(whole.input, file, edges[n + 1] - edges[n], kind, edges[n], edges[n + 1])
            for n in range(count)
        ]
    return []


def _read_rows(piece: FileRange, options: ReadOptions, whole_records: bool) -> Iterator[Rows]:
    if piece.link:
        from shardmill.io.web import link_of

        link_of.offer(piece.file.address, piece.link)
    selection = None if whole_records else options
    if piece.format == "parquet":
        from shardmill.readers.formats import parquet

        yield from parquet.read(piece, selection)
        return
    with Content(piece.file, piece.start, piece.stop) as content:
        match piece.format or _format_of(content, options):
            case "parquet":
                from shardmill.readers.formats import parquet

                yield from parquet.read_whole(content, piece, selection)
            case "arrow":
                from shardmill.readers.formats import arrow

                yield from arrow.read(content, piece, selection)
            case "jsonl":
                from shardmill.readers.formats import json_lines

                yield from json_lines.read(content, piece, selection)
            case "json":
                from shardmill.readers.formats import json_values

                yield from json_values.read(content, selection)
            case "csv":
                yield from delimited.read(content, options, whole_records)
            case "text":
                yield from plain.read(content, piece, options, whole_records)
            case other:
                skip = Skip("unreadable file", _UNREADABLE[other])
                yield Rows([skip], np.zeros(1, np.int64), 1, piece.size)


def _format_of(content: Content, options: ReadOptions) -> str:
    if options.plain_text:
        return "text"
    return detect_format(content.file.path, content.head, options.needs_fields)


def bad_row(
    piece: FileRange, options: ReadOptions, unit: str, number: int, problem: str
) -> ShardmillError:
    place = f"{piece.file.path}, {unit} {_rows_before(piece, options) + number + 1}"
    return ShardmillError(f"{place}: {problem}. To go on without it, use --on-error skip")


def _rows_before(piece: FileRange, options: ReadOptions) -> int:
    """Only an error needs this, so only an error pays for reading the file up to the piece."""
    if piece.start == 0 or piece.format == "parquet":
        return piece.start
    if piece.format == "jsonl":
        from shardmill.readers.formats import json_lines

        return json_lines.lines_before(piece)
    before = replace(piece, start=0, stop=piece.start)
    return max((rows.end for rows in _read_rows(before, options, whole_records=False)), default=0)
