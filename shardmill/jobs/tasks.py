"""Tasks, and the encoder that turns one into tokens. An operation supplies both."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

# A *tally* holds counts by name. A job adds up those of all its batches, for the manifest.
SKIPPED = "skipped: "  # followed by a reason, this key counts the rows that gave no document
PAST_THE_LIMIT = "past --max-tokens"  # one such reason
STOPPED_IN = "stopped_in_input"  # the input in which --max-tokens was reached, counted from 1
UNUSED_INPUT = "unused input"  # about how many of the bytes that were read lie past that limit

_TASKS_WANTED = 64
_SMALLEST_TASK, _LARGEST_TASK = 64 << 10, 16 << 20


class Task(NamedTuple):
    """One piece of a large input, or several small inputs whole."""

    input: int  # the number of the first input that it reads
    piece: int  # which piece of that input it is, from 0
    size: int  # in bytes of input
    work: Any  # what `Encoder.read` gets
    prefetch: bool = False  # whether it pays to start downloading it before its turn
    reach: int = 0  # the file offset that it reads up to, if the pieces' sizes do not show that


class Problem(NamedTuple):
    """A bad row that was skipped. It becomes a line of skipped.jsonl."""

    input: int
    unit: str  # what `number` counts: rows, lines, records or tokens
    number: int  # from 1. An encoder counts from the start of its piece of the file.
    text: str


class FlatDocuments(Protocol):
    """Documents' tokens in one array. Document `i` is `tokens[offsets[i]:offsets[i + 1]]`."""

    @property
    def tokens(self) -> np.ndarray: ...

    @property
    def offsets(self) -> np.ndarray: ...

    @property
    def mask(self) -> np.ndarray | None: ...


@dataclass
class EncodedBatch:
    """Documents as the shards will hold them. Each array has one item for each document."""

    tokens: FlatDocuments
    is_val: np.ndarray
    origins: np.ndarray
    text_bytes: np.ndarray
    begins: np.ndarray  # False for a fragment, or the rest of a document that began earlier
    input_size: int  # the bytes of input that the batch used up
    row_span: int = 0  # the row numbers that it used up; later pieces of its file count on
    tally: Counter[str] = field(default_factory=Counter)
    problems: list[Problem] = field(default_factory=list)
    columns: Any = None  # a pyarrow.Table, if the writer has columns. It has no row for a fragment.


class Encoder(Protocol):
    """Turns tasks into tokens, in the workers. The same work must always give the same batches."""

    def start(self) -> str | None:
        """Load what `encode` needs. Return a note for the user, if there is one."""

    def read(self, work: Any) -> Iterator[Any]:
        """Return a task's batches without waiting. With `Task.prefetch`, start their download.

        Reading is separate from encoding so that a resumed task can skip batches cheaply.
        """

    def encode(self, batch: Any) -> EncodedBatch:
        """Return the tokens of one batch from `read`."""


def task_bytes_for(input_size: int) -> int:
    """Return the task size. It ignores --workers, so a job can resume with another count."""
    return min(max(input_size // _TASKS_WANTED, _SMALLEST_TASK), _LARGEST_TASK)


def skipped_rows(tally: Counter[str]) -> dict[str, int]:
    """Return how many rows were skipped, by reason."""
    keys = sorted(key for key in tally if key.startswith(SKIPPED))
    return {key.removeprefix(SKIPPED): tally[key] for key in keys}
