"""The settings that were given: by flags or keywords, in a TOML file, or by a checkpoint.

`Settings` has a field for each setting of `sections.py`, which is None unless it was given.
`TrainOptions` adds what only the call itself takes, such as `out`.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import Field, dataclass, fields, make_dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from shardmill import sources
from shardmill.checks import as_local_path
from shardmill.errors import SettingError, named
from shardmill.loader.schedule import parse_entries
from shardmill.model.config import GPTConfig
from shardmill.options import Options, about, option, type_of
from shardmill.sources import Source
from shardmill.training.config.sections import (
    CHOSEN,
    FROM_PYTHON,
    SECTIONS,
    ModelConfig,
    OnResume,
    Rule,
    TextConfig,
    as_optimizer,
    as_preset,
    as_typed,
)

T = TypeVar("T")

_EXCLUSIVE = (("shards", "text"), ("model", "init"), ("steps", "tokens", "epochs"))
_NO_SCHEDULE = "none"


class Declared(NamedTuple):
    """All that is declared of one setting."""

    field: Field[Any]
    table: str
    on_resume: OnResume
    default: Any = None  # what it is when it is not given; None if that depends on the run
    needs: tuple[str, ...] = ()
    always_stored: bool = False


def _declarations() -> Iterator[Declared]:
    for section in SECTIONS:
        for field in fields(section):
            rule, is_chosen = about(field).tag or Rule(), field.default is CHOSEN
            yield Declared(
                field,
                section.table,
                rule.on_resume or section.on_resume,
                default=None if is_chosen else field.default,
                needs=rule.needs,
                always_stored=rule.always_stored or is_chosen,
            )
        if section is ModelConfig:  # the shape's defaults are those of the preset
            yield from (Declared(field, "model", OnResume.FIXED) for field in _SHAPE_FIELDS)


_SHAPE_FIELDS = [field for field in fields(GPTConfig) if about(field).only != "python"]
SHAPE = tuple(field.name for field in _SHAPE_FIELDS)  # the settings that change a `GPTConfig`
TEXT_SETTINGS = tuple(field.name for field in fields(TextConfig))
SETTINGS = {declared.field.name: declared for declared in _declarations()}


def as_optional(name: str, **changes: Any) -> Any:
    """Declare a setting again, as an option that is None unless it is given."""
    declared = SETTINGS[name]
    facts: dict[str, Any] = dict(vars(about(declared.field)))
    facts |= {"group": declared.table, "tag": declared.on_resume}
    if name in TEXT_SETTINGS:
        facts["group"] = "reading --text"
    is_string = type_of(declared.field) in (str, tuple[str, ...]) and not facts["check"]
    if is_string or name in ("encoding", "header"):  # runs store these two as they were typed
        facts["check"] = as_typed
    if (default := declared.default) is True:
        facts["help"] += " (default: on)"
    elif default:
        facts["help"] += f" (default: {' '.join(default) if type(default) is tuple else default})"
    return option(None, by_position=not declared.field.kw_only, **facts | changes)


def _optional_type(field: Field[Any]) -> Any:
    """A setting that takes several sources or entries is checked whole, and not item by item."""
    return Any if about(field).several else type_of(field) | None


_SettingFields: Any = make_dataclass(
    "_SettingFields",
    [(name, _optional_type(each.field), as_optional(name)) for name, each in SETTINGS.items()],
    bases=(Options,),
    namespace={"__doc__": "A field for each setting."},
    frozen=True,
    # Methods for so many fields take milliseconds to make, and `Settings` gets its own.
    init=False,
    repr=False,
    eq=False,
)


@dataclass(frozen=True)
class Settings(_SettingFields):
    """Some of a run's settings. Each is None unless it was given.

    `mix_schedule` is an empty tuple if it was given as "none".
    """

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
        """The given fields of `GPTConfig`."""
        return {name: value for name, value in self.values().items() if name in SHAPE}

    @property
    def has_length(self) -> bool:
        return bool(self.steps or self.tokens or self.epochs)

    def values(self, *rules: OnResume) -> dict[str, Any]:
        """Return the settings that were given. With `rules`, return only those under one."""
        names = [name for name, each in SETTINGS.items() if not rules or each.on_resume in rules]
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def filled_from(self, others: Mapping[str, Any]) -> Self:
        """Add the `others` that were not given. A given --tokens, say, also keeps --steps out."""
        given = self.values()
        taken = {name for names in _EXCLUSIVE if given.keys() & names for name in names}
        taken |= given.keys()
        return self.replaced(**{name: others[name] for name in others.keys() - taken})

    def replaced(self, **values: Any) -> Self:
        return replace(self, **values)

    def without(self, names: Collection[str]) -> Self:
        return self.replaced(**dict.fromkeys(names))

    def section(self, kind: Callable[..., T], **chosen: Any) -> T:
        """Fill in a section. A given value wins over a `chosen` one, and that over its default."""
        names = (field.name for field in fields(kind))  # type: ignore[arg-type]
        given = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        return kind(**chosen | given)

    def to_stored(self, *rules: OnResume) -> dict[str, Any]:
        """Return `values` in the form that JSON and TOML files hold, which is that of the flags."""
        values = self.values(*rules)
        if self.source_kind in values:
            values[self.source_kind] = sources.to_stored(self.sources)
        if "mix_schedule" in values:
            values["mix_schedule"] = tuple(map(str, self.mix_schedule)) or (_NO_SCHEDULE,)
        return values

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        """Read the settings of a checkpoint. Names that this release lacks are left out."""
        values = {name: value for name, value in stored.items() if name in SETTINGS}
        for kind in values.keys() & {"shards", "text"}:
            values[kind] = sources.from_stored(values[kind])
        return cls(**values)


def _name_or_object(check: Callable[[str, Any], str]) -> Callable[[str, Any], Any]:
    """Check only a string. An object is checked where it is used, once torch is imported."""
    return lambda name, value: check(name, value) if isinstance(value, str) else value


@dataclass(frozen=True, repr=False, eq=False)
class TrainOptions(Settings):
    """Train a GPT. `--shards shards/` is enough, and the same command resumes."""

    usage = "(--shards DIR[:WEIGHT]... | --text SOURCE[:WEIGHT]...) [options]"
    examples = (
        "shardmill train --shards shards/web",
        "shardmill train --shards shards/web:3 shards/code:1 --depth 12",
        "shardmill train --text chats.jsonl --chat --init gpt2",
    )

    out: Path | None = option(
        None,
        "the run's folder (default: one in runs/, named after the data and the settings)",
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

    # In Python these two may also be objects.
    model: Any = as_optional("model", check=_name_or_object(as_preset))
    optimizer: Any = as_optional("optimizer", check=_name_or_object(as_optimizer))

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
