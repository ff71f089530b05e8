"""The interface of a source of rows, which is all that mixing, reading and saving know of one."""

import json
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from shardmill.storage.files import InputFile


class PlannedRows(NamedTuple):
    """Consecutive rows of one source, whose tokens have not been read yet.

    They are kept in bulk, with no object for each row, because every rank plans all ranks' rows.
    """

    ids: list[int]
    sizes: list[int]  # the tokens in each row, without padding
    cursor: Any  # after the last row. The earlier cursors differ only in `row`, the last field
    layout: Any  # whatever the source needs to read the rows


# Some rows of one source. (planned, start, stop) stands for rows `start` up to `stop` of `planned`.
RowRanges = Sequence[tuple[PlannedRows, int, int]]


class RowSource(ABC):
    """A sequence of rows. A cursor, which is a small named tuple, decides all the rows after it."""

    name: str
    start: Any  # the cursor before the first row
    cursor_keys: tuple[str, ...]  # what a saved state calls the cursor's fields
    quiet: bool  # do not print what the rows leave out
    text_files: Sequence[InputFile] = ()  # only a source of text has any

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A short string that identifies the data, and stays the same if the data moves."""

    @property
    def checksum(self) -> str | None:
        """A hash of the contents, where a mere copy of the data would change the fingerprint."""
        return None

    def matches(self, fingerprint: str, checksum: str | None) -> bool:
        """Return whether a saved fingerprint and checksum are those of this data."""
        return fingerprint == self.fingerprint

    @abstractmethod
    def with_settings(self, settings: Any) -> "RowSource":
        """Return a source of the same data that packs its rows by these settings."""

    @abstractmethod
    def plan(self, cursor: Any, epochs: int | None) -> Iterator[PlannedRows]:
        """Yield the rows from `cursor` to the end of the last epoch."""

    def read_ahead(self, rows: RowRanges) -> None:  # noqa: B027
        """Start to fetch rows that will be read soon."""

    def cancel_read_ahead(self) -> None:  # noqa: B027
        """Drop what `read_ahead` has asked for, because reading restarts from another cursor."""

    @abstractmethod
    def read(self, rows: RowRanges, indices: np.ndarray, x: np.ndarray, y: np.ndarray) -> None:
        """Write these rows into x[indices] and y[indices]."""

    @abstractmethod
    def documents(self, rows: RowRanges) -> list[list[tuple[int, int]]]:
        """Return, for each row, the length and the number of each document in it."""


def row_ids(rows: RowRanges) -> list[int]:
    ids = []
    for planned, start, stop in rows:
        ids += planned.ids[start:stop]
    return ids


def hash_of_files(files: Sequence[InputFile], versions: Sequence[str]) -> str:
    """Hash each file's name, size and version. Folders are left out, so the files may move."""
    described = [
        (posixpath.basename(file.path), file.size, version)
        for file, version in zip(files, versions, strict=True)
    ]
    return xxhash.xxh3_64_hexdigest(json.dumps(described).encode())
