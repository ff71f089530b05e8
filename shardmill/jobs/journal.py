"""The record of finished steps and shards, from which a job resumes.

It is never synced. Whatever it loses is only done again.
"""

import json
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import BinaryIO, Self

from shardmill.errors import ShardmillError
from shardmill.io.folder import Folder, is_remote
from shardmill.jobs.job import Problem
from shardmill.jobs.orders import Part, Step, StepId
from shardmill.shards.manifest import ShardEntry

JOURNAL = "journal"
_LONGEST_DELAY = 30


class Journal:
    """On a disk, each run appends to a file of its own. An object store gets a file at a time."""

    def __init__(self, work: Folder) -> None:
        self._folder = work / JOURNAL
        self._file_number = max(_file_numbers(self._folder), default=0)
        self._stack, self._lines = ExitStack(), list[bytes]()
        self._file: BinaryIO | None = None
        self._started = self._uploaded = time.monotonic()

    def add(self, fact: Step | ShardEntry) -> None:
        kind = "step" if isinstance(fact, Step) else "shard"
        line = json.dumps({kind: vars(fact)}).encode() + b"\n"
        if is_remote(self._folder.location):
            self._lines.append(line)
            return
        if self._file is None:
            self._file = self._stack.enter_context(self._folder.create_scratch(self._next_name()))
        self._file.write(line)
        self._file.flush()

    def upload_if_due(self) -> None:
        """Ever more rarely, so that a long job leaves few files to read."""
        now = time.monotonic()
        if now - self._uploaded >= min((now - self._started) / 200, _LONGEST_DELAY):
            self._upload()

    def _upload(self) -> None:
        if self._lines:
            self._folder.write(self._next_name(), b"".join(self._lines))
            self._lines, self._uploaded = [], time.monotonic()

    def _next_name(self) -> str:
        self._file_number += 1
        return str(self._file_number)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # On the way out with an error, that error is the one to report.
        with suppress(*(OSError, ShardmillError) if kind else ()), self._stack:
            self._upload()


def read_journal(work: Folder) -> Iterator[Step | ShardEntry]:
    folder = work / JOURNAL
    for number in _file_numbers(folder):
        for line in _lines(folder, str(number)):
            try:
                yield _parse(line)
            except (ValueError, LookupError, TypeError):
                continue  # cut short by a crash


def _file_numbers(folder: Folder) -> list[int]:
    return sorted(int(name) for name in folder.listing()[0] if name.isdecimal())


def _lines(folder: Folder, name: str) -> Iterator[bytes]:
    if is_remote(folder.location):
        yield from folder.read(name).splitlines()
        return
    with open(folder.path(name), "rb") as file:
        yield from file


def _parse(line: bytes) -> Step | ShardEntry:
    fact = json.loads(line)
    if "shard" in fact:
        return ShardEntry(**fact["shard"])
    step = fact["step"]
    step["id"] = StepId(*step["id"])
    step["parts"] = {split: Part(*part) for split, part in step["parts"].items()}
    step["problems"] = [Problem(*problem) for problem in step["problems"]]
    return Step(**step)
