"""How an operation describes a job: its inputs, its tasks, and the dataset to write."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardmill.console import plural
from shardmill.errors import ShardmillError, named
from shardmill.jobs.passes.runner import Passes
from shardmill.jobs.tasks import PAST_THE_LIMIT, SKIPPED, Encoder, Task, skipped_rows
from shardmill.shards.writer import Writer

_LARGEST_SEGMENT = 8 << 20  # a worker holds a segment's tokens in memory while it assembles

COLUMNS_IN_VERSION = ", columns "  # in a shard's version, before the checksum of its columns

InputEntry = dict[str, Any]  # a file's path, size and version, as the manifest stores them
Files = Mapping[str, Iterable[bytes]]  # the contents of files, by their names in the dataset


class NoDataset(ShardmillError):
    """The job can never give a dataset, so there is nothing to resume."""


@dataclass(frozen=True)
class Inputs:
    """The files that a job reads. A later run compares them with its own, before it resumes."""

    entries: list[InputEntry]
    # The numbers of the entries whose version is only a modification time. The job hashes them.
    hashed: Collection[int] = ()
    also_reads: Sequence[str] = ()  # other files that the job must not write over
    origin_files: list[str] | None = None  # the files that origins point to, if not the entries
    # Gets the entries that an earlier run recorded, and spells them as this run would.
    update_recorded: Callable[[list[InputEntry]], list[InputEntry]] = list
    # The environment variables that a worker on another machine needs to read the files.
    worker_env: dict[str, str] = field(default_factory=dict, repr=False)

    @property
    def size(self) -> int:
        """The bytes in all of them, or 0 if that is not known."""
        return sum(entry["size"] for entry in self.entries)


@dataclass(frozen=True)
class Plan:
    """A job's tasks, and whatever was learned while working them out."""

    # Gets the number of an input at which a task begins, and yields the tasks from there on.
    # It may yield None while it is still working out the next task in the background.
    tasks: Callable[[int], Iterator[Task | None]]
    counts: Mapping[str, Any] = field(default_factory=dict)  # to add to the manifest
    reports: Files = field(default_factory=dict)  # to write beside the shards


@dataclass(frozen=True)
class PlanByPasses:
    """A plan that is known only once passes have run over the input, on the job's workers."""

    context: Any  # every worker gets a copy, which is the first argument of a pass's function
    make: Callable[[Passes], Plan]


@dataclass(frozen=True)
class ShardLimits:
    """The sizes of a shard, of the val split and of the whole dataset, in tokens."""

    shard_size: int | None  # None writes a single file
    val_tokens: int = 0  # this many tokens from the start go to val
    max_tokens: int | None = None


class Totals(NamedTuple):
    """What a job has encoded so far."""

    tally: Counter[str]
    train_tokens: int
    is_complete: bool  # whether all of the input is encoded


@dataclass(frozen=True, kw_only=True)
class Job:
    """Tasks to encode, and the dataset to write from them."""

    # Two runs are the same job if these three agree. The manifest stores them.
    command: str
    settings: dict[str, Any]  # all that decides the output, by the options' names
    inputs: Inputs

    plan: Plan | PlanByPasses
    task_bytes: int  # the size of a typical task
    encoder: Encoder
    engine: str = "auto"  # how it encodes. With --overwrite, another engine starts the job again.
    # Gets the totals as they grow. It may warn, or raise NoDataset.
    check_totals: Callable[[Totals], None] = lambda totals: None

    writer: Writer
    limits: ShardLimits
    extra_files: Callable[[], Files] = dict  # returns more files to save beside the shards

    @property
    def segment_bytes(self) -> int:
        """The bytes of input after which a long task, such as a gzip file, ends a segment."""
        return min(2 * self.task_bytes, _LARGEST_SEGMENT)


def check_not_empty(inputs: Inputs, tally: Counter[str], advice: str = "") -> None:
    """Raise NoDataset if a job's final tally has no tokens, and say what became of the rows."""
    if tally["tokens"]:
        return
    if tally[SKIPPED + PAST_THE_LIMIT]:
        raise NoDataset(
            f"the first document alone has more tokens than {named('max_tokens')}: raise it"
        )
    message = f"no documents in {inputs.entries[0]['path']}"
    if others := len(inputs.entries) - 1:
        message += f" or {plural(others, 'other input')}"
    if skipped := skipped_rows(tally):
        reasons = ", ".join(f"{rows:,} {reason}" for reason, rows in skipped.items())
        message += f" (skipped: {reasons})"
    raise NoDataset(f"{message}. {advice}" if advice else message)
