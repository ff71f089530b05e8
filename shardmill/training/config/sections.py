"""Every setting of a run, declared once, in the section that uses it.

To add a setting, add a line with its default to a section, and read it from `RunConfig`:

    grad_noise: float = setting(0.0, "add this much noise to the gradients", allow_zero=True)

That makes it a flag, a keyword and a TOML key. It is stored when it is given, checked on resuming,
and has its default in checkpoints that lack it. Numbers must be above 0, unless `allow_zero`.
A default of `CHOSEN` means that `plan/` works the value out from the model, the data and so on.
"""

import enum
import os
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

from shardmill.checks import as_bytes, as_choice, as_local_path, as_text, wrong_value
from shardmill.errors import SettingError, named
from shardmill.loader.schedule import Change
from shardmill.model.config import PRESETS
from shardmill.option_groups import ALLOW_LOSSY_HELP, IGNORE_SPLITS_HELP, InputOptions
from shardmill.options import REQUIRED, option
from shardmill.sources import Source, parse_sources

CHOSEN: Any = REQUIRED
FROM_PYTHON = "python"  # stands for a model or an optimizer that was passed as an object
OPTIMIZERS = ("muon", "adamw", "sophia")


class OnResume(enum.Enum):
    """What happens to a setting when a run resumes."""

    FIXED = enum.auto()  # it defines the run, so a change is refused
    ADJUSTABLE = enum.auto()  # it affects what is learned, but may change on the way
    COSMETIC = enum.auto()  # it affects only what is reported and saved
    MACHINE = enum.auto()  # it is chosen afresh at each start


class Rule(NamedTuple):
    """What training declares of a setting, beyond what any option has."""

    on_resume: OnResume | None = None  # by default, that of its section
    needs: tuple[str, ...] = ()  # another setting's name, then the values that give this an effect
    always_stored: bool = False  # runs store its default too, as they do every `CHOSEN` value


def setting(default: Any, help: str, **more: Any) -> Any:
    """Declare a setting. The keywords are those of `Rule` and of `options.About`."""
    rule = Rule(**{name: more.pop(name) for name in Rule._fields if name in more})
    return option(default, help, tag=rule, **more)


def as_typed(name: str, value: Any) -> str:
    """Return a string as it was typed. A number or a `Path` may stand for one."""
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    return str(value) if isinstance(value, int | float) else as_text(name, value)


def _as_shards(name: str, value: Any) -> tuple[Source, ...]:
    sources = parse_sources(name, value)
    for source in sources:
        if not isinstance(getattr(source.location, "address", source.location), str):
            raise wrong_value(name, source.location, "a path or a Dataset")
    return sources


def _as_text_sources(name: str, value: Any) -> tuple[Source, ...]:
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


def _as_size(name: str, value: Any) -> str:
    as_bytes(name, value)
    return as_typed(name, value)


class Section:
    """A group of settings that one part of training uses."""

    table: ClassVar[str]  # its table in settings.toml, and its heading in --help
    on_resume: ClassVar[OnResume]


@dataclass(frozen=True, kw_only=True)
class SourcesConfig(Section):
    """What the run trains on: either shards or text."""

    table, on_resume = "data", OnResume.ADJUSTABLE

    shards: tuple[Source, ...] | None = setting(
        CHOSEN,
        "datasets, shard files or a 'pattern*', on a disk or at s3://, https:// or hf://. "
        "Without weights, each gets a share by its size",
        by_position=True,
        several="words",
        metavar="DIR[:WEIGHT]",
        check=_as_shards,
    )
    text: tuple[Source, ...] | None = setting(
        CHOSEN,
        "text to tokenize while training, instead of shards: any source that prep reads",
        several="words",
        metavar="SOURCE[:WEIGHT]",
        check=_as_text_sources,
    )
    mix_schedule: tuple[Change, ...] | None = setting(
        CHOSEN,
        "change the weights during the run: 8B:1,1 switches after 8B tokens, and 80%..100%:1,3 "
        "ramps over the last fifth. 'none' ends the schedule of a resumed run or a TOML file",
        several="words",
        metavar="AT[..TO]:W,W",
    )


@dataclass(frozen=True, kw_only=True)
class DataConfig(Section):
    """The data's vocabulary, and how much of the data is held out."""

    table, on_resume = "data", OnResume.FIXED

    tokenizer: str | None = setting(
        None,
        "the tokenizer for --text (default: that of --init, or gpt2), or for shards that name none",
        on_resume=OnResume.ADJUSTABLE,  # its name may change; its fingerprint is compared instead
        check=as_local_path,
    )
    delimiter: str | None = setting(
        None, "the token between documents, if the tokenizer has no obvious one", metavar="TOKEN"
    )
    allow_lossy: bool = setting(
        False, f"with --text, {ALLOW_LOSSY_HELP}", on_resume=OnResume.COSMETIC
    )
    shard_dtype: Literal["uint16", "uint32"] | None = setting(
        None, "the type of the tokens, for shards that have no header"
    )
    vocab_size: int | None = setting(
        None, "rows of the token embedding. With this, other programs' shards need no tokenizer"
    )
    val_fraction: float | None = setting(
        None,
        "the share to hold out of shards that have no val split (default: 0.01), "
        "or of text, as in prep",
        below=1,
    )


@dataclass(frozen=True, kw_only=True)
class RowsConfig(Section):
    """How tokens are laid out in the rows (sequences) of a batch."""

    table, on_resume = "data", OnResume.FIXED

    seq_len: int = setting(CHOSEN, "tokens in each row of a batch")
    packing: Literal["concat", "best-fit", "one-per-row"] = setting(
        CHOSEN, "how documents fill the rows (default: concat, or best-fit for conversations)"
    )
    document_mask: bool = setting(
        CHOSEN, "keep attention inside each document (default: on for conversations only)"
    )


@dataclass(frozen=True, kw_only=True)
class TextConfig(InputOptions, Section):
    """How to read --text. Most of these are prep's options."""

    table, on_resume = "data", OnResume.FIXED

    chat: bool = setting(False, "read conversations, and train on the replies only")
    ignore_splits: bool = setting(False, IGNORE_SPLITS_HELP, on_resume=OnResume.ADJUSTABLE)


@dataclass(frozen=True, kw_only=True)
class ModelConfig(Section):
    """Where the model comes from. The fields of `GPTConfig` are settings too, and change it."""

    table, on_resume = "model", OnResume.FIXED

    model: str | None = setting(
        CHOSEN,
        f"a preset: {', '.join(PRESETS)} (default: speedrun, or speedrun-tiny on a CPU)",
        metavar="PRESET",
        check=as_preset,
    )
    depth: int | None = setting(
        None, "one dial for size: the number of layers. The width, batch and length follow from it"
    )
    init: str | None = setting(
        None,
        "fine-tune: start from the weights of a run or a transformers model",
        metavar="HF_NAME|RUN",
        check=as_local_path,
    )
    new_vocabulary: bool = setting(False, "move the weights of --init to the data's vocabulary")


@dataclass(frozen=True, kw_only=True)
class LengthConfig(Section):
    """How long the run is. `tokens` and `epochs` are turned into `steps`, and are then None."""

    table, on_resume = "length", OnResume.ADJUSTABLE

    steps: int = setting(CHOSEN, "train for this many optimizer steps")
    tokens: int | None = setting(CHOSEN, "or train on this many tokens, such as 2.5B")
    epochs: float | None = setting(CHOSEN, "or make this many passes over the shards")
    batch_size: int = setting(CHOSEN, "rows in one optimizer step, summed over all GPUs")


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig(Section):
    """Our optimizers' hyperparameters. `plan/learning.py` chooses them."""

    table, on_resume = "learning", OnResume.FIXED

    optimizer: str = setting(
        CHOSEN,
        "the optimizer (default: muon for the speedrun presets, otherwise adamw)",
        metavar="|".join(OPTIMIZERS),
        check=as_optimizer,
    )
    lr: float = setting(CHOSEN, "peak learning rate of the weight matrices")
    embedding_lr_mult: float = setting(CHOSEN, "the embeddings' rate, as a multiple of --lr")
    head_lr_mult: float = setting(CHOSEN, "the same for the output head, or a tied embedding")
    vector_lr_mult: float = setting(CHOSEN, "the same for biases, norm weights and other vectors")
    betas: tuple[float, ...] = setting(
        CHOSEN, "beta1 and beta2 of AdamW or Sophia", metavar="BETA", allow_zero=True, below=1
    )
    adam_eps: float = setting(CHOSEN, "AdamW's epsilon", needs=("optimizer", "muon", "adamw"))
    momentum_warmup: int = setting(
        CHOSEN,
        "steps over which Muon's momentum rises from 0.85 to 0.95",
        needs=("optimizer", "muon"),
        allow_zero=True,
    )
    weight_decay: float = setting(
        CHOSEN,
        "decoupled weight decay of the matrices, the embeddings and the head",
        allow_zero=True,
    )
    embedding_decay: float = setting(
        CHOSEN, "weight decay of the embeddings alone", allow_zero=True
    )
    head_decay: float = setting(CHOSEN, "weight decay of the output head alone", allow_zero=True)
    decay_all: bool = setting(False, "also decay biases and norm weights", always_stored=True)
    sophia_rho: float = setting(
        0.05, "Sophia's rho", needs=("optimizer", "sophia"), always_stored=True
    )
    hessian_every: int = setting(
        10,
        "steps between Sophia's estimates of the Hessian",
        needs=("optimizer", "sophia"),
        always_stored=True,
    )


@dataclass(frozen=True, kw_only=True)
class ScheduleConfig(Section):
    """What sizes each update, whichever the optimizer: clipping and the rate's schedule."""

    table, on_resume = "learning", OnResume.FIXED

    clip: float = setting(
        1.0,
        "clip the gradient's norm to this; 0 turns clipping off",
        always_stored=True,
        allow_zero=True,
    )
    schedule: Literal["cosine", "linear", "cooldown", "constant"] = setting(
        CHOSEN,
        "how the rate falls after the warm-up. cooldown holds it, and then lowers it linearly "
        "(default: cooldown for muon, otherwise cosine)",
    )
    warmup: int = setting(
        CHOSEN, "steps over which the rate rises linearly to its peak", allow_zero=True
    )
    cooldown: float = setting(
        CHOSEN,
        "the share of the run over which the cooldown schedule lowers the rate",
        needs=("schedule", "cooldown"),
        below=1,
    )
    final_lr: float = setting(
        CHOSEN, "the rate at the end, as a share of the peak", allow_zero=True, below=1
    )


@dataclass(frozen=True, kw_only=True)
class OrderConfig(Section):
    """The order in which the run sees its data."""

    table, on_resume = "learning", OnResume.FIXED

    curriculum: Literal["none", "lfr"] = setting(
        "none", "lfr (Learn-Focus-Review) repeats the rows of highest loss", always_stored=True
    )
    lfr_phases: tuple[str, ...] = setting(
        ("1:1", "0.5:1", "1:1", "0.3:5"),
        "for each phase, the share of the hardest rows that it keeps, and its passes over them",
        needs=("curriculum", "lfr"),
        always_stored=True,
        metavar="SHARE:PASSES",
    )
    seed: int = setting(
        0,
        "the seed of the first weights, the data's order and dropout",
        always_stored=True,
        allow_zero=True,
        below=2**63,
    )


@dataclass(frozen=True, kw_only=True)
class MachineConfig(Section):
    """How the run uses its hardware.

    `compile`, `micro_batch_size` and `activation_checkpointing` are only the plan's first guess.
    Trial passes then find what works, and `Trainer.passes` has the result.
    """

    table, on_resume = "machine", OnResume.MACHINE

    device: Literal["auto", "cpu", "cuda"] = setting("auto", "where to train")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = setting(
        "auto", "the precision of matrix multiplications; weights stay in fp32"
    )
    threads: int | None = setting(
        None, "CPU threads of each process (default: its share of the usable cores)"
    )
    compile: bool = setting(CHOSEN, "use torch.compile (default: on with a GPU)")
    parallel: Literal["ddp", "fsdp"] = setting(
        CHOSEN, "how torchrun's processes share the model (default: ddp, or fsdp if it is too big)"
    )
    micro_batch_size: int = setting(CHOSEN, "rows in one forward pass (default: as many as fit)")
    activation_checkpointing: bool = setting(
        CHOSEN, "save memory by recomputing activations (default: only if one row does not fit)"
    )
    peak_tflops: float | None = setting(
        None, "one device's peak speed, for the MFU figure (default: looked up or measured)"
    )


@dataclass(frozen=True, kw_only=True)
class StorageConfig(Section):
    """How this machine reads the shards."""

    table, on_resume = "machine", OnResume.MACHINE

    mmap: bool = setting(True, "map shards into memory; turn it off on a network file system")
    cache_dir: str | None = setting(
        None, "keep copies of remote shards in this folder", metavar="DIR", check=as_local_path
    )
    cache_size: str | None = setting(
        None,
        "the cache's limit, such as 200GB (default: half of the room on its disk)",
        metavar="SIZE",
        check=_as_size,
    )
    verify: bool = setting(True, "check shards against their checksums")


@dataclass(frozen=True, kw_only=True)
class OutputConfig(Section):
    """How often the run logs, validates and saves."""

    table, on_resume = "output", OnResume.COSMETIC

    log_every: int = setting(CHOSEN, "steps between lines of metrics.jsonl")
    val_every: int = setting(CHOSEN, "steps between validations")
    val_tokens: int = setting(
        CHOSEN, "how much of each source to validate on. One token counts as 4 bytes of text"
    )
    keep_val_copies: bool | None = setting(  # None with --text, unless it is given
        CHOSEN, "also validate on documents that have a copy in the training data"
    )
    save_every: int = setting(CHOSEN, "steps between checkpoints (default: as --val-every)")
    save_minutes: float = setting(
        15.0,
        "also save after this many minutes without a checkpoint; 0 for never",
        always_stored=True,
        allow_zero=True,
    )
    keep_checkpoints: int = setting(1, "keep this many of the newest", always_stored=True)
    tensorboard: bool = setting(False, "also log to RUN/tensorboard", always_stored=True)
    wandb: bool = setting(False, "also log to Weights & Biases")


@dataclass(frozen=True, kw_only=True)
class EvalsConfig(Section):
    """The tasks that the run is scored on, and the samples that it writes, as it trains."""

    table, on_resume = "evaluation", OnResume.COSMETIC

    lambada: str | None = setting(
        None, "score on LAMBADA, from OpenAI's JSONL file", metavar="FILE", check=as_local_path
    )
    hellaswag: str | None = setting(
        None, "score on HellaSwag, from a labelled JSONL file", metavar="FILE", check=as_local_path
    )
    task: tuple[str, ...] = setting(
        (), "score on these JSONL files of multiple choice", metavar="FILE", check=as_local_path
    )
    eval_limit: int | None = setting(None, "score only the first N examples of each task")
    eval_every: int | None = setting(  # None if there are no tasks
        CHOSEN, "steps between task scores; 0 for never (default: 4 x --val-every)", allow_zero=True
    )
    sample_prompt: tuple[str, ...] = setting(
        (), "log the model's continuations of these prompts", metavar="TEXT"
    )
    sample_every: int | None = setting(  # None if there are no prompts
        CHOSEN, "steps between samples; 0 for never (default: as --val-every)", allow_zero=True
    )


SECTIONS: tuple[Any, ...] = (
    SourcesConfig, DataConfig, RowsConfig, TextConfig, ModelConfig, LengthConfig, OptimizerConfig,
    ScheduleConfig, OrderConfig, MachineConfig, StorageConfig, OutputConfig, EvalsConfig,
)  # fmt: skip
