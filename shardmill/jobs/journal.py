"""The results that workers report, and the journal that records them. None holds tokens."""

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
from shardmill.jobs.tasks import Problem
from shardmill.shards.manifest.manifest import ShardEntry
from shardmill.storage.folder import Folder, is_remote

PARTS, JOURNAL, PASSES = "parts", "journal", "passes"  # folders in a job's work folder
MAY_WRITE = "may-write"  # a file in a run's folder of drafts, which goes if the run loses the lock

_MOST_SECONDS_BETWEEN_UPLOADS = 30
_PART_NAME = re.compile(rf"{PARTS}/\d+-\d+-(val|train)")

SegmentKey = tuple[int, int]  # the task, and the segment's first batch. Keys sort in input order.


class SegmentId(NamedTuple):
    """Names a segment: consecutive batches of one task, which a worker encodes in one go."""

    task: int
    batch: int  # its first
    input: int  # `input` and `piece` are the task's, and are enough to plan the task again
    piece: int
    budget: int | None = None  # the tokens left under --max-tokens, if all before it are counted

    @property
    def key(self) -> SegmentKey:
        return self.task, self.batch

    def part_name(self, split: str) -> str:
        return f"{PARTS}/{self.task}-{self.batch}-{split}"


class Part(NamedTuple):
    """Describes the scratch file that holds a segment's tokens for one split."""

    tokens: int
    documents: int
    xxh3: str


@dataclass(frozen=True)
class SegmentResult:
    """What a worker reports after encoding a segment. The fields are keys in the journal."""

    id: SegmentId
    next_batch: int | None  # where the task's next segment begins, or None if this was its last
    spent_budget: bool  # whether it reached --max-tokens
    parts: dict[str, Part]  # by split
    input_size: int
    row_span: int
    tally: dict[str, int]
    problems: list[Problem]
    note: str | None = None
    hashed_to: int = 0  # the position up to which it hashed the inputs
    checksums: dict[str, int] = field(default_factory=dict)  # its share of each, by input number

    @property
    def tokens(self) -> int:
        return sum(part.tokens for part in self.parts.values())


@dataclass(frozen=True)
class InputsTouched:
    """Tells a replay to drop the segments that finished ahead of an unfinished one.

    A run writes this when its inputs were moved or touched. It could compare their bytes only up
    to the first unfinished segment, so later segments may have read bytes that have since changed.
    """


@dataclass(frozen=True)
class PassResult:
    """What one task of a pass returned. Passes have a journal of their own."""

    name: str
    task: int
    value: Any


Record = SegmentResult | ShardEntry | InputsTouched | PassResult
# A line of the journal is a JSON object with one of these keys. A job that was stopped under this
# version must still resume, so they and the records' fields change only with `__version__`.
_KEYS = {SegmentResult: "step", ShardEntry: "shard", InputsTouched: "touched", PassResult: "pass"}


class Journal:
    """Records finished segments and shards, so that a job can resume.

    On a disk, each run appends to a file of its own. An object store cannot append, so there the
    lines are collected and uploaded as new files. Nothing is synced: lost work is just done again.
    """

    def __init__(self, work: Folder, check_lock: Callable[[], None] = lambda: None) -> None:
        self._folder, self._check_lock = work / JOURNAL, check_lock
        last_number = max(_file_numbers(self._folder), default=0)
        self._new_names = map(str, itertools.count(last_number + 1))
        self._stack = ExitStack()
        self._file: BinaryIO | None = None
        self._lines_to_upload: list[bytes] = []
        self._started = self._uploaded = time.monotonic()

    def add(self, record: Record) -> None:
        line = json.dumps({_KEYS[type(record)]: vars(record)}).encode() + b"\n"
        if is_remote(self._folder.location):
            self._lines_to_upload.append(line)
            return
        self._check_lock()
        if self._file is None:
            file = self._folder.create_scratch(next(self._new_names))
            self._file = self._stack.enter_context(file)
        self._file.write(line)
        self._file.flush()

    def upload_if_due(self) -> None:
        """Upload at intervals that grow with the job's age, so that a long job leaves few files."""
        now = time.monotonic()
        interval = min((now - self._started) / 200, _MOST_SECONDS_BETWEEN_UPLOADS)
        if now - self._uploaded >= interval:
            self.upload()

    def upload(self) -> None:
        if self._lines_to_upload:
            self._check_lock()
            self._folder.write(next(self._new_names), b"".join(self._lines_to_upload))
            self._lines_to_upload, self._uploaded = [], time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        # A failed upload must not hide an error that is already being raised.
        ignored = (OSError, ShardmillError) if error_type else ()
        with suppress(*ignored), self._stack:
            self.upload()


def read_journal(work: Folder) -> Iterator[Record]:
    """Yield the records of all runs, oldest first. Skip a line that a crash has cut short."""
    folder = work / JOURNAL
    is_local = not is_remote(folder.location)
    for name in map(str, _file_numbers(folder)):
        with open(folder.path(name), "rb") if is_local else io.BytesIO(folder.read(name)) as file:
            for line in file:
                with suppress(ValueError, LookupError, TypeError):
                    yield _parse(line)


def _file_numbers(folder: Folder) -> list[int]:
    return sorted(int(name) for name in folder.listing()[0] if name.isdecimal())


def _parse(line: bytes) -> Record:
    record = json.loads(line)
    if _KEYS[InputsTouched] in record:
        return InputsTouched()
    for kind in (ShardEntry, PassResult):
        if _KEYS[kind] in record:
            return kind(**record[_KEYS[kind]])
    fields = record[_KEYS[SegmentResult]]
    fields["id"] = segment = SegmentId(*fields["id"])
    fields["parts"] = {split: Part(*part) for split, part in fields["parts"].items()}
    if not all(_PART_NAME.fullmatch(segment.part_name(split)) for split in fields["parts"]):
        raise ValueError("a part's name would lead out of its folder")
    fields["problems"] = [Problem(*problem) for problem in fields["problems"]]
    return SegmentResult(**fields)
