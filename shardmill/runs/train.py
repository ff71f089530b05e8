"""`shardmill.train`, and the command of that name."""

import torch
from torch import nn

from shardmill.calls import operation
from shardmill.console import report, say
from shardmill.errors import SettingError, named
from shardmill.model.device import pick_device
from shardmill.runs import plots
from shardmill.runs.run import Run
from shardmill.shards import Dataset, open_dataset
from shardmill.sources import Source
from shardmill.training.config.options import Known, Settings, TrainOptions
from shardmill.training.distributed import Ranks, cpu_threads, join_ranks
from shardmill.training.fit import fit
from shardmill.training.plan.describe import describe
from shardmill.training.plan.settings_file import add_file
from shardmill.training.plan.setup import RunSetup, set_up


@operation(TrainOptions)
def train(options: TrainOptions) -> Run:
    """Train a model, or carry on with the run in `out`. Under torchrun, every rank calls this.

    The keywords are the flags of `shardmill train`. In Python, some also take objects:

    - `shards`: a path or a `Dataset`, a list of them, or a dict from each to its weight.
    - `model`: a module whose `forward(ids)` gives logits, (B, T, V), or something with `.logits`.
      It is moved to the device and trained in place, in fp32.
    - `optimizer`: a function from the model to a torch optimizer, or to a list of them. The
      schedule scales the rate of each of its groups.
    - `callbacks`: each is called after every step, on every rank, with the trainer and the step's
      metrics. The trainer has `model`, `optimizers`, `step`, `is_main` and `stop()`.

    >>> run = shardmill.train("shards/web", out="runs/doc", steps=2, seq_len=32, batch_size=2)
    >>> [entry["step"] for entry in run.metrics]
    [1, 2]
    """
    if not isinstance(options.own_model, nn.Module | None):
        raise SettingError(
            f"{named('model')} takes a preset's name or an nn.Module, not {options.model!r}",
            "model",
        )
    settings = options.settings()
    if settings.shards:
        settings = settings.replaced(shards=[as_path(each, settings) for each in settings.shards])
    if options.config is None:
        known = Known(settings, by_user=frozenset(settings.values()))
    else:
        known = add_file(settings, options.config)

    device = pick_device(known.settings.device or "auto", known.settings.precision or "auto")
    with torch.enable_grad(), cpu_threads(known.settings.threads), join_ranks(device) as ranks:
        setup = set_up(known, options, ranks)
        if not _is_past_its_end(setup, options, ranks):
            if ranks.is_main:
                show = report if options.dry_run else say
                show(describe(setup, ranks))
            if not options.dry_run:
                fit(setup, options, ranks, plots.plot_losses)
    run = Run(setup.folder)
    run.module = options.own_model
    return run


def _is_past_its_end(setup: RunSetup, options: TrainOptions, ranks: Ranks) -> bool:
    """Return whether the run already has more steps than it is given, and if so, say that."""
    step, steps = setup.state.step, setup.config.length.steps
    if step >= steps and setup.logs_from != setup.folder:
        raise SettingError(
            f"{named('resume_from')} is at step {step:,}: give more {named('steps')} than that",
            "resume_from",
        )
    if step <= steps:
        return False
    if ranks.is_main:
        asked = f"the {steps:,} asked for"
        report(f"{setup.folder} is at step {step:,}, past {asked}: nothing was changed")
    if setup.start.checkpoint and options.own_model is not None:
        setup.start.checkpoint.restore_model(options.own_model)
    return True


def as_path(source: Source, settings: Settings) -> Source:
    """Replace a `Dataset` by its path, which a run can store. That must open as the same data."""
    data = source.location
    if not isinstance(data, Dataset):
        return source
    again = open_dataset(
        data.address,
        tokenizer=settings.tokenizer,
        dtype=settings.shard_dtype,
        delimiter=settings.delimiter,
    )
    compared = ("fingerprint", "vocabulary", "delimiter")
    if any(getattr(again, name) != getattr(data, name) for name in compared):
        raise SettingError(
            f"a run opens the train split of {data.path} for itself, and this Dataset was opened "
            f"otherwise: give the same {named('tokenizer')}, {named('delimiter')} and "
            f"{named('shard_dtype')} here",
            "tokenizer",
        )
    return source._replace(location=data.address)
