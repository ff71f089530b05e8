"""Settings that are not given, taken from a TOML file or from the run that is resumed."""

import os
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from shardmill.console import say, say_once
from shardmill.errors import SettingError, ShardmillError
from shardmill.loader.schedule import as_entries, as_shares, parse_entry
from shardmill.readers import split_weight, without_secrets
from shardmill.training.config import NO_SCHEDULE, OPTIMIZERS, SHAPE, TABLE_DECAYS, Settings
from shardmill.training.mix import numbered

# Together, these mark a file that a run wrote.
_RESOLVED = {"lr", "betas", "weight_decay", "decay_all", "clip", "warmup", "final_lr", "curriculum"}


def add_file(given: Settings, path: str) -> None:
    """Fill in from a TOML file, whose keys are flags without the dashes. Tables only group them."""
    try:
        entries: dict[str, Any] = {}
        for key, value in tomllib.loads(Path(path).read_text("utf-8-sig")).items():
            is_group = isinstance(value, dict) and key.replace("-", "_") != "mix_schedule"
            entries |= value if is_group else {key: value}
        entries = {key.replace("-", "_"): value for key, value in entries.items()}
        base = Settings(**entries | {"mix_schedule": schedule_as_flag(entries)})
        inherit_schedule(given, base, path)
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise ShardmillError(f"{path} is not valid TOML: {error}") from None
    except SettingError as error:
        raise ShardmillError(f"{path}: {error}") from None
    # A run's own file spells out its model's whole shape. A few lines are changes to any model.
    is_whole = all(name in base.shape for name in SHAPE if SHAPE[name].default is not None)
    if is_whole and (given.model or given.init) not in (None, base.model or base.init):
        say(f"the shape in {path} was another model's, and is left out. Its other settings hold")
        vars(base).update(dict.fromkeys(SHAPE))
    if given.weight_decay not in (None, base.weight_decay):
        vars(base).update(dict.fromkeys(TABLE_DECAYS))
    if given.optimizer not in (None, base.optimizer) and base.optimizer in OPTIMIZERS:
        kept = OPTIMIZERS[given.optimizer].more if given.optimizer in OPTIMIZERS else {}
        vars(base).update(dict.fromkeys(OPTIMIZERS[base.optimizer].more.keys() - kept.keys()))
    given.set_defaults(**base.given())
    if base.given().keys() >= _RESOLVED:  # a run's own file may name no rates by role
        given.default_to_one_rate()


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
    names = list(old if old.keys() <= new.keys() else new)  # or else they have moved

    def pick(weights: Iterable[float]) -> list[float]:
        by_name = dict(zip(names, weights, strict=False))
        return [by_name.get(name, 0.0) for name in new]

    has_weights = any(split_weight(spec)[1] is not None for spec in given.shards or given.text)
    if has_weights or len(new) != len(old):
        is_same_mix = len(new) >= len(old) and pick(old.values()) == list(new.values())
    else:
        is_same_mix = True
    if not is_same_mix:
        say_once(f"the new weights replace the --mix-schedule of {where}")
        given.mix_schedule = NO_SCHEDULE
    else:
        parsed = [parse_entry(entry, len(old)) for entry in base.mix_entries]
        given.mix_schedule = tuple(
            f"{start}..{stop}:{','.join(map(repr, pick(weights)))}"
            for start, stop, weights in parsed
        )


def _shares(settings: Settings) -> dict[str, float]:
    pairs = list(map(split_weight, settings.shards or settings.text or ()))
    paths = [os.path.realpath(at) if os.path.exists(at) else without_secrets(at) for at, _ in pairs]
    shares = as_shares([1.0 if weight is None else weight for _, weight in pairs])
    return {name: round(share, 12) for name, share in zip(numbered(paths), shares, strict=True)}
