"""The files of a run's folder besides its checkpoints, and the lock that guards them all."""

import glob
import json
import os
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shardmill.console import say
from shardmill.errors import ShardmillError, named
from shardmill.storage.atomic import atomic_folder, write_atomically
from shardmill.storage.folder import folder_at
from shardmill.storage.links import refuse_links
from shardmill.storage.lock import locked
from shardmill.tokenizer import Tokenizer
from shardmill.training.checkpoint.checksums import write_checksums
from shardmill.training.checkpoint.init_weights import run_tokenizer
from shardmill.training.checkpoint.logs import Entry, MetricsLog, PositionLog
from shardmill.training.checkpoint.state import CheckpointState
from shardmill.training.config.options import Settings
from shardmill.training.config.sections import SETTINGS

SETTINGS_FILE, PLOT_FILE = "settings.toml", "loss.png"


class RunFolder:
    """The folder of a run that is training. Only the first rank holds one, and with it the lock."""

    def __init__(self, path: Path, check_lock: Callable[[], None]) -> None:
        self.path = path
        self.check_lock = check_lock  # raises once the folder is another's; call it before a write
        self.metrics, self._positions = MetricsLog(path), PositionLog(path)
        self._settings_text = ""  # as last written

    def begin(
        self,
        state: CheckpointState,
        tokenizer: Tokenizer | None,
        logs_from: Path,
        history: list[Entry],
    ) -> None:
        """Make the first writes. The logs forget any steps after `state`, which are done again.

        `logs_from` has the logs up to here, and `history` is the lines of its metrics.
        """
        self.check_lock()
        if not state.step and any(entry["step"] for entry in self.metrics.read()):
            say(f"{self.path} was begun before, but has no checkpoint: starting again")
        # This file comes first, as it marks the folder as a run: see `refuse_foreign_files`.
        self._positions.replace(PositionLog(logs_from).read(until=state.step - 1))
        folder = self.path / "tokenizer"
        if tokenizer and not (state.step and folder.exists()):
            with atomic_folder(folder, folder.with_suffix(".partial")) as draft:
                tokenizer.save(draft)
                write_checksums(draft)
        self.metrics.replace(history)
        self.note(state)

    def note(self, state: CheckpointState) -> None:
        """Log the run's position in its data, and write its settings if they are new or changed.

        They change if a step runs out of memory, and goes on with a smaller micro-batch.
        """
        self.check_lock()
        if (text := settings_toml(state)) != self._settings_text:
            write_atomically(self.path / SETTINGS_FILE, text.encode())
            self._settings_text = text
        self._positions.add(state.position)
        self._positions.flush()
        self.metrics.flush()


@contextmanager
def locked_run(path: Path) -> Iterator[RunFolder]:
    in_use = f"another process is training in {path}: wait, or give another {named('out')}"
    with locked(folder_at(path), str(path), name=".lock", in_use=in_use) as check_lock:
        yield RunFolder(path, check_lock)


def refuse_foreign_files(folder: Path) -> None:
    """Refuse a folder that is not a run, if it has files that training would replace."""
    check_no_links(folder)
    if PositionLog(folder).path.exists():
        return
    for name in ("tokenizer", SETTINGS_FILE, MetricsLog.NAME, PLOT_FILE, "checkpoints"):
        if (folder / name).exists():
            raise ShardmillError(
                f"{folder} is not a run, and training would overwrite its {name}: give another "
                f"{named('out')}"
            )


def check_no_links(folder: Path) -> None:
    """Refuse links where a run writes. Removing checkpoints through one could empty another run."""
    names = [".lock", "tokenizer", "tokenizer.partial", "tensorboard", "wandb", "checkpoints"]
    for pattern in ("step-*", "partial*"):
        names += [f"checkpoints/{path.name}" for path in (folder / "checkpoints").glob(pattern)]
    refuse_links(folder_at(folder), names)


def with_usable_tokenizer(saved: Settings, run: Path) -> Settings:
    """Point a run's saved settings at its own copy of the tokenizer, if the original has gone."""
    original = saved.tokenizer or (saved.init if saved.text else None)
    if not original or not os.path.isabs(original) or os.path.exists(original):
        return saved
    run_tokenizer(run)  # which checks the copy
    return saved.replaced(tokenizer=str(run.resolve() / "tokenizer"))


def require_sources(saved: Settings, run: Path) -> None:
    for path, _ in saved.sources:
        if os.path.isabs(path) and not os.path.exists(path) and not glob.has_magic(path):
            raise ShardmillError(
                f"{run} trains on {path}, which is gone: run `shardmill train --out {run}`, and "
                f"give --{saved.source_kind} its new path"
            )


def settings_toml(state: CheckpointState) -> str:
    """Return the text of settings.toml: the settings that repeat the whole run, and its record."""
    settings = state.settings
    if mix := state.whole_mix:
        sources = {settings.source_kind: mix.sources}
        settings = settings.replaced(**sources, mix_schedule=mix.schedule.changes or None)
    lines, table = [], None
    for name, value in settings.to_stored().items():
        if SETTINGS[name].table != table:
            table = SETTINGS[name].table
            lines += ["", f"[{table}]"]
        lines.append(f"{name} = {_toml(value)}")

    assert state.record is not None
    record = state.record.to_stored()
    checksums = record.pop("data_checksums")
    lines += ["", "[record]", *(f"{name} = {_toml(value)}" for name, value in record.items())]
    if not state.legacy.omits_defaults:
        values = state.settings.to_stored()
        words = ", ".join(json.dumps(noted_default(name, values[name])) for name in state.defaults)
        wrapped = textwrap.wrap(words, 96, break_on_hyphens=False, break_long_words=False)
        lines += ["defaults = [", *(f"    {line}" for line in wrapped), "]"]
    lines += ["", "[record.data_checksums]"]
    lines += [f"{_toml(location)} = {_toml(checksum)}" for location, checksum in checksums.items()]
    return "\n".join(lines).lstrip() + "\n"


def noted_default(name: str, value: Any) -> str:
    """Return how settings.toml lists a default. The value shows if someone edits the setting."""
    return f"{name}={value}".replace(" ", "")


def _toml(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)  # for our values, JSON is valid TOML
