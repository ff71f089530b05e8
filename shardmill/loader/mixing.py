"""Mixing decides which rows make up each batch. The sources take turns, by their weights."""

import heapq
import itertools
import operator
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from shardmill.checks import wrong_value
from shardmill.loader.rows.source import PlannedRows, RowRanges, RowSource
from shardmill.loader.schedule import MixSchedule, make_schedule, parse_entries
from shardmill.loader.state import LoaderState
from shardmill.sources import Source, parse_sources

T = TypeVar("T")

# When the weights change, a source keeps up to one row of its lead or lag. A ramp is many small
# changes in a row, so there it keeps up to this many rows.
_ROWS_OF_LEAD_IN_A_RAMP = 1024


class BatchPlan(NamedTuple):
    """The rows of a batch, or of one rank's part of it, and the loader's state after that batch."""

    sources: list[int]  # for each row, the number of its source
    rows: dict[int, RowRanges]  # by the number of their source
    state: LoaderState

    def select(self, part: slice) -> "BatchPlan":
        """Return the plan of only these rows of the batch."""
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


def parse_mix(
    weights: Mapping[Any, float], mix_schedule: Any = None
) -> tuple[tuple[Source, ...], MixSchedule]:
    """Check a dict from each source to its weight, and a loader's `mix_schedule` argument."""
    if isinstance(mix_schedule, MixSchedule):  # the trainer's, which already has the weights
        return parse_sources("sources", dict.fromkeys(weights)), mix_schedule
    sources = parse_sources("sources", weights)
    checked = [source.weight for source in sources if source.weight is not None]
    if len(checked) < len(sources):
        raise wrong_value("sources", None, "a weight")
    entries = () if mix_schedule is None else parse_entries(mix_schedule, list(weights))
    return sources, make_schedule(checked, entries)


def plan_batches(
    sources: Sequence[RowSource],
    schedule: MixSchedule,
    state: LoaderState,
    *,
    seq_len: int,
    batch_size: int,
    global_rows: int,
    epochs: int | None,
) -> Iterator[BatchPlan]:
    """Yield the plan of each batch after `state`.

    Each plan has `batch_size` rows, and moves the schedule on by `global_rows`. The two differ
    only for text, where each rank plans just its own rows.
    """
    cursors = list(state.cursors)
    queues = [_RowQueue(source.plan(cursors[n], epochs)) for n, source in enumerate(sources)]
    row_sizes = [queue.sizes for queue in queues]
    mixer = Mixer(row_sizes, state.shares, operator.index, seq_len, state.served)
    shares_end = 0.0  # the row up to which the mixer's shares hold
    while True:
        row_sources: list[int] = []
        done = 0  # of this batch's global rows
        while done < global_rows:  # it runs again if the shares change within the batch
            if state.rows + done >= shares_end:
                shares, shares_end, is_in_ramp = schedule.piece_at(state.rows + done, seq_len)
                lead = seq_len * (_ROWS_OF_LEAD_IN_A_RAMP if is_in_ramp else 1)
                state = state._replace(served=tuple(mixer.served)).with_shares(shares, lead)
                mixer = Mixer(row_sizes, shares, operator.index, seq_len, state.served)
            done = int(min(global_rows, shares_end - state.rows))
            row_sources += mixer.take(done * batch_size // global_rows - len(row_sources))
        if not row_sources:
            return
        rows = {}
        for number in set(row_sources):
            rows[number], cursors[number] = queues[number].take(row_sources.count(number))
        state = LoaderState(
            state.step + 1,
            tuple(cursors),
            tuple(mixer.served),
            state.shares,
            state.rows + global_rows,
            state.left_out,
        )
        yield BatchPlan(row_sources, rows, state)


class _RowQueue:
    """One source's rows. The mixer draws from `sizes`, and `take` then returns the rows drawn."""

    def __init__(self, plans: Iterator[PlannedRows]) -> None:
        held: deque[PlannedRows] = deque()

        def hold(planned: PlannedRows) -> list[int]:
            held.append(planned)
            return planned.sizes

        self.sizes = itertools.chain.from_iterable(map(hold, plans))
        self._held = held
        self._taken = 0  # rows of `_held[0]`

    def take(self, count: int) -> tuple[RowRanges, Any]:
        """Return the next `count` rows, and the cursor after them."""
        rows = []
        while count:
            planned, start = self._held[0], self._taken
            stop = self._taken = min(start + count, len(planned.ids))
            rows.append((planned, start, stop))
            count -= stop - start
            if stop == len(planned.ids):
                self._held.popleft()
                self._taken = 0
        cursor, rows_left = planned.cursor, len(planned.ids) - stop
        return rows, cursor._make((*cursor[:-1], cursor.row - rows_left))  # faster than _replace


class Mixer(Generic[T]):
    """Interleaves iterators, always drawing from the one that is furthest behind its share.

    Nothing is random, so the shares hold over any stretch, to within a few items. When a source
    runs out, the others go on. The mixer's only state is `served`, the total `size` of the items
    that it has drawn from each source.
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
        # An item is due when half of it is owed. If it were due as soon as any of it was owed,
        # every rare source would go first.
        self._half_item = typical_size / 2
        self.served = list(served or [0] * len(sources))
        self.exhausted: list[int] = []
        self._heap = sorted(self._due(number) for number, weight in enumerate(weights) if weight)

    def __iter__(self) -> "Mixer[T]":
        return self

    def __next__(self) -> tuple[int, T]:
        """Return the number of the source whose turn it is, and its next item."""
        while self._heap:
            number = self._heap[0][1]
            try:
                item = next(self._sources[number])
            except StopIteration:
                heapq.heappop(self._heap)
                self.exhausted.append(number)
                continue
            self.served[number] += self._size(item)
            heapq.heapreplace(self._heap, self._due(number))
            return number, item
        raise StopIteration

    def take(self, count: int) -> list[int]:
        """Draw `count` items, or as many as are left, and return the source of each."""
        if len(self._heap) == 1:  # the fast path, for a single source
            number = self._heap[0][1]
            sizes = list(map(self._size, itertools.islice(self._sources[number], count)))
            self.served[number] += sum(sizes)
            return [number] * len(sizes)
        return [number for number, _ in itertools.islice(self, count)]

    def _due(self, number: int) -> tuple[float, int]:
        """Return a source's entry in the heap: when its next item is due, and its number."""
        return (self.served[number] + self._half_item) / self._weights[number], number
