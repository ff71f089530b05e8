"""Weights that change with the tokens seen, in steps or linearly."""

import bisect
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

from shardmill.checks import as_count, as_number
from shardmill.errors import SettingError, named

_TIME = r"\d[\d_,]*(?:\.\d+)?(?:[eE]\+?\d+)?[A-Za-z%]*"
_ENTRY = re.compile(rf"(?P<start>{_TIME})(?:\.\.(?P<stop>{_TIME}))?:(?P<weights>[^:]+)")
_FORM = "AT:WEIGHT,WEIGHT for a step, or FROM..TO:WEIGHT,WEIGHT for a ramp, as in 8B..10B:1,3"


class Change(NamedTuple):
    """From the weights in force at `start` tokens, linearly to these at `stop`."""

    start: int
    stop: int
    weights: tuple[float, ...]  # as given, since to scale them twice would change their last bits

    def __str__(self) -> str:
        when = f"{self.start}..{self.stop}" if self.stop > self.start else self.start
        return f"{when}:{','.join(map(repr, self.weights))}"

    def shares_at(self, tokens: float, before: tuple[float, ...]) -> tuple[float, ...]:
        """`before` has the shares that were in force at its start."""
        if tokens >= self.stop:
            return as_shares(self.weights)
        done = (tokens - self.start) / (self.stop - self.start)
        ends = zip(before, as_shares(self.weights), strict=True)
        return tuple(first + (last - first) * done for first, last in ends)


class Piece(NamedTuple):
    """Rows that are all drawn by the same shares."""

    shares: tuple[float, ...]
    stop: float  # the row after the last
    is_in_ramp: bool


@dataclass(frozen=True)
class MixSchedule:
    """The first weights, and changes in order. A change cuts short a ramp that is under way."""

    weights: tuple[float, ...]
    changes: tuple[Change, ...] = ()

    @property
    def is_used(self) -> list[bool]:
        """For each source, whether it ever has a share."""
        rows = [self.weights, *(change.weights for change in self.changes)]
        return [any(column) for column in zip(*rows, strict=True)]

    def shares_at(self, tokens: float) -> tuple[float, ...]:
        return self._shares(self._begun(tokens), tokens)

    def piece_at(self, row: int, seq_len: int) -> Piece:
        """A ramp of n rows is taken in √n stairs, which stay within an eighth of a row of it."""
        count = self._begun(row * seq_len)
        end = -(-self.changes[count].start // seq_len) if count < len(self.changes) else math.inf
        if not count or row * seq_len >= self.changes[count - 1].stop:
            return Piece(self._shares(count, row * seq_len), end, False)
        first, last = (-(-tokens // seq_len) for tokens in self.changes[count - 1][:2])
        width = math.isqrt(last - first)
        low = row - (row - first) % width
        high = min(low + width, last)
        return Piece(self._shares(count, (low + high) / 2 * seq_len), min(high, end), True)

    def tokens_until(self, total: int) -> list[float]:
        """How many of the first `total` tokens are each source's."""
        edges = {0, total, *(at for change in self.changes for at in change[:2] if at < total)}
        parts = [
            [share * (stop - start) for share in self.shares_at((start + stop) / 2)]
            for start, stop in itertools.pairwise(sorted(edges))
        ]
        return [sum(column) for column in zip(*parts, strict=True)]

    def columns(self, numbers: Sequence[int | None]) -> "MixSchedule":
        """For these sources, in this order. None stands for one that never has a share."""

        def pick(weights: tuple[float, ...]) -> tuple[float, ...]:
            return tuple(0.0 if number is None else weights[number] for number in numbers)

        changes = (change._replace(weights=pick(change.weights)) for change in self.changes)
        return MixSchedule(pick(self.weights), tuple(changes))

    def before(self, tokens: int) -> "MixSchedule":
        return MixSchedule(self.weights, self.changes[: self._begun(tokens - 1)])

    def changes_from(self, tokens: int) -> tuple[Change, ...]:
        """What turns any schedule into this one from `tokens` on."""
        count = self._begun(tokens)
        last = self.changes[count - 1] if count else Change(0, 0, self.weights)
        if tokens >= last.stop:
            return Change(tokens, tokens, last.weights), *self.changes[count:]
        step = Change(tokens, tokens, self.shares_at(tokens))
        return step, last._replace(start=tokens), *self.changes[count:]

    def _begun(self, tokens: float) -> int:
        return bisect.bisect_right(self.changes, tokens, key=lambda change: change.start)

    def _shares(self, count: int, tokens: float) -> tuple[float, ...]:
        """Under the first `count` changes alone."""
        if not count:
            return as_shares(self.weights)
        return self.changes[count - 1].shares_at(tokens, self._shares_before[count - 1])

    @cached_property
    def _shares_before(self) -> list[tuple[float, ...]]:
        """The shares in force as each change begins."""
        shares = [as_shares(self.weights)]
        for change, following in itertools.pairwise(self.changes):
            shares.append(change.shares_at(following.start, shares[-1]))
        return shares


def as_shares(weights: Sequence[float]) -> tuple[float, ...]:
    total = math.fsum(weights) or 1  # a run may since have left out all that had a weight
    return tuple(weight / total for weight in weights)


def parse_schedule(
    weights: Sequence[float], entries: Sequence[str], run_tokens: int | None = None
) -> MixSchedule:
    """`run_tokens` is what a percentage is of."""
    changes: list[Change] = []
    for entry in entries:
        start, stop, own = parse_entry(entry, len(weights))
        change = Change(_tokens(start, run_tokens), _tokens(stop, run_tokens), own)
        if change.stop < change.start or (changes and change.start < changes[-1].start):
            raise SettingError(
                f"{named('mix_schedule')} goes back in time at {entry}: put it in order",
                "mix_schedule",
            )
        changes.append(change)
    return MixSchedule(tuple(map(float, weights)), tuple(changes))


def parse_entry(entry: str, sources: int) -> tuple[str, str, tuple[float, ...]]:
    """Its start and its stop as they were written, and its weights."""
    if not (match := _ENTRY.fullmatch(entry.replace(" ", ""))):
        raise SettingError(f"{named('mix_schedule')}: {entry!r} is not {_FORM}", "mix_schedule")
    weights = tuple(as_number("mix_schedule", w, zero=True) for w in match["weights"].split(","))
    if len(weights) != sources or not any(weights):
        raise SettingError(
            f"{named('mix_schedule')}: {entry} needs a weight for each source, in their order, so "
            f"{sources} in all, and one above 0",
            "mix_schedule",
        )
    start, stop = match["start"], match["stop"] or match["start"]
    if re.fullmatch(r"\d{1,3}(\.\d+)?", start) and float(start) and not stop[-1].isdigit():
        raise SettingError(
            f"{named('mix_schedule')}: {entry} needs a unit at both ends, as in 8B..10B",
            "mix_schedule",
        )
    return start, stop, weights


def _tokens(when: str, run_tokens: int | None) -> int:
    if not when.endswith("%"):
        return as_count("mix_schedule", when, least=0)
    if run_tokens is None:
        raise SettingError(
            f"{named('mix_schedule')}: a Loader has no length for {when}: give tokens",
            "mix_schedule",
        )
    return round(as_number("mix_schedule", when[:-1], zero=True, most=100) * run_tokens / 100)


def schedule_for(sources: Mapping[Any, float], names: Sequence[str], given: Any) -> MixSchedule:
    """From a loader's arguments. The trainer gives one that is ready."""
    if isinstance(given, MixSchedule):
        return given
    weights = check_weights(zip(names, sources.values(), strict=True))
    return parse_schedule(weights, [] if given is None else list(as_entries(given, list(sources))))


def check_weights(weights: Iterable[tuple[str, float]]) -> list[float]:
    checked: list[float] = []
    for name, weight in weights:
        if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise SettingError(f"the weight of {name} is {weight!r}: give a number, 0 or more")
        checked.append(float(weight))
    if not any(checked):
        raise SettingError("there is nothing to draw from: give a source with a weight above 0")
    return checked


def as_entries(schedule: Any, sources: Sequence[Any]) -> Iterator[str]:
    """The flag's entries, from those or from {when: weights}, where weights may be by source."""
    if not isinstance(schedule, Mapping):
        yield from map(str, schedule if isinstance(schedule, list | tuple) else [schedule])
        return
    for when, weights in schedule.items():
        if isinstance(weights, Mapping):
            if weights.keys() != set(sources):
                raise SettingError(
                    f"{named('mix_schedule')}: the weights at {when} are for {list(weights)}, and "
                    "must have the same keys as the sources that are given with it: "
                    f"{list(sources)}",
                    "mix_schedule",
                )
            weights = [weights[source] for source in sources]
        when = "..".join(map(str, when)) if isinstance(when, tuple) else when
        is_one = isinstance(weights, str) or not hasattr(weights, "__iter__")
        yield f"{when}:{weights if is_one else ','.join(map(str, weights))}"
