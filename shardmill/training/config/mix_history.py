"""The weights of a run's sources from its first token to its last, through every resume."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shardmill.console import short
from shardmill.errors import SettingError, named
from shardmill.loader.schedule import MixSchedule, as_shares, parse_schedule


class Mix(NamedTuple):
    """A run that starts with this draws the same rows as the one whose history it is."""

    keys: list[str]  # what each source is known by, wherever it lies
    locations: list[str]
    schedule: MixSchedule

    @classmethod
    def saved(cls, state: dict[str, Any]) -> tuple["Mix", "Mix"]:
        """Of a checkpoint or a line of the trace: what its last start was given, and the whole."""
        settings, loader = state["settings"], state["loader"]
        if "text" in settings:
            keys = [spec.rpartition(":")[0] for spec in settings["text"]]
        else:
            keys = [source["fingerprint"].rpartition(":")[0] for source in loader["sources"]]
        given = cls._from_settings(settings, numbered(keys))
        if not (whole := state.get("mix")):
            return given, given
        return given, cls._from_settings(whole, whole["keys"])

    @classmethod
    def _from_settings(cls, settings: dict[str, Any], keys: list[str]) -> "Mix":
        specs = [spec.rpartition(":") for spec in settings.get("shards") or settings["text"]]
        weights, entries = [float(weight) for *_, weight in specs], settings.get("mix_schedule", ())
        return cls(keys, [path for path, *_ in specs], parse_schedule(weights, entries))

    def as_settings(self, kind: str) -> dict[str, Any]:
        """`kind` is "shards" or "text"."""
        specs = zip(self.locations, self.schedule.weights, strict=True)
        entries = tuple(map(str, self.schedule.changes))
        return {kind: tuple(f"{at}:{w!r}" for at, w in specs), "mix_schedule": entries}

    def of(self, keys: Sequence[str]) -> MixSchedule:
        return self.schedule.columns([self.keys.index(k) if k in self.keys else None for k in keys])

    def after(self, state: dict[str, Any], moved: Mapping[str, str]) -> "Mix":
        """The history of a run that goes on from this checkpoint with these settings."""
        earlier, past = (
            each._replace(keys=[moved.get(key, key) for key in each.keys])
            for each in Mix.saved(state)
        )
        kept = [key for key in self.keys if key in earlier.keys]
        is_reordered = kept != [key for key in earlier.keys if key in kept]
        would_swap_weights = is_reordered and self.of(kept).changes != earlier.of(kept).changes
        if would_swap_weights and self.schedule.changes == earlier.schedule.changes:
            raise SettingError(
                f"the sources are in another order, so the weights of {named('mix_schedule')} "
                "would go to the wrong ones: give them in their earlier order",
                "mix_schedule",
            )
        keys = list(self.keys)
        for number, key in enumerate(past.keys):  # one that has been left out keeps its place
            if key not in keys:
                keys.insert(keys.index(past.keys[number - 1]) + 1 if number else 0, key)
        places = dict(zip(past.keys + self.keys, past.locations + self.locations, strict=True))
        given, schedule, now = self.of(keys), past.of(keys), state["tokens"]
        pasts = [(each.shares_at(0), each.before(now).changes) for each in (given, schedule)]
        if pasts[0] == pasts[1]:
            schedule = given
        elif given != earlier.of(keys):
            schedule = schedule.before(now)
            schedule = MixSchedule(schedule.weights, schedule.changes + given.changes_from(now))
        return Mix(keys, [places[key] for key in keys], schedule)


def numbered(keys: Sequence[str]) -> list[str]:
    """Tell equal keys apart, as the same data may be given twice. Checkpoints store these."""
    return [f"{key}.{keys[:number].count(key)}" for number, key in enumerate(keys)]


def describe_changes(mix: Mix, run_tokens: int) -> list[str]:
    def shares(weights: tuple[float, ...]) -> str:
        return " / ".join(f"{100 * share:.3g}%" for share in as_shares(weights))

    changes = mix.schedule.changes
    lines = [f"{shares(mix.schedule.weights)} at first"] if changes else []
    for number, (start, stop, weights) in enumerate(changes, 1):
        ramp = f"linearly to {shares(weights)} from {short(start)} to {short(stop)} tokens"
        line = ramp if stop > start else f"{shares(weights)} from {short(start)} tokens on"
        end = min([run_tokens, *(change.start for change in changes[number : number + 1])])
        if start >= run_tokens:
            line += ", which is past the end"
        elif stop > end:
            line += f", cut short at {short(end)}"
        lines.append(line)
    return lines
