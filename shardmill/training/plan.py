"""From the settings that were given to a complete, checked plan."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import xxhash
from torch import Tensor, nn

from shardmill.errors import SettingError, ShardmillError, flag
from shardmill.io.console import byte_size, plural, short
from shardmill.model.config import PRESETS, GPTConfig
from shardmill.model.gpt import GPT
from shardmill.model.objective import ModelBatch, context_of
from shardmill.model.pretrained import is_run, load_pretrained
from shardmill.model.weights import is_stock
from shardmill.tokenizer.sources import builtin_name
from shardmill.training import defaults, run_folder
from shardmill.training.checkpoint import Checkpoint, find_checkpoint, open_checkpoint
from shardmill.training.config import FROM_PYTHON, LENGTHS, OPTIMIZERS, SHAPE, Settings
from shardmill.training.costs import Costs, costs_of_config, costs_of_module
from shardmill.training.curriculum import LearnFocusReview
from shardmill.training.data import Corpus, open_corpus
from shardmill.training.distributed import Ranks
from shardmill.training.optim import OwnOptimizer

# Settings that would silently do nothing without another one's value.
_NEEDS = {
    "cooldown": ("schedule", "cooldown"),
    "lfr_phases": ("curriculum", "lfr"),
    **{own: ("optimizer", name) for name, usual in OPTIMIZERS.items() for own in usual.more},
}


@dataclass(frozen=True)
class InitWeights:
    """Trained weights to start from."""

    config: GPTConfig | None  # None for a user's module
    vocabulary: str | None
    max_seq_len: int  # the longest row that they were trained on
    weights: Mapping[str, Tensor]


@dataclass(frozen=True)
class TrainPlan:
    settings: Settings  # complete
    config: GPTConfig | None  # None for a module that a config would not rebuild
    module: nn.Module | None  # the user's
    optimizer: OwnOptimizer | None  # the user's
    costs: Costs
    corpus: Corpus
    ranks: Ranks
    folder: Path
    init: InitWeights | None
    init_digest: str | None  # of the weights of --init, if they came from a folder
    checkpoint: Checkpoint | None  # to resume from
    curriculum: LearnFocusReview | None

    @property
    def tokens_per_step(self) -> int:
        return self.settings.batch_size * self.settings.seq_len

    @property
    def is_sharded(self) -> bool:
        return self.ranks.is_distributed and self.settings.parallel == "fsdp"

    @property
    def max_seq_len(self) -> int:
        """The longest row that the weights will have met. Generation looks back no further."""
        return max(self.settings.seq_len, self.init.max_seq_len if self.init else 0)

    def micro_batches(self, own: ModelBatch, total: int) -> list[ModelBatch]:
        """Split this rank's share of `total` rows. Compiled, all parts have the same size."""
        settings, ranks, size = self.settings, self.ranks, None
        if settings.compile:
            size = ranks.even_micro_batch_size(settings.batch_size, settings.micro_batch_size)
        return own.split(ranks.grad_accum_steps(total, size or settings.micro_batch_size), size)


def make_plan(
    given: Settings,
    folder: Path | None,
    ranks: Ranks,
    module: nn.Module | None = None,
    optimizer: OwnOptimizer | None = None,
) -> TrainPlan:
    """Nothing is written here, and a model is allocated only to read a transformers --init."""
    settings = replace(given, init=_located(given.init), tokenizer=_located(given.tokenizer))  # type: ignore[arg-type]
    init_digest, corpus = _digest_of(settings.init), None
    if folder is None:
        corpus = open_corpus(_with_tokenizer_of_init(given))
        folder = run_folder.default_folder(given, corpus, init_digest)
    if checkpoint := find_checkpoint(folder):
        settings = _resumed(checkpoint, folder, settings, init_digest)
        init_digest = checkpoint.state.get("init")
    else:
        run_folder.refuse_foreign_files(folder)
    settings = _with_tokenizer_of_init(settings)
    _check_objects(settings, folder, module, optimizer)
    corpus = corpus or open_corpus(settings)
    init = _open_init(settings, checkpoint, corpus)

    settings, config, costs = _plan_model(settings, corpus, ranks, init, module)
    if (
        checkpoint
        and module
        and config
        and checkpoint.state["model"]
        and config != checkpoint.config
    ):
        run_folder.refuse(checkpoint, f"its model had another config, {checkpoint.config}")
    corpus.prepare(settings)
    curriculum = make_curriculum(settings, corpus)
    steps = (
        curriculum.steps if curriculum else _count_steps(settings, costs, corpus, ranks, checkpoint)
    )
    settings = settings.updated(Settings(steps=steps))
    if checkpoint and curriculum:
        run_folder.refuse_changes(checkpoint, settings, also=("steps", "batch_size"))

    # transformers notes where a model came from.
    is_pretrained = bool(settings.init or getattr(module, "name_or_path", None))
    settings = defaults.choose_learning(settings, costs.width, is_pretrained)
    for name, (other, value) in _NEEDS.items():
        if name in settings.given() and getattr(settings, other) != value:
            raise SettingError(f"{flag(name)} needs {flag(other)} {value}: add that, or drop it")
    settings = defaults.choose_output(defaults.choose_machine(settings, costs, ranks))
    if config and module is None:
        settings = settings.with_defaults(**{name: getattr(config, name) for name in SHAPE})
    settings = replace(settings, **{"shards" if settings.shards else "text": corpus.specs})  # type: ignore[arg-type]
    parts = (costs, corpus, ranks, folder, init, init_digest, checkpoint, curriculum)
    return TrainPlan(settings, config, module, optimizer, *parts)


def describe(plan: TrainPlan) -> str:
    settings, config, corpus, ranks = plan.settings, plan.config, plan.corpus, plan.ranks
    costs, tokens = plan.costs, settings.steps * plan.tokens_per_step
    done = plan.checkpoint.state["step"] if plan.checkpoint else 0
    lines = [("run", f"{plan.folder}" + (f", which is at step {done:,}" if done else ""))]
    for number, (name, share) in enumerate(zip(corpus.names, corpus.shares, strict=True)):
        facts = [f"{share:.1%} of the mix"] if len(corpus.names) > 1 else []
        if corpus.sizes:
            size = corpus.sizes[number]
            facts += [f"{short(size)} tokens", f"{share * tokens / size:.3g} epochs"]
        lines.append(("data", f"{name}: {', '.join(facts if corpus.sizes else [*facts, 'text'])}"))
    name = settings.init or settings.model if plan.module is None else type(plan.module).__name__
    shape = f"{plural(config.layers, 'layer')} of width {config.width}, " if config else ""
    lines.append(
        (
            "model",
            f"{name}: {costs.parameters:,} parameters, {shape}vocabulary {costs.vocab_size:,}",
        )
    )
    passes = ranks.grad_accum_steps(settings.batch_size, settings.micro_batch_size)
    lines.append((
        "steps",
        f"{settings.steps:,} of {settings.batch_size} x {settings.seq_len} ({settings.packing}), "
        f"{short(tokens)} tokens in all, {plural(passes, 'accumulation step')}",
    ))  # fmt: skip
    if plan.curriculum:
        pool = plan.curriculum.pool_size
        passes_over_pool = settings.steps * settings.batch_size / pool
        lines.append(("order", f"lfr: {passes_over_pool:.1f} passes over {pool:,} blocks"))
    schedule = f"{plural(settings.warmup, 'step')} of warm-up, then {settings.schedule}"
    optimizer = f"{settings.optimizer}, lr {settings.lr:g}" if settings.lr else "your own"
    lines.append(("optimizer", f"{optimizer}, {schedule}"))
    machine = [ranks.device.name, ranks.device.precision]
    machine += (
        [f"{ranks.world_size} ranks with {settings.parallel}"] if ranks.world_size > 1 else []
    )
    machine += ["compiled"] if settings.compile else []
    needed = byte_size(defaults.memory_needed(settings, costs, ranks))
    machine.append(f"about {needed} of {byte_size(ranks.device.memory)} memory")
    lines.append(("device", ", ".join(machine)))
    return "\n".join([*corpus.notes, *(f"{label:<10}{text}" for label, text in lines)])


def _located(name: str | None) -> str | None:
    """A built-in name stays one, even beside a folder of that name, unless that is a model."""
    if not name or not Path(name).exists():
        return name
    is_model = is_run(name) or Path(name, "config.json").is_file()
    return name if builtin_name(name) and not is_model else str(Path(name).resolve())


def _digest_of(init: str | None) -> str | None:
    if not init or not Path(init).is_absolute():
        return None
    files = sorted(Path(init).glob("*.safetensors"))
    if is_run(init):
        files = [open_checkpoint(init).path / "model.safetensors"]
    hasher = xxhash.xxh3_64()
    for path in files:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: hasher)
    return hasher.hexdigest() if files else None


def _with_tokenizer_of_init(settings: Settings) -> Settings:
    if not (settings.text and (init := settings.init)) or settings.tokenizer:
        return settings
    own = open_checkpoint(init).run / "tokenizer" if is_run(init) else init
    return replace(settings, tokenizer=str(own))


def _resumed(checkpoint: Checkpoint, folder: Path, given: Settings, digest: str | None) -> Settings:
    if checkpoint.path == folder.resolve():
        raise ShardmillError(f"--out {folder} is a checkpoint: give its run, or use --init")
    run_folder.refuse_changes(checkpoint, given)
    if given.init:
        run_folder.refuse_other_init(checkpoint, given.init, digest)
        given = given if digest else replace(given, init=None)  # type: ignore[arg-type]
    return run_folder.saved_settings(checkpoint.state["settings"], folder).updated(given)


def _check_objects(
    settings: Settings, folder: Path, module: nn.Module | None, optimizer: OwnOptimizer | None
) -> None:
    """What was given as an object must be there, and leaves some settings with nothing to set."""
    for name, own, moot in [
        ("model", module, settings.shape),
        ("optimizer", optimizer, ("lr", "betas", "weight_decay", "decay_all")),
    ]:
        if getattr(settings, name) == FROM_PYTHON and own is None:
            raise ShardmillError(
                f"the {name} of {folder} is one that was made in Python: "
                f"pass it to `shardmill.train` as {name}=..."
            )
        if own is not None and (clash := [key for key in moot if key in settings.given()]):
            raise SettingError(f"{flag(clash[0])} does nothing to your own {name}: set it there")
    if module is not None and settings.parallel == "fsdp":
        raise SettingError("--parallel fsdp is for presets and --init. Your own model gets ddp")
    if module is not None and settings.activation_checkpointing and not isinstance(module, GPT):
        raise SettingError(
            "--activation-checkpointing is for our GPT: turn it on in your own model"
        )


def _open_init(
    settings: Settings, resumed: Checkpoint | None, corpus: Corpus
) -> InitWeights | None:
    if resumed or (settings.init and is_run(settings.init)):
        run = resumed or open_checkpoint(settings.init)
        config = None if settings.model == FROM_PYTHON else run.config
        init = InitWeights(config, run.state["vocabulary"], run.max_seq_len, run.tensors("model"))
        name, tokenizer = str(run.run), str(run.run / "tokenizer")
    elif settings.init:
        model, own = load_pretrained(settings.init)
        init = InitWeights(model.config, own.fingerprint, model.config.context, model.state_dict())
        name = tokenizer = settings.init
    else:
        return None
    if init.vocabulary and corpus.vocabulary and init.vocabulary != corpus.vocabulary:
        convert = f"convert it with `shardmill retokenize {corpus.locations[0]} DST {tokenizer}`"
        advice = convert if settings.shards else f"give --tokenizer {tokenizer}"
        raise ShardmillError(f"the data's vocabulary is not that of {name}: {advice}")
    return init


def _plan_model(
    settings: Settings,
    corpus: Corpus,
    ranks: Ranks,
    init: InitWeights | None,
    module: nn.Module | None,
) -> tuple[Settings, GPTConfig | None, Costs]:
    """The shape of the batch and of the model, and what they cost."""
    epoch, device = _tokens_in_an_epoch(corpus), ranks.device
    config: GPTConfig | None
    if module is not None:
        context = context_of(module)
        settings = defaults.choose_shape(settings, context or 1024, ranks, epoch)
        config = module.config if is_stock(module) else None
    else:
        if init is None:
            settings = settings.with_defaults(model=defaults.choose_preset(device, epoch))
        base = (init and init.config) or PRESETS[settings.model]
        longest = settings.shape.get("context", base.context)
        settings = defaults.choose_shape(settings, longest, ranks, epoch)
        config = _reshaped(base, settings, corpus, is_trained=init is not None)
        context = config.context
    if context and settings.seq_len > context:
        can_grow = module is None and config and config.positions == "rope"
        raise ShardmillError(
            f"--seq-len {settings.seq_len} is beyond the model's context of {context}: "
            "lower it" + (", or raise --context" if can_grow else "")
        )
    if settings.batch_size < ranks.world_size:
        raise SettingError(
            f"--batch-size counts all ranks' rows: make it {ranks.world_size} or more"
        )
    if module is not None:
        module.to(device.torch_device).float()  # in 16 bits, small updates would round to nothing
    if config:
        costs = costs_of_config(config, settings.seq_len, device)
    else:
        assert module is not None
        costs = costs_of_module(module, settings.seq_len, device, settings.document_mask)
    if settings.vocab_size not in (None, costs.vocab_size):
        raise SettingError(f"--vocab-size is not the model's, which is {costs.vocab_size:,}")
    if corpus.tokenizer and costs.vocab_size < corpus.tokenizer.vocab_size:
        grow = "raise --vocab-size" if module is None else "give it more"
        raise ShardmillError(
            f"the model's {costs.vocab_size:,} tokens are fewer than the data's "
            f"{corpus.tokenizer.vocab_size:,}: {grow}, or use `shardmill retokenize`"
        )
    return settings, config, costs


def _reshaped(base: GPTConfig, settings: Settings, corpus: Corpus, is_trained: bool) -> GPTConfig:
    """A preset fits itself to the data. Trained weights fix all but dropout and RoPE's range."""
    changes = {
        **settings.shape,
        **({"vocab_size": settings.vocab_size} if settings.vocab_size else {}),
    }
    if not is_trained:
        vocab_size = (corpus.tokenizer or base).vocab_size
        fitted: dict[str, Any] = {
            "context": max(base.context, settings.seq_len),
            "vocab_size": vocab_size,
        }
        return replace(base, **fitted | changes)
    free = {"dropout", "rope_base"} | ({"context"} if base.positions == "rope" else set())
    for name, value in changes.items():
        if name not in free and value != (own := asdict(base)[name]) and (value or own):
            raise ShardmillError(
                f"{flag(name)} {value} does not fit the weights of --init, which have {own}: "
                "leave it out"
            )
    return replace(base, **changes)


def _count_steps(
    settings: Settings, costs: Costs, corpus: Corpus, ranks: Ranks, resumed: Checkpoint | None
) -> int:
    if not settings.given().keys() & LENGTHS:
        corpus.notes.append("the length is a default: --steps, --tokens or --epochs sets it")
    steps = defaults.choose_steps(settings, costs, ranks.device, _tokens_in_an_epoch(corpus))
    if resumed and (settings.tokens or settings.epochs):  # the batch may have had another size
        done, per_step = resumed.state, settings.batch_size * settings.seq_len
        if done["tokens"] != done["step"] * per_step:
            wanted = settings.tokens or steps * per_step
            return max(done["step"] + math.ceil((wanted - done["tokens"]) / per_step), 1)
    return steps


def _tokens_in_an_epoch(corpus: Corpus) -> float:
    if corpus.sizes is None:
        return math.inf
    return sum(size for size, weight in zip(corpus.sizes, corpus.weights, strict=True) if weight)


def make_curriculum(settings: Settings, corpus: Corpus) -> LearnFocusReview | None:
    if settings.curriculum != "lfr":
        return None
    if not corpus.sizes or len(corpus.sizes) > 1 or settings.packing != "concat":
        raise ShardmillError("--curriculum lfr needs one source of shards, and --packing concat")
    limit = settings.steps
    if tokens := settings.tokens or (settings.epochs or 0) * corpus.sizes[0]:
        limit = int(tokens / (settings.batch_size * settings.seq_len))
    blocks = (corpus.sizes[0] - 1) // settings.seq_len
    return LearnFocusReview(settings.lfr_phases, blocks, settings.batch_size, settings.seed, limit)
