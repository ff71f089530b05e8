"""Which rows make up a step, which of them are one rank's, and how they become a batch."""

import itertools
import operator
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.loader.batch import IGNORE_INDEX, Batch, Segment
from shardmill.loader.mix import Mixer
from shardmill.loader.source import Rows, Run, Source, ids_of

PACKINGS = ("concat", "best-fit")


class Plan(NamedTuple):
    """The rows of a step, or of one rank's part of it."""

    sources: list[int]  # for each row, the number of its source
    rows: dict[int, Rows]  # by source


class Place(NamedTuple):
    """All that a loader remembers between two steps."""

    step: int
    cursors: tuple[Any, ...]
    served: tuple[int, ...]  # tokens of each source, as the mixer counts them


def whole_number(name: str, value: Any, least: int) -> int:
    """An argument as a Python int, which JSON can hold where NumPy's cannot."""
    if not hasattr(value, "__index__") or value < least:
        raise ShardmillError(f"{name} is {value!r}: give a whole number, {least} or more")
    return operator.index(value)


def check_packing(packing: str) -> None:
    if packing not in PACKINGS:
        raise ShardmillError(f"there is no packing {packing!r}: choose {' or '.join(PACKINGS)}")


class Shape:
    """The size of a step, and which rows of it are one rank's."""

    def __init__(self, seq_len: int, batch_size: int, rank: int = 0, world_size: int = 1) -> None:
        self.seq_len = whole_number("seq_len", seq_len, 1)
        self.batch_size = whole_number("batch_size", batch_size, 1)
        self.rank = whole_number("rank", rank, 0)
        self.world_size = whole_number("world_size", world_size, 1)
        if rank >= world_size:
            raise ShardmillError(f"rank {rank} must be below world_size, which is {world_size}")
        if batch_size < world_size:
            raise ShardmillError(
                f"batch_size {batch_size} leaves some of {world_size} ranks without a row. "
                f"It counts the rows of all ranks: make it at least {world_size}"
            )
        self.own = slice(rank * batch_size // world_size, (rank + 1) * batch_size // world_size)
        self.rows = self.own.stop - self.own.start


class _Supply:
    """A source's rows. The mixer draws their sizes, and then as many rows are taken."""

    def __init__(self, runs: Iterator[Run]) -> None:
        held: deque[Run] = deque()

        def hold(run: Run) -> list[int]:
            held.append(run)
            return run.sizes

        self.sizes = itertools.chain.from_iterable(map(hold, runs))
        self._held, self._first = held, 0

    def take(self, count: int) -> tuple[Rows, Any]:
        """The rows, and the cursor after them."""
        rows = []
        while count:
            run, first = self._held[0], self._first
            stop = min(first + count, len(run.ids))
            rows.append((run, first, stop))
            count, self._first = count - (stop - first), stop % len(run.ids)
            if not self._first:
                self._held.popleft()
        after, left = run.after, len(run.ids) - stop
        return rows, after._make((*after[:-1], after.row - left))


def mixed_plans(
    sources: Sequence[Source], place: Place, shape: Shape, epochs: int | None
) -> Iterator[tuple[Plan, Place]]:
    """Each step from `place` on, with the place after it."""
    cursors = list(place.cursors)
    supplies = [_Supply(s.runs(cursor, epochs)) for s, cursor in zip(sources, cursors, strict=True)]
    weights = [source.weight for source in sources]
    mixer = Mixer(
        [supply.sizes for supply in supplies], weights, operator.index, shape.seq_len, place.served
    )
    for step in itertools.count(place.step + 1):
        numbers, rows = mixer.take(shape.batch_size)[0], {}
        if not numbers:
            return
        for number in set(numbers):
            rows[number], cursors[number] = supplies[number].take(numbers.count(number))
        yield Plan(numbers, rows), Place(step, tuple(cursors), tuple(mixer.served))


def read_batches(
    sources: Sequence[Source], steps: Iterator[tuple[Plan, Place]], shape: Shape, ahead: int
) -> Iterator[tuple[Batch, Place]]:
    """One rank's part of each step. Its rows are hinted `ahead` steps before they are read."""
    coming: deque[tuple[Plan, Place]] = deque()
    for step, place in steps:
        plan = step if shape.world_size == 1 else _part(step, shape.own)
        for number, rows in plan.rows.items():
            sources[number].hint(rows)
        coming.append((plan, place))
        if len(coming) > ahead:
            plan, place = coming.popleft()
            yield _read(sources, plan, shape), place
    yield from ((_read(sources, plan, shape), place) for plan, place in coming)


def _part(step: Plan, own: slice) -> Plan:
    before, numbers = step.sources[: own.start], step.sources[own]
    rows: dict[int, Rows] = {}
    for number in set(numbers):
        skip, count, kept = before.count(number), numbers.count(number), []
        for run, first, stop in step.rows[number]:
            if skip < stop - first and skip + count > 0:
                kept.append((run, first + max(skip, 0), min(first + skip + count, stop)))
            skip -= stop - first
        rows[number] = kept
    return Plan(numbers, rows)


def _read(sources: Sequence[Source], plan: Plan, shape: Shape) -> Batch:
    size, count = (shape.rows, shape.seq_len), len(plan.sources)
    x, y = np.empty(size, np.int64), np.empty(size, np.int64)
    if count < shape.rows:  # the step is short, and empty rows fill the batch
        x[count:], y[count:] = 0, IGNORE_INDEX
    for number, rows in plan.rows.items():
        is_alone = len(plan.rows) == 1
        places = np.arange(count) if is_alone else np.flatnonzero(np.equal(plan.sources, number))
        sources[number].read(rows, places, x, y)
    return Batch(x, y, plan.sources, _ids(plan), partial(_segments, sources, plan))


def _ids(plan: Plan) -> list[int]:
    ids = {number: iter(ids_of(rows)) for number, rows in plan.rows.items()}
    return [next(ids[number]) for number in plan.sources]


def _segments(sources: Sequence[Source], plan: Plan) -> list[list[Segment]]:
    described = {
        number: iter(sources[number].documents(rows)) for number, rows in plan.rows.items()
    }
    return [
        [Segment(length, document, number) for length, document in next(described[number])]
        for number in plan.sources
    ]
