"""Runs side by side: the settings in which they differ, and their results."""

import os
from pathlib import Path
from typing import Any

from shardmill.console import byte_size, say, short
from shardmill.errors import ShardmillError
from shardmill.training.config import SETTINGS, OnResume, Settings, about
from shardmill.training.init_weights import run_tokenizer
from shardmill.training.run_folder import LOADER_STATES, METRICS, StepLog

Table = dict[str, list[str]]  # a cell for each run, by the row's label

_ABSENT = "-"
# What decides the results: all that shapes a run, and what it is scored on.
_SCORED_ON = ("val_tokens", "keep_val_copies", "lambada", "hellaswag", "task", "eval_limit")
_COMPARED = [n for n in SETTINGS if about(n)["rule"] != OnResume.COSMETIC or n in _SCORED_ON]


class RunRecord:
    """What a run has logged so far. It may still be training."""

    def __init__(self, run: Path) -> None:
        if not (noted := StepLog(run / LOADER_STATES).read()):
            raise ShardmillError(f"{run} is not a run: give a folder that `shardmill train` wrote")
        self.settings = Settings.stored(noted[-1]["settings"])
        self.tokenizer = run_tokenizer(run)
        self.entries = StepLog(run / METRICS).read()
        self.curve = [entry for entry in self.entries if entry.get("val_bpb")]
        if not self.curve:
            cause = "it has not been validated" if self.tokenizer else "it has no tokenizer"
            say(f"{run} has no bits per byte, since {cause}")

    def choices(self) -> dict[str, str]:
        given = self.settings.given()
        chosen = {name.replace("_", "-"): _shown(given.get(name)) for name in _COMPARED}
        vocabulary = f"{self.tokenizer.vocab_size:,}" if self.tokenizer else _ABSENT
        return {"vocabulary": vocabulary} | chosen

    def results(self) -> dict[str, str]:
        """Each as of the last line that has it."""
        latest = {name: value for entry in self.entries for name, value in entry.items()}
        forms = {
            "step": ("step", "{:,}".format),
            "tokens": ("tokens", short),
            "text": ("bytes", byte_size),
            "seconds": ("seconds", "{:,.0f}".format),
            "val loss": ("val_loss", "{:.4f}".format),
            "bits per byte": ("val_bpb", "{:.4f}".format),
        }
        cells = {label: form(latest[key]) for label, (key, form) in forms.items() if key in latest}
        if cells and latest["step"] < self.settings.steps:
            cells["step"] += f" of {self.settings.steps:,}"
        for task, scores in latest.get("tasks", {}).items():
            for name in ("accuracy", "accuracy_norm"):
                cells |= {f"{task} {name}": f"{scores[name]:.2%}"} if name in scores else {}
        return cells


def differing_settings(records: list[RunRecord]) -> Table:
    table = _joined([record.choices() for record in records])
    return {label: cells for label, cells in table.items() if len(set(cells)) > 1}


def results(records: list[RunRecord]) -> Table:
    return _joined([record.results() for record in records])


def _joined(columns: list[dict[str, str]]) -> Table:
    labels = dict.fromkeys(label for column in columns for label in column)
    return {label: [column.get(label, _ABSENT) for column in columns] for label in labels}


def _shown(value: Any) -> str:
    if isinstance(value, tuple):
        return " ".join(map(_shown, value))
    return _ABSENT if value is None else str(value).removeprefix(os.getcwd() + os.sep)
