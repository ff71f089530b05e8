"""An arm: its data, its own settings, and the functions that make its model or optimizer."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from shardmill.errors import SettingError, in_command, named
from shardmill.ops.filter_function import PortableFunction
from shardmill.runs.train import as_path
from shardmill.studies.options import refuse_settings_of_one_run
from shardmill.training.config.options import TEXT_SETTINGS, Settings
from shardmill.training.config.sections import SETTINGS
from shardmill.training.config.setting import FROM_PYTHON
from shardmill.training.data.text_corpus import absolute
from shardmill.training.plan.setup import with_absolute_paths

# These say how the study scores or repeats its arms, so no arm has its own. Nor has any its own
# first weights, whose leaks and luck the study could not account for.
_OF_THE_STUDY = (
    "init",
    "seed",
    "keep_val_copies",
    *TEXT_SETTINGS,
    *(name for name, each in SETTINGS.items() if each.table == "evaluation"),
)


@dataclass(frozen=True)
class Arm:
    """Its paths are absolute, since a worker may have another working folder."""

    name: str
    folder: str  # the name of the folder that holds its runs
    settings: Settings
    functions: dict[str, PortableFunction] = field(default_factory=dict)  # by their setting

    @classmethod
    def of(cls, name: str, keywords: Mapping[str, Any]) -> "Arm":
        """Make an arm from train's keywords. A model or an optimizer may be a function."""
        keywords, functions = dict(keywords), {}
        for kind in ("model", "optimizer"):
            if not isinstance(given := keywords.get(kind), str | None):
                if not callable(given) or hasattr(given, "parameters"):
                    problem = f"each run needs a new {kind}, so give a function that makes one"
                    raise SettingError(f"{named(kind)}: {problem}", kind)
                functions[kind], keywords[kind] = PortableFunction(given, kind, kind), FROM_PYTHON
        settings = with_absolute_paths(Settings.from_keywords(keywords))
        refuse_settings_of_one_run(settings)
        if settings.shards:
            paths = (as_path(source, settings) for source in settings.shards)
            shards = [source._replace(location=absolute(source.location)) for source in paths]
            settings = settings.replaced(shards=shards)
        return cls(name, re.sub(r"[^\w.+]+", "-", name).strip("-.")[:60], settings, functions)

    def filled_from(self, other: "Arm") -> "Arm":
        """Add the other arm's settings and functions, where this one has none."""
        settings = self.settings.filled_from(other.settings.values())
        functions = other.functions | self.functions
        used = {kind: f for kind, f in functions.items() if getattr(settings, kind) == FROM_PYTHON}
        return replace(self, settings=settings, functions=used)


def read_arms(given: Mapping[str, Any] | None, shared: Arm) -> list[Arm]:
    """Make the arms that the user gave. Those with no data get that of `shared`."""
    if not given:
        place = f", before {named('val_set')} and the other flags" if in_command() else ""
        raise SettingError(f"give the arms to compare, as in raw=DATA clean=DATA{place}", "arms")
    arms: dict[str, Arm] = {}
    for name, value in given.items():
        try:
            keywords = _keywords(value)
            if refused := [key for key in keywords if key in _OF_THE_STUDY]:
                raise SettingError(f"{refused[0]} is the same for all arms, so give it once")
            arm = Arm.of(name, {"shards": shared.settings.shards} | keywords)
            if not arm.settings.shards:
                raise SettingError(f"it has no data: give it shards, or give {named('shards')}")
        except SettingError as error:
            raise SettingError(f"the arm {name}: {error}", "arms") from None
        if (twin := arms.setdefault(arm.folder.casefold(), arm)) is not arm:
            problem = f"the arms {twin.name} and {name} would share a folder: rename one"
            raise SettingError(problem, "arms")
    return list(arms.values())


def _keywords(value: Any) -> dict[str, Any]:
    """Read an arm's data, or a dict of its settings."""
    is_dict = isinstance(value, Mapping) and not isinstance(value, os.PathLike)
    if is_dict and not (value and all(map(_is_weighted_source, value.items()))):
        return {str(key).replace("-", "_"): each for key, each in value.items()}
    if isinstance(value, str) and not os.path.exists(value):
        # A URL's password or query may have commas, and a piece of it would not be kept secret.
        comma = r",(?=\w+://)" if re.search(r"://.*[@?]", value) else ","
        return {"shards": [source for source in re.split(comma, value) if source]}
    return {"shards": value}


def _is_weighted_source(item: tuple[Any, Any]) -> bool:
    """Tell "web": 3 from "steps": 3. A plain word is a setting, unless a dataset has that name."""
    key, value = item
    is_word = isinstance(key, str) and key.replace("-", "_").isidentifier()
    return not is_word or (isinstance(value, int | float) and os.path.exists(key))
