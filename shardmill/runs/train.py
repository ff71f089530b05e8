"""`shardmill.train`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardmill.calls import public_call
from shardmill.checks import as_choice, as_local_path, as_number
from shardmill.console import report, say
from shardmill.errors import SettingError, named
from shardmill.evals.tasks import TASKS
from shardmill.model.device import pick_device
from shardmill.runs.run import Run
from shardmill.shards import Dataset, open_dataset
from shardmill.training.config.new_sources import schedule_as_flag
from shardmill.training.config.options import FROM_PYTHON, Settings
from shardmill.training.config.plan import TrainPlan
from shardmill.training.config.settings_file import add_file
from shardmill.training.distributed import cpu_threads, join_ranks
from shardmill.training.loop import Callback, fit
from shardmill.training.optim import OwnOptimizer

_LOCAL_SETTINGS = ("tokenizer", "init", "cache_dir", "task", *TASKS)


@public_call()
@torch.enable_grad()
def train(
    shards: Any = None,
    *,
    out: str | os.PathLike[str] | None = None,
    model: str | nn.Module | None = None,
    optimizer: str | OwnOptimizer | None = None,
    callbacks: Sequence[Callback] = (),
    config: str | os.PathLike[str] | None = None,
    resume_from: str | os.PathLike[str] | None = None,
    dry_run: bool = False,
    **settings: Any,
) -> Run:
    """Train a model, or carry on with the run in `out`. Under torchrun, every rank calls this.

    Args:
        shards: A path or a `Dataset`, a list of them, or a dict from each to its weight.
        out: The run's folder. By default one under runs/, named after the data and settings.
        model: A preset's name, or a module whose `forward(ids)` gives logits, (B, T, V), or
            something with `.logits`. A module is moved to the device and trained in place, in fp32.
        optimizer: "muon", "adamw" or "sophia"; or a function from the model to a torch optimizer
            or a list of them. The schedule scales the rate of each of its groups.
        callbacks: Each is called after every step, on every rank, with the trainer and the step's
            metrics. The trainer has `model`, `optimizers`, `step`, `is_main` and `stop()`.
        config: A TOML file of settings, which keywords override.
        resume_from: A checkpoint of another run, to go on from in `out` with that run's settings.
        dry_run: Print the plan, and stop.
        **settings: Any other flag of `shardmill train --help`, such as `steps=1000`.

    >>> run = shardmill.train("shards/web", out="runs/doc", steps=2, seq_len=32, batch_size=2)
    >>> [entry["step"] for entry in run.metrics]
    [1, 2]
    """
    as_choice("dry_run", dry_run, (True, False))
    module = model if isinstance(model, nn.Module) else None
    own_optimizer = None if isinstance(optimizer, str) else optimizer
    if module is None and not isinstance(model, str | None):
        raise SettingError(
            f"{named('model')} takes a preset's name or an nn.Module, not {model!r}", "model"
        )
    if out is None and (module is not None or own_optimizer is not None):
        raise SettingError(
            f"your own model or optimizer needs {named('out')}: no name would tell it apart", "out"
        )
    if out is None and resume_from is not None:
        raise SettingError(
            f"{named('resume_from')} needs a new {named('out')}, since the earlier run stays as it "
            "is",
            "resume_from",
        )
    if not isinstance(callbacks, Sequence) or not all(map(callable, callbacks)):
        raise SettingError("callbacks is a list of functions, each of (trainer, metrics)")
    settings |= {
        "mix_schedule": schedule_as_flag(settings | {"shards": shards}),
        "model": model if module is None else FROM_PYTHON,
        "optimizer": optimizer if own_optimizer is None else FROM_PYTHON,
        "shards": _specs("shards", shards, settings),
        "text": _specs("text", settings.get("text"), settings),
    }
    given = Settings(**settings)
    _require_local(given)
    file_defaults = set() if config is None else add_file(given, _local("config", config))
    _require_local(given)
    folder = None if out is None else Path(_local("out", out))
    start = None if resume_from is None else _local("resume_from", resume_from)

    device = pick_device(given.device or "auto", given.precision or "auto")
    with cpu_threads(given.threads), join_ranks(device) as ranks:
        plan = TrainPlan(given, folder, ranks, module, own_optimizer, start, file_defaults)
        is_past = _is_past_its_end(plan)
        if ranks.is_main:
            (report if dry_run or is_past else say)(is_past or plan.describe())
        if is_past and plan.checkpoint and module is not None:
            plan.checkpoint.restore_model(module)
        if not dry_run and not is_past:
            fit(plan, callbacks)
    run = Run(plan.folder)
    run.module = module
    return run


def _require_local(settings: Settings) -> None:
    for name in _LOCAL_SETTINGS:
        value = getattr(settings, name) or ()
        for path in value if isinstance(value, tuple) else [value]:
            _local(name, path)


def _local(keyword: str, value: Any) -> str:
    return as_local_path(keyword, value)


def _is_past_its_end(plan: TrainPlan) -> str | None:
    """What to say of a run that already has more steps than it is given."""
    step, steps = plan.checkpoint.step if plan.checkpoint else 0, plan.settings.steps
    if step >= steps and plan.earlier_run != plan.folder:
        raise SettingError(
            f"{named('resume_from')} is at step {step:,}: give more {named('steps')} than that",
            "resume_from",
        )
    if step <= steps:
        return None
    return f"{plan.folder} is at step {step:,}, past the {steps:,} asked for: nothing was changed"


def _specs(keyword: str, sources: Any, settings: dict[str, Any]) -> Any:
    """Sources in the form of the flag: PATH[:WEIGHT]."""
    if isinstance(sources, Mapping):
        return [
            f"{_specs(keyword, source, settings)}:{as_number(keyword, weight, zero=True)!r}"
            for source, weight in sources.items()
        ]
    if isinstance(sources, list | tuple):
        return [_specs(keyword, source, settings) for source in sources]
    if not isinstance(sources, Dataset):
        return sources
    hints: dict[str, Any] = {name: settings.get(name) for name in ("tokenizer", "delimiter")}
    again = open_dataset(sources.address, dtype=settings.get("shard_dtype"), **hints)
    if any(
        getattr(again, name) != getattr(sources, name)
        for name in ("fingerprint", "vocabulary", "delimiter")
    ):
        raise SettingError(
            f"a run opens {sources.path} anew, as its train split, and this Dataset was opened "
            f"otherwise: give the same {named('tokenizer')}, {named('delimiter')} and "
            f"{named('shard_dtype')} here",
            "tokenizer",
        )
    return sources.address
