"""Which rows make up each batch: sources take turns by weight, and each rank gets its slice."""

import heapq
import itertools
import math
import operator
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from shardmill.errors import SettingError

T = TypeVar("T")


class PlannedRows(NamedTuple):
    """Consecutive rows, not yet read. Every rank plans all rows, so there is no object for each."""

    ids: list[int]
    sizes: list[int]  # tokens, without padding
    cursor: Any  # after the last row. The cursors before it differ only in `row`, the last field
    layout: Any  # what the source needs to read them


RowRanges = Sequence[tuple[PlannedRows, int, int]]  # of each, the rows from a start up to a stop


class RowSource(ABC):
    """A sequence of rows. A cursor, a small named tuple, decides all the rows that follow it."""

    name: str
    weight: float  # its share of the tokens
    start: Any  # the cursor before the first row
    cursor_keys: tuple[str, ...]  # what a saved state calls the cursor's fields

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Tells this data from any other, wherever it lies."""

    @property
    def identity(self) -> dict[str, str]:
        """What a saved state knows this data by."""
        return {"fingerprint": self.fingerprint}

    def matches(self, saved: Mapping[str, Any]) -> bool:
        """Whether a state with this `identity` was saved for the same data."""
        return saved["fingerprint"] == self.fingerprint

    @abstractmethod
    def plan(self, cursor: Any, epochs: int | None) -> Iterator[PlannedRows]:
        """The rows from `cursor` to the end of the last epoch."""

    def read_ahead(self, rows: RowRanges) -> None:  # noqa: B027
        """These rows will be read soon."""

    def forget_read_ahead(self) -> None:  # noqa: B027
        """The rows that were announced will not be read after all."""

    @abstractmethod
    def read(self, rows: RowRanges, indices: np.ndarray, x: np.ndarray, y: np.ndarray) -> None:
        """Write these rows into x[indices] and y[indices]."""

    @abstractmethod
    def documents(self, rows: RowRanges) -> list[list[tuple[int, int]]]:
        """For each row, the (length, document) of each document in it."""


class LoaderState(NamedTuple):
    """All that a loader remembers between two steps."""

    step: int
    cursors: tuple[Any, ...]
    served: tuple[int, ...]  # tokens of each source, as the mixer counts them


class BatchPlan(NamedTuple):
    """The rows of a step, or of one rank's part of it, and the loader's state after that step."""

    sources: list[int]  # for each row, the number of its source
    rows: dict[int, RowRanges]  # by source
    state: LoaderState

    def select(self, part: slice) -> "BatchPlan":
        """Only these rows of the batch."""
        before, sources = self.sources[: part.start], self.sources[part]
        rows: dict[int, RowRanges] = {}
        for number in set(sources):
            skip, count, kept = before.count(number), sources.count(number), []
            for planned, start, stop in self.rows[number]:
                if skip < stop - start and skip + count > 0:
                    kept.append((planned, start + max(skip, 0), min(start + skip + count, stop)))
                skip -= stop - start
            rows[number] = kept
        return BatchPlan(sources, rows, self.state)


def row_ids(rows: RowRanges) -> list[int]:
    ids = []
    for planned, start, stop in rows:
        ids += planned.ids[start:stop]
    return ids


def plan_batches(
    sources: Sequence[RowSource],
    state: LoaderState,
    batch_size: int,
    seq_len: int,
    epochs: int | None,
) -> Iterator[BatchPlan]:
    """Each step from `state` on."""
    cursors, weights = list(state.cursors), [source.weight for source in sources]
    queues = [_RowQueue(s.plan(cursor, epochs)) for s, cursor in zip(sources, cursors, strict=True)]
    mixer = Mixer([queue.sizes for queue in queues], weights, operator.index, seq_len, state.served)
    for step in itertools.count(state.step + 1):
        numbers, rows = mixer.take(batch_size), {}
        if not numbers:
            return
        for number in set(numbers):
            rows[number], cursors[number] = queues[number].take(numbers.count(number))
        yield BatchPlan(numbers, rows, LoaderState(step, tuple(cursors), tuple(mixer.served)))


class _RowQueue:
    """A source's rows. The mixer draws their sizes, and then as many rows are taken."""

    def __init__(self, plans: Iterator[PlannedRows]) -> None:
        held: deque[PlannedRows] = deque()

        def hold(planned: PlannedRows) -> list[int]:
            held.append(planned)
            return planned.sizes

        self.sizes = itertools.chain.from_iterable(map(hold, plans))
        self._held, self._start = held, 0

    def take(self, count: int) -> tuple[RowRanges, Any]:
        """The rows, and the cursor after them."""
        rows = []
        while count:
            planned, start = self._held[0], self._start
            stop = min(start + count, len(planned.ids))
            rows.append((planned, start, stop))
            count, self._start = count - (stop - start), stop % len(planned.ids)
            if not self._start:
                self._held.popleft()
        cursor, left = planned.cursor, len(planned.ids) - stop
        return rows, cursor._make((*cursor[:-1], cursor.row - left))


class Mixer(Generic[T]):
    """An iterator over several, which always draws from the one that is furthest behind.

    Nothing is random, so the proportions hold over every stretch, to within a few items. A source
    that runs out drops out and the others go on. `served` is all the state that there is.
    """

    def __init__(
        self,
        sources: Sequence[Iterator[T]],
        weights: Sequence[float],
        size: Callable[[T], int],
        typical_size: int,
        served: Sequence[int] | None = None,
    ) -> None:
        self._sources, self._weights, self._size = sources, weights, size
        # An item is due at its middle. Due at its start, every rare source would go first.
        self._half_item = typical_size / 2
        self.served = list(served or [0] * len(sources))
        self.exhausted: list[int] = []
        self._queue = sorted(self._due(number) for number, weight in enumerate(weights) if weight)

    def __iter__(self) -> "Mixer[T]":
        return self

    def __next__(self) -> tuple[int, T]:
        """The number of a source, and its next item."""
        while self._queue:
            number = self._queue[0][1]
            try:
                item = next(self._sources[number])
            except StopIteration:
                heapq.heappop(self._queue)
                self.exhausted.append(number)
                continue
            self.served[number] += self._size(item)
            heapq.heapreplace(self._queue, self._due(number))
            return number, item
        raise StopIteration

    def take(self, count: int) -> list[int]:
        """Draw `count` items, or as many as are left, and give the source of each."""
        if len(self._queue) == 1:  # no turns to take
            number = self._queue[0][1]
            sizes = list(map(self._size, itertools.islice(self._sources[number], count)))
            self.served[number] += sum(sizes)
            return [number] * len(sizes)
        return [number for number, _ in itertools.islice(self, count)]

    def _due(self, number: int) -> tuple[float, int]:
        return (self.served[number] + self._half_item) / self._weights[number], number


def normalise(weights: Iterable[tuple[str, float]]) -> list[float]:
    """Check the weight of each named source, and scale them to add up to one."""
    checked: list[float] = []
    for name, weight in weights:
        if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise SettingError(f"the weight of {name} is {weight!r}: give a number, 0 or more")
        checked.append(float(weight))
    total = math.fsum(checked)
    if not total:
        raise SettingError("there is nothing to draw from: give a source with a weight above 0")
    return [weight / total for weight in checked]


def carry_over(served: Sequence[int], weights: Sequence[float], limit: int) -> list[int]:
    """How far ahead of its share each source is, as the start of a mix with other weights.

    Starting from zero would starve a rare source whose weight changes at every step.
    """
    total = sum(served)
    leads = (round(count - weight * total) for count, weight in zip(served, weights, strict=True))
    return [max(-limit, min(lead, limit)) for lead in leads]
