"""What the driver asks of workers, and what they answer. Counts travel here, never tokens."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardmill.jobs.job import Problem

PARTS = "parts"


class StepId(NamedTuple):
    """A step is a run of a task's batches: what a crash can cost a worker."""

    task: int
    batch: int
    input: int  # with `piece`, enough to plan the task again
    piece: int
    budget: int | None = None  # the tokens that it may write, if it is known to be next in line

    @property
    def key(self) -> tuple[int, int]:
        return self.task, self.batch

    def part_name(self, split: str) -> str:
        return f"{PARTS}/{self.task}-{self.batch}-{split}"


class Part(NamedTuple):
    """A step's tokens for one split, in a scratch file."""

    tokens: int
    documents: int
    xxh3: str


@dataclass(frozen=True)
class Step:
    """The answer to `Encode`."""

    id: StepId
    next_batch: int | None  # None at the end of the task
    spent_budget: bool
    parts: dict[str, Part]
    input_size: int
    row_span: int
    tally: dict[str, int]
    problems: list[Problem]
    note: str | None = None

    @property
    def tokens(self) -> int:
        return sum(part.tokens for part in self.parts.values())


class Segment(NamedTuple):
    """A stretch of a part."""

    step: StepId
    split: str  # the part's, which --val-tokens may overrule
    part: Part
    start: int
    stop: int
    rows_before: int  # in earlier pieces of its file

    @property
    def name(self) -> str:
        return self.step.part_name(self.split)


@dataclass(frozen=True)
class Encode:
    step: StepId
    work: Any
    upcoming: dict[int, Any] = field(default_factory=dict)  # the work of its next tasks, by task


@dataclass(frozen=True)
class Assemble:
    """Answered by a `ShardEntry`, or by `Lost`."""

    split: str
    number: int
    first_token: int
    segments: list[Segment]

    @property
    def tokens(self) -> int:
        return sum(segment.stop - segment.start for segment in self.segments)


@dataclass(frozen=True)
class Lost:
    """Parts that are gone or damaged, as after a power cut."""

    segments: list[Segment]


@dataclass(frozen=True)
class Discard:
    names: list[str]


Order = Encode | Assemble | Discard
