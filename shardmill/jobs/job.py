"""What an operation supplies to make a job."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.shards.writer import Writer
from shardmill.tokenizer import TokenBatch, Tokenizer

SKIPPED = "skipped: "  # in a tally, this and a reason count the rows that gave no document
PAST_THE_LIMIT = f"{SKIPPED}past --max-tokens"
# In the tally of the step that reaches --max-tokens: the input in which that was, from 1, and about
# how many of the bytes that it read lie past the limit.
STOPPED_IN, UNUSED_INPUT = "stopped_in_input", "unused input"

_TASKS_WANTED = 64
_SMALLEST_PIECE, _LARGEST_PIECE = 64 << 10, 16 << 20
_LARGEST_STEP = 8 << 20  # assembly holds one step's tokens in memory


class NoDataset(ShardmillError):
    """The job can never give a dataset, so there is nothing to resume."""


class Task(NamedTuple):
    """One piece of a large input, or several small ones whole."""

    input: int  # the first that it reads
    piece: int  # of that input, from 0
    size: int  # in bytes of input
    work: Any  # for the encoder
    prefetch: bool = False  # whether it pays to start reading it before its turn
    reach: int = 0  # how far into its file it reads, where the sizes of the pieces do not tell


class Problem(NamedTuple):
    """A bad row, as a line of skipped.jsonl."""

    input: int
    unit: str
    number: int  # from 1, and for a piece of a file, from the start of the piece
    text: str


@dataclass
class EncodedBatch:
    """A batch as shards will hold it. The arrays have an item for each document of `tokens`."""

    tokens: TokenBatch
    is_val: np.ndarray
    origins: np.ndarray
    text_bytes: np.ndarray
    begins: np.ndarray  # False for a fragment, or the rest of a document that began earlier
    input_size: int
    row_span: int = 0  # row numbers used up, by which later pieces of the file are shifted
    tally: Counter[str] = field(default_factory=Counter)
    problems: list[Problem] = field(default_factory=list)


class Encoder(Protocol):
    """Runs in the workers. The same work must always give the same batches."""

    def read(self, work: Any) -> Iterator[Any]:
        """Apart from `encode`, so that a resumed stream skips batches without encoding them.

        It returns at once. For a task with `prefetch`, the call starts the download.
        """

    def encode(self, batch: Any) -> EncodedBatch: ...

    def start(self) -> str | None:
        """Load what `encode` needs. Returns a note for the user, if there is one."""


@dataclass(frozen=True)
class ShardLimits:
    """Where shards, the val split and the dataset end, in tokens."""

    shard_size: int | None  # None: one file
    val_tokens: int = 0
    max_tokens: int | None = None


@dataclass(frozen=True)
class Job:
    """Tasks to encode, and the dataset to write from them."""

    command: str
    writer: Writer
    tokenizer: Tokenizer | None  # only to be saved beside the shards
    encoder: Encoder
    # From an input on, at which a task begins. None means that the next one is not planned yet.
    tasks: Callable[[int], Iterator[Task | None]]
    task_bytes: int
    limits: ShardLimits
    settings: dict[str, Any]  # all that decides the output, by the names of the flags
    inputs: list[dict[str, Any]]  # path, size and version
    hashed: Collection[int] = ()  # the inputs whose version is only a modification time
    also_reads: Sequence[str] = ()  # never to be written over, like the inputs
    origin_files: list[str] | None = None
    # Given the inputs that an earlier run recorded, names them as this run would.
    update_inputs: Callable[[list[dict[str, Any]]], list[dict[str, Any]]] = list
    worker_env: dict[str, str] = field(default_factory=dict, repr=False)  # for other machines
    # Given the tokens in val, says what to do about an empty train split. None allows one.
    no_train_advice: Callable[[int], str] | None = None
    context: Any = None  # what the workers need for its passes
    # What its passes found: counts for the manifest, and the lines of reports by file name.
    counts: Mapping[str, Any] = field(default_factory=dict)
    reports: Mapping[str, Iterable[bytes]] = field(default_factory=dict)
    # Given the tally so far, and whether it is complete, may warn or raise NoDataset.
    check_tally: Callable[[Counter[str], bool], None] = lambda tally, is_complete: None

    @property
    def input_size(self) -> int:
        return sum(entry["size"] for entry in self.inputs)

    @property
    def step_bytes(self) -> int:
        """The input after which a task that goes on, such as a compressed stream, reports in."""
        return min(2 * self.task_bytes, _LARGEST_STEP)


def task_bytes_for(input_size: int) -> int:
    """Return the task size. It ignores --workers, so a job can resume with another count."""
    return min(max(input_size // _TASKS_WANTED, _SMALLEST_PIECE), _LARGEST_PIECE)
