"""What a resumed run keeps of its checkpoint's settings, and which changes it refuses."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from shardmill.errors import ShardmillError, named
from shardmill.training.checkpoint.files import (
    STATE_FILE,
    Checkpoint,
    find_checkpoint,
    open_checkpoint,
)
from shardmill.training.checkpoint.init_weights import run_tokenizer
from shardmill.training.checkpoint.run_folder import (
    refuse_foreign_files,
    require_sources,
    with_usable_tokenizer,
)
from shardmill.training.config.options import SETTINGS, Settings
from shardmill.training.config.sections import OnResume
from shardmill.training.plan.mix import inherit_schedule

KEPT = (OnResume.FIXED, OnResume.ADJUSTABLE, OnResume.COSMETIC)  # all but the machine's settings

# The defaults of these depend on the run's length, so a longer run chooses them again.
FOLLOW_THE_LENGTH = (
    "log_every", "val_every", "val_tokens", "save_every", "eval_every", "sample_every", "warmup",
)  # fmt: skip


class Given(NamedTuple):
    """The settings that have a value before the plan chooses the rest."""

    settings: Settings  # from flags, the TOML file and the checkpoint
    by_user: frozenset[str]  # those that the user gave, now or earlier, and no plan chose


class Origin(NamedTuple):
    """Where a run goes on from."""

    checkpoint: Checkpoint | None  # None for a new run
    earlier_run: Path  # has the logs up to the checkpoint: the run itself, or with --resume-from
    parent: str | None  # the checkpoint of --resume-from, at this start or at the first


def find_origin(folder: Path, resume_from: str | None) -> Origin:
    """Prefer the folder's own newest checkpoint, so that the same command always carries on."""
    parent = resume_from and os.path.realpath(resume_from)
    if checkpoint := find_checkpoint(folder):
        if parent and parent != checkpoint.state.parent:
            raise ShardmillError(
                f"{folder} is a run that did not start from {resume_from}: give a new "
                f"{named('out')}, or leave {named('resume_from')} out to carry on with it"
            )
        return Origin(checkpoint, folder, checkpoint.state.parent)
    refuse_foreign_files(folder)
    if resume_from is None:
        return Origin(None, folder, None)
    checkpoint = open_checkpoint(resume_from)
    return Origin(checkpoint, checkpoint.run, parent)


def add_checkpoint(
    given: Given, checkpoint: Checkpoint, run: Path, init_checksum: str | None
) -> Given:
    """Fill in every setting that is not given again, but for the machine's."""
    if checkpoint.path == run.resolve():
        raise ShardmillError(
            f"{named('out')} {run} is a checkpoint: give its run, or use {named('init')}"
        )
    settings, state = given.settings, checkpoint.state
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
    given_before = state.settings.values(*KEPT).keys() - set(state.defaults)
    return Given(settings.filled_from(saved.values(*KEPT)), given.by_user | given_before)


def changed_settings(saved: Settings, values: Mapping[str, Any]) -> list[str]:
    """Describe each of `values` that differs from the run's. A missing one had its default."""
    changes = []
    for name, now in values.items():
        stored = getattr(saved, name)
        before = SETTINGS[name].default if stored is None else stored
        if before != now and (before or now):  # 0, False and None all mean "off"
            changes.append(f"{named(name)} was {_shown(stored)} and is now {_shown(now)}")
    return changes


def without_outgrown_defaults(given: Given, steps: int, checkpoint: Checkpoint) -> Settings:
    """If the run is now longer, drop the defaults that were chosen for its old length."""
    if steps <= checkpoint.state.settings.steps:
        return given.settings
    outgrown = set(FOLLOW_THE_LENGTH) - given.by_user
    if checkpoint.state.before_cooldown:  # a longer warm-up would make the rate dip here
        outgrown.discard("warmup")
    return given.settings.without(outgrown)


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
