"""Every setting of a run, declared once, in the section that uses it.

To add a setting, add a line with its default to a section, and read it from `RunConfig`:

    grad_noise: float = setting(0.0, "add this much noise to the gradients", allow_zero=True)

That makes it a flag, a keyword and a TOML key. It is stored when it is given, checked on resuming,
and has its default in checkpoints that lack it. Numbers must be above 0, unless `allow_zero` is
set. `planned` declares a setting whose default depends on the run.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, TypeVar, dataclass_transform

from shardmill.checks import as_local_path, as_run
from shardmill.loader.schedule import Change
from shardmill.model.config import PRESETS, GPTConfig
from shardmill.option_groups import (
    ALLOW_LOSSY_HELP,
    IGNORE_SPLITS_HELP,
    VAL_SET_HELP,
    VAL_SET_SIZE,
    VAL_SET_SIZE_HELP,
    InputOptions,
)
from shardmill.options import about
from shardmill.sources import Source, as_val_sets
from shardmill.training.config.setting import (
    OPTIMIZERS,
    OnResume,
    Setting,
    as_optimizer,
    as_preset,
    as_shards,
    as_size,
    as_text_sources,
    in_section,
    planned,
    setting,
)

T = TypeVar("T")

SETTINGS: dict[str, Setting] = {}  # every setting's record, by name, in the order of this file


@dataclass_transform(kw_only_default=True, frozen_default=True)
def section(table: str, on_resume: OnResume, heading: str = "") -> Callable[[type[T]], type[T]]:
    """Make a class a frozen dataclass, and enter its fields in `SETTINGS`.

    `table` is its table in settings.toml, and by default also its heading in --help.
    """

    def declare(cls: Any) -> Any:
        cls = dataclass(cls, frozen=True, kw_only=True, eq=False, repr=False)  # quick to make
        for each in fields(cls):
            SETTINGS[each.name] = in_section(each, table, on_resume, heading or table)
        return cls

    return declare


@section("data", OnResume.ADJUSTABLE)
class SourcesConfig:
    """What the run trains on: either shards or text."""

    shards: tuple[Source, ...] | None = setting(
        None,
        "datasets, shard files or a 'pattern*', on a disk or at s3://, https:// or hf://. "
        "Without weights, each gets a share by its size",
        several="words",
        metavar="DIR[:WEIGHT]",
        check=as_shards,
    )
    text: tuple[Source, ...] | None = setting(
        None,
        "text to tokenize while training, instead of shards: any source that prep reads",
        several="words",
        metavar="SOURCE[:WEIGHT]",
        check=as_text_sources,
    )
    mix_schedule: tuple[Change, ...] | None = setting(
        None,
        "change the weights during the run: 8B:1,1 switches after 8B tokens, and 80%..100%:1,3 "
        "ramps over the last fifth. 'none' ends the schedule of a resumed run or a TOML file",
        several="words",
        metavar="AT[..TO]:W,W",
    )


@section("data", OnResume.FIXED)
class DataConfig:
    """The data's vocabulary, and how much of the data is held out."""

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
        False, f"with --text or --val-set, {ALLOW_LOSSY_HELP}", on_resume=OnResume.COSMETIC
    )
    shard_dtype: Literal["uint16", "uint32"] | None = setting(
        None, "the type of the tokens, for shards that have no header"
    )
    vocab_size: int | None = setting(
        None, "tokens in the model's embedding. With this, other programs' shards need no tokenizer"
    )
    val_fraction: float | None = setting(
        None,
        "the share to hold out of shards that have no val split (default: 0.01), "
        "or of text, as in prep",
        below=1,
    )


@section("data", OnResume.FIXED)
class RowsConfig:
    """How tokens are laid out in the rows (sequences) of a batch."""

    seq_len: int = planned("tokens in each row of a batch (default: by the model and the data)")
    packing: Literal["concat", "best-fit", "one-per-row"] = planned(
        "how documents fill the rows (default: concat, or best-fit for conversations)"
    )
    document_mask: bool = planned(
        "keep attention inside each document (default: on for conversations only)"
    )


@section("data", OnResume.FIXED, heading="reading --text and --val-set")
class TextConfig(InputOptions):
    """How to read the files of --text and --val-set. Most of these are prep's options."""

    chat: bool = setting(False, "read conversations, and train on the replies only")
    ignore_splits: bool = setting(False, IGNORE_SPLITS_HELP, on_resume=OnResume.ADJUSTABLE)


@section("model", OnResume.FIXED)
class ModelConfig:
    """Where the model comes from. The fields of `GPTConfig` are settings too, and change it."""

    model: str | None = planned(
        f"a preset: {', '.join(PRESETS)} (default: speedrun with --depth, or on a GPU with 50M "
        "tokens of data or more; otherwise speedrun-tiny)",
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
        check=as_run,
    )
    new_vocabulary: bool = setting(False, "move the weights of --init to the data's vocabulary")


# The settings that change a `GPTConfig`. Their defaults are the preset's, and not the class's.
SHAPE = {
    each.name: replace(in_section(each, "model", OnResume.FIXED, "model"), default=None)
    for each in fields(GPTConfig)
    if about(each).only != "python"
}
SETTINGS.update(SHAPE)


@section("length", OnResume.ADJUSTABLE)
class LengthConfig:
    """How long the run is. `tokens` and `epochs` are turned into `steps`, and are then None."""

    steps: int = planned(
        "train for this many optimizer steps. To extend a run, also give its folder as --out: "
        "without that, another length starts a new run"
    )
    tokens: int | None = setting(None, "or train on this many tokens, such as 2.5B")
    epochs: float | None = setting(None, "or make this many passes over the shards")
    batch_size: int = planned(
        "rows in one optimizer step, summed over all GPUs (default: by the model)"
    )


@section("learning", OnResume.FIXED)
class LossConfig:
    """The loss whose gradient trains the model."""

    sampled_softmax: bool = planned(
        "train on each step's targets and a sample of the other ids, which is faster. Reported "
        "losses are still the full softmax's (default: on for speedrun with muon on a CPU, if a "
        "vocabulary of 32,000 or more makes the head larger than the transformer blocks)"
    )


@section("learning", OnResume.FIXED)
class OptimizerConfig:
    """Our optimizers' hyperparameters. `plan/learning.py` chooses them."""

    optimizer: str = planned(
        "the optimizer (default: muon for speedrun presets; adamw for others and with --init)",
        metavar="|".join(OPTIMIZERS),
        check=as_optimizer,
    )
    lr: float = planned(
        "peak learning rate of the weight matrices (default: by the optimizer, the width and the "
        "batch, or 1e-4 with --init; --dry-run prints it)"
    )
    embedding_lr_mult: float = planned(
        "the embeddings' rate, as a multiple of --lr (default: 3.5 for speedrun with muon, else 1)"
    )
    head_lr_mult: float = planned("the same for the output head, or a tied embedding (default: 1)")
    vector_lr_mult: float = planned(
        "the same for biases and norm weights (default: 3.75 for speedrun with muon, else 1)"
    )
    betas: tuple[float, ...] = planned(
        "beta1 and beta2 of AdamW or Sophia (default: by the optimizer)",
        metavar="BETA",
        allow_zero=True,
        below=1,
    )
    adam_eps: float = planned("AdamW's epsilon", only_if={"optimizer": ["muon", "adamw"]})
    momentum_warmup: int = planned(
        "steps over which Muon's momentum rises from 0.85 to 0.95",
        only_if={"optimizer": ["muon"]},
        allow_zero=True,
    )
    weight_decay: float = planned(
        "decoupled weight decay of the matrices, the embeddings and the head "
        "(default: by the optimizer)",
        allow_zero=True,
    )
    embedding_decay: float = planned("weight decay of the embeddings alone", allow_zero=True)
    head_decay: float = planned("weight decay of the output head alone", allow_zero=True)
    decay_all: bool = setting(False, "also decay biases and norm weights", always_stored=True)
    sophia_rho: float = setting(
        0.05, "Sophia's rho", only_if={"optimizer": ["sophia"]}, always_stored=True
    )
    hessian_every: int = setting(
        10,
        "steps between Sophia's estimates of the Hessian",
        only_if={"optimizer": ["sophia"]},
        always_stored=True,
    )


@section("learning", OnResume.FIXED)
class ScheduleConfig:
    """What sizes each update, whichever the optimizer: clipping and the rate's schedule."""

    clip: float = setting(
        1.0,
        "clip the gradient's norm to this; 0 turns clipping off",
        always_stored=True,
        allow_zero=True,
    )
    schedule: Literal["cosine", "linear", "cooldown", "constant"] = planned(
        "how the rate falls after the warm-up. cooldown holds it, and then lowers it linearly "
        "(default: cooldown for muon, otherwise cosine)",
    )
    # A resume refuses another value. But if nobody gave one, a longer run chooses it again.
    warmup: int = planned(
        "steps over which the rate rises linearly to its peak (default: 0 for speedrun with muon, "
        "else a tenth of the run, up to 2,000; --dry-run prints it)",
        allow_zero=True,
    )
    cooldown: float = planned(
        "the share of the run over which the cooldown schedule lowers the rate (default: 0.7 for "
        "speedrun with muon, else 0.6)",
        only_if={"schedule": ["cooldown"]},
        below=1,
    )
    final_lr: float = planned(
        "the rate at the end as a share of the peak, and not a rate itself: 0.1 ends at a tenth of "
        "--lr (default: 0.1 for cosine, else 0)",
        allow_zero=True,
        below=1,
    )


@section("learning", OnResume.FIXED)
class OrderConfig:
    """The order in which the run sees its data."""

    curriculum: Literal["none", "lfr"] = setting(
        "none", "lfr (Learn-Focus-Review) repeats the rows of highest loss", always_stored=True
    )
    lfr_phases: tuple[str, ...] = setting(
        ("1:1", "0.5:1", "1:1", "0.3:5"),
        "for each phase, the share of the hardest rows that it keeps, and its passes over them",
        only_if={"curriculum": ["lfr"]},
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


@section("machine", OnResume.MACHINE)
class MachineConfig:
    """How the run uses its hardware.

    `compile`, `micro_batch_size` and `activation_checkpointing` are only the plan's first guess.
    Trial passes then find what works, and `Trainer.passes` has the result.
    """

    device: Literal["auto", "cpu", "cuda"] = setting("auto", "where to train")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = setting(
        "auto", "the precision of matrix multiplications; weights stay in fp32"
    )
    threads: int | None = setting(
        None, "CPU threads of each process (default: its share of the usable cores)"
    )
    compile: bool = planned("use torch.compile (default: on with a GPU)")
    parallel: Literal["ddp", "fsdp"] = planned(
        "how torchrun's processes share the model (default: ddp, or fsdp if it is too big)"
    )
    micro_batch_size: int = planned("rows in one forward pass (default: as many as fit)")
    activation_checkpointing: bool = planned(
        "save memory by recomputing activations (default: only if one row does not fit)"
    )
    peak_tflops: float | None = setting(
        None, "one device's peak speed, for the MFU figure (default: looked up or measured)"
    )


@section("machine", OnResume.MACHINE)
class StorageConfig:
    """How this machine reads the shards."""

    mmap: bool = setting(True, "map shards into memory; turn it off on a network file system")
    cache_dir: str | None = setting(
        None, "keep copies of remote shards in this folder", metavar="DIR", check=as_local_path
    )
    cache_size: str | None = setting(
        None,
        "the cache's limit, such as 200GB (default: half of the room on its disk)",
        metavar="SIZE",
        check=as_size,
    )
    verify: bool = setting(True, "check shards against their checksums")


@section("output", OnResume.COSMETIC)
class OutputConfig:
    """How often the run logs, validates and saves."""

    log_every: int = planned("steps between lines of metrics.jsonl")
    val_every: int = planned("steps between validations")
    val_tokens: int = planned(
        "how much of each source to validate on. One token counts as 4 bytes of text"
    )
    keep_val_copies: bool | None = planned(  # None with --text, unless it is given
        "also validate on documents that have a copy in the training data"
    )
    save_every: int = planned("steps between checkpoints (default: as --val-every)")
    save_minutes: float = setting(
        15.0,
        "also save after this many minutes without a checkpoint; 0 for never",
        always_stored=True,
        allow_zero=True,
    )
    keep_checkpoints: int = setting(1, "keep this many of the newest", always_stored=True)
    tensorboard: bool = setting(False, "also log to RUN/tensorboard", always_stored=True)
    wandb: bool = setting(False, "also log to Weights & Biases")


@section("evaluation", OnResume.COSMETIC)
class EvalsConfig:
    """What the run is scored on, and the samples that it writes, as it trains."""

    val_set: dict[str, str] | None = setting(
        None,
        f"{VAL_SET_HELP}. 'none' drops those of a resumed run",
        several="words",
        metavar="NAME=DATA",
        check=as_val_sets,
    )
    val_set_size: str = setting(VAL_SET_SIZE, VAL_SET_SIZE_HELP, metavar="SIZE", check=as_size)
    lambada: str | None = setting(
        None, "score on LAMBADA, from OpenAI's file", metavar="FILE", check=as_local_path
    )
    hellaswag: str | None = setting(
        None, "score on HellaSwag, from a file with labels", metavar="FILE", check=as_local_path
    )
    task: tuple[str, ...] = setting(
        (),
        "score on these files of examples, or on tasks from the Hub by name, such as piqa",
        metavar="NAME|FILE",
        check=as_local_path,
    )
    eval_limit: int | None = setting(None, "score only the first N examples of each task")
    eval_every: int | None = planned(  # None if there are no tasks
        "steps between task scores; 0 for never (default: 4 x --val-every)", allow_zero=True
    )
    sample_prompt: tuple[str, ...] = setting(
        (), "log the model's continuations of these prompts", metavar="TEXT"
    )
    sample_every: int | None = planned(  # None if there are no prompts
        "steps between samples; 0 for never (default: as --val-every)", allow_zero=True
    )
