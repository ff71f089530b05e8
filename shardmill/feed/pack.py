"""Fit documents into rows."""

import bisect
from collections.abc import Sequence

from shardmill.errors import ShardmillError

PACKINGS = ("concat", "best-fit")


def check_packing(packing: str) -> None:
    if packing not in PACKINGS:
        raise ShardmillError(f"there is no packing {packing!r}: choose {' or '.join(PACKINGS)}")


def best_fit(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Group the numbers of items, longest first, each into the fullest row that has room.

    No length may be above `capacity`. Items of length 0 are left out.
    """
    rows: list[list[int]] = []
    gaps: list[tuple[int, int]] = []  # (free space, row), in order
    for item in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        length = lengths[item]
        if length == 0:
            break
        at = bisect.bisect_left(gaps, (length, 0))
        if at < len(gaps):
            free, row = gaps.pop(at)
        else:
            free, row = capacity, len(rows)
            rows.append([])
        rows[row].append(item)
        if free > length:
            bisect.insort(gaps, (free - length, row))
    return rows
