"""Sources with weights or names. `PATH:WEIGHT` and `NAME=DATA` are split here, and only here."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from shardmill.checks import as_number, as_path, wrong_value
from shardmill.errors import SettingError, named
from shardmill.urls import without_secrets

_HOST_AND_PORT = re.compile(r"https?://([^/]*@)?([^/:]+|\[[^/]*\]):\d+")
_NAME_AND_DATA = re.compile(r"([\w.+-]+)=(.*)", re.DOTALL)


class Source(NamedTuple):
    """Where some data is, and its weight in a mix if it has one."""

    location: Any  # a path or URL as a string, or an open Dataset
    weight: float | None = None

    @property
    def name(self) -> str:
        """The location as messages show it."""
        return without_secrets(str(getattr(self.location, "path", self.location)))


def parse_sources(
    setting: str, given: Any, *, is_location: Callable[[str], bool] = lambda text: False
) -> tuple[Source, ...]:
    """Read one source, a list of them, or a dict from each to its weight.

    A string that is not a dict's key may end in `:WEIGHT`. `is_location` tells where such an
    ending belongs to the location instead, as the config in `hf:org/name:2023` does.
    """
    if isinstance(given, Mapping) and not isinstance(given, os.PathLike):  # facts may be both
        sources = [_weighted(setting, location, weight) for location, weight in given.items()]
    else:
        is_list = isinstance(given, list | tuple) and not isinstance(given, Source)
        sources = [_parsed(setting, item, is_location) for item in (given if is_list else [given])]

    weights = [source.weight for source in sources]
    if not sources:
        raise SettingError("there is nothing to draw from: give a source", setting)
    if None in weights and any(weights):
        bare = sources[weights.index(None)].name
        raise SettingError(f"{bare} has no weight: give one to every source, or to none", setting)
    if None not in weights and not any(weights):
        raise SettingError("every source has weight 0: give one a weight above that", setting)
    return tuple(sources)


def _parsed(setting: str, item: Any, is_location: Callable[[str], bool]) -> Source:
    if isinstance(item, Source):
        return item
    if not isinstance(item, str):
        return _weighted(setting, item, None)
    path, _, ending = item.rpartition(":")
    try:
        weight = float(ending)
    except ValueError:
        return Source(item)
    if not path or _HOST_AND_PORT.fullmatch(item) or os.path.exists(item) or is_location(item):
        return Source(item)
    return _weighted(setting, path, weight)


def _weighted(setting: str, location: Any, weight: Any) -> Source:
    source = Source(os.fsdecode(location) if isinstance(location, os.PathLike) else location)
    if weight is None:
        return source
    try:
        return source._replace(weight=as_number(setting, weight, allow_zero=True))
    except SettingError:
        problem = f"the weight of {source.name} is {weight!r}"
        raise SettingError(f"{problem}: give a number, 0 or more", setting) from None


def parse_named(setting: str, given: Any) -> dict[str, Any]:
    """Read a dict from names to data, or one or more of `NAME=DATA`.

    Data without a name gets that of its file or folder.
    """
    if isinstance(given, Mapping) and not isinstance(given, os.PathLike):
        pairs = list(given.items())
    else:
        items = given if isinstance(given, list | tuple) else [given]
        pairs = [_name_and_data(setting, item) for item in items]
    by_name: dict[str, Any] = {}
    for name, data in pairs:
        if not (isinstance(name, str) and name.isprintable() and re.search(r"\w", name)):
            raise wrong_value(setting, name, "a name with a letter or a digit, as in NAME=DATA")
        if isinstance(data, str) and not data:
            raise SettingError(f"{named(setting)}: {name} has no data after its =", setting)
        if name in by_name:
            problem = f"two are called {name}. Give each its own name, as in NAME=DATA"
            raise SettingError(f"{named(setting)}: {problem}", setting)
        by_name[name] = data
    return by_name


def as_val_sets(setting: str, given: Any) -> dict[str, str]:
    """Return each held-out set's path or URL, by its name. "none" stands for no set."""
    if given in ("none", ["none"], ("none",)):
        return {}
    sets = parse_named(setting, given)
    for name in sets:  # a run stores them as NAME=DATA
        if "=" in name or not _NAME_AND_DATA.fullmatch(f"{name}="):
            raise wrong_value(setting, name, "a name of letters, digits and . + - _")
    return {name: as_path(setting, getattr(data, "address", data)) for name, data in sets.items()}


def _name_and_data(setting: str, item: Any) -> tuple[str, Any]:
    match = isinstance(item, str) and not os.path.exists(item) and _NAME_AND_DATA.fullmatch(item)
    if match:
        return match[1], match[2]
    last = Source(as_path(setting, getattr(item, "address", item))).name.rstrip("/").split("/")[-1]
    return re.sub(r"[^\w+-]+", "-", last.partition(".")[0]).strip("-"), item


def to_stored(sources: Sequence[Source]) -> tuple[str, ...]:
    """Write sources as a run's files hold them: `PATH:WEIGHT`."""
    return tuple(at if weight is None else f"{at}:{weight!r}" for at, weight in sources)


def from_stored(texts: Sequence[str]) -> tuple[Source, ...]:
    """Read the sources that a run stored. Each has a weight, so there is nothing to guess."""
    parts = (text.rpartition(":") for text in texts)
    return tuple(Source(location, float(weight)) for location, _, weight in parts)
