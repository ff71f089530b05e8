"""`Setting`, the one record of all that is declared about a setting, and the checks of some."""

import enum
import os
from collections.abc import Mapping
from dataclasses import MISSING, Field, dataclass, field
from typing import Any

from shardmill.checks import as_bytes, as_choice, as_text, wrong_value
from shardmill.errors import SettingError, named
from shardmill.model.config import PRESETS
from shardmill.options import About, about, as_field, type_of
from shardmill.sources import Source, parse_sources

FROM_PYTHON = "python"  # stands for a model or an optimizer that was passed as an object
OPTIMIZERS = ("muon", "adamw", "sophia")


class OnResume(enum.Enum):
    """What happens to a setting when a run resumes."""

    FIXED = enum.auto()  # it defines the run, so a change is refused
    ADJUSTABLE = enum.auto()  # it affects what is learned, but may change on the way
    COSMETIC = enum.auto()  # it affects only what is reported and saved
    MACHINE = enum.auto()  # it is chosen afresh at each start


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Setting(About):
    """What any option has (its help and its checks), and what training adds to that."""

    on_resume: OnResume | None = None  # by default, that of its section
    # It has an effect only if another setting has one of these values: {"schedule": ["cooldown"]}.
    only_if: Mapping[str, list[str]] = field(default_factory=dict)
    always_stored: bool = False  # a run stores it even if nobody gave it

    # `in_section` fills these in.
    type: Any = None
    default: Any = None  # None if there is none, or if it depends on the run
    table: str = ""  # in settings.toml


def setting(default: Any, help: str, **more: Any) -> Any:
    """Declare a setting that has the same default in every run. The keywords are `Setting`'s."""
    return as_field(default, Setting(help=help, **more))


def planned(help: str, **more: Any) -> Any:
    """Declare a setting that `plan/` works out if it is not given, from the model and the data."""
    return as_field(MISSING, Setting(help=help, always_stored=True, **more))


def in_section(declared: Field[Any], table: str, on_resume: OnResume, heading: str) -> Setting:
    """Return a field's record, with its type, its default and all that its section says."""
    own, kind = about(declared), type_of(declared)
    is_string = kind in (str, tuple[str, ...]) and not own.check
    # Runs store these two as they were typed, though prep's checks would change them.
    stays_as_typed = is_string or declared.name in ("encoding", "header")
    added: dict[str, Any] = {
        "type": Any if own.several else kind,  # several sources are checked as a whole
        "default": None if declared.default is MISSING else declared.default,
        "check": as_typed if stays_as_typed else own.check,
        "table": table,
        "group": heading,
        # An option of prep or of `GPTConfig` has only an `About`.
        "on_resume": getattr(own, "on_resume", None) or on_resume,
    }
    return Setting(**vars(own) | added)


def as_typed(name: str, value: Any) -> str:
    """Return a string as it was typed. A number or a `Path` may stand for one."""
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    return str(value) if isinstance(value, int | float) else as_text(name, value)


def as_shards(name: str, value: Any) -> tuple[Source, ...]:
    sources = parse_sources(name, value)
    for source in sources:
        if not isinstance(getattr(source.location, "address", source.location), str):
            raise wrong_value(name, source.location, "a path or a Dataset")
    return sources


def as_text_sources(name: str, value: Any) -> tuple[Source, ...]:
    def is_hub_subset(text: str) -> bool:
        if not text.startswith("hf:"):
            return False
        from shardmill.readers import names_hub_subset  # slow to import

        return names_hub_subset(text)

    sources = parse_sources(name, value, is_location=is_hub_subset)
    for source in sources:
        as_text(name, source.location)
    return sources


def as_preset(name: str, value: Any) -> str:
    if value not in (FROM_PYTHON, *PRESETS):
        raise SettingError(
            f"{named(name)}: {value} is not a preset ({', '.join(PRESETS)}). "
            f"For trained weights, use {named('init')}",
            name,
        )
    return str(value)


def as_optimizer(name: str, value: Any) -> str:
    return FROM_PYTHON if value == FROM_PYTHON else as_choice(name, value, OPTIMIZERS)


def as_size(name: str, value: Any) -> str:
    as_bytes(name, value)
    return as_typed(name, value)
