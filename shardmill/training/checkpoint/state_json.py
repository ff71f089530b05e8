"""Reads and writes the dataclasses of `state.py` as JSON, with a key for each field.

There have been four formats:

1. That of release 0.1.
2. The same with more keys, which 0.1 would have ignored.
3. New runs behave differently, in the ways that `Legacy` lists. "first_version" says which format a
   run began in, and "derived" is now called "defaults".
4. The settings have "sampled_softmax". Earlier runs trained on the full softmax.

`upgrade` brings state.json and places.jsonl to the present. Other code sees only its `Legacy`. The
loader's state inside them is upgraded by `loader/state.py`, and settings.toml by
`plan/settings_file.py`.
"""

from collections.abc import Callable, Mapping
from dataclasses import MISSING, Field, asdict, fields
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin

from shardmill import sources
from shardmill.model.config import GPTConfig, config_from
from shardmill.training.checkpoint.checksums import Checksums, type_fault
from shardmill.training.checkpoint.state import (
    FORMAT_VERSION,
    CheckpointState,
    DataPosition,
    InputRecord,
    Json,
    Legacy,
    Lineage,
    LossWindow,
)
from shardmill.training.config.mix import Mix
from shardmill.training.config.options import Settings
from shardmill.training.config.sections import SETTINGS

State = TypeVar("State", bound=DataPosition)

STATE_FILE = "state.json"

_CONVERTED = {(tuple, list), (float, int)}  # a field's type, and a JSON type that may stand for it
# How each class is read from its JSON object.
_READERS: dict[Any, Callable[[Json], Any]] = {
    Settings: Settings.from_stored,
    Mix: lambda stored: Mix.from_settings(Settings.from_stored(stored), stored["keys"]),
    InputRecord: InputRecord.from_stored,
    GPTConfig: config_from,
    Lineage: lambda stored: Lineage(**stored),
    LossWindow: lambda stored: LossWindow(**stored),
}


def to_json(state: DataPosition) -> Json:
    """A field that only some runs have is left out while it is empty."""
    stored: Json = {"version": FORMAT_VERSION, "first_version": state.legacy.first_version}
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
        elif isinstance(value, Settings | InputRecord):
            value = value.to_stored()
        elif isinstance(value, GPTConfig | Lineage | LossWindow):
            value = asdict(value)
        stored[key] = value
    return stored


def from_json(kind: type[State], stored: Json) -> State:
    """Read the JSON of any format. If it is damaged, raise a ValueError that says how."""
    fault = type_fault(stored, {"settings": dict})
    if fault := fault or type_fault(stored["settings"], {"seq_len": int}):
        raise ValueError(fault)
    try:
        stored, legacy = upgrade(stored, is_checkpoint=kind is CheckpointState)
        values = {
            field.name: _read(field, key, stored)
            for key, field in _fields_by_key(kind).items()
            if key in stored or field.default is MISSING
        }
    except (ArithmeticError, AttributeError, LookupError, TypeError) as error:
        raise ValueError(repr(error)) from None
    unknown = tuple(name for name in stored["settings"] if name not in SETTINGS)
    return kind(**values, legacy=legacy, unknown_settings=unknown)


def _fields_by_key(kind: type[DataPosition]) -> dict[str, Field[Any]]:
    stored = (field for field in fields(kind) if field.name not in ("legacy", "unknown_settings"))
    return {field.metadata.get("key", field.name): field for field in stored}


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


def read_state(checksums: Checksums) -> CheckpointState:
    """Read and check a checkpoint's state.json. Refuse a newer format, and upgrade an older one."""
    stored = checksums.read_json(STATE_FILE)
    if stored["version"] > FORMAT_VERSION:
        raise checksums.too_new(STATE_FILE, stored["version"], FORMAT_VERSION)
    checksums.check(STATE_FILE)
    try:
        return from_json(CheckpointState, stored)
    except ValueError as error:
        raise checksums.damaged(STATE_FILE, error) from None


def upgrade(stored: Json, is_checkpoint: bool) -> tuple[Json, Legacy]:
    """Bring a state.json, or a line of places.jsonl, to the present format."""
    version: int = stored.get("version", 1)
    if version <= 2:
        stored = stored | {"defaults": stored.get("derived", [])}
    if version <= 3:
        stored = stored | {"settings": stored["settings"] | {"sampled_softmax": False}}

    # Keys were also added between one format and the next, so these two go by what is missing, and
    # not by the version. They leave a file of this release as it is.
    stored = _with_missing_settings(stored)
    if is_checkpoint:
        stored = _with_missing_fields(stored)

    first_version = int(stored.get("first_version", version))
    if first_version > 2:
        return stored, Legacy(first_version=first_version)
    return stored, Legacy(
        first_version=first_version,
        is_named_by_equal_shares=True,
        continues_conversations=True,
        counts_every_token=True,
        cuts_val_anywhere=True,
        allows_doubtful_delimiter=True,
        validates_on_loader_rows=True,
        omits_defaults=True,
    )


def _with_missing_settings(stored: Json) -> Json:
    """A run from before these settings had one rate, and validated on copies of training text."""
    settings = stored["settings"]
    implied = one_rate_settings(settings)
    if settings.get("shards"):
        implied["keep_val_copies"] = True
    defaults = [*stored.get("defaults", []), *(implied.keys() - settings.keys())]
    return stored | {"settings": implied | settings, "defaults": defaults}


def _with_missing_fields(stored: Json) -> Json:
    settings, loader = stored["settings"], stored["loader"]
    # The loader cannot work its rows out from its steps, as the batch size may have changed.
    rows = {"rows": stored["tokens"] // settings["seq_len"]}
    return {
        "bytes": None,
        "wall_seconds": stored["seconds"],
        **stored,
        "chat": bool(stored.get("chat") or settings.get("chat")),
        "loader": [rows | each for each in loader] if isinstance(loader, list) else rows | loader,
    }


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
