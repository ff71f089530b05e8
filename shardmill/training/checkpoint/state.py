"""What a checkpoint holds besides tensors: `CheckpointState`, which is its state.json.

A field's name is its key in the file, unless `_key` gives another. `state_json.py` converts them.

- `DataPosition`: how far the loader has read, and the settings with which to read on.
- `InputRecord`: checksums of this run's own data and first weights, and the libraries' versions.
- `Lineage`: the rows and the data of all the runs that have trained these weights.
- `Legacy`: the ways in which a run that an earlier release began still behaves as it did.
"""

from dataclasses import MISSING, asdict, dataclass, field, fields
from typing import Any, Literal, Self

from shardmill.model.config import GPTConfig
from shardmill.training.config.mix import Mix, MixHistory, numbered
from shardmill.training.config.options import Settings

FORMAT_VERSION = 4

Json = dict[str, Any]


def _key(key: str, default: Any = MISSING) -> Any:
    """Declare a field that has another name in the file."""
    return field(default=default, metadata={"key": key})


@dataclass(frozen=True, kw_only=True)
class Legacy:
    """The behaviours that a run keeps from the format that it began in, so that it resumes exactly.

    All are off for a new run. `state_json.upgrade` turns them on.
    """

    first_version: int = FORMAT_VERSION
    # Sources without weights got equal shares. The weights are stored, so this is only needed to
    # find the run's default folder, whose name follows from them.
    is_named_by_equal_shares: bool = False
    continues_conversations: bool = False  # a long conversation runs on into further rows
    counts_every_token: bool = False  # an epoch's length ignores padding and cropped tokens
    cuts_val_anywhere: bool = False  # a held-out tail may begin inside a conversation
    # It packs or masks by documents even if their delimiter looks wrong, which a new run refuses.
    allows_doubtful_delimiter: bool = False
    validates_on_loader_rows: bool = False  # see `data/val_windows.py`
    omits_defaults: bool = False  # settings.toml does not list which settings were defaults


@dataclass(frozen=True, kw_only=True)
class InputRecord:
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
    # It may have trained on a dataset that has no val split. The same text, prepared again, has
    # another fingerprint, so `evaluate` cannot be sure that any such dataset is unseen.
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


@dataclass(frozen=True, kw_only=True)
class DataPosition:
    """Where a run is in its data. A line of places.jsonl holds this, as does every checkpoint."""

    step: int  # the optimizer steps that are done
    settings: Settings  # all of them, resolved
    loader: Json | list[Json]  # the loader's `state_dict()`; with --text, one for each rank
    whole_mix: Mix | None = _key("mix", None)  # only if a resume has changed the mix
    record: InputRecord | None = None
    legacy: Legacy = Legacy()  # it follows from the file's "first_version"
    unknown_settings: tuple[str, ...] = ()  # names in the file that this release does not have

    @property
    def position(self) -> "DataPosition":
        """This without the fields that a subclass adds."""
        return DataPosition(
            **{each.name: getattr(self, each.name) for each in fields(DataPosition)}
        )

    @property
    def first_loader(self) -> Json:
        """The loader's state on the first rank."""
        return self.loader[0] if isinstance(self.loader, list) else self.loader

    @property
    def mix(self) -> MixHistory:
        """The sources and their weights over time."""
        if self.settings.text:
            keys = [source.location for source in self.settings.text]
        else:  # a loader writes each fingerprint as DATASET:TOKENS
            keys = [each["fingerprint"].rsplit(":", 1)[0] for each in self.first_loader["sources"]]
        latest = Mix.from_settings(self.settings, numbered(keys))
        return MixHistory(latest, self.whole_mix or latest)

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


@dataclass(frozen=True, kw_only=True)
class CheckpointState(DataPosition):
    """All of state.json: the fields of `DataPosition`, and these.

    No random generator is saved: each step is seeded from the run's seed and the step's number.
    """

    # How far training has come.
    tokens: int
    text_bytes: int | None = _key("bytes")  # the text that they stand for, if that is counted
    loss_scaler: Json  # the state of torch's GradScaler; empty unless in fp16
    defaults: tuple[str, ...] = ()  # the settings that the plan chose, and nobody gave

    # The log's clocks and running losses.
    seconds: float  # in training steps
    wall_seconds: float = 0.0  # in all
    unlogged: LossWindow = _key("window", LossWindow())  # since the last line of metrics.jsonl
    unprinted: LossWindow = LossWindow()  # since the last line on the terminal

    # Why this checkpoint was written.
    is_timed: bool = _key("by_the_clock", False)  # only because --save-minutes had passed
    owes_validation: bool = False  # a signal cut this step's evaluation short
    before_cooldown: bool = False  # it is the last step at the full rate

    # The model. It is our GPT, a transformers class, or the user's own module.
    shape: GPTConfig | None = _key("model")  # the config that rebuilds our GPT
    transformers: Json | None = None  # the config that rebuilds a transformers class
    module: str | None = None  # the name of the model's class, unless it was built from `shape`
    vocabulary: str | None  # the tokenizer's fingerprint
    max_seq_len: int = _key("reach")  # the longest row that the weights have been trained on
    is_chat: bool = _key("chat", False)  # it was trained on conversations

    # The user's own objects.
    model_state: Json | None = None  # the model's `state_dict`, without its tensors
    optimizer_state: list[Json] | None = None  # the same for each optimizer
    own_optimizer: str | None = _key("optimizer", None)  # a description, which a resume must match

    # Where the run started from.
    forked_from: str | None = _key("parent", None)  # the checkpoint of --resume-from
    init_checksum: str | None = _key("init", None)  # of the weights of --init
    base: Json | None = None  # a `Base`: the config and chat template of a pretrained --init
    lineage: Lineage | None = None  # of the weights of --init

    # What the run has found out about its data.
    shard_checksums: dict[str, str] | None = None  # of shards that have no manifest
    val_copies: Json | None = None  # the val documents that are in the training data too

    def __post_init__(self) -> None:
        if self.shape is None and self.module is None:
            raise ValueError('it has neither a "model" nor a "module"')
