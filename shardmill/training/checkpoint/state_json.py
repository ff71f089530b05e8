"""Reads and writes the dataclasses of `state.py` as JSON, with a key for each field.

`upgrade` is the only code that knows about earlier formats.
"""

from collections.abc import Callable, Mapping
from dataclasses import MISSING, Field, asdict, fields
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin

from shardmill import sources
from shardmill.model.config import GPTConfig, config_from
from shardmill.training.checkpoint.checksums import shape_fault
from shardmill.training.checkpoint.state import (
    FORMAT_VERSION,
    DataPlace,
    Json,
    Lineage,
    LossWindow,
    Record,
    Rules,
)
from shardmill.training.config.mix import Mix
from shardmill.training.config.options import SETTINGS, Settings

State = TypeVar("State", bound=DataPlace)

# The fields that have another name in the file.
_KEYS = {
    "whole_mix": "mix",
    "text_bytes": "bytes",
    "unlogged": "window",
    "is_timed": "by_the_clock",
    "shape": "model",
    "max_seq_len": "reach",
    "is_chat": "chat",
    "own_optimizer": "optimizer",
    "init_checksum": "init",
}
_CONVERTED = {(tuple, list), (float, int)}  # a field's type, and a JSON type that may stand for it
# How each class is read from its JSON object.
_READERS: dict[Any, Callable[[Json], Any]] = {
    Settings: Settings.from_stored,
    Mix: lambda stored: Mix.from_settings(Settings.from_stored(stored), stored["keys"]),
    Record: Record.from_stored,
    GPTConfig: config_from,
    Lineage: lambda stored: Lineage(**stored),
    LossWindow: lambda stored: LossWindow(**stored),
}


def to_json(state: DataPlace) -> Json:
    """A field that only some runs have is left out while it is empty."""
    stored: Json = {"version": FORMAT_VERSION, "first_version": state.rules.first_version}
    for key, field in _fields_by_key(type(state)).items():
        value = getattr(state, field.name)
        if not value and (field.default is None or field.name == "is_chat"):
            continue
        if isinstance(value, Mix):
            value = {
                "keys": value.keys,
                state.settings.source_kind: sources.to_stored(value.sources),
                "mix_schedule": list(map(str, value.schedule.changes)),
            }
        elif isinstance(value, Settings | Record):
            value = value.to_stored()
        elif isinstance(value, GPTConfig | Lineage | LossWindow):
            value = asdict(value)
        stored[key] = value
    return stored


def from_json(kind: type[State], stored: Json) -> State:
    """Read the JSON of any format. If it is damaged, raise a ValueError that says how."""
    fault = shape_fault(stored, {"settings": dict})
    if fault := fault or shape_fault(stored["settings"], {"seq_len": int}):
        raise ValueError(fault)
    try:
        stored, rules = upgrade(stored)
        values = {
            field.name: _read(field, key, stored)
            for key, field in _fields_by_key(kind).items()
            if key in stored or field.default is MISSING
        }
    except (ArithmeticError, AttributeError, LookupError, TypeError) as error:
        raise ValueError(repr(error)) from None
    unknown = tuple(name for name in stored["settings"] if name not in SETTINGS)
    return kind(**values, rules=rules, unknown_settings=unknown)


def _fields_by_key(kind: type[DataPlace]) -> dict[str, Field[Any]]:
    stored = (field for field in fields(kind) if field.name not in ("rules", "unknown_settings"))
    return {_KEYS.get(field.name, field.name): field for field in stored}


def _read(field: Field[Any], key: str, stored: Json) -> Any:
    """Return the value at `key`, as whichever of the field's types fits it."""
    value = stored.get(key, MISSING)
    found = type(value)
    for each in get_args(field.type) if isinstance(field.type, UnionType) else [field.type]:
        kind: Any = get_origin(each) or each
        if kind in _READERS and isinstance(value, dict):
            return _READERS[kind](value)
        if (kind, found) in _CONVERTED:
            return kind(value)
        if kind is found:
            return value
    raise ValueError(f'its "{key}" is missing or of the wrong type')


def upgrade(stored: Json) -> tuple[Json, Rules]:
    """Bring a state.json, or a line of places.jsonl, to the present format.

    Also return the rules that its run goes on by.
    """
    stored = dict(stored)
    version: int = stored.get("version", 1)
    first_version = int(stored.get("first_version", version))
    if version <= 2:
        stored["defaults"] = stored.get("derived", [])

    # These settings came later. A run that lacks them had one rate, and validated on copies.
    settings = stored["settings"]
    implied = one_rate_settings(settings)
    if settings.get("shards"):
        implied["keep_val_copies"] = True
    stored["settings"] = implied | settings
    stored["defaults"] = [*stored.get("defaults", []), *(implied.keys() - settings.keys())]

    if "tokens" in stored:  # it is a checkpoint
        stored = {"bytes": None, "wall_seconds": stored["seconds"]} | stored
        stored["chat"] = bool(stored.get("chat") or settings.get("chat"))
        # The loader cannot work its rows out from its steps, as the batch size may have changed.
        rows, loader = {"rows": stored["tokens"] // settings["seq_len"]}, stored["loader"]
        is_list = isinstance(loader, list)
        stored["loader"] = [rows | each for each in loader] if is_list else rows | loader

    if first_version > 2:
        return stored, Rules(first_version=first_version)
    return stored, Rules(
        first_version=first_version,
        equal_shares=True,
        continues_conversations=True,
        counts_every_token=True,
        cuts_val_anywhere=True,
        allows_doubtful_delimiter=True,
        validates_on_loader_rows=True,
        omits_defaults=True,
    )


def one_rate_settings(settings: Mapping[str, Any]) -> Json:
    """Return the settings that a run implies if it names only one rate and one weight decay."""
    by_optimizer: dict[str, Json] = {
        "muon": {"adam_eps": 1e-8, "momentum_warmup": 0},
        "adamw": {"adam_eps": 1e-8},
        "sophia": {"sophia_rho": 0.05, "hessian_every": 10},
    }
    if settings.get("optimizer") not in by_optimizer:
        return {}
    rates = dict.fromkeys(("embedding_lr_mult", "head_lr_mult", "vector_lr_mult"), 1.0)
    decays = dict.fromkeys(("embedding_decay", "head_decay"), settings.get("weight_decay"))
    return rates | decays | by_optimizer[settings["optimizer"]]
