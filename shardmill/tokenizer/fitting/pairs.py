"""BPE's training loop, which merges the commonest pair of tokens and updates the counts in place.

The text is an array of *slots*, at first one for each token. A merged token covers the slots of its
parts, and its id is in the first and the last of them. So both of its neighbors can be found
without a linked list. A token's *places* are the slots at which it begins, and its *width* is how
many slots it covers. Memory is 8 bytes for each slot, and 16 for each distinct pair.
"""

import heapq
from collections.abc import Callable, Iterator

import numpy as np

from shardmill.jit import kernel

NO_TOKEN = -1  # between pieces, at both ends of the text, and inside a merged token


def merges(
    slots: np.ndarray, weights: np.ndarray, vocab_size: int, allowed: Callable[[int, int], bool]
) -> Iterator[tuple[int, int]]:
    """Yield the commonest pair, merge it in `slots` as the next id, and repeat.

    Ties go to the lowest ids. `slots` holds int32 ids below `vocab_size`. A pair counts as often as
    the weight of its slot says.
    """
    order = np.empty(len(slots), np.int32 if len(slots) < 2**31 else np.int64)
    places = np.split(order, _sort_places(slots, np.zeros(vocab_size, np.int64), order))[:-1]
    widths, pairs, tally = [1] * vocab_size, _PairCounts(), np.zeros(0, np.int64)

    def add_pairs_of(token: int) -> tuple[np.ndarray, np.ndarray]:
        """Count the pairs in which `token` is the newer one. Return their sides and counts."""
        nonlocal tally
        if len(tally) <= 2 * token + 1:
            tally = np.zeros(4 * token + 2, np.int64)
        sides = np.sort(
            _count_neighbors(slots, weights, places[token], token, widths[token], tally)
        )
        counts = tally[sides]
        tally[sides] = 0
        pairs.add(token << 32 | sides, counts)
        return sides, counts

    for token in range(vocab_size):
        add_pairs_of(token)
    for left, right in pairs.commonest():
        if not allowed(left, right):
            continue
        yield left, right
        token = len(places)
        rarer = min(left, right, key=lambda part: len(places[part]))  # it has fewer places to scan
        places[rarer], made = _merge(
            slots, places[rarer], rarer == left, left, right, widths[left], widths[right], token
        )
        places.append(made.copy())
        widths.append(widths[left] + widths[right])
        # Each new pair replaces one that the same neighbor formed with `left` or `right`.
        sides, counts = add_pairs_of(token)
        others, follow = np.where(sides >> 1 == token, right, sides >> 1), sides & 1
        pairs.subtract(np.where(follow, right, others), np.where(follow, others, left), counts)


class _PairCounts:
    """Counts pairs of tokens, in arrays that are sorted by key.

    A key is `newer << 32 | side`, where a *side* is `older << 1`, plus 1 if the older token comes
    second. So a new token's pairs have the highest keys, and appending them keeps the order.
    """

    def __init__(self) -> None:
        self._keys, self._counts, self._size = np.empty(0, np.int64), np.empty(0, np.int64), 0
        # The heap has only pairs with a count of `_floor` or more. Its counts may be out of date.
        self._heap: list[tuple[int, int, int, int]] = []
        self._floor = 2**62

    def add(self, keys: np.ndarray, counts: np.ndarray) -> None:
        first, self._size = self._size, self._size + len(keys)
        if self._size > len(self._keys):
            self._keys = np.resize(self._keys, self._size * 3 // 2)
            self._counts = np.resize(self._counts, len(self._keys))
        self._keys[first : self._size], self._counts[first : self._size] = keys, counts
        self._enqueue(first)

    def subtract(self, left: np.ndarray, right: np.ndarray, counts: np.ndarray) -> None:
        keys = np.maximum(left, right) << 32 | np.minimum(left, right) << 1 | (left > right)
        np.subtract.at(self._counts, self._keys[: self._size].searchsorted(keys), counts)

    def commonest(self) -> Iterator[tuple[int, int]]:
        """Yield each pair once, the commonest first. The caller may change counts in between."""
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
def _sort_places(slots: np.ndarray, ends: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Fill `order` with each token's places, by a counting sort. Return where each token's end."""
    for token in slots:
        if token != NO_TOKEN:
            ends[token] += 1
    total = 0
    for token in range(len(ends)):
        ends[token], total = total, total + ends[token]
    for place, token in enumerate(slots):
        if token != NO_TOKEN:
            order[ends[token]] = place
            ends[token] += 1
    return ends


@kernel
def _count_neighbors(
    slots: np.ndarray,
    weights: np.ndarray,
    places: np.ndarray,
    token: int,
    width: int,
    tally: np.ndarray,
) -> np.ndarray:
    """Count in `tally`, by side, the pairs whose newer token is `token`. Return the sides found."""
    sides, found = np.empty(min(2 * len(places), len(tally)), np.int64), 0
    for place in places:
        for side in (2 * slots[place - 1], 2 * slots[place + width] + 1):
            if 0 <= side <= 2 * token:
                if not tally[side]:
                    sides[found], found = side, found + 1
                tally[side] += weights[place]
    return sides[:found]


@kernel
def _merge(
    slots: np.ndarray,
    places: np.ndarray,
    are_of_left: bool,
    left: int,
    right: int,
    left_width: int,
    right_width: int,
    token: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Merge each `left`, `right` into `token`. Return the remaining `places`, and the new token's.

    `places` are those of `left` if `are_of_left`, and else those of `right`. They are in order, and
    some may be out of date, because an earlier merge took them.
    """
    made, count, kept = np.empty_like(places), 0, 0
    scanned, shift = (left, left_width) if are_of_left else (right, 0)
    for place in places:
        if slots[place] != scanned:
            continue
        seam = place + shift
        if slots[seam - 1] == left and slots[seam] == right:
            slots[seam - 1] = slots[seam] = NO_TOKEN
            slots[seam - left_width] = slots[seam + right_width - 1] = token
            made[count], count = seam - left_width, count + 1
        else:
            places[kept], kept = place, kept + 1
    return places[:kept], made[:count]
