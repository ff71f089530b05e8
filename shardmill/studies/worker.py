"""What a study's workers do: plan an arm, and train and score a run.

Workers plan, since only they know their machine: a driver with no GPU may have a cluster of them.
Each function's first argument is the workers' context, which a study does not need.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import torch

from shardmill.errors import ShardmillError, named
from shardmill.evals.likelihood import default_batch_tokens, score_examples
from shardmill.evals.tasks import EvalTask, task_scores
from shardmill.evals.val_set_loss import TokenizedValSet
from shardmill.evals.val_sets import read_val_sets
from shardmill.model.device import pick_device
from shardmill.readers import ReadOptions
from shardmill.runs.study_results import RECORD_FILE
from shardmill.runs.train import train
from shardmill.runs.trained_model import TrainedModel
from shardmill.shards.identity import Hints
from shardmill.storage.atomic import write_atomically
from shardmill.studies.arms import Arm
from shardmill.studies.record import SCORES_FILE, stored_scores
from shardmill.training.checkpoint.init_weights import weights_checksum
from shardmill.training.checkpoint.state import CheckpointState
from shardmill.training.config.options import Known, Settings
from shardmill.training.data.shard_corpus import ShardCorpus
from shardmill.training.distributed import Ranks
from shardmill.training.plan.describe import describe_model, shares_and_epochs
from shardmill.training.plan.machine import CPU_USABLE
from shardmill.training.plan.resolve import resolve
from shardmill.training.plan.start import open_start

LOG_FILE = "train.log"


class SourcePlan(NamedTuple):
    """One source of an arm."""

    name: str
    address: str
    hints: Hints
    checksum: str
    tokens: int  # that a run can train on
    searched_tokens: int  # all of its train split
    share: float
    epochs: float


class ArmPlan(NamedTuple):
    """What one run of an arm would be."""

    settings: Settings  # all of them, resolved
    sources: list[SourcePlan]  # those that it draws from
    init_checksum: str | None
    model: str  # for people to read
    tokens: int
    flops_per_token: int
    scoring_flops_per_token: int
    device: str
    precision: str
    is_cuda: bool
    peak_flops: float  # of one GPU, or of one thread
    runs_in_memory: int  # how many such runs the machine's memory holds at once
    checkpoint_bytes: int


def plan_arm(_: object, arm: Arm) -> ArmPlan:
    with _naming(f"the arm {arm.name}"):
        settings = arm.settings
        device = pick_device(settings.device or "auto", settings.precision or "auto")
        corpus = ShardCorpus(settings)
        if corpus.tokenizer is None:
            raise ShardmillError(f"held-out sets are text, so it needs {named('tokenizer')}")
        start = open_start(settings, _objects(arm, 0).get("model"), None, corpus)
        known = Known(settings, frozenset(settings.values()))
        config = resolve(known, None, corpus, Ranks(device), start)

    sources, drawn = [], shares_and_epochs(config, corpus)
    for number, (data, checksum) in enumerate(zip(corpus.train, corpus.checksums(), strict=True)):
        if corpus.is_used[number]:
            name, tokens, whole = (
                corpus.names[number],
                corpus.sizes[number],
                data.shards.of_split("train"),
            )
            place = name, data.address, data.hints, checksum
            sources.append(SourcePlan(*place, tokens, whole.edges[-1], *drawn[number]))
    costs, memory = config.costs, config.memory
    module = None if start.module is None else type(start.module).__name__
    return ArmPlan(
        settings=config.settings,
        sources=sources,
        init_checksum=weights_checksum(settings.init),
        model=describe_model(config, module),
        tokens=config.run_tokens,
        flops_per_token=config.flops_per_token,
        scoring_flops_per_token=costs.flops_per_token // 3,
        device=device.name,
        precision=device.precision,
        is_cuda=device.is_cuda,
        peak_flops=(settings.peak_tflops or device.peak_tflops()) * 1e12,
        runs_in_memory=max(int(CPU_USABLE * memory.free / memory.peak), 1),
        checkpoint_bytes=memory.least - costs.gradient_bytes,
    )


def train_and_score(
    _: object, arm: Arm, plan: ArmPlan, tasks: dict[str, EvalTask], study: Path, folder: Path
) -> None:
    """Train a run to its end, and store its scores on the tasks and on its settings' held-out sets.

    The last checkpoint is scored anew in fp32, and the log is not used. So a run that ended before
    the sets last changed is scored exactly as a new one is.
    """
    if not (study / RECORD_FILE).exists():
        raise ShardmillError(f"a worker does not see {study}: put it on shared storage")
    folder.mkdir(parents=True, exist_ok=True)
    settings = arm.settings
    with (
        _naming(f"the arm {arm.name}, seed {settings.seed}"),
        (folder / LOG_FILE).open("a", buffering=1) as log,
        redirect_stdout(log),
        redirect_stderr(log),
    ):
        run = train(out=folder, **settings.values() | _objects(arm, settings.seed))
        model = TrainedModel(str(folder), run.module)
        _check_as_planned(model.weights.state, plan, folder)
        scores = stored_scores(folder) | _score(model, settings, tasks)
    write_atomically(folder / SCORES_FILE, json.dumps(scores).encode())


def _check_as_planned(state: CheckpointState | None, plan: ArmPlan, folder: Path) -> None:
    """Refuse a run that someone has trained on, or whose data was replaced during the study."""
    assert state and state.record
    if state.step != plan.settings.steps:
        raise ShardmillError(
            f"{folder} is past its planned {plan.settings.steps:,} steps: move it away"
        )
    for source in plan.sources:
        if source.checksum not in state.record.data_checksums.values():
            raise ShardmillError(
                f"{source.name} changed during the study: restore it, and delete {folder}"
            )


def _score(model: TrainedModel, settings: Settings, tasks: dict[str, EvalTask]) -> dict[str, float]:
    """Return the bits per byte by each set's checksum, and by each key of `tasks`."""
    device, scores = pick_device(settings.device or "auto", "fp32"), {}
    tokenizer, seq_len = model.require_tokenizer(), settings.seq_len
    batch_tokens = default_batch_tokens(device)
    sets = read_val_sets(settings.val_set, settings.val_set_size, ReadOptions())
    with model.running_on(device, "micro_batch_size"):
        for name, val_set in sets.items():
            rows = TokenizedValSet(val_set, tokenizer, seq_len, bool(settings.allow_lossy))
            scores[rows.checksum] = rows.score_whole(name, model.module, batch_tokens, device)
        for key, task in tasks.items():
            found = score_examples(task, model.module, tokenizer, seq_len, batch_tokens, model.base)
            scores[key] = task_scores(task, found)["bpb"]
    return scores


def _objects(arm: Arm, seed: int) -> dict[str, Any]:
    """Return the user's own model and optimizer, as train's keywords. `seed` draws the weights."""
    objects = {kind: function.call for kind, function in arm.functions.items()}
    if "model" in objects:
        torch.manual_seed(seed)
        objects["model"] = objects["model"]()
    return objects


@contextmanager
def _naming(subject: str) -> Iterator[None]:
    """Say in an error which of the many arms and runs it is about."""
    try:
        yield
    except ShardmillError as error:
        raise ShardmillError(f"{subject}: {error}") from None
