"""What workers report, and the journal of it. Reports hold counts, never tokens."""

import io
import itertools
import json
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple, Self

from shardmill.errors import ShardmillError
from shardmill.jobs.job import Problem
from shardmill.shards.manifest.manifest import ShardEntry
from shardmill.storage.folder import Folder, is_remote

PARTS, JOURNAL, PASSES = "parts", "journal", "passes"  # in the work folder
MAY_WRITE = "may-write"  # in the folder of a run's drafts
_LONGEST_DELAY = 30
_PART_NAME = re.compile(rf"{PARTS}/\d+-\d+-(val|train)")


class StepId(NamedTuple):
    """A step is a run of a task's batches: what a crash can cost a worker."""

    task: int
    batch: int
    input: int  # with `piece`, enough to plan the task again
    piece: int
    budget: int | None = None  # the tokens that it may write, if it is known to come next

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
class StepResult:
    """The result of an `EncodeRequest`. Its fields are keys in the journal."""

    id: StepId
    next_batch: int | None  # None at the end of the task
    spent_budget: bool
    parts: dict[str, Part]
    input_size: int
    row_span: int
    tally: dict[str, int]
    problems: list[Problem]
    note: str | None = None
    hashed_to: int = 0
    checksums: dict[str, int] = field(default_factory=dict)  # its share of each input's, by number

    @property
    def tokens(self) -> int:
        return sum(part.tokens for part in self.parts.values())


class PartSlice(NamedTuple):
    """A range of a part's tokens."""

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
class InputsTouched:
    """The inputs were checked only as far as the steps were in order, so later steps are void."""


@dataclass(frozen=True)
class PassResult:
    """What one task of a pass returned. Passes have a journal of their own."""

    name: str
    task: int
    value: Any


Record = StepResult | ShardEntry | InputsTouched | PassResult
_KINDS = {StepResult: "step", ShardEntry: "shard", InputsTouched: "touched", PassResult: "pass"}


class Journal:
    """The record of finished steps and shards, from which a job resumes.

    On a disk, each run appends to a file of its own. An object store gets a file at a time.
    It is never synced: whatever it loses is only done again.
    """

    def __init__(self, work: Folder, check_lock: Callable[[], None] = lambda: None) -> None:
        self._folder, self._check_lock = work / JOURNAL, check_lock
        self._names = map(str, itertools.count(max(_file_numbers(self._folder), default=0) + 1))
        self._stack, self._lines = ExitStack(), list[bytes]()
        self._file: BinaryIO | None = None
        self._started = self._uploaded = time.monotonic()

    def add(self, record: Record) -> None:
        line = json.dumps({_KINDS[type(record)]: vars(record)}).encode() + b"\n"
        if is_remote(self._folder.location):
            self._lines.append(line)
            return
        self._check_lock()
        if self._file is None:
            self._file = self._stack.enter_context(self._folder.create_scratch(next(self._names)))
        self._file.write(line)
        self._file.flush()

    def upload_if_due(self) -> None:
        """Ever more rarely, so that a long job leaves few files to read."""
        now = time.monotonic()
        if now - self._uploaded >= min((now - self._started) / 200, _LONGEST_DELAY):
            self.upload()

    def upload(self) -> None:
        if self._lines:
            self._check_lock()
            self._folder.write(next(self._names), b"".join(self._lines))
            self._lines, self._uploaded = [], time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # On the way out with an error, that error is the one to report.
        with suppress(*(OSError, ShardmillError) if kind else ()), self._stack:
            self.upload()


def read_journal(work: Folder) -> Iterator[Record]:
    folder = work / JOURNAL
    for name in map(str, _file_numbers(folder)):
        is_local = not is_remote(folder.location)
        with open(folder.path(name), "rb") if is_local else io.BytesIO(folder.read(name)) as file:
            for line in file:
                with suppress(ValueError, LookupError, TypeError):  # cut short by a crash
                    yield _parse(line)


def _file_numbers(folder: Folder) -> list[int]:
    return sorted(int(name) for name in folder.listing()[0] if name.isdecimal())


def _parse(line: bytes) -> Record:
    record = json.loads(line)
    if "touched" in record:
        return InputsTouched()
    if "shard" in record:
        return ShardEntry(**record["shard"])
    if "pass" in record:
        return PassResult(**record["pass"])
    step = record["step"]
    step["id"] = StepId(*step["id"])
    step["parts"] = {split: Part(*part) for split, part in step["parts"].items()}
    if not all(_PART_NAME.fullmatch(step["id"].part_name(split)) for split in step["parts"]):
        raise ValueError("a part's name would lead out of its folder")
    step["problems"] = [Problem(*problem) for problem in step["problems"]]
    return StepResult(**step)
