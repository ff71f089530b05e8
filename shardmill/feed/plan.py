"""Which rows make up a step, which of them are one rank's, and how they become a batch."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from shardmill.errors import ShardmillError
from shardmill.feed.batch import Batch, Segment, empty_rows
from shardmill.feed.mix import Mixer
from shardmill.feed.source import Row, Source


class Plan(NamedTuple):
    """The rows of a step, or of one rank's part of it."""

    sources: list[int]  # for each row, the number of its source
    rows: list[Row]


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


def mixed_plans(
    sources: Sequence[Source], place: Place, shape: Shape, epochs: int | None
) -> Iterator[tuple[Plan, Place]]:
    """Each step from `place` on, with the place after it."""
    cursors = list(place.cursors)
    rows = [source.rows(cursor, epochs) for source, cursor in zip(sources, cursors, strict=True)]
    weights = [source.weight for source in sources]
    mixer = Mixer(rows, weights, operator.attrgetter("size"), shape.seq_len, place.served)
    for step in itertools.count(place.step + 1):
        plan = Plan(*mixer.take(shape.batch_size))
        if not plan.rows:
            return
        for number, last_row in dict(zip(*plan, strict=True)).items():
            cursors[number] = cursors[number]._make(last_row.after)
        yield plan, Place(step, tuple(cursors), tuple(mixer.served))


def read_batch(sources: Sequence[Source], step: Plan, shape: Shape) -> Batch:
    """One rank's part of a step. If the step is short, empty rows fill the batch."""
    plan = Plan(step.sources[shape.own], step.rows[shape.own])
    if len(plan.rows) == shape.rows and len(set(plan.sources)) == 1:
        x, y = sources[plan.sources[0]].read(plan.rows)
    else:
        x, y = empty_rows(shape.rows, shape.seq_len)
        for number, places, rows in _by_source(plan):
            x[places], y[places] = sources[number].read(rows)
    ids = [row.id for row in plan.rows]
    return Batch(x, y, plan.sources, ids, partial(_segments, sources, plan))


def _segments(sources: Sequence[Source], plan: Plan) -> list[list[Segment]]:
    segments: list[list[Segment]] = [[] for _ in plan.rows]
    for number, places, rows in _by_source(plan):
        for at, runs in zip(places, sources[number].documents(rows), strict=True):
            segments[at] = [Segment(length, document, number) for length, document in runs]
    return segments


def _by_source(plan: Plan) -> Iterator[tuple[int, list[int], list[Row]]]:
    """Each source of a plan, with the places of its rows in the batch, and the rows."""
    places: dict[int, list[int]] = {}
    for at, number in enumerate(plan.sources):
        places.setdefault(number, []).append(at)
    for number, own in places.items():
        yield number, own, [plan.rows[at] for at in own]
