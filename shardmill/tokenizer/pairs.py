"""BPE's training loop over text that is already tokens, with the counts updated in place.

A merged token covers the slots of its parts, and its id stands in the first and the last of them,
so both neighbours are found with no links. Memory is 8 bytes a slot, and 16 a distinct pair.
"""

import heapq
from collections.abc import Callable, Iterator

import numpy as np

from shardmill.jit import kernel

NO_TOKEN = -1  # between pieces, at both ends of the text, and inside a merged token


def merges(
    slots: np.ndarray, vocab_size: int, allowed: Callable[[int, int], bool]
) -> Iterator[tuple[int, int]]:
    """Each commonest pair in turn, or of equals the lowest. It is merged in `slots` as the next id.

    `slots` holds ids below `vocab_size`, as int32.
    """
    order = np.empty(len(slots), np.int32 if len(slots) < 2**31 else np.int64)
    places = np.split(order, _sort_places(slots, vocab_size, order))[:-1]
    widths, pairs = [1] * vocab_size, _PairCounts()
    for token in range(vocab_size):
        pairs.add(_pairs_of(slots, places[token], token, 1))
    for left, right in pairs.commonest():
        if not allowed(left, right):
            continue
        yield left, right
        rarer, token = min(left, right, key=lambda part: len(places[part])), len(places)
        made, lost = _merge(
            slots, places[rarer], rarer == left, left, right, widths[left], widths[right], token
        )
        places.append(made)
        widths.append(widths[left] + widths[right])
        pairs.subtract(lost)
        pairs.add(_pairs_of(slots, made, token, widths[token]))


class _PairCounts:
    """Keys begin with a pair's newer token, so appending new pairs keeps them sorted."""

    def __init__(self) -> None:
        self._keys, self._counts, self._size = np.empty(0, np.int64), np.empty(0, np.int64), 0
        # Only the pairs with a count of `_floor` or more. A count in it may have fallen since.
        self._heap: list[tuple[int, int, int, int]] = []
        self._floor = 2**62

    def add(self, keys: np.ndarray) -> None:
        """Every occurrence of the pairs of a token that is newer than all before."""
        keys, counts = np.unique(keys, return_counts=True)
        first, self._size = self._size, self._size + len(keys)
        if self._size > len(self._keys):
            self._keys = np.resize(self._keys, self._size * 3 // 2)
            self._counts = np.resize(self._counts, len(self._keys))
        self._keys[first : self._size], self._counts[first : self._size] = keys, counts
        self._enqueue(first)

    def subtract(self, keys: np.ndarray) -> None:
        keys, counts = np.unique(keys, return_counts=True)
        self._counts[self._keys[: self._size].searchsorted(keys)] -= counts

    def commonest(self) -> Iterator[tuple[int, int]]:
        """Each pair once. Counts may change between two."""
        while largest := self._counts[: self._size].max(initial=0):
            self._floor = max(largest // 2, 1)
            self._enqueue(0)
            while self._heap:
                negated, left, right, index = heapq.heappop(self._heap)
                if (count := int(self._counts[index])) == -negated:
                    self._counts[index] = 0
                    yield left, right
                elif count >= self._floor:
                    heapq.heappush(self._heap, (-count, left, right, index))

    def _enqueue(self, first: int) -> None:
        indices = first + np.flatnonzero(self._counts[first : self._size] >= self._floor)
        for index in indices.tolist():
            key = int(self._keys[index])
            newer, older = key >> 32, (key & 0xFFFFFFFF) >> 1
            left, right = (newer, older) if key & 1 else (older, newer)
            heapq.heappush(self._heap, (-int(self._counts[index]), left, right, index))


@kernel
def _key(left: int, right: int) -> np.int64:
    return np.int64(max(left, right)) << 32 | min(left, right) << 1 | (left > right)


@kernel
def _sort_places(slots: np.ndarray, vocab_size: int, order: np.ndarray) -> np.ndarray:
    """Fill `order` with each token's places, by a counting sort. Returns where each one's end."""
    counts = np.zeros(vocab_size, np.int64)
    for token in slots:
        if token != NO_TOKEN:
            counts[token] += 1
    ends = counts.cumsum() - counts
    for place, token in enumerate(slots):
        if token != NO_TOKEN:
            order[ends[token]] = place
            ends[token] += 1
    return ends


@kernel
def _pairs_of(slots: np.ndarray, places: np.ndarray, token: int, width: int) -> np.ndarray:
    """The key of each pair in which this token is the newer one."""
    keys, count = np.empty(2 * len(places), np.int64), 0
    for place in places:
        before, after = slots[place - 1], slots[place + width]
        if NO_TOKEN < before <= token:
            keys[count], count = _key(before, token), count + 1
        if NO_TOKEN < after < token:
            keys[count], count = _key(token, after), count + 1
    return keys[:count]


@kernel
def _merge(
    slots: np.ndarray,
    places: np.ndarray,  # where one of the two has ever begun, in order
    are_of_left: bool,
    left: int,
    right: int,
    left_width: int,
    right_width: int,
    token: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the new token's places, and the keys of the pairs with neighbours that are gone."""
    made, lost = np.empty_like(places), np.empty(2 * len(places), np.int64)
    count = losses = 0
    scanned, shift = (left, left_width) if are_of_left else (right, 0)
    for place in places:
        seam = place + shift
        if slots[place] != scanned or slots[seam - 1] != left or slots[seam] != right:
            continue
        start, stop = seam - left_width, seam + right_width
        before, after = slots[start - 1], slots[stop]
        if NO_TOKEN < before < token:  # after a new token, the pair was counted as its right one
            lost[losses], losses = _key(before, left), losses + 1
        if after != NO_TOKEN:
            lost[losses], losses = _key(right, after), losses + 1
        slots[seam - 1] = slots[seam] = NO_TOKEN
        slots[start] = slots[stop - 1] = token
        made[count], count = start, count + 1
    return made[:count].copy(), lost[:losses]
