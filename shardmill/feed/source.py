"""What a loader needs of each thing that it mixes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np


class Row(NamedTuple):
    """The plan of one row, which is cheap to make for the rows of other ranks too."""

    id: int
    size: int  # tokens, without padding
    after: tuple  # the fields of the cursor from which the source goes on after this row
    pieces: Any = None  # what the source needs to read it, beyond the id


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
    def rows(self, cursor: Any, epochs: int | None) -> Iterator[Row]:
        """The rows from `cursor` to the end of the last epoch."""

    @abstractmethod
    def read(self, rows: Sequence[Row]) -> tuple[np.ndarray, np.ndarray]:
        """x and y of these rows."""

    @abstractmethod
    def documents(self, rows: Sequence[Row]) -> list[list[tuple[int, int]]]:
        """For each row, the (length, document) of its runs of tokens."""

    @abstractmethod
    def parse_cursor(self, saved: Mapping[str, Any]) -> Any:
        """The cursor whose fields a state holds."""
