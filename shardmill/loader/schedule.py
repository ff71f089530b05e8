"""A mix schedule: how the sources' weights change with the tokens seen, at once or linearly.

`parse_entries` reads what the user wrote. `make_schedule` turns those entries into a
`MixSchedule`, once the sources and the run's length are known.
"""

import bisect
import itertools
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from shardmill.checks import as_count, as_number
from shardmill.errors import SettingError, named

_TIME = r"\d[\d_,]*(?:\.\d+)?(?:[eE]\+?\d+)?[A-Za-z%]*"
_ENTRY = re.compile(rf"(?P<start>{_TIME})(?:\.\.(?P<stop>{_TIME}))?:(?P<weights>[^:]+)")
_FORM = "AT:WEIGHT,WEIGHT for a switch, or FROM..TO:WEIGHT,WEIGHT for a ramp, as in 8B..10B:1,3"


class Entry(NamedTuple):
    """A change as the user wrote it. Its times may be percentages of a length not yet known."""

    start: str
    stop: str
    weights: tuple[float, ...]
    text: str

    def __str__(self) -> str:
        return self.text


class Change(NamedTuple):
    """The weights move linearly to `weights`, between `start` and `stop` tokens."""

    start: int
    stop: int  # the same as `start` for a sudden switch
    weights: tuple[float, ...]  # not normalised, since doing that twice changes their last bits

    def __str__(self) -> str:
        when = f"{self.start}..{self.stop}" if self.stop > self.start else self.start
        return f"{when}:{','.join(map(repr, self.weights))}"

    def shares_at(self, tokens: float, before: tuple[float, ...]) -> tuple[float, ...]:
        """Return the shares after `tokens` tokens, given the shares `before` the change."""
        if tokens >= self.stop:
            return as_shares(self.weights)
        done = (tokens - self.start) / (self.stop - self.start)
        ends = zip(before, as_shares(self.weights), strict=True)
        return tuple(first + (last - first) * done for first, last in ends)


@dataclass(frozen=True)
class MixSchedule:
    """The first weights, and their changes in order. A change cuts short a ramp under way."""

    weights: tuple[float, ...]
    changes: tuple[Change, ...] = ()

    @property
    def is_used(self) -> list[bool]:
        """For each source, whether it ever has a weight above 0."""
        rows = [self.weights, *(change.weights for change in self.changes)]
        return [any(column) for column in zip(*rows, strict=True)]

    def shares_at(self, tokens: float) -> tuple[float, ...]:
        """Return each source's share of the mix after `tokens` tokens."""
        return self._shares(self._count_begun(tokens), tokens)

    def piece_at(self, row: int, seq_len: int) -> tuple[tuple[float, ...], float, bool]:
        """Return the shares at `row`, the row at which they end, and whether they are in a ramp.

        A ramp of n rows is cut into √n pieces of constant shares. Each source's count of rows then
        stays within an eighth of a row of the exact ramp's.
        """
        begun = self._count_begun(row * seq_len)
        end = math.inf
        if begun < len(self.changes):
            end = _first_row(self.changes[begun].start, seq_len)
        if not begun or row * seq_len >= self.changes[begun - 1].stop:
            return self._shares(begun, row * seq_len), end, False

        ramp = self.changes[begun - 1]
        first, last = _first_row(ramp.start, seq_len), _first_row(ramp.stop, seq_len)
        width = math.isqrt(last - first)
        low = row - (row - first) % width
        high = min(low + width, last)
        shares = self._shares(begun, (low + high) / 2 * seq_len)
        return shares, min(high, end), True

    def tokens_until(self, total: int) -> list[float]:
        """Return how many of the first `total` tokens come from each source."""
        times = [at for change in self.changes for at in (change.start, change.stop) if at < total]
        parts = [
            [share * (stop - start) for share in self.shares_at((start + stop) / 2)]
            for start, stop in itertools.pairwise(sorted({0, total, *times}))
        ]
        return [sum(column) for column in zip(*parts, strict=True)]

    def select(self, sources: Sequence[int | None]) -> "MixSchedule":
        """Return the schedule of these sources, in this order. None is a source of weight 0."""

        def pick(weights: tuple[float, ...]) -> tuple[float, ...]:
            return tuple(0.0 if number is None else weights[number] for number in sources)

        changes = (change._replace(weights=pick(change.weights)) for change in self.changes)
        return MixSchedule(pick(self.weights), tuple(changes))

    def before(self, tokens: int) -> "MixSchedule":
        """Return the schedule without the changes that begin at `tokens` or later."""
        return MixSchedule(self.weights, self.changes[: self._count_begun(tokens - 1)])

    def changes_from(self, tokens: int) -> tuple[Change, ...]:
        """Return the changes that make any schedule follow this one from `tokens` on."""
        begun = self._count_begun(tokens)
        last = self.changes[begun - 1] if begun else Change(0, 0, self.weights)
        if tokens >= last.stop:
            return Change(tokens, tokens, last.weights), *self.changes[begun:]
        jump = Change(tokens, tokens, self.shares_at(tokens))
        return jump, last._replace(start=tokens), *self.changes[begun:]

    def _count_begun(self, tokens: float) -> int:
        return bisect.bisect_right(self.changes, tokens, key=lambda change: change.start)

    def _shares(self, begun: int, tokens: float) -> tuple[float, ...]:
        """Return the shares after `tokens` tokens, counting only the first `begun` changes."""
        if not begun:
            return as_shares(self.weights)
        return self.changes[begun - 1].shares_at(tokens, self._shares_before[begun - 1])

    @cached_property
    def _shares_before(self) -> list[tuple[float, ...]]:
        """The shares at the moment that each change begins."""
        shares = [as_shares(self.weights)]
        for change, following in itertools.pairwise(self.changes):
            shares.append(change.shares_at(following.start, shares[-1]))
        return shares


def _first_row(tokens: int, seq_len: int) -> int:
    """Return the first row that starts at `tokens` or later."""
    return (tokens + seq_len - 1) // seq_len


def as_shares(weights: Sequence[float]) -> tuple[float, ...]:
    """Scale weights to add up to 1. All may be 0, in a run that has dropped its first sources."""
    total = math.fsum(weights) or 1
    return tuple(weight / total for weight in weights)


def parse_entries(given: Any, locations: Sequence[Any] = ()) -> tuple[Entry | Change, ...]:
    """Read one entry such as "8B..10B:1,3", a list of them, or a dict from times to weights.

    In a dict, the weights may be a dict too, whose keys are the sources' `locations`.
    """
    if isinstance(given, Mapping):
        given = [_entry_text(when, weights, locations) for when, weights in given.items()]
    items = given if isinstance(given, list | tuple) else [given]
    return tuple(each if isinstance(each, Entry | Change) else _parse(str(each)) for each in items)


def make_schedule(
    weights: Sequence[float], entries: Sequence[Entry | Change], run_tokens: int | None = None
) -> MixSchedule:
    """Return the schedule that starts from `weights`. Percentages are of `run_tokens`."""
    check_entries(entries, len(weights))
    changes: list[Change] = []
    for entry in entries:
        start, stop = _tokens(entry.start, run_tokens), _tokens(entry.stop, run_tokens)
        if stop < start or (changes and start < changes[-1].start):
            raise _error(f"{entry} goes back in time: put the times in order")
        changes.append(Change(start, stop, entry.weights))
    return MixSchedule(tuple(map(float, weights)), tuple(changes))


def check_entries(entries: Sequence[Entry | Change], source_count: int) -> None:
    """Refuse an entry that does not have one weight for each source, or has only zeros."""
    for entry in entries:
        if len(entry.weights) != source_count or not any(entry.weights):
            raise _error(
                f"{entry} needs a weight for each source, in their order, so {source_count} in "
                "all, and one above 0"
            )


def _parse(text: str) -> Entry:
    if not (match := _ENTRY.fullmatch(text.replace(" ", ""))):
        raise _error(f"{text!r} is not {_FORM}")
    weights = tuple(
        as_number("mix_schedule", w, allow_zero=True) for w in match["weights"].split(",")
    )
    start, stop = match["start"], match["stop"] or match["start"]
    is_small_bare_number = re.fullmatch(r"\d{1,3}(\.\d+)?", start) and float(start)
    if is_small_bare_number and not stop[-1].isdigit():  # 8..10B hardly means from 8 tokens on
        raise _error(f"{text} needs a unit at both ends, as in 8B..10B")
    return Entry(start, stop, weights, text)


def _entry_text(when: Any, weights: Any, locations: Sequence[Any]) -> str:
    """Write one item of a dict in the flag's form, so that both are checked alike."""
    if isinstance(weights, Mapping):
        by_location = {_key(location): weight for location, weight in weights.items()}
        if by_location.keys() != set(map(_key, locations)):
            raise _error(
                f"the weights at {when} are for {list(weights)}, and must have the same keys as "
                f"the sources that are given with it: {list(locations)}"
            )
        weights = [by_location[_key(location)] for location in locations]
    if isinstance(when, tuple):
        when = "..".join(map(str, when))
    if isinstance(weights, Iterable) and not isinstance(weights, str):
        weights = ",".join(map(str, weights))
    return f"{when}:{weights}"


def _key(location: Any) -> Any:
    """Let a `Path` and its string name the same source."""
    return os.fsdecode(location) if isinstance(location, os.PathLike) else location


def _tokens(when: str | int, run_tokens: int | None) -> int:
    if isinstance(when, int) or not when.endswith("%"):
        return as_count("mix_schedule", when, least=0)
    if run_tokens is None:
        raise _error(f"a Loader has no length for {when}: give tokens")
    return round(
        as_number("mix_schedule", when[:-1], allow_zero=True, at_most=100) * run_tokens / 100
    )


def _error(problem: str) -> SettingError:
    return SettingError(f"{named('mix_schedule')}: {problem}", "mix_schedule")
