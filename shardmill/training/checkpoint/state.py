"""What a checkpoint holds besides tensors: the fields of its state.json.

`upgrade` is the only code that knows about earlier formats.
"""

from collections.abc import Callable, Mapping
from dataclasses import MISSING, Field, asdict, dataclass, field, fields, is_dataclass
from typing import Any, Literal, Self

from shardmill import sources
from shardmill.model.config import GPTConfig, config_from
from shardmill.training.checkpoint.checksums import shape_fault
from shardmill.training.config.mix import Mix, MixHistory, numbered
from shardmill.training.config.options import SETTINGS, Settings

FORMAT_VERSION = 3

Json = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Rules:
    """The behaviours that a run keeps from the format that it began in, so that it resumes exactly.

    All are off for a new run.
    """

    first_version: int = FORMAT_VERSION
    equal_shares: bool = False  # sources without weights get equal shares, and not shares by size
    continues_conversations: bool = False  # a long conversation runs on into further rows
    counts_every_token: bool = False  # an epoch's length ignores padding and cropped tokens
    cuts_val_anywhere: bool = False  # a held-out tail may begin inside a conversation
    allows_doubtful_delimiter: bool = False
    validates_on_loader_rows: bool = False  # see `data/val_windows.py`
    omits_defaults: bool = False  # settings.toml does not list which settings were defaults


@dataclass(frozen=True, kw_only=True)
class Record:
    """What a run was made from, so that --config can tell whether it would repeat it."""

    shardmill_version: str | None = None
    torch_version: str | None = None
    data_checksums: dict[str, str]  # by location. One with a val split has two parts, joined by "-"
    vocabulary_checksum: str | None = None
    init_checksum: str | None = None

    @classmethod
    def from_stored(cls, stored: Json) -> Self:
        return cls(**{each.name: stored[each.name] for each in fields(cls) if each.name in stored})

    def to_stored(self) -> Json:
        return {name: value for name, value in asdict(self).items() if value is not None}

    def lacks_val_split(self, location: str) -> bool:
        return location in self.data_checksums and "-" not in self.data_checksums[location]


@dataclass(frozen=True)
class Lineage:
    """What `evaluate` must know of a model's past. A run hands it on to its fine-tunes."""

    # The rows of the model's first training. A fine-tune is scored on such rows too, so that its
    # score compares with its base's.
    seq_len: int
    packing: Literal["concat", "best-fit", "one-per-row"] = "concat"
    document_mask: bool = False
    trained_on: tuple[str, ...] = ()  # the fingerprints of shards, as a loader's state has them
    # It may have trained on data with no val split. `trained_on` misses such data in another form.
    met_unsplit_data: bool = False


@dataclass(frozen=True)
class LossWindow:
    """A summary of the losses of some consecutive steps."""

    steps: int = 0
    total: float = 0.0
    max_loss: float | None = None
    max_loss_step: int | None = None

    @property
    def mean_loss(self) -> float | None:
        return self.total / self.steps if self.steps else None

    def plus(self, step: int, loss: float) -> "LossWindow":
        if self.max_loss is None or loss > self.max_loss:
            return LossWindow(self.steps + 1, self.total + loss, loss, step)
        return LossWindow(self.steps + 1, self.total + loss, self.max_loss, self.max_loss_step)


def stored_as(
    kind: Any,
    default: Any = MISSING,
    *,
    key: str = "",
    read: Callable[[Any], Any] | None = None,
    if_set: bool = False,
) -> Any:
    """Declare a field that is stored as a JSON value of this `kind`.

    `key` is its name in the file, if that differs. `read` makes the field's value from the JSON.
    With `if_set`, an empty value is left out of the file.
    """
    metadata = {"kind": kind, "key": key, "read": read, "if_set": if_set}
    return field(default=default, metadata=metadata)


def stored_if_set(kind: type, **more: Any) -> Any:
    return stored_as(kind | None, None, if_set=True, **more)


def _from_fields(kind: Callable[..., Any]) -> Callable[[Json], Any]:
    return lambda stored: kind(**stored)


def _read_mix(stored: Json) -> Mix:
    return Mix.from_settings(Settings.from_stored(stored), stored["keys"])


@dataclass(frozen=True, kw_only=True)
class DataPlace:
    """Where a run is in its data. A line of places.jsonl holds this, as does every checkpoint."""

    step: int = stored_as(int)  # the optimizer steps that are done
    settings: Settings = stored_as(dict, read=Settings.from_stored)  # all of them, resolved
    # The loader's `state_dict()`. With --text, it is a list with one state for each rank.
    loader: Json | list[Json] = stored_as(dict | list)
    # The whole run's mix, if a resume has changed it, so that the settings no longer tell it.
    whole_mix: Mix | None = stored_if_set(dict, key="mix", read=_read_mix)
    record: Record | None = stored_if_set(dict, read=Record.from_stored)
    rules: Rules = Rules()  # stored as "first_version"
    unknown_settings: tuple[str, ...] = ()  # names in the file that this release does not have

    @classmethod
    def from_stored(cls, stored: Json) -> Self:
        """Read the JSON of any format. Raise a ValueError that says what is wrong with it."""
        for each in cls._stored_fields():
            if each.default is MISSING or _key(each) in stored:
                if _key(each) not in stored:
                    raise ValueError(f'it has no "{_key(each)}"')
                if fault := shape_fault(stored, {_key(each): each.metadata["kind"]}):
                    raise ValueError(fault)
        if fault := shape_fault(stored["settings"], {"seq_len": int}):
            raise ValueError(fault)
        try:
            stored, rules = upgrade(stored)
            values = {
                each.name: _read(each, stored[_key(each)])
                for each in cls._stored_fields()
                if _key(each) in stored
            }
        except (ArithmeticError, AttributeError, LookupError, TypeError) as error:
            raise ValueError(repr(error)) from None
        unknown = tuple(name for name in stored["settings"] if name not in SETTINGS)
        return cls(**values, rules=rules, unknown_settings=unknown)

    def to_stored(self) -> Json:
        stored = {"version": FORMAT_VERSION, "first_version": self.rules.first_version}
        for each in self._stored_fields():
            value = getattr(self, each.name)
            if value or not each.metadata["if_set"]:
                stored[_key(each)] = self._to_json(value)
        return stored

    @property
    def place(self) -> "DataPlace":
        """This without the fields that a subclass adds."""
        return DataPlace(**{each.name: getattr(self, each.name) for each in fields(DataPlace)})

    @property
    def first_loader(self) -> Json:
        """The loader's state on the first rank."""
        return self.loader[0] if isinstance(self.loader, list) else self.loader

    @property
    def mix(self) -> MixHistory:
        if self.settings.text:
            keys = [source.location for source in self.settings.text]
        else:  # a loader writes each fingerprint as DATASET:TOKENS
            keys = [each["fingerprint"].rsplit(":", 1)[0] for each in self.first_loader["sources"]]
        given = Mix.from_settings(self.settings, numbered(keys))
        return MixHistory(given, self.whole_mix or given)

    def resume_fault(self) -> str | None:
        """Return why training cannot go on from here, if it cannot. The weights may be usable."""
        if self.unknown_settings:
            return f"{self.unknown_settings[0]} is not a setting"
        for name in (self.settings.source_kind, "packing", "steps", "batch_size", "seed"):
            if getattr(self.settings, name) is None:
                return f"it has no {name}"
        try:
            _ = self.mix
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            return f"its sources cannot be read: {error!r}"
        return None

    @classmethod
    def _stored_fields(cls) -> list[Field[Any]]:
        return [each for each in fields(cls) if each.metadata]

    def _to_json(self, value: Any) -> Any:
        if isinstance(value, Mix):
            return {
                "keys": value.keys,
                self.settings.source_kind: sources.to_stored(value.sources),
                "mix_schedule": list(map(str, value.schedule.changes)),
            }
        if isinstance(value, Settings | Record):
            return value.to_stored()
        return asdict(value) if is_dataclass(value) and not isinstance(value, type) else value


@dataclass(frozen=True, kw_only=True)
class CheckpointState(DataPlace):
    """All of state.json: the fields of `DataPlace`, and these."""

    # How far training has come.
    tokens: int = stored_as(int)
    text_bytes: int | None = stored_as(
        int | None, None, key="bytes"
    )  # None if they are not counted
    loss_scaler: Json = stored_as(dict)  # the state of torch's GradScaler; empty unless in fp16
    defaults: tuple[str, ...] = stored_as(list, (), read=tuple)  # the settings that nobody gave

    # The log's clocks, and the losses since its last line in metrics.jsonl and on the terminal.
    seconds: float = stored_as(int | float)  # in training steps
    wall_seconds: float = stored_as(int | float, 0.0)  # in all
    unlogged: LossWindow = stored_as(
        dict, LossWindow(), key="window", read=_from_fields(LossWindow)
    )
    unprinted: LossWindow = stored_as(dict, LossWindow(), read=_from_fields(LossWindow))

    # Why this checkpoint was written.
    is_timed: bool = stored_as(bool, False, key="by_the_clock")  # only for --save-minutes
    owes_validation: bool = stored_as(bool, False)  # a signal cut this step's evaluation short
    before_cooldown: bool = stored_as(bool, False)  # it is the last step at the full rate

    # The model. It is our GPT (`shape`), a transformers class, or else the user's own module.
    shape: GPTConfig | None = stored_as(dict | None, key="model", read=config_from)
    transformers: Json | None = stored_if_set(dict)  # the config that rebuilds a transformers class
    module: str | None = stored_if_set(
        str
    )  # the name of its class, unless we built it from `shape`
    vocabulary: str | None = stored_as(str | None)  # the tokenizer's fingerprint
    max_seq_len: int = stored_as(int, key="reach")  # the longest row that the weights have seen
    is_chat: bool = stored_as(bool, False, key="chat", if_set=True)  # it trained on conversations

    # For the user's own objects: their `state_dict`s without the tensors (see `files.py`), and a
    # description of the optimizers, which must be the same on resuming.
    model_state: Json | None = stored_if_set(dict)
    optimizer_state: list[Json] | None = stored_if_set(list)
    own_optimizer: str | None = stored_if_set(str, key="optimizer")

    # Where the run started from.
    parent: str | None = stored_if_set(str)  # the checkpoint of --resume-from
    init_checksum: str | None = stored_if_set(str, key="init")  # of the weights of --init
    base: Json | None = stored_if_set(dict)  # the fields of a `Base`, for a pretrained model
    lineage: Lineage | None = stored_if_set(dict, read=_from_fields(Lineage))

    # What the run has found out about its data.
    shard_checksums: dict[str, str] | None = stored_if_set(dict)  # of shards that have no manifest
    val_copies: Json | None = stored_if_set(dict)  # val documents that are in the training data too

    def __post_init__(self) -> None:
        if self.shape is None and self.module is None:
            raise ValueError('it has neither a "model" nor a "module"')


def _key(declared: Field[Any]) -> str:
    return declared.metadata["key"] or declared.name


def _read(declared: Field[Any], value: Any) -> Any:
    read = declared.metadata["read"]
    return read(value) if read and value is not None else value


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
        stored.setdefault("wall_seconds", stored["seconds"])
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
