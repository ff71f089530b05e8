"""The mix schedule of a TOML file or of a resumed run, when the sources are given anew."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from shardmill.console import say_once
from shardmill.errors import named
from shardmill.loader.schedule import as_entries, as_shares, parse_entry
from shardmill.readers import split_weight, without_secrets
from shardmill.training.config.mix_history import numbered
from shardmill.training.config.options import NO_SCHEDULE, Settings


def schedule_as_flag(keywords: Mapping[str, Any]) -> Any:
    """`mix_schedule` may be empty, or a dict as for a `Loader`."""
    schedule, sources = keywords.get("mix_schedule"), keywords.get("shards") or keywords.get("text")
    if schedule in ([], (), {}):
        return NO_SCHEDULE
    if not isinstance(schedule, Mapping):
        return schedule
    if not isinstance(sources, Mapping):
        listed = sources if isinstance(sources, list | tuple) else filter(None, [sources])
        sources = [split_weight(each)[0] if isinstance(each, str) else each for each in listed]
    return list(as_entries(schedule, list(sources)))


def inherit_schedule(given: Settings, base: Settings, where: object) -> None:
    """Sources that are given anew keep the schedule of `base` only if their shares are the same."""
    if given.mix_schedule or not base.mix_entries or not _shares(given) or not _shares(base):
        return
    new, old = _shares(given), _shares(base)
    if not is_same_mix(given, base):
        say_once(f"the new weights replace the {named('mix_schedule')} of {where}")
        given.mix_schedule = NO_SCHEDULE
    else:
        parsed = [parse_entry(entry, len(old)) for entry in base.mix_entries]
        given.mix_schedule = tuple(
            f"{start}..{stop}:{','.join(map(repr, _reordered(weights, old, new)))}"
            for start, stop, weights in parsed
        )


def is_same_mix(given: Settings, base: Settings) -> bool:
    """Whether sources that are given anew have the shares that they had, or name none."""
    new, old = _shares(given), _shares(base)
    has_weights = any(split_weight(spec)[1] is not None for spec in given.shards or given.text)
    if len(new) == len(old) and not has_weights and all(old.values()):
        return True
    return len(new) >= len(old) and _reordered(old.values(), old, new) == list(new.values())


def _reordered(
    weights: Iterable[float], old: Mapping[str, float], new: Mapping[str, float]
) -> list[float]:
    """Return the old sources' weights in the order of the new ones."""
    names = list(old if old.keys() <= new.keys() else new)  # or else they have moved
    by_name = dict(zip(names, weights, strict=False))
    return [by_name.get(name, 0.0) for name in new]


def _shares(settings: Settings) -> dict[str, float]:
    pairs = list(map(split_weight, settings.shards or settings.text or ()))
    paths = [os.path.realpath(at) if os.path.exists(at) else without_secrets(at) for at, _ in pairs]
    shares = as_shares([1.0 if weight is None else weight for _, weight in pairs])
    return {name: round(share, 12) for name, share in zip(numbered(paths), shares, strict=True)}
