"""A run's folder: its default name, what may change in it, and its logs."""

import glob
import json
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import xxhash

from shardmill.console import plural, say_once
from shardmill.errors import ShardmillError, named
from shardmill.storage.atomic import write_atomically
from shardmill.storage.folder import folder_at
from shardmill.storage.links import refuse_links
from shardmill.training.checkpoint.checksums import shape_fault
from shardmill.training.checkpoint.files import STATE_FILE, Checkpoint, find_checkpoint
from shardmill.training.checkpoint.init_weights import run_tokenizer
from shardmill.training.config.mix_history import Mix
from shardmill.training.config.new_sources import inherit_schedule
from shardmill.training.config.options import OnResume, Settings
from shardmill.training.data.corpus import Corpus

METRICS, LOADER_STATES = "metrics.jsonl", "places.jsonl"

# What is read of these files, beyond what every reader of a checkpoint needs.
_NUMBER, _LOADER = int | float, dict | list
_RESUME_FIELDS = {"tokens": int, "seconds": _NUMBER, "loader": _LOADER, "loss_scaler": dict}
_STEP_FIELDS = {"targets": int, "tokens_per_second": _NUMBER, "mfu": _NUMBER}  # after step 0
_METRICS_FIELDS = {
    **dict.fromkeys(("step", "tokens"), int),
    **dict.fromkeys(("loss", "mean_loss", "max_loss", "val_loss", "val_bpb"), _NUMBER | None),
    **dict.fromkeys(("source_val_loss", "source_val_bpb", "tasks"), dict | None),
    **dict.fromkeys(("source_val_text", "task_text"), dict | None),
    "val_text": str | None,
}


def default_folder(corpus: Corpus, init: str | None, init_digest: str | None) -> Path:
    """The same for the same data, weights and settings, wherever they lie and on any machine."""
    folder = _named_folder(corpus, corpus.shares, init, init_digest)
    if not corpus.lacks_weights:
        return folder
    # Up to version 2, sources with no weights had equal shares. Such a run goes on as it was.
    stored = find_checkpoint(folder)
    if stored and stored.state["first_version"] <= 2:
        return folder
    return _named_folder(corpus, ["by size", *corpus.weights], init, init_digest)


def _named_folder(corpus: Corpus, shares: list, init: str | None, init_digest: str | None) -> Path:
    given = corpus.settings

    def digest(init: object) -> str:
        data = {"shards": corpus.identities, "text": shares, "tokenizer": corpus.vocabulary}
        identity = given.given(OnResume.FIXED, OnResume.ADJUSTABLE) | data
        identity |= {"init": init} if init else {}
        return xxhash.xxh3_64_hexdigest(json.dumps(identity, sort_keys=True).encode())[:8]

    words = [*corpus.names[:2], Path(init or given.model or "").name]
    name = re.sub(r"[^\w.]+", "-", "-".join(words))[:80].strip("-.")
    folder = Path("runs", f"{name}-{digest(init)}")
    if init_digest is None and find_checkpoint(folder):
        return folder
    if not init:  # the data's folder may have been renamed, and the run keeps the old name
        found = sorted(Path("runs").glob(f"*-{digest(None)}/checkpoints"))
        return found[0].parent if found else folder
    if init_digest is None:  # a Hub name, or weights that are gone, which a resume can do without
        found = sorted(Path("runs").glob(f"{glob.escape(name)}-{digest(True)}-*"))
        saved = find_checkpoint(found[0]) if len(found) == 1 else None
        is_its = saved and saved.state["settings"]["init"] == os.path.realpath(init)
        return found[0] if is_its else folder
    ending = f"{digest(True)}-{init_digest[:6]}"
    return min(Path("runs").glob(f"*-{ending}"), default=Path("runs", f"{name}-{ending}"))


def saved_settings(values: dict[str, Any], run: Path) -> Settings:
    saved = Settings.stored(values)
    tokenizer = saved.tokenizer or (saved.text and saved.init) or ""
    if os.path.isabs(tokenizer) and not os.path.exists(tokenizer):  # it has moved
        saved.tokenizer = str(run.resolve() / "tokenizer")
        run_tokenizer(run)
    return saved


def _settings_fault(state: dict[str, Any]) -> str | None:
    """Why a checkpoint, or a line of the trace, does not hold a run's resolved settings."""
    try:
        saved = Settings(**state.get("settings", {})).given()
    except (TypeError, ValueError) as error:
        return str(error)
    needed = ("text" if "text" in saved else "shards", "seq_len", "packing", "steps", "batch_size")
    if absent := [name for name in (*needed, "seed") if name not in saved]:
        return f"it has no {absent[0]}"
    try:
        Mix.saved(state)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        return f"its sources cannot be read: {error!r}"
    return None


def resume_settings(checkpoint: Checkpoint, run: Path, given: Settings, digest: str | None) -> None:
    """A run keeps every setting that is not given again, but for the machine's."""
    if checkpoint.path == run.resolve():
        raise ShardmillError(
            f"{named('out')} {run} is a checkpoint: give its run, or use {named('init')}"
        )
    state = checkpoint.state
    if fault := shape_fault(state, _RESUME_FIELDS) or _settings_fault(state):
        raise checkpoint.checksums.damaged(STATE_FILE, fault)
    run_tokenizer(run, checkpoint.vocabulary)
    refuse_changes(checkpoint, given)
    saved = saved_settings(state["settings"], run)
    if not given.shards and not given.text:
        require_sources(saved, run)
    inherit_schedule(given, saved, run)
    if given.init:
        _refuse_other_init(checkpoint, given.init, digest)
        given.init = given.init if digest else saved.init
    given.set_defaults(**saved.given(OnResume.FIXED, OnResume.ADJUSTABLE, OnResume.COSMETIC))


def refuse_other_parent(checkpoint: Checkpoint | None, run: Path, parent: str) -> None:
    if checkpoint and checkpoint.state.get("parent") != os.path.realpath(parent):
        raise ShardmillError(
            f"{run} is a run that did not start from {parent}: give a new {named('out')}, or leave "
            f"{named('resume_from')} out to carry on with it"
        )


def require_sources(saved: Settings, run: Path) -> None:
    for spec in saved.shards or saved.text:
        path = spec.rpartition(":")[0]
        if os.path.isabs(path) and not os.path.exists(path) and not glob.has_magic(path):
            raise ShardmillError(
                f"{run} trains on {path}, which is gone: train with {named('out')} {run}, and give "
                f"{'--shards' if saved.shards else '--text'} its new path"
            )


def refuse_changes(checkpoint: Checkpoint, settings: Settings, also: Sequence[str] = ()) -> None:
    saved, given = Settings.stored(checkpoint.state["settings"]).given(), settings.given()
    changes = [
        f"{named(name)} was {_shown(saved.get(name))} and is now {_shown(given[name])}"
        for name in [*settings.given(OnResume.FIXED), *also]
        if name != "init" and saved.get(name) != given[name] and (saved.get(name) or given[name])
    ]
    if (settings.shards and "text" in saved) or (settings.text and "shards" in saved):
        changes.append(f"{named('shards')} and {named('text')} were swapped")
    if changes:
        checkpoint.refuse("; ".join(changes))


def _refuse_other_init(checkpoint: Checkpoint, init: str, digest: str | None) -> None:
    """Compare the weights by digest where both sides have one, and otherwise by name."""
    before, its_digest = checkpoint.state["settings"].get("init"), checkpoint.state.get("init")
    if digest and its_digest:
        if digest != its_digest:
            checkpoint.refuse(
                f"the weights of {named('init')} {init} are not those that it started from"
            )
    elif before not in (init, os.path.realpath(init)):
        checkpoint.refuse(f"{named('init')} was {_shown(before)} and is now {init}")


def refuse_foreign_files(folder: Path) -> None:
    """A run replaces these, so they must be its own. It writes its loader states first."""
    check_no_links(folder)
    if (folder / LOADER_STATES).exists():
        return
    for name in ("tokenizer", "settings.toml", METRICS, "loss.png", "checkpoints"):
        if (folder / name).exists():
            raise ShardmillError(
                f"{folder} is not a run, and training would overwrite its {name}: give another "
                f"{named('out')}"
            )


def check_no_links(folder: Path) -> None:
    """Refuse links in what a run writes into. Pruning through one could empty another run."""
    names = [".lock", "tokenizer", "tokenizer.partial", "tensorboard", "wandb", "checkpoints"]
    for pattern in ("step-*", "partial*"):
        names += [f"checkpoints/{path.name}" for path in (folder / "checkpoints").glob(pattern)]
    refuse_links(folder_at(folder), names)


def _shown(value: Any) -> str:
    if isinstance(value, tuple):
        return " ".join(map(str, value))
    return "not set" if value is None else str(value)


class StepLog:
    """A file of JSON lines, each with a `step`, in ascending order.

    A crash tears lines, and no log is worth a run, so a damaged line is left out with a note.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        # A changed digit in a loader's state would make the trace show another batch.
        self._has_checksums = path.name == LOADER_STATES

    def read(self, until: float = math.inf) -> list[dict[str, Any]]:
        lines = self.path.read_bytes().split(b"\n") if self.path.exists() else []
        entries = [self._parse(line) for line in lines if line.strip()]
        if lost := entries.count(None):
            say_once(f"{self.path} has {plural(lost, 'damaged line')}: going on without")
        return [entry for entry in entries if entry and entry["step"] <= until]

    def replace(self, entries: list[dict[str, Any]]) -> None:
        """With what `read` gave, to forget the steps that are about to be done again."""
        write_atomically(self.path, "".join(json.dumps(entry) + "\n" for entry in entries).encode())

    def append(self, entry: dict[str, Any]) -> None:
        with self.path.open("a") as file:
            own = {"xxh3": _checksum(entry)} if self._has_checksums else {}
            file.write(json.dumps(entry | own) + "\n")

    def flush(self) -> None:
        with self.path.open("a") as file:
            os.fsync(file.fileno())

    def _parse(self, line: bytes) -> dict[str, Any] | None:
        try:
            entry = json.loads(line.decode("utf-8-sig"))
        except ValueError:
            return None
        if not self._has_checksums:
            if shape_fault(entry, _METRICS_FIELDS):
                return None
            return None if entry["step"] and shape_fault(entry, _STEP_FIELDS) else entry
        if shape_fault(entry, {"step": int, "loader": _LOADER}):
            return None
        if "xxh3" in entry:
            return entry if entry["xxh3"] == _checksum(entry) else None
        return None if _settings_fault(entry) else entry  # a line may have no checksum


def _checksum(entry: dict[str, Any]) -> str:
    rest = {name: value for name, value in entry.items() if name != "xxh3"}
    return xxhash.xxh3_64_hexdigest(json.dumps(rest, sort_keys=True).encode())
