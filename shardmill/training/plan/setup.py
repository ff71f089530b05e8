"""Gets a run ready to train: gathers its settings, opens its data and weights, and resolves it."""

import math
import os
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

import shardmill
from shardmill.errors import SettingError, ShardmillError, named
from shardmill.evals.tasks import TASKS, EvalTask, absolute_task
from shardmill.evals.val_set_loss import TokenizedValSet
from shardmill.evals.val_sets import read_val_sets
from shardmill.model.gpt import GPT
from shardmill.model.hf.files import is_run
from shardmill.readers import ReadOptions
from shardmill.tokenizer.loading.lookup import builtin_name
from shardmill.training.checkpoint.init_weights import weights_checksum
from shardmill.training.checkpoint.lineage import lineage_of
from shardmill.training.checkpoint.state import CheckpointState, InputRecord
from shardmill.training.config.options import Known, Settings, TrainOptions
from shardmill.training.config.run_config import RunConfig
from shardmill.training.config.sections import OptimizerConfig
from shardmill.training.config.setting import FROM_PYTHON
from shardmill.training.data.corpus import Corpus
from shardmill.training.data.opening import open_corpus
from shardmill.training.data.shard_check import ShardCheck
from shardmill.training.data.text_corpus import absolute
from shardmill.training.data.val_copies import CopySearch
from shardmill.training.data.val_text import BYTES_PER_TOKEN
from shardmill.training.distributed import Ranks
from shardmill.training.plan.folder_name import default_folder
from shardmill.training.plan.output import open_tasks
from shardmill.training.plan.resolve import resolve
from shardmill.training.plan.resume import add_checkpoint, find_resume_point
from shardmill.training.plan.start import StartingModel, open_start


@dataclass(frozen=True, kw_only=True)
class RunSetup:
    """A run that is ready to train. `fit.py` hands each part what it needs of this."""

    config: RunConfig
    folder: Path
    logs_from: Path  # has the logs so far: `folder`, or the run of --resume-from
    corpus: Corpus
    start: StartingModel
    tasks: dict[str, EvalTask]
    val_sets: dict[str, TokenizedValSet]
    shard_check: ShardCheck
    val_copies: CopySearch | None
    state: CheckpointState  # what its checkpoints will hold, but for what changes with each step

    @property
    def val_set_every(self) -> int:
        """The steps between scores of the held-out sets, which is a multiple of --val-every.

        Unless that was given, the sets are scored on no more text than was trained on in between.
        """
        every = self.config.output.val_every
        if "val_every" not in self.state.defaults:
            return every
        trained = every * self.config.tokens_per_step * BYTES_PER_TOKEN
        return every * math.ceil(sum(each.size for each in self.val_sets.values()) / trained)


def set_up(known: Known, options: TrainOptions, ranks: Ranks) -> RunSetup:
    """`known` has the settings of `options` and of their TOML file. Nothing is written."""
    typed, folder = known.settings, options.out
    corpus = None  # it is opened early only if the folder is to be named after it
    known = known._replace(settings=with_absolute_paths(typed))
    init_checksum = weights_checksum(known.settings.init)
    if folder is None:
        corpus = open_corpus(known.settings)
        folder = default_folder(typed, corpus, init_checksum)

    checkpoint, logs_from, forked_from = find_resume_point(folder, options.resume_from)
    saved = checkpoint.state if checkpoint else None
    if checkpoint:
        known = add_checkpoint(known, checkpoint, logs_from, init_checksum)
    settings = known.settings
    _check_own_objects(settings, options.own_model, options.own_optimizer, folder)

    corpus = corpus or open_corpus(settings)
    corpus.begin(saved)
    start = open_start(settings, options.own_model, checkpoint, corpus)
    shard_check = ShardCheck(
        files=[] if settings.verify is False else corpus.check_files(),
        known=(saved.shard_checksums if saved else None) or {},
        ranks=ranks,
        seed=saved.step if saved else 0,
    )

    config = resolve(known, checkpoint, corpus, ranks, start)

    tasks = open_tasks(config.evals)
    if saved and config.mix.whole.keys != config.mix.latest.keys:
        # A source has been dropped. The loader may refuse that, and a dry run should say so.
        with corpus.loader(config.mix.schedule, config.length.batch_size, ranks, None) as loader:
            loader.load_state_dict(saved.loader)
    val_copies = None
    if not config.output.keep_val_copies:
        found = (saved.val_copies if saved else None) or {}
        val_copies = corpus.find_val_copies(config.mix.schedule.is_used, ranks, found)

    state = replace(
        _first_state(config, known, start, corpus, init_checksum),
        forked_from=forked_from,
        val_copies=val_copies.state_dict() if val_copies else None,
    )
    return RunSetup(
        config=config,
        folder=folder,
        logs_from=logs_from,
        corpus=corpus,
        start=start,
        tasks=tasks,
        val_sets=_open_val_sets(config, corpus),
        shard_check=shard_check,
        val_copies=val_copies,
        state=state,
    )


def make_record(corpus: Corpus, init_checksum: str | None) -> InputRecord:
    """Note what the run is made from. This may hash the data, so only the first rank calls it."""
    return InputRecord(
        shardmill_version=shardmill.__version__,
        torch_version=str(torch.__version__),
        data_checksums=dict(zip(corpus.locations, corpus.checksums(), strict=True)),
        vocabulary_checksum=corpus.vocabulary,
        init_checksum=init_checksum,
    )


def _open_val_sets(config: RunConfig, corpus: Corpus) -> dict[str, TokenizedValSet]:
    if not config.evals.val_set:
        return {}
    if corpus.tokenizer is None:
        message = f"{named('val_set')} is text, so it needs {named('tokenizer')}"
        raise SettingError(message, "tokenizer")
    reading = ReadOptions.from_options(config.text)
    sets = read_val_sets(config.evals.val_set, config.evals.val_set_size, reading)
    return {
        name: TokenizedValSet(each, corpus.tokenizer, config.rows.seq_len, config.data.allow_lossy)
        for name, each in sets.items()
    }


def _first_state(
    config: RunConfig, known: Known, start: StartingModel, corpus: Corpus, init_checksum: str | None
) -> CheckpointState:
    """Return the run's state as this start finds it, with the settings of this start."""
    by_user = set(known.by_user)
    if by_user & {"tokens", "epochs"}:
        by_user.add("steps")
    now: dict[str, Any] = {
        "settings": config.settings,
        "defaults": tuple(name for name in config.settings.values() if name not in by_user),
        "whole_mix": None if config.mix.whole == config.mix.latest else config.mix.whole,
        "shape": config.shape,
        "transformers": start.transformers,
        "module": None if start.module is None else type(start.module).__name__,
        "vocabulary": corpus.vocabulary,
        "is_chat": corpus.is_chat,
    }
    seq_len = config.rows.seq_len
    if start.checkpoint:
        saved = start.checkpoint.state
        return replace(saved, **now, max_seq_len=max(seq_len, saved.max_seq_len))
    new = CheckpointState(
        **now,
        max_seq_len=seq_len,
        step=0,
        tokens=0,
        text_bytes=0,
        seconds=0.0,
        loader={},
        loss_scaler={},
    )
    if not start.init:
        return new
    return replace(
        new,
        max_seq_len=max(seq_len, start.init.max_seq_len),
        init_checksum=init_checksum,
        base=start.init.base,
        lineage=lineage_of(known.settings.init, start.init),
    )


def with_absolute_paths(known: Settings) -> Settings:
    """Make the paths that a run stores absolute, so that it resumes from any working folder."""
    paths: dict[str, Any] = {name: _located(getattr(known, name)) for name in ("init", "tokenizer")}
    paths |= {name: os.path.abspath(path) for name, path in known.values().items() if name in TASKS}
    if known.task:
        paths["task"] = tuple(map(absolute_task, known.task))
    if known.val_set:
        paths["val_set"] = {name: absolute(at) for name, at in known.val_set.items()}
    return known.replaced(**paths)


def _located(name: str | None) -> str | None:
    """A built-in name such as gpt2 wins over a folder of that name, unless that holds a model."""
    if not name or not Path(name).exists():
        return name
    is_model = is_run(name) or Path(name, "config.json").is_file()
    return name if builtin_name(name) and not is_model else str(Path(name).resolve())


def _check_own_objects(
    settings: Settings, module: nn.Module | None, optimizer: Any, folder: Path
) -> None:
    """Require the objects that the run was begun with, and refuse settings that they ignore."""
    of_our_optimizers = [each.name for each in fields(OptimizerConfig) if each.name != "optimizer"]
    for kind, own, ignored in [
        ("model", module, [*settings.shape, "depth"]),
        ("optimizer", optimizer, of_our_optimizers),
    ]:
        if own is None and getattr(settings, kind) == FROM_PYTHON:
            raise ShardmillError(
                f"the {kind} of {folder} is one that was made in Python: "
                f"pass it to `shardmill.train` as {kind}=..."
            )
        for name in ignored:
            if own is not None and getattr(settings, name) is not None:
                raise SettingError(
                    f"{named(name)} does nothing to your own {kind}: set it there", name
                )
    if module is not None and settings.parallel == "fsdp":
        raise SettingError(
            f"{named('parallel', 'fsdp')} is for presets and {named('init')}. Your own model "
            "gets ddp",
            "parallel",
        )
    if settings.activation_checkpointing and not isinstance(module, GPT | None):
        raise SettingError(
            f"{named('activation_checkpointing')} is for our GPT: set it in your model",
            "activation_checkpointing",
        )
