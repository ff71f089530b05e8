"""Checksums of local inputs, so that a job knows its files after a move, a copy or a touch.

An input's checksum is the sum of those of its blocks, so that each step can add its own share.
Positions count through all the inputs, end to end. Hashing keeps ahead of reading, since a task
reads past its end to finish a document. That also brings the bytes into the page cache.
"""

import bisect
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from shardmill.jobs.job import Job, Task
from shardmill.storage.checksums import additive_checksum
from shardmill.storage.files import InputFile, changed_error
from shardmill.storage.inputs import local_file

_AHEAD = 32 << 20


class HashShare(NamedTuple):
    """The positions that a task hashes."""

    start: int
    at_least: int  # where even its first step must get to
    stop: int


class HashRequest(NamedTuple):
    """What is left of a task's share, and the inputs that lie there."""

    share: HashShare
    inputs: list[tuple[int, int, InputFile]]  # each with its number and position

    def run(self, input_size: int, is_last: bool) -> tuple[int, dict[str, int]]:
        """Hash the part of a step that read `input_size`. Returns its end, and sums by input."""
        start, at_least, stop = self.share
        stop = stop if is_last else min(stop, max(at_least, start + input_size))
        sums = {}
        for number, position, file in self.inputs:
            first, last = max(start - position, 0), min(stop - position, file.size)
            if first < last:
                sums[str(number)] = additive_checksum(file.path, first, last, file.size)
                if local_file(file.path).version != file.version:
                    raise changed_error(file)
        return stop, sums


class HashPlanner:
    """Shares the inputs out among the tasks, which it must be given in order."""

    def __init__(self, job: Job) -> None:
        self._job, self._edges = job, [0, *itertools.accumulate(e["size"] for e in job.inputs)]
        self._position = self._shared_to = 0

    def share_of(self, task: Task) -> HashShare:
        begins = self._position if task.piece else self._edges[task.input]
        self._position, reach = begins + task.size, self._edges[task.input] + task.reach
        start = self._shared_to
        self._shared_to = max(start, self._position + _AHEAD, reach + _AHEAD)
        return HashShare(start, max(begins, reach) + _AHEAD, self._shared_to)

    def request(self, share: HashShare, hashed_to: int) -> HashRequest | None:
        job, edges, start = self._job, self._edges, max(share.start, hashed_to)
        numbers = range(bisect.bisect(edges, start) - 1, bisect.bisect_left(edges, share.stop))
        inputs = [(n, edges[n], InputFile(**job.inputs[n])) for n in numbers if n in job.hashed]
        return HashRequest(share._replace(start=start), inputs) if job.hashed else None


def with_checksums(job: Job, hashed_to: int, sums: dict[str, int]) -> Iterator[dict[str, Any]]:
    """The inputs as a manifest lists them."""
    for number, entry in enumerate(job.inputs):
        own: dict[str, Any] = {}
        if number in job.hashed:
            own["checksum"] = f"{sums.get(str(number), 0) % (1 << 64):016x}"
            if hashed_to < entry["size"]:
                own["checksum_bytes"] = hashed_to
        hashed_to = max(hashed_to - entry["size"], 0)
        yield entry | own


def hashed_bytes(recorded: dict[str, Any]) -> int:
    return recorded.get("checksum_bytes", recorded["size"])


def holds_same_bytes(path: str, recorded: dict[str, Any]) -> bool:
    """Whether a file of the recorded size agrees with all that was hashed of the recorded one."""
    stop = hashed_bytes(recorded)
    found = additive_checksum(path, 0, stop, recorded["size"]) if stop else 0
    return found == int(recorded["checksum"], 16)
