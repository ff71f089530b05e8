"""What a loader needs of each thing that it mixes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np


class Run(NamedTuple):
    """The plan of consecutive rows. Every rank plans all rows, so there is no object for each."""

    ids: list[int]
    sizes: list[int]  # tokens, without padding
    after: Any  # the cursor after its last row. Those before differ only in `row`, its last field
    pieces: Any  # what the source needs to read them


Rows = Sequence[tuple[Run, int, int]]  # of each run, the rows from one number up to another


class Source(ABC):
    """A sequence of rows. A cursor, a small named tuple, decides all the rows that follow it."""

    name: str
    weight: float  # its share of the tokens
    start: Any  # the cursor before the first row

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Tells this data from any other, wherever it lies."""

    def matches(self, fingerprint: str) -> bool:
        """Whether a state with this fingerprint was saved for the same data."""
        return fingerprint == self.fingerprint

    @abstractmethod
    def runs(self, cursor: Any, epochs: int | None) -> Iterator[Run]:
        """The rows from `cursor` to the end of the last epoch."""

    def hint(self, rows: Rows) -> None:  # noqa: B027
        """These rows will be read soon."""

    @abstractmethod
    def read(self, rows: Rows, places: np.ndarray, x: np.ndarray, y: np.ndarray) -> None:
        """Write these rows into x and y, each at its place."""

    @abstractmethod
    def documents(self, rows: Rows) -> list[list[tuple[int, int]]]:
        """For each row, the (length, document) of its runs of tokens."""

    @abstractmethod
    def parse_cursor(self, saved: Mapping[str, Any]) -> Any:
        """The cursor whose fields a state holds."""


def ids_of(rows: Rows) -> list[int]:
    ids = []
    for run, first, stop in rows:
        ids += run.ids[first:stop]
    return ids
