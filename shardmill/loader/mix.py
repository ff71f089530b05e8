"""Take turns among sources so that each one's share of the tokens follows its weight."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Real
from typing import Generic, TypeVar

from shardmill.errors import ShardmillError

T = TypeVar("T")


def normalise(weights: Iterable[tuple[str, float]]) -> list[float]:
    """Check the weight of each named source, and scale them to add up to one."""
    checked: list[float] = []
    for name, weight in weights:
        if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise ShardmillError(f"the weight of {name} is {weight!r}: give a number, 0 or more")
        checked.append(float(weight))
    total = math.fsum(checked)
    if not total:
        raise ShardmillError("there is nothing to draw from: give a source with a weight above 0")
    return [weight / total for weight in checked]


class Mixer(Generic[T]):
    """An iterator over several, which always draws from the one that is furthest behind.

    Nothing is random, so the proportions hold over every stretch, to within a few items. A source
    that runs dry drops out and the others go on. `served` is all the state that there is.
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
        self.ran_dry: list[int] = []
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
                self.ran_dry.append(number)
                continue
            self.served[number] += self._size(item)
            heapq.heapreplace(self._queue, self._due(number))
            return number, item
        raise StopIteration

    def take(self, count: int) -> tuple[list[int], list[T]]:
        """The next `count` items, or as many as are left: their sources, and the items."""
        if len(self._queue) == 1:  # no turns to take
            number = self._queue[0][1]
            items = list(itertools.islice(self._sources[number], count))
            self.served[number] += sum(map(self._size, items))
            return [number] * len(items), items
        drawn = list(itertools.islice(self, count))
        return [number for number, _ in drawn], [item for _, item in drawn]

    def _due(self, number: int) -> tuple[float, int]:
        return (self.served[number] + self._half_item) / self._weights[number], number


def carry_over(served: Sequence[int], weights: Sequence[float], limit: int) -> list[int]:
    """How far ahead of its share each source is, as the start of a mix with other weights.

    Starting from zero would starve a rare source whose weight changes at every step.
    """
    total = sum(served)
    leads = (round(count - weight * total) for count, weight in zip(served, weights, strict=True))
    return [max(-limit, min(lead, limit)) for lead in leads]
