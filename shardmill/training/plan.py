"""From the settings that were given to a complete, checked plan."""

import math
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from shardmill.errors import ShardmillError
from shardmill.io.console import byte_size, plural, short
from shardmill.model.config import PRESETS, GPTConfig
from shardmill.model.objective import Rows
from shardmill.tokenizer.sources import builtin_name
from shardmill.training import defaults
from shardmill.training.checkpoint import (
    Checkpoint,
    TensorFile,
    find_checkpoint,
    is_run,
    open_checkpoint,
)
from shardmill.training.config import LENGTHS, NEEDS, Settings, flag, override
from shardmill.training.costs import Costs
from shardmill.training.curriculum import LearnFocusReview
from shardmill.training.data import Corpus, open_corpus
from shardmill.training.distributed import Ranks
from shardmill.training.run_folder import (
    default_folder,
    refuse_changes,
    refuse_foreign_files,
    saved_settings,
)

_SHAPE = sorted({f.name for f in fields(GPTConfig)} & {f.name for f in fields(Settings)})


@dataclass(frozen=True)
class Origin:
    """Trained weights to start from."""

    config: GPTConfig
    vocabulary: str | None
    reach: int  # the longest row that they were trained on
    weights: dict[str, Tensor] | TensorFile


@dataclass(frozen=True)
class Plan:
    settings: Settings  # complete
    config: GPTConfig
    costs: Costs
    corpus: Corpus
    ranks: Ranks
    folder: Path
    origin: Origin | None
    checkpoint: Checkpoint | None  # to resume from
    curriculum: LearnFocusReview | None

    @property
    def tokens_per_step(self) -> int:
        return self.settings.batch_size * self.settings.seq_len

    def micro_batches(self, own: Rows, total: int) -> list[Rows]:
        """Cut this rank's share of `total` rows. Compiled, every part has one and the same size."""
        settings, size = self.settings, None
        if settings.compile:
            size = self.ranks.rows_per_pass(settings.batch_size, settings.micro_batch_size)
        return own.cut(self.ranks.passes(total, size or settings.micro_batch_size), size)

    @property
    def reach(self) -> int:
        """The longest row that the weights will have met. Generation looks back no further."""
        return max(self.settings.seq_len, self.origin.reach if self.origin else 0)


def make_plan(given: Settings, folder: Path | None, ranks: Ranks) -> Plan:
    """Nothing is written here, and a model is allocated only to read a transformers --init."""
    if given.text and given.init and not given.tokenizer:
        given = replace(given, tokenizer=_tokenizer_of(given.init))
    corpus = None
    if folder is None:
        corpus = open_corpus(given)
        folder = default_folder(given, corpus)
    checkpoint = find_checkpoint(folder)
    if checkpoint and checkpoint.path == folder.resolve():
        raise ShardmillError(f"--out {folder} is a checkpoint: give its run, or use --init")
    settings = replace(given, init=_located(given.init), tokenizer=_located(given.tokenizer))  # type: ignore[arg-type]
    if checkpoint:
        refuse_changes(checkpoint, settings)
        settings = override(saved_settings(checkpoint), settings)
    else:
        refuse_foreign_files(folder)
    corpus = corpus or open_corpus(settings)
    origin = _open_origin(settings, checkpoint, corpus)

    epoch = _tokens_in_an_epoch(corpus)
    if origin is None:
        settings = settings.with_defaults(model=defaults.choose_preset(ranks.device, epoch))
    base = origin.config if origin else PRESETS[settings.model]
    settings = defaults.choose_shape(settings, settings.context or base.context, ranks, epoch)
    config = _adapt(base, settings) if origin else _reshape(base, settings, corpus)
    _check_shape(settings, config, corpus, ranks)
    corpus.prepare(settings)

    costs, curriculum = Costs(config), make_curriculum(settings, corpus)
    steps = defaults.choose_steps(settings, costs, ranks.device, _tokens_in_an_epoch(corpus))
    if checkpoint and (settings.tokens or settings.epochs):
        # The batch may have had another size so far.
        done, per_step = checkpoint.state, settings.batch_size * settings.seq_len
        if done["tokens"] != done["step"] * per_step:
            wanted = settings.tokens or steps * per_step
            steps = done["step"] + math.ceil((wanted - done["tokens"]) / per_step)
    if not curriculum and not settings.given().keys() & LENGTHS:
        corpus.notes.append("the length is a default: --steps, --tokens or --epochs sets it")
    settings = override(settings, Settings(steps=curriculum.steps if curriculum else steps))
    if checkpoint and curriculum:
        refuse_changes(checkpoint, settings, also=("steps", "batch_size"))
    settings = defaults.choose_learning(settings, config.width)
    _check_needs(settings)
    settings = defaults.choose_output(defaults.choose_machine(settings, costs, ranks))
    # A vocabulary size that was not given must stay so: it is what waives the tokenizer.
    shape = {name: getattr(config, name) for name in _SHAPE if name != "vocab_size"}
    sources = {"shards" if settings.shards else "text": corpus.specs}
    settings = replace(settings.with_defaults(**shape), **sources)  # type: ignore[arg-type]
    return Plan(settings, config, costs, corpus, ranks, folder, origin, checkpoint, curriculum)


def describe(plan: Plan) -> str:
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
    lines.append((
        "model",
        f"{settings.init or settings.model}: {costs.parameters:,} parameters, "
        f"{plural(config.layers, 'layer')} of width {config.width}, "
        f"vocabulary {config.vocab_size:,}",
    ))  # fmt: skip
    passes = ranks.passes(settings.batch_size, settings.micro_batch_size)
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
    lines.append(("optimizer", f"{settings.optimizer}, lr {settings.lr:g}, {schedule}"))
    machine = [ranks.device.name, ranks.device.precision]
    machine += [f"{ranks.size} ranks with {settings.parallel}"] if ranks.size > 1 else []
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


def _tokenizer_of(init: str) -> str:
    return str(open_checkpoint(init).run / "tokenizer") if is_run(init) else init


def _tokens_in_an_epoch(corpus: Corpus) -> float:
    if corpus.sizes is None:
        return math.inf
    return sum(size for size, weight in zip(corpus.sizes, corpus.weights, strict=True) if weight)


def _open_origin(settings: Settings, resumed: Checkpoint | None, corpus: Corpus) -> Origin | None:
    if resumed or (settings.init and is_run(settings.init)):
        run = resumed or open_checkpoint(settings.init)
        state = run.state
        origin = Origin(run.config, state["vocabulary"], state["reach"], run.tensors("model"))
        name, tokenizer = str(run.run), str(run.run / "tokenizer")
    elif settings.init:
        from shardmill.model.pretrained import load_pretrained

        model, its_tokenizer = load_pretrained(settings.init)
        config = model.config
        origin = Origin(config, its_tokenizer.fingerprint, config.context, model.state_dict())
        name = tokenizer = settings.init
    else:
        return None
    if origin.vocabulary and corpus.vocabulary and origin.vocabulary != corpus.vocabulary:
        convert = f"convert it with `python -m retokenize {corpus.locations[0]} DST {tokenizer}`"
        advice = convert if settings.shards else f"give --tokenizer {tokenizer}"
        raise ShardmillError(f"the data's vocabulary is not that of {name}: {advice}")
    return origin


def _changes(settings: Settings) -> dict[str, Any]:
    changes = {name: value for name, value in settings.given().items() if name in _SHAPE}
    return changes | ({"softcap": None} if settings.softcap == 0 else {})


def _reshape(preset: GPTConfig, settings: Settings, corpus: Corpus) -> GPTConfig:
    fitted: dict[str, Any] = {"context": max(preset.context, settings.seq_len)}
    if corpus.tokenizer:
        fitted["vocab_size"] = corpus.tokenizer.vocab_size
    return replace(preset, **fitted | _changes(settings))


def _adapt(trained: GPTConfig, settings: Settings) -> GPTConfig:
    """Trained weights fix the shape. Only dropout, and the reach of RoPE, are free."""
    free = {"dropout", "rope_base"} | ({"context"} if trained.positions == "rope" else set())
    for name, value in _changes(settings).items():
        if name not in free and value != (own := asdict(trained)[name]):
            raise ShardmillError(
                f"{flag(name)} {value} does not fit the weights of --init, which have {own}: "
                "leave it out"
            )
    return replace(trained, **_changes(settings))


def _check_shape(settings: Settings, config: GPTConfig, corpus: Corpus, ranks: Ranks) -> None:
    if settings.seq_len > config.context:
        raise ShardmillError(
            f"--seq-len {settings.seq_len} is beyond the model's context of {config.context}: "
            "lower it" + (", or raise --context" if config.positions == "rope" else "")
        )
    if corpus.tokenizer and config.vocab_size < corpus.tokenizer.vocab_size:
        raise ShardmillError(
            f"the model's {config.vocab_size:,} tokens are fewer than the data's "
            f"{corpus.tokenizer.vocab_size:,}: raise --vocab-size, or use `python -m retokenize`"
        )
    if settings.batch_size < ranks.size:
        raise ShardmillError(f"--batch-size counts all ranks' rows: make it {ranks.size} or more")


def _check_needs(settings: Settings) -> None:
    for name, (other, value) in NEEDS.items():
        if name in settings.given() and getattr(settings, other) != value:
            raise ShardmillError(f"{flag(name)} needs {flag(other)} {value}: add that, or drop it")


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
