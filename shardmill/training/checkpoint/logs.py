"""A run's two logs, metrics.jsonl and places.jsonl."""

import json
import math
import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

import xxhash

from shardmill.console import plural, say_once
from shardmill.storage.atomic import write_atomically
from shardmill.training.checkpoint.checksums import type_fault
from shardmill.training.checkpoint.state import DataPosition
from shardmill.training.checkpoint.state_json import from_json, to_json

Entry = dict[str, Any]  # one line

# The types of the fields that we read from a line of metrics.jsonl.
_NUMBER = int | float
_METRICS_FIELDS = {
    **dict.fromkeys(("step", "tokens"), int),
    **dict.fromkeys(("loss", "mean_loss", "max_loss", "val_loss", "val_bpb"), _NUMBER | None),
    **dict.fromkeys(("source_val_loss", "source_val_bpb", "tasks"), dict | None),
    **dict.fromkeys(("source_val_text", "task_text"), dict | None),
    **dict.fromkeys(("val_set_bpb", "val_set_text"), dict | None),
    "val_text": str | None,
}
_FIELDS_AFTER_STEP_0 = {"targets": int, "tokens_per_second": _NUMBER, "mfu": _NUMBER}
_TAIL_BYTES = 1 << 16


class StepLog(ABC):
    """A file of JSON lines, each with a `step`, in ascending order.

    A crash can tear a line, and no log is worth losing a run for. So reading skips damaged lines.
    """

    NAME: ClassVar[str]

    def __init__(self, run: Path) -> None:
        self.path = run / self.NAME

    def read(self, until: float = math.inf) -> list[Entry]:
        """Return the lines up to and including step `until`."""
        lines = self.path.read_bytes().split(b"\n") if self.path.exists() else []
        entries = [self._parse(line) for line in lines if line.strip()]
        if lost := entries.count(None):
            say_once(f"{self.path} has {plural(lost, 'damaged line')}: going on without")
        return [entry for entry in entries if entry and entry["step"] <= until]

    def replace(self, entries: list[Entry]) -> None:
        """Rewrite the file with lines that `read` returned."""
        write_atomically(self.path, "".join(json.dumps(entry) + "\n" for entry in entries).encode())

    def append(self, entry: Entry) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps(entry) + "\n")

    def flush(self) -> None:
        with self.path.open("a") as file:
            os.fsync(file.fileno())

    def _parse(self, line: bytes) -> Entry | None:
        try:
            entry = json.loads(line.decode("utf-8-sig"))
            return entry if self._is_whole(entry) else None
        except ValueError:
            return None

    @abstractmethod
    def _is_whole(self, entry: Any) -> bool: ...


class MetricsLog(StepLog):
    """The losses and scores."""

    NAME = "metrics.jsonl"

    def last_tokens(self) -> int:
        """Return how far the run is. This reads only the file's end, so it can be asked often."""
        try:
            with self.path.open("rb") as file:
                file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
                entries = map(self._parse, reversed(file.read().splitlines()))
        except FileNotFoundError:
            return 0
        return next((entry["tokens"] for entry in entries if entry), 0)

    def _is_whole(self, entry: Any) -> bool:
        if type_fault(entry, _METRICS_FIELDS):
            return False
        return entry["step"] == 0 or not type_fault(entry, _FIELDS_AFTER_STEP_0)


class PositionLog(StepLog):
    """The loader's position in the data, at each start and each checkpoint.

    Each line has a checksum, since one changed digit would make the trace show another batch.
    """

    NAME = "places.jsonl"

    def positions(self) -> list[DataPosition]:
        return [from_json(DataPosition, entry) for entry in self.read()]

    def add(self, position: DataPosition) -> None:
        entry = to_json(position)
        self.append(entry | {"xxh3": _checksum(entry)})

    def _is_whole(self, entry: Any) -> bool:
        if type_fault(entry, {"step": int}):
            return False
        if "xxh3" in entry:
            return entry["xxh3"] == _checksum(entry)
        return from_json(DataPosition, entry).resume_fault() is None


def _checksum(entry: Entry) -> str:
    rest = {name: value for name, value in entry.items() if name != "xxh3"}
    return xxhash.xxh3_64_hexdigest(json.dumps(rest, sort_keys=True).encode())
