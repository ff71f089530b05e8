"""The weights of a run's sources from its first token to its last, through every resume."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardmill.loader.schedule import MixSchedule, make_schedule
from shardmill.sources import Source
from shardmill.training.config.options import Settings


class Mix(NamedTuple):
    """Some sources, and their weights over time."""

    keys: list[str]  # each identifies a source, even after it has moved
    locations: list[str]
    schedule: MixSchedule

    @classmethod
    def from_settings(cls, settings: Settings, keys: list[str]) -> "Mix":
        """Read the mix from resolved settings, in which every source has a weight."""
        weights = [source.weight or 0.0 for source in settings.sources]
        locations = [source.location for source in settings.sources]
        return cls(keys, locations, make_schedule(weights, settings.mix_schedule or ()))

    @property
    def sources(self) -> tuple[Source, ...]:
        """The sources with their first weights."""
        return tuple(map(Source, self.locations, self.schedule.weights))

    def schedule_of(self, keys: Sequence[str]) -> MixSchedule:
        """Return the schedule of these sources. One that is not in the mix gets weight 0."""
        numbers = [self.keys.index(key) if key in self.keys else None for key in keys]
        return self.schedule.select(numbers)

    def with_moved_keys(self, moved: Mapping[str, str]) -> "Mix":
        return self._replace(keys=[moved.get(key, key) for key in self.keys])


class MixHistory(NamedTuple):
    """The two differ once a run has been resumed with other sources or weights."""

    latest: Mix  # what the settings of the latest start say
    whole: Mix  # what the run draws, all told. A new run with this mix would draw the same rows

    @property
    def schedule(self) -> MixSchedule:
        """The whole run's schedule, for the sources that it has now."""
        return self.whole.schedule_of(self.latest.keys)

    @property
    def first_shares(self) -> list[float]:
        """The share that each present source had at the run's first token."""
        first = dict(zip(self.whole.keys, self.whole.schedule.shares_at(0), strict=True))
        return [first[key] for key in self.latest.keys]


def numbered(keys: Sequence[str]) -> list[str]:
    """Add a count to each key, since the same data may be given twice. Checkpoints store these."""
    return [f"{key}.{keys[:number].count(key)}" for number, key in enumerate(keys)]
