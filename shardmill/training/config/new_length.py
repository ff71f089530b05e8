"""A run that is given another length: the defaults that follow it, and what the rate does."""

import shlex
from pathlib import Path

from shardmill.errors import named
from shardmill.training.checkpoint.files import Checkpoint, before_cooldown
from shardmill.training.config.options import OnResume, Settings
from shardmill.training.optim import learning_rate

_OUTPUT = ("log_every", "val_every", "val_tokens", "save_every", "eval_every", "sample_every")
_FOLLOW_THE_LENGTH = (*_OUTPUT, "warmup")


def chosen_by_user(typed: set[str], checkpoint: Checkpoint | None) -> set[str]:
    """Return the settings that were given, now or at an earlier start."""
    names = typed | {"steps"} if typed & {"tokens", "epochs"} else typed
    if checkpoint:
        saved = Settings(**checkpoint.state["settings"])
        kept = saved.given(OnResume.FIXED, OnResume.ADJUSTABLE, OnResume.COSMETIC)
        names = names | (kept.keys() - checkpoint.state["defaults"])
    return names


def forget_derived(settings: Settings, given: set[str], checkpoint: Checkpoint) -> None:
    """If the run is now longer, so that the plan chooses them again."""
    if settings.steps > checkpoint.state["settings"]["steps"]:
        kept = {"warmup"} if checkpoint.state.get("before_cooldown") else set()  # no dip there
        vars(settings).update(dict.fromkeys(set(_FOLLOW_THE_LENGTH) - given - kept))


def describe_new_length(
    settings: Settings, defaults: list[str], checkpoint: Checkpoint, folder: Path
) -> list[str]:
    before, step, lines = Settings(**checkpoint.state["settings"]), checkpoint.step, []
    if settings.steps == before.steps or settings.steps <= step:
        return []
    names = [name for name in _FOLLOW_THE_LENGTH if name in defaults]
    changed = [
        name for name in names if getattr(before, name) not in (None, getattr(settings, name))
    ]
    if changed:
        flags = " ".join(f"{named(name)} {getattr(settings, name)}" for name in changed)
        lines.append(f"the defaults for the new length are {flags}")
    last, following = learning_rate(step, 1, before), learning_rate(step + 1, 1, settings)
    if abs(following - last) > 0.01:
        lines.append(
            f"with the new length, the rate goes from {last:.1%} of its peak at step {step:,} "
            f"to {following:.1%} at the next" + ", so expect the loss to rise" * (following > last)
        )
    kept = before_cooldown(folder)
    if following > last and kept and kept.resolve() != checkpoint.path:
        out = f"{folder}-{settings.steps}"
        words = [
            named("resume_from"),
            str(kept),
            named("steps"),
            str(settings.steps),
            named("out"),
            out,
        ]
        lines.append(
            f"to go on from before the cooldown instead:\n  shardmill train {shlex.join(words)}"
        )
    return lines
