"""What a resumed run keeps of its checkpoint's settings, and which changes it refuses."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from shardmill.errors import ShardmillError, named
from shardmill.training.checkpoint.init_weights import run_tokenizer
from shardmill.training.checkpoint.reading import Checkpoint, find_checkpoint, open_checkpoint
from shardmill.training.checkpoint.run_folder import (
    refuse_foreign_files,
    require_sources,
    with_usable_tokenizer,
)
from shardmill.training.checkpoint.state_json import STATE_FILE
from shardmill.training.config.options import Known, Settings
from shardmill.training.config.sections import SETTINGS
from shardmill.training.config.setting import OnResume
from shardmill.training.plan.mix import inherit_schedule

KEPT = (OnResume.FIXED, OnResume.ADJUSTABLE, OnResume.COSMETIC)  # all but the machine's settings

# The defaults of these depend on the run's length, so a longer run chooses them again.
CHOSEN_BY_RUN_LENGTH = (
    "log_every", "val_every", "val_tokens", "save_every", "eval_every", "sample_every", "warmup",
)  # fmt: skip


class ResumePoint(NamedTuple):
    """Where a run goes on from."""

    checkpoint: Checkpoint | None  # None for a new run
    logs_from: Path  # the run that has the logs so far: this one, or that of --resume-from
    forked_from: str | None  # the checkpoint of --resume-from, at this start or the first


def find_resume_point(folder: Path, resume_from: str | None) -> ResumePoint:
    """Prefer the folder's own newest checkpoint, so that the same command always carries on."""
    forked_from = resume_from and os.path.realpath(resume_from)
    if checkpoint := find_checkpoint(folder):
        if forked_from and forked_from != checkpoint.state.forked_from:
            raise ShardmillError(
                f"{folder} is a run that did not start from {resume_from}: give a new "
                f"{named('out')}, or leave {named('resume_from')} out to carry on with it"
            )
        return ResumePoint(checkpoint, folder, checkpoint.state.forked_from)
    refuse_foreign_files(folder)
    if resume_from is None:
        return ResumePoint(None, folder, None)
    checkpoint = open_checkpoint(resume_from)
    return ResumePoint(checkpoint, checkpoint.run, forked_from)


def add_checkpoint(
    known: Known, checkpoint: Checkpoint, run: Path, init_checksum: str | None
) -> Known:
    """Fill in every setting that is not given again, but for the machine's."""
    if checkpoint.path == run.resolve():
        raise ShardmillError(
            f"{named('out')} {run} is a checkpoint: give its run, or use {named('init')}"
        )
    settings, state = known.settings, checkpoint.state
    if fault := state.resume_fault():
        raise checkpoint.checksums.damaged(STATE_FILE, fault)
    run_tokenizer(run, state.vocabulary)  # which checks it

    fixed = settings.without(["init"]).values(OnResume.FIXED)
    changes = changed_settings(state.settings, fixed)
    if settings.sources and settings.source_kind != state.settings.source_kind:
        changes.append(f"{named('shards')} and {named('text')} were swapped")
    if changes:
        checkpoint.refuse("; ".join(changes))

    saved = with_usable_tokenizer(state.settings, run)
    if not settings.sources:
        require_sources(saved, run)
    settings = inherit_schedule(settings, saved, run)
    if settings.init:
        _refuse_other_init(checkpoint, settings.init, init_checksum)
        if not init_checksum:  # the weights are on the Hub or gone, so keep the name that they had
            settings = settings.replaced(init=saved.init)
    typed_before = state.settings.values(*KEPT).keys() - set(state.defaults)
    return Known(settings.filled_from(saved.values(*KEPT)), known.by_user | typed_before)


def changed_settings(saved: Settings, values: Mapping[str, Any]) -> list[str]:
    """Describe each of `values` that differs from the run's. A missing one had its default."""
    changes = []
    for name, now in values.items():
        stored = getattr(saved, name)
        before = SETTINGS[name].default if stored is None else stored
        if before != now and (before or now):  # 0, False and None all mean "off"
            changes.append(f"{named(name)} was {_shown(stored)} and is now {_shown(now)}")
    return changes


def without_outgrown_defaults(known: Known, steps: int, checkpoint: Checkpoint) -> Settings:
    """If the run is now longer, drop the defaults that were chosen for its old length."""
    if steps <= checkpoint.state.settings.steps:
        return known.settings
    outgrown = set(CHOSEN_BY_RUN_LENGTH) - known.by_user
    if checkpoint.state.before_cooldown:  # a longer warm-up would make the rate dip here
        outgrown.discard("warmup")
    return known.settings.without(outgrown)


def _refuse_other_init(checkpoint: Checkpoint, init: str, checksum: str | None) -> None:
    """Compare the weights by checksum where both sides have one, and otherwise by name."""
    state = checkpoint.state
    if checksum and state.init_checksum:
        if checksum != state.init_checksum:
            checkpoint.refuse(
                f"the weights of {named('init')} {init} are not those that it started from"
            )
    elif state.settings.init not in (init, os.path.realpath(init)):
        checkpoint.refuse(f"{named('init')} was {_shown(state.settings.init)} and is now {init}")


def _shown(value: Any) -> str:
    if isinstance(value, tuple):
        return " ".join(map(str, value))
    return "not set" if value is None else str(value)
