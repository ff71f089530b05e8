"""What a study's folder remembers: study.json, and each finished run's scores.json."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from shardmill.errors import ShardmillError, named
from shardmill.runs.study_results import ARMS_FOLDER, PLOT_FILE, RECORD_FILE, RESULTS_FILE
from shardmill.shards.manifest.manifest import MANIFEST_FILE
from shardmill.storage.atomic import write_atomically
from shardmill.training.checkpoint.checksums import type_fault
from shardmill.training.checkpoint.run_folder import SETTINGS_FILE
from shardmill.training.config.options import Settings
from shardmill.training.config.setting import OnResume
from shardmill.training.plan.resume import changed_settings

SCORES_FILE = "scores.json"

_FORMAT_VERSION = 2
_FIELDS = {"version": int, "given": dict, "chosen": dict, "arms": dict, "leaks": dict}


@dataclass
class Record:
    """The fields after `folder` are those of study.json. Settings are in their stored form."""

    folder: Path
    given: dict[str, Any] = field(default_factory=dict)  # for all arms, by the user
    chosen: dict[str, Any] = field(default_factory=dict)  # for all arms, by the first plan
    # By each arm's folder: its own "settings", and checksums of its "data" and its "weights".
    arms: dict[str, dict[str, Any]] = field(default_factory=dict)
    # By the checksums of a source and of a held-out set: the numbers of the leaked texts.
    leaks: dict[str, dict[str, list[int]]] = field(default_factory=dict)

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Read a study's record, or begin a new one. Until a run has begun, anything may change."""
        path = folder / RECORD_FILE
        if not path.exists():
            for name in (ARMS_FOLDER, RESULTS_FILE, PLOT_FILE, SETTINGS_FILE, MANIFEST_FILE):
                if (folder / name).exists():
                    raise ShardmillError(
                        f"{folder} is not a study, and has its own {name}: give another "
                        f"{named('out')}"
                    )
            return cls(folder)
        try:
            stored = json.loads(path.read_bytes())
        except ValueError:
            stored = None
        if isinstance(stored, dict) and stored.get("version", 0) not in range(_FORMAT_VERSION + 1):
            raise ShardmillError(f"{path} is from a later release: upgrade shardmill")
        if fault := type_fault(stored, _FIELDS):
            raise ShardmillError(f"{path} is damaged, as {fault}: restore it")
        stored = _upgrade(stored)
        record = cls(folder, stored["given"], stored["chosen"], stored["arms"], stored["leaks"])
        record.arms = {arm: own for arm, own in record.arms.items() if record._has_begun(arm)}
        return record if record.arms else cls(folder, leaks=record.leaks)

    def save(self) -> None:
        fields = {name: getattr(self, name, _FORMAT_VERSION) for name in _FIELDS}
        write_atomically(self.folder / RECORD_FILE, json.dumps(fields).encode())

    def run_folder(self, arm: str, seed: int) -> Path:
        return self.folder / ARMS_FOLDER / arm / f"seed-{seed}"

    def with_earlier_settings(self, typed: Settings) -> Settings:
        """Refuse other settings than the study began with, and add those not given again."""
        if not self.chosen:
            self.given = learning_settings(typed)
            return typed
        given = Settings.from_stored(self.given)
        typed_now = Settings.from_stored(learning_settings(typed)).values()
        if changes := changed_settings(given.filled_from(self.chosen), typed_now):
            raise ShardmillError(
                f"{self.folder} is a study with other settings: {'; '.join(changes)}. "
                f"Give another {named('out')}"
            )
        return typed.filled_from(given.values())

    def add_arm(self, name: str, folder: str, settings: Settings, data: Any, weights: Any) -> None:
        """Note an arm. Refuse it if an earlier one of that name was another."""
        now = {"settings": learning_settings(settings), "data": data, "weights": weights}
        now = json.loads(json.dumps(now))
        before = self.arms.setdefault(folder, now)
        names = before["settings"].keys() | now["settings"].keys()
        old, new = (Settings.from_stored(each["settings"]) for each in (before, now))
        changes = changed_settings(old, {name: getattr(new, name) for name in sorted(names)})
        if not changes and old.sampled_softmax != new.sampled_softmax:  # unset may mean on
            changes.append(f"{named('sampled_softmax')} was added or dropped")
        if before["data"] != now["data"]:
            changes.append("its data or their weights differ")
        if before["weights"] != now["weights"]:
            changes.append("its first weights, or a function that it is given, differ")
        if changes:
            raise ShardmillError(
                f"{self.folder} has another arm called {name}: {'; '.join(changes)}. Give "
                f"another {named('out')}, or in ablate give this arm a new name"
            )

    def _has_begun(self, arm: str) -> bool:
        runs = (self.folder / ARMS_FOLDER / arm).glob("seed-*")
        return any((run / SCORES_FILE).exists() or any(run.glob("checkpoints/*")) for run in runs)


def _upgrade(stored: dict[str, Any]) -> dict[str, Any]:
    """A study of version 1 trained on the full softmax, so its further runs must too."""
    if stored["version"] == 1:
        return stored | {"chosen": stored["chosen"] | {"sampled_softmax": False}}
    return stored


def learning_settings(settings: Settings) -> dict[str, Any]:
    """Return the settings that decide what a run learns, but for its data."""
    stored = settings.without(["shards"]).to_stored(OnResume.FIXED, OnResume.ADJUSTABLE)
    if settings.precision not in (None, "auto"):  # a run may change it, but a study may not
        stored["precision"] = settings.precision
    return stored


def stored_scores(run: Path) -> dict[str, float]:
    """Return a finished run's bits per byte, by each set's checksum. Lost ones are taken again."""
    try:
        scores = json.loads((run / SCORES_FILE).read_bytes())
        return {checksum: float(score) for checksum, score in scores.items()}
    except (FileNotFoundError, ValueError, TypeError, AttributeError):
        return {}
