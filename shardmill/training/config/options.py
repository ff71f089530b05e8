"""Every setting of a run, once. Flags, TOML files and the rules for resuming follow from this."""

import difflib
import enum
import json
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import Field, dataclass, fields
from functools import partial
from typing import Any, Literal, NamedTuple

from shardmill import options
from shardmill.checks import as_bytes, as_choice
from shardmill.errors import SettingError, named
from shardmill.model.config import PRESETS, GPTConfig

NO_SCHEDULE = ("none",)  # as --mix-schedule, to end that of a file or of a run
TABLE_DECAYS = ("embedding_decay", "head_decay")
FROM_PYTHON = "python"  # as the model or the optimizer: an object that was given to `train`


class OptimizerDefaults(NamedTuple):
    lr: Callable[[int], float]  # by the model's width
    betas: tuple[float, float] = (0.9, 0.95)
    weight_decay: float = 0.1
    schedule: str = "cosine"
    more: Mapping[str, Any] = {}  # settings that not every optimizer has


# Each name is a module of optim/, whose `build` makes it.
OPTIMIZERS = {
    "muon": OptimizerDefaults(
        lambda width: 4e-3 * math.sqrt(768 / width),
        schedule="cooldown",
        more={"adam_eps": 1e-8, "momentum_warmup": 0},
    ),
    "adamw": OptimizerDefaults(lambda width: 6e-4 * 768 / width, more={"adam_eps": 1e-8}),
    # Most of its steps are at the full rate, so it cannot follow AdamW upwards.
    "sophia": OptimizerDefaults(
        lambda width: min(6e-4 * 768 / width, 6e-4),
        betas=(0.965, 0.99),
        weight_decay=0.2,
        more={"sophia_rho": 0.05, "hessian_every": 10},
    ),
}
# Settings that would silently do nothing without another one's value.
NEEDS = {
    "cooldown": ("schedule", ["cooldown"]),
    "lfr_phases": ("curriculum", ["lfr"]),
    **{
        own: ("optimizer", [name for name in OPTIMIZERS if own in OPTIMIZERS[name].more])
        for usual in OPTIMIZERS.values()
        for own in usual.more
    },
}


class OnResume(enum.Enum):
    FIXED = enum.auto()  # it defines the run, so a change is refused
    ADJUSTABLE = enum.auto()  # it shapes the run, but may change on the way
    COSMETIC = enum.auto()  # it changes what is reported and saved, not what is learned
    MACHINE = enum.auto()  # it is chosen afresh at each start


def _setting(group: str, on_resume: OnResume, help: str, **more: Any) -> Any:
    return options.option(None, help, group=group, tag=on_resume, **more)


def _checked(setting: Field, value: Any) -> Any:
    """Check a value. A path or a number may stand for a string."""
    if options.type_of(setting) in (str, tuple[str, ...]):
        is_list = isinstance(value, list | tuple)
        value = [_as_string(item) for item in value] if is_list else _as_string(value)
    return options.checked(setting, value)


def _as_string(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return str(value) if isinstance(value, int | float) else value


_source = partial(_setting, "data", OnResume.ADJUSTABLE)
_data = partial(_setting, "data", OnResume.FIXED)
_model = partial(_setting, "model", OnResume.FIXED)
_length = partial(_setting, "length", OnResume.ADJUSTABLE)
_learning = partial(_setting, "learning", OnResume.FIXED)
_machine = partial(_setting, "machine", OnResume.MACHINE)
_output = partial(_setting, "output", OnResume.COSMETIC)
_evals = partial(_setting, "evaluation", OnResume.COSMETIC)


@dataclass(init=False)
class Settings:
    """A setting is None until it is given, or until the plan chooses it.

    Numbers must be above 0, or from 0 with `zero`; `below` is an open upper limit.
    """

    shards: tuple[str, ...] = _source(
        "datasets, shard files or a 'pattern*', on a disk or at s3://, https:// or hf://. "
        "With no weights, shares follow sizes",
        metavar="DIR[:WEIGHT]",
    )
    text: tuple[str, ...] = _source("text to tokenize while training", metavar="SOURCE[:WEIGHT]")
    mix_schedule: tuple[str, ...] = _source(
        "later weights, by the tokens seen: a step, as 8B:1,1, a ramp, as 80%..100%:1,3, or none",
        metavar="AT[..TO]:W,W",
    )
    # The vocabulary itself is compared by fingerprint, whatever it is called.
    tokenizer: str = _source("for --text (gpt2, or --init's), or bare shards")
    delimiter: str = _data("the token between documents, where the tokenizer has no obvious one")
    allow_lossy: bool = _setting(
        "data", OnResume.COSMETIC, "for --text: let the tokenizer lose text"
    )
    shard_dtype: Literal["uint16", "uint32"] = _data("for shards with no header")
    vocab_size: int = _data("rows of the embedding; bare shards then need no tokenizer")
    seq_len: int = _data("tokens in a row")
    packing: Literal["concat", "best-fit", "one-per-row"] = _data(
        "how documents fill rows (concat; chat: best-fit)"
    )
    document_mask: bool = _data("keep attention inside each document (on for chat)")
    val_fraction: float = _data("share to hold out where there is no val split (0.01)", below=1)
    text_field: str = _data("for --text: the column that holds the text")
    template: str = _data("for --text: build each document from columns, as prep does")
    chat: bool = _data("for --text: read conversations, and train on the assistant's turns")
    separator: str = _data("for --text: what parts documents in a text file")
    encoding: str = _data("for --text: that of files which are not UTF-8 and have no mark")
    header: str = _data("for --text: the line of a table's header, or none")
    quoting: Literal["csv", "none"] = _data("for --text: none if a table's quotes are its text's")
    on_error: Literal["fail", "skip"] = _data("for --text: what a bad row does (fail)")
    ignore_splits: bool = _source(
        "for --text: read val and test files, and rows with a split field, as training data"
    )

    model: str = _model("a preset (speedrun; speedrun-tiny on a CPU)", metavar="PRESET")
    depth: int = _model(
        "layers of the default model, from which its width, batch and length follow"
    )
    init: str = _model("start from a run or a transformers model", metavar="HF_NAME|RUN")
    new_vocabulary: bool = _model("move the weights of --init to the data's vocabulary")
    # The options of GPTConfig follow here: see `SHAPE`.

    steps: int = _length("optimizer steps")
    tokens: int = _length("or: tokens to train on, such as 2.5B")
    epochs: float = _length("or: passes over the shards")
    batch_size: int = _length("rows in one optimizer step, over all ranks")

    optimizer: str = _learning("muon for speedrun, else adamw", metavar="|".join(OPTIMIZERS))
    lr: float = _learning("peak learning rate of the matrices")
    embedding_lr_mult: float = _learning("that of embeddings, as a multiple of --lr")
    head_lr_mult: float = _learning("that of the head, and of a tied embedding")
    vector_lr_mult: float = _learning("that of biases, gains and other vectors")
    betas: tuple[float, ...] = _learning("two decay rates", metavar="BETA", zero=True, below=1)
    adam_eps: float = _learning("AdamW's epsilon")
    momentum_warmup: int = _learning("steps for Muon's momentum to rise from 0.85", zero=True)
    weight_decay: float = _learning("decoupled decay of matrices, embeddings and head", zero=True)
    embedding_decay: float = _learning("another for embeddings", zero=True)
    head_decay: float = _learning("another for the head", zero=True)
    decay_all: bool = _learning("decay biases and norms too")
    clip: float = _learning("largest gradient norm (1); 0 for no clipping", zero=True)
    schedule: Literal["cosine", "linear", "cooldown", "constant"] = _learning(
        "after warm-up (cooldown for muon, else cosine)"
    )
    warmup: int = _learning("steps of linear warm-up", zero=True)
    cooldown: float = _learning("share of the run that cooldown spends falling", below=1)
    final_lr: float = _learning("last learning rate, as a share of the peak", zero=True, below=1)
    sophia_rho: float = _learning("Sophia's rho (0.05)")
    hessian_every: int = _learning("steps between Sophia's Hessian estimates (10)")
    curriculum: Literal["none", "lfr"] = _learning("lfr is Learn-Focus-Review")
    lfr_phases: tuple[str, ...] = _learning(
        "hardest share of blocks, and passes (1:1 0.5:1 1:1 0.3:5)", metavar="SHARE:PASSES"
    )
    seed: int = _learning("for weights, order and dropout (0)", zero=True, below=2**63)

    device: Literal["auto", "cpu", "cuda"] = _machine("where to train (auto)")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = _machine("of matmuls (auto)")
    threads: int = _machine("CPU threads of each rank (its share of the usable cores)")
    compile: bool = _machine("use torch.compile (on with CUDA)")
    parallel: Literal["ddp", "fsdp"] = _machine("under torchrun (ddp, or fsdp if it will not fit)")
    micro_batch_size: int = _machine("rows in one forward pass (as many as fit)")
    activation_checkpointing: bool = _machine("recompute activations, to save memory")
    mmap: bool = _machine("map shards into memory (on); turn it off on a network file system")
    cache_dir: str = _machine("a local folder for copies of remote shards", metavar="DIR")
    cache_size: str = _machine("its limit, such as 200GB (half the disk's room)", metavar="SIZE")
    verify: bool = _machine("check shards against their checksums (on)")
    peak_tflops: float = _machine("one device's peak, for MFU (known or measured)")

    log_every: int = _output("steps between lines of metrics.jsonl")
    val_every: int = _output("steps between validations")
    val_tokens: int = _output("how much of each source to validate on, at 4 bytes of text a token")
    keep_val_copies: bool = _output("also validate on documents that have a copy in train")
    save_every: int = _output("steps between checkpoints (as --val-every)")
    save_minutes: float = _output(
        "also save after this long without one (15); 0 for never", zero=True
    )
    keep_checkpoints: int = _output("how many of the newest checkpoints to keep (1)")
    tensorboard: bool = _output("also log to RUN/tensorboard")
    wandb: bool = _output("also log to Weights & Biases")

    lambada: str = _evals("score on LAMBADA (OpenAI's version), from this JSONL", metavar="FILE")
    hellaswag: str = _evals("score on HellaSwag, from this JSONL with labels", metavar="FILE")
    task: tuple[str, ...] = _evals("score on multiple-choice JSONL files", metavar="FILE")
    eval_limit: int = _evals("only the first N examples of each")
    eval_every: int = _evals("steps between scores (4 x --val-every); 0 for never", zero=True)
    sample_prompt: tuple[str, ...] = _evals("log what the model makes of these", metavar="TEXT")
    sample_every: int = _evals("steps between samples (as --val-every); 0 for never", zero=True)

    def __init__(self, /, **values: Any) -> None:
        """From keywords, flags, TOML or JSON."""
        for name, value in values.items():
            if name not in SETTINGS:
                close = difflib.get_close_matches(name, SETTINGS, n=1)
                advice = f"did you mean {close[0]}?" if close else "see `shardmill train --help`"
                raise SettingError(f"{name} is not a setting: {advice}")
            if value is not None and (name != "mix_schedule" or value):
                setattr(self, name, _checked(SETTINGS[name], value))
        for names in _EXCLUSIVE:
            if len(clash := [named(name) for name in names if name in vars(self)]) > 1:
                raise SettingError(f"{' and '.join(clash)} exclude each other: give one")
        if self.optimizer not in (None, FROM_PYTHON):
            as_choice("optimizer", self.optimizer, OPTIMIZERS)
        if self.model not in (None, FROM_PYTHON, *PRESETS):
            raise SettingError(
                f"--model: {self.model} is not a preset ({', '.join(PRESETS)}). "
                "For trained weights, use --init"
            )
        if self.cache_size is not None:
            as_bytes("cache_size", self.cache_size)
        if self.betas is not None and len(self.betas) != 2:
            raise SettingError("--betas takes two numbers, such as 0.9 and 0.95")

    @classmethod
    def stored(cls, values: Mapping[str, Any]) -> "Settings":
        """Read the settings that a run stored, and fill in what an absent one stands for."""
        settings = cls(**values)
        settings.default_to_one_rate()
        if settings.shards:
            settings.set_defaults(keep_val_copies=True)
        return settings

    @property
    def shape(self) -> dict[str, Any]:
        """The changes to the fields of GPTConfig."""
        return {name: value for name, value in self.given().items() if name in SHAPE}

    @property
    def has_length(self) -> bool:
        return bool(self.steps or self.tokens or self.epochs)

    @property
    def has_tasks(self) -> bool:
        return bool(self.lambada or self.hellaswag or self.task)

    @property
    def mix_entries(self) -> tuple[str, ...]:
        return () if self.mix_schedule in (None, NO_SCHEDULE) else self.mix_schedule

    def given(self, *rules: OnResume) -> dict[str, Any]:
        """The settings that have a value; with `rules`, only those under one of them."""
        names = [name for name in SETTINGS if not rules or about(name)["rule"] in rules]
        return {name: value for name in names if (value := vars(self).get(name)) is not None}

    def set_defaults(self, **defaults: Any) -> None:
        """Fill in those that have no value. A given --tokens, say, also keeps --steps out."""
        given = self.given()
        barred = {name for names in _EXCLUSIVE if given.keys() & names for name in names}
        allowed = {name: value for name, value in defaults.items() if name not in barred}
        vars(self).update(vars(Settings(**allowed | given)))

    def default_to_one_rate(self) -> None:
        """Give each role that has no rate or decay of its own that of the matrices."""
        if usual := OPTIMIZERS.get(self.optimizer):
            self.set_defaults(
                **dict.fromkeys(("embedding_lr_mult", "head_lr_mult", "vector_lr_mult"), 1),
                **dict.fromkeys(TABLE_DECAYS, self.weight_decay),
                **usual.more,
            )

    def to_toml(self, **replaced: Any) -> str:
        lines, group = [], None
        for name, value in Settings(**self.given() | replaced).given().items():
            if about(name)["group"] != group:
                lines.append(f"\n[{(group := about(name)['group'])}]")
            lines.append(f"{name} = {json.dumps(value, ensure_ascii=False)}")  # also valid as TOML
        return "\n".join(lines).lstrip() + "\n"


SHAPE = {each.name: each for each in fields(GPTConfig) if options.about(each).only != "python"}
SETTINGS: dict[str, Field] = {
    setting.name: setting
    for own in fields(Settings)
    for setting in ([own, *SHAPE.values()] if own.name == "new_vocabulary" else [own])
}
_EXCLUSIVE = (("shards", "text"), ("model", "init"), ("steps", "tokens", "epochs"))


def about(name: str) -> Mapping[str, Any]:
    """A setting's group, help and rule for resuming."""
    declared = options.about(SETTINGS[name])
    rule = declared.tag or OnResume.FIXED
    return {**vars(declared), "group": declared.group or "model", "rule": rule}
