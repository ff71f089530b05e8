"""Checksums of local inputs, by which a job recognises its files after a move, a copy or a touch.

A file's checksum is the sum of the hashes of its 64 KB checksum blocks. So the workers can share
the hashing: each segment hashes some blocks, and the driver adds up the results.

A *position* here is a byte offset into all of the inputs, laid end to end. Hashing stays ahead of
reading, because a task reads past its end to finish a document. That also fills the page cache.
"""

import bisect
import itertools
from typing import NamedTuple

from shardmill.jobs.job import InputEntry, Inputs
from shardmill.jobs.tasks import Task
from shardmill.storage.checksums import additive_checksum
from shardmill.storage.files import InputFile, changed_error
from shardmill.storage.inputs import local_file

_AHEAD = 32 << 20  # how many bytes hashing stays ahead of reading


class HashShare(NamedTuple):
    """The range of positions that one task hashes."""

    start: int
    at_least: int  # the task's first segment must hash up to here
    stop: int


class HashRequest(NamedTuple):
    """What is left of a task's share, and the files in that range."""

    share: HashShare
    files: list[tuple[int, int, InputFile]]  # each with its input number and its position

    def run(self, input_size: int, is_last: bool) -> tuple[int, dict[str, int]]:
        """Hash as many bytes as a segment has read, or for a task's last segment all that is left.

        Return the position reached, and the sum for each file, by its input number.
        """
        start, at_least, stop = self.share
        if not is_last:
            stop = min(stop, max(at_least, start + input_size))
        sums = {}
        for number, position, file in self.files:
            first, last = max(start - position, 0), min(stop - position, file.size)
            if first < last:
                sums[str(number)] = additive_checksum(file.path, first, last, file.size)
                if local_file(file.path).version != file.version:
                    raise changed_error(file)
        return stop, sums


class HashPlanner:
    """Divides the hashing of the inputs among the tasks."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self._positions = [0, *itertools.accumulate(entry["size"] for entry in inputs.entries)]
        self._last_task_end = self._last_share_end = 0

    def share_of(self, task: Task) -> HashShare:
        """Return a task's share. Call this for every task, in order."""
        file_start = self._positions[task.input]
        task_start = self._last_task_end if task.piece else file_start
        task_end, reach = task_start + task.size, file_start + task.reach
        share = HashShare(
            start=self._last_share_end,
            at_least=max(task_start, reach) + _AHEAD,
            stop=max(self._last_share_end, task_end + _AHEAD, reach + _AHEAD),
        )
        self._last_task_end, self._last_share_end = task_end, share.stop
        return share

    def request(self, share: HashShare, hashed_to: int) -> HashRequest | None:
        """Return what is left of a share after `hashed_to`, or None if the job hashes nothing."""
        if not self._inputs.hashed:
            return None
        positions, start = self._positions, max(share.start, hashed_to)
        first, end = bisect.bisect(positions, start) - 1, bisect.bisect_left(positions, share.stop)
        files = [
            (number, positions[number], InputFile(**self._inputs.entries[number]))
            for number in range(first, end)
            if number in self._inputs.hashed
        ]
        return HashRequest(share._replace(start=start), files)


def with_checksums(inputs: Inputs, hashed_to: int, sums: dict[str, int]) -> list[InputEntry]:
    """Return the inputs as a manifest lists them: with checksums, and how much those cover."""
    entries = [dict(entry) for entry in inputs.entries]
    for number, entry in enumerate(entries):
        if number in inputs.hashed:
            entry["checksum"] = f"{sums.get(str(number), 0) % (1 << 64):016x}"
            if hashed_to < entry["size"]:
                entry["checksum_bytes"] = hashed_to
        hashed_to = max(hashed_to - entry["size"], 0)
    return entries


def hashed_bytes(recorded: InputEntry) -> int:
    """Return how much of a file its checksum covers. --max-tokens may leave some unread."""
    size: int = recorded["size"]
    return recorded.get("checksum_bytes", size)


def holds_same_bytes(path: str, recorded: InputEntry) -> bool:
    """Whether a file has the recorded checksum, over the bytes that the checksum covers."""
    stop = hashed_bytes(recorded)
    found = additive_checksum(path, 0, stop, recorded["size"]) if stop else 0
    return found == int(recorded["checksum"], 16)
