"""The settings that have a value before a run is planned: from flags, a TOML file or a checkpoint.

`Settings` has a field for each setting of `sections.py`, with the same name and type, which is None
until it has a value. `TrainOptions` adds what only the call itself takes, such as `out`. For `lr`:

1. `lr: float = planned(...)` in `OptimizerConfig` declares it, and `SETTINGS["lr"]` is its record.
2. From that record comes the field `Settings.lr`, and so the flag --lr, the keyword and the key.
3. `settings.section(OptimizerConfig, lr=default)` gives the run's `config.optimizer.lr`.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import Field, dataclass, fields, make_dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

from shardmill import sources
from shardmill.checks import as_local_path
from shardmill.errors import SettingError, named
from shardmill.loader.schedule import parse_entries
from shardmill.options import Options, as_field, option
from shardmill.sources import Source
from shardmill.training.config.sections import SETTINGS, SHAPE, TextConfig
from shardmill.training.config.setting import (
    FROM_PYTHON,
    OnResume,
    Setting,
)
from shardmill.urls import without_secrets

T = TypeVar("T")

TEXT_SETTINGS = tuple(field.name for field in fields(TextConfig))

_EXCLUSIVE = (("shards", "text"), ("model", "init"), ("steps", "tokens", "epochs"))
_NO_SCHEDULE = "none"
_TAKE_A_TABLE = ("mix_schedule", "val_set")


def optional(name: str, each: Setting, by_position: bool = False) -> Any:
    """Declare a setting as an option that is None unless it is given. Its help has its default."""
    default = " ".join(each.default) if isinstance(each.default, tuple) else each.default
    if default is not None and default is not False:
        each = replace(each, help=f"{each.help} (default: {'on' if default is True else default})")
    return as_field(None, each, by_position)


# Generating methods for a hundred fields would slow down every start, so `Settings` has its own.
_SettingFields: Any = make_dataclass(
    "_SettingFields",
    [(name, each.type, optional(name, each, name == "shards")) for name, each in SETTINGS.items()],
    bases=(Options,),
    namespace={"__doc__": "A field for each setting."},
    frozen=True,
    init=False,
    repr=False,
    eq=False,
)


class Settings(_SettingFields):
    """Some of a run's settings. `mix_schedule` is an empty tuple if it was given as "none"."""

    def __init__(self, shards: Any = None, **values: Any) -> None:
        self.__dict__.update(values, shards=shards)
        self.__post_init__()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Settings) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(**{self.values()})"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mix_schedule is not None:
            is_none = self.mix_schedule in (_NO_SCHEDULE, [_NO_SCHEDULE], (_NO_SCHEDULE,))
            locations = [source.location for source in self.sources]
            entries = () if is_none else parse_entries(self.mix_schedule, locations)
            object.__setattr__(self, "mix_schedule", entries)

    def check_conflicts(self) -> None:
        for names in _EXCLUSIVE:
            clash = [name for name in names if getattr(self, name) is not None]
            if len(clash) > 1:
                listed = " and ".join(map(named, clash))
                raise SettingError(f"{listed} exclude each other: give one", clash[0])
        if self.betas is not None and len(self.betas) != 2:
            raise SettingError(f"{named('betas')} takes two numbers, such as 0.9 and 0.95", "betas")

    @property
    def sources(self) -> tuple[Source, ...]:
        return self.shards or self.text or ()

    @property
    def source_kind(self) -> str:
        """The name of the setting that holds the sources."""
        return "shards" if self.shards else "text"

    @property
    def shape(self) -> dict[str, Any]:
        """The fields of `GPTConfig` that have a value."""
        return {name: value for name, value in self.values().items() if name in SHAPE}

    @property
    def has_length(self) -> bool:
        return bool(self.steps or self.tokens or self.epochs)

    def values(self, *on_resume: OnResume) -> dict[str, Any]:
        """Return the settings that have a value. With `on_resume`, return only those kinds."""
        kinds = on_resume or tuple(OnResume)
        names = (name for name, each in SETTINGS.items() if each.on_resume in kinds)
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def filled_from(self, others: Mapping[str, Any]) -> Self:
        """Add the `others` that have no value here. A --tokens, say, also keeps --steps out."""
        own = self.values().keys()
        taken = own | {name for names in _EXCLUSIVE if own & names for name in names}
        return self.replaced(**{name: others[name] for name in others.keys() - taken})

    def replaced(self, **values: Any) -> Self:
        return replace(self, **values)

    def without(self, names: Collection[str]) -> Self:
        return self.replaced(**dict.fromkeys(names))

    def section(self, kind: Callable[..., T], **defaults: Any) -> T:
        """Fill in a section with the values here, then `defaults`, then the section's defaults."""
        names = (field.name for field in fields(kind))  # type: ignore[arg-type]
        own = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        return kind(**defaults | own)

    def to_stored(self, *on_resume: OnResume) -> dict[str, Any]:
        """Return `values` in the form that JSON and TOML files hold, which is that of the flags."""
        values = self.values(*on_resume)
        if self.source_kind in values:
            values[self.source_kind] = sources.to_stored(self.sources)
        if "mix_schedule" in values:
            values["mix_schedule"] = tuple(map(str, self.mix_schedule)) or (_NO_SCHEDULE,)
        if "val_set" in values:
            sets = self.val_set.items()
            values["val_set"] = tuple(f"{name}={without_secrets(at)}" for name, at in sets)
        return values

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        """Read the settings of a checkpoint. Names that this release lacks are left out."""
        values = {name: value for name, value in stored.items() if name in SETTINGS}
        for kind in values.keys() & {"shards", "text"}:
            values[kind] = sources.from_stored(values[kind])
        return cls(**values)


def keywords_of(tables: dict[str, Any]) -> dict[str, Any]:
    """Flatten a TOML file. Keys are flags without their dashes, and tables only group them."""
    entries: dict[str, Any] = {}
    for key, value in tables.items():
        is_table = isinstance(value, dict) and key.replace("-", "_") not in _TAKE_A_TABLE
        entries |= value if is_table else {key: value}
    return {key.replace("-", "_"): value for key, value in entries.items()}


class Known(NamedTuple):
    """All settings that have a value before the plan chooses the rest."""

    settings: Settings  # from flags, the TOML file and the checkpoint, with its run's defaults
    by_user: frozenset[str]  # those that the user typed, now or earlier, and that no plan chose


def or_object(name: str) -> Any:
    """Let a setting also be an object. That is checked where it is used, once torch is imported."""
    check: Any = SETTINGS[name].check

    def check_a_string(name: str, value: Any) -> Any:
        return check(name, value) if isinstance(value, str) else value

    return optional(name, replace(SETTINGS[name], check=check_a_string))


@dataclass(frozen=True, init=False, repr=False, eq=False)
class TrainOptions(Settings):
    """Train a GPT. `--shards shards/` is enough, and the same command resumes."""

    usage = "(--shards DIR[:WEIGHT]... | --text SOURCE[:WEIGHT]...) [options]"
    examples = (
        "shardmill train --shards shards/web",
        "shardmill train --shards shards/web:3 shards/code:1 --depth 12",
        "shardmill train --text chats.jsonl --chat --init gpt2",
    )

    borrowed: ClassVar = {"chat_template": "prep"}

    out: Path | None = option(
        None,
        "the run's folder (default: one in runs/, named after the data and the settings, so that "
        "another --lr or --steps starts a new run)",
        metavar="RUN",
    )
    config: str | None = option(
        None,
        "read settings from this file. Those given here override it",
        metavar="TOML",
        check=as_local_path,
    )
    resume_from: str | None = option(
        None,
        "continue from another run's checkpoint, with its settings, in a new --out",
        metavar="CHECKPOINT",
        check=as_local_path,
    )
    dry_run: bool = option(False, "print the plan, and stop")
    callbacks: Any = option((), "functions to call after every step", only="python")

    model: Any = or_object("model")
    optimizer: Any = or_object("optimizer")

    def check_conflicts(self) -> None:
        super().check_conflicts()
        if self.out is None and (self.own_model is not None or self.own_optimizer is not None):
            raise SettingError(
                f"your own model or optimizer needs {named('out')}, since the default folder's "
                "name cannot tell it from another",
                "out",
            )
        if self.out is None and self.resume_from is not None:
            raise SettingError(
                f"{named('resume_from')} needs a new {named('out')}, since the earlier run stays "
                "as it is",
                "resume_from",
            )
        if not isinstance(self.callbacks, list | tuple) or not all(map(callable, self.callbacks)):
            raise SettingError(
                "callbacks is a list of functions, each of (trainer, metrics)", "callbacks"
            )

    @classmethod
    def declared(cls) -> dict[str, Field[Any]]:
        """Keep `model` and `optimizer` at their places among the settings, for --help."""
        by_name = super().declared()
        own = [name for name in by_name if name not in SETTINGS]
        return {name: by_name[name] for name in ("shards", *own, *SETTINGS)}

    @property
    def own_model(self) -> Any:
        return None if isinstance(self.model, str) else self.model

    @property
    def own_optimizer(self) -> Any:
        return None if isinstance(self.optimizer, str) else self.optimizer

    def settings(self) -> Settings:
        """Return the settings alone, with `FROM_PYTHON` in the place of an object."""
        values = self.values()
        if self.own_model is not None:
            values["model"] = FROM_PYTHON
        if self.own_optimizer is not None:
            values["optimizer"] = FROM_PYTHON
        return Settings(**values)
