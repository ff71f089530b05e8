"""Which rows make up each batch: sources take turns by weight, and each rank gets its slice."""

import heapq
import itertools
import operator
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from shardmill.loader.schedule import MixSchedule

T = TypeVar("T")

# Rows of lead that a source keeps from one stair of a ramp to the next. At a step it keeps one.
_LEAD_IN_A_RAMP = 1024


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
    start: Any  # the cursor before the first row
    cursor_keys: tuple[str, ...]  # what a saved state calls the cursor's fields
    quiet: bool  # it does not say what it leaves out, since that was said or another rank says it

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
    def repacked(self, packing: str, continue_conversations: bool) -> "RowSource":
        """Return a source of the same data that fills its rows in this way."""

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
    shares: tuple[float, ...]  # under which it counted
    rows: int  # of all ranks, which is a schedule's clock
    left_out: tuple[dict[str, Any], ...] = ()  # as they were saved, in case they come back

    def with_shares(self, shares: tuple[float, ...], limit: int) -> "LoaderState":
        """Each source keeps its lead over its old share, up to `limit` tokens.

        Starting from zero would starve a rare source whose weight changes at every step.
        """
        if shares == self.shares:
            return self
        total = sum(self.served) + sum(entry["served"] for entry in self.left_out)
        counted = zip(self.served, self.shares, strict=True)
        leads = (round(count - share * total) for count, share in counted)
        return self._replace(served=tuple(max(-limit, min(n, limit)) for n in leads), shares=shares)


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
    schedule: MixSchedule,
    state: LoaderState,
    batch_size: int,
    seq_len: int,
    epochs: int | None,
    step_rows: int,
) -> Iterator[BatchPlan]:
    """Each step from `state` on. `step_rows` is more than `batch_size` if each rank has its own."""
    cursors = list(state.cursors)
    queues = [_RowQueue(s.plan(cursor, epochs)) for s, cursor in zip(sources, cursors, strict=True)]
    sizes, end = [queue.sizes for queue in queues], 0.0
    mixer = Mixer(sizes, state.shares, operator.index, seq_len, state.served)
    while True:
        numbers, done = list[int](), 0
        while done < step_rows:
            if state.rows + done >= end:
                shares, end, is_in_ramp = schedule.piece_at(state.rows + done, seq_len)
                limit = seq_len * (_LEAD_IN_A_RAMP if is_in_ramp else 1)
                state = state._replace(served=tuple(mixer.served)).with_shares(shares, limit)
                mixer = Mixer(sizes, shares, operator.index, seq_len, state.served)
            done = int(min(step_rows, end - state.rows))
            numbers += mixer.take(done * batch_size // step_rows - len(numbers))
        if not numbers:
            return
        rows = {}
        for number in set(numbers):
            rows[number], cursors[number] = queues[number].take(numbers.count(number))
        rest = tuple(mixer.served), state.shares, state.rows + step_rows, state.left_out
        state = LoaderState(state.step + 1, tuple(cursors), *rest)
        yield BatchPlan(numbers, rows, state)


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
