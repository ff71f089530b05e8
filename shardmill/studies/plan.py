"""Chooses once what all arms of a study share, and says what the study will cost."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple

from shardmill.console import byte_size, describe_epochs, duration, plural, short
from shardmill.errors import named
from shardmill.jobs.passes.runner import TaskRunner
from shardmill.studies.arms import Arm
from shardmill.studies.held_out import HeldOut
from shardmill.studies.record import learning_settings
from shardmill.studies.worker import ArmPlan, plan_arm
from shardmill.training.config.options import Settings
from shardmill.training.config.sections import DataConfig, SourcesConfig
from shardmill.training.data.val_text import BYTES_PER_TOKEN
from shardmill.training.plan.describe import plan_line

_OF_THE_DATA = [each.name for kind in (SourcesConfig, DataConfig) for each in fields(kind)]
_IN_THE_FIRST_LINES = (
    "model", "init", "depth", "layers", "width", "steps", "tokens", "batch_size", "seq_len",
    "optimizer", "lr", "sampled_softmax",
)  # fmt: skip
_OF_THE_RECIPE = {"model", "depth", "optimizer", "curriculum"}
_GPU_MFU, _CPU_MFU = 0.35, 0.6  # the share of a device's matmul speed that a run is taken to reach
_SCORINGS = 6  # of the held-out sets in a run, or fewer in a short one


def choose_for_all(arms: Sequence[Arm], shared: Arm, runner: TaskRunner) -> dict[str, Any]:
    """Return the settings whose defaults would otherwise follow each arm's data or machine.

    They are those of the arm with the shortest default run, so that no arm repeats its data more
    than train allows. The rows are the longest of any arm, so that none crops more than it would.
    The rate and the schedule follow from these, and so are the same for all too. The softmax is
    sampled only if that suits every arm, since it learns a little less from a token.
    """
    bare = []
    for arm in arms:
        data = Settings(**{name: getattr(arm.settings, name) for name in _OF_THE_DATA})
        bare.append((replace(arm, settings=data, functions={}).filled_from(shared),))
    plans: list[ArmPlan] = list(runner.map(plan_arm, bare))
    shortest = min(plans, key=lambda plan: plan.tokens)
    chosen = {
        "model": None if "model" in shared.functions else shortest.settings.model,
        "seq_len": max(plan.settings.seq_len for plan in plans),
        "batch_size": shortest.settings.batch_size,
        "tokens": shortest.tokens,
        "precision": shortest.precision,
    }
    leaves_recipe = any(
        arm.functions or arm.settings.values().keys() & _OF_THE_RECIPE for arm in arms
    )
    suits_all = not leaves_recipe and all(plan.settings.sampled_softmax for plan in plans)
    chosen["sampled_softmax"] = bool(shared.settings.sampled_softmax or suits_all)
    return learning_settings(Settings(**chosen))


def completed(arm: Arm, chosen: dict[str, Any], shared: Arm) -> Arm:
    """Fill in an arm's settings. The length is in tokens, so an arm with another batch keeps it."""
    settings = Settings.from_stored(chosen)
    if arm.settings.depth and not shared.settings.model:  # it chooses its own preset
        settings = settings.without(["model"])
    return arm.filled_from(replace(shared, settings=settings)).filled_from(shared)


class Cost(NamedTuple):
    """An estimate for some runs."""

    runs: int
    tokens: int
    flops: float
    seconds: float


def estimate(runs: Sequence[ArmPlan], val_bytes: int, workers: int, threads: int) -> Cost:
    """Count the arithmetic of training and scoring."""
    val_tokens, flops, seconds = val_bytes / BYTES_PER_TOKEN, 0.0, 0.0
    for plan in runs:
        scored = val_tokens + min(_SCORINGS * val_tokens, max(plan.tokens, val_tokens))
        own = plan.flops_per_token * plan.tokens + plan.scoring_flops_per_token * scored
        flops += own
        seconds += own / (plan.peak_flops * (_GPU_MFU if plan.is_cuda else _CPU_MFU * threads))
    rounds = math.ceil(len(runs) / workers)
    tokens = sum(plan.tokens for plan in runs)
    return Cost(len(runs), tokens, flops, seconds / max(len(runs), 1) * rounds)


def describe_arms(arms: Sequence[Arm], plans: Sequence[ArmPlan]) -> Iterator[str]:
    """Yield lines on the first arm's model, on each arm's data, and on how the others differ."""
    first = _training(plans[0])
    yield from (plan_line(label, text) for label, text in first.items())
    given = [learning_settings(arm.settings.without(_IN_THE_FIRST_LINES)) for arm in arms]
    for arm, plan, settings in zip(arms, plans, given, strict=True):
        parts = []
        for source in plan.sources:
            share = f"{source.share:.1%} " if len(plan.sources) > 1 else ""
            size = f"{short(source.tokens)} tokens, {describe_epochs(source.epochs)}"
            parts.append(f"{share}{source.name} ({size})")
        own = [text for label, text in _training(plan).items() if text != first[label]]
        for name, value in settings.items():
            if any(other.get(name) != value for other in given):
                own.append(
                    named(name, " ".join(map(str, value)) if isinstance(value, tuple) else value)
                )
        yield plan_line("arm", "; ".join([f"{arm.name}: {', '.join(parts)}", *own]))


def describe_held_out(held_out: dict[str, HeldOut]) -> Iterator[str]:
    for name, (text, task, *_) in held_out.items():
        if task:
            yield plan_line(
                "task", f"{name}: the right answers of {plural(len(text.texts), 'example')}"
            )
        else:
            yield plan_line("val set", f"{name}: {text.describe()}")


def describe_cost(cost: Cost, all_runs: int, new: Sequence[ArmPlan], workers: int) -> str:
    if not new:
        return plan_line("cost", f"all {plural(all_runs, 'run')} are done")
    runs = plural(all_runs, "run") if cost.runs == all_runs else f"{cost.runs} of {all_runs} runs"
    disk = byte_size(sum(plan.checkpoint_bytes for plan in new))
    return plan_line(
        "cost",
        f"{runs}, {short(cost.tokens)} tokens, {cost.flops:.1e} FLOPs, {disk} of disk: roughly "
        f"{duration(cost.seconds)}, {min(workers, cost.runs)} at a time on the {new[0].device}",
    )


def _training(plan: ArmPlan) -> dict[str, str]:
    own = plan.settings
    rate = f"{own.optimizer}, lr {own.lr:g}" if own.lr else "your own optimizer"
    steps = f"{own.steps:,} of {own.batch_size} x {own.seq_len}, {short(plan.tokens)} tokens a run"
    softmax = "sampled softmax" if own.sampled_softmax else "full softmax"
    return {"model": plan.model, "steps": steps, "optimizer": rate, "loss": softmax}
