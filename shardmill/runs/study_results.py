"""The results of a study, which `ablate` prints and stores, and `report` shows."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from shardmill.calls import Facts
from shardmill.console import byte_size, plural, side_by_side
from shardmill.errors import ShardmillError
from shardmill.runs import plots
from shardmill.runs.verdicts import HEADINGS, Verdict
from shardmill.storage.atomic import write_atomically

RECORD_FILE, RESULTS_FILE, PLOT_FILE = "study.json", "results.json", "results.png"
ARMS_FOLDER = "arms"
COLUMNS = ["bits per byte", *HEADINGS]

_FORMAT_VERSION = 1


@dataclass(frozen=True)
class StudyResults(Facts):
    """Each arm's scores on each held-out set, and how they differ from the first arm's.

    It also works as the study's path. After a dry run, `arms` and `sets` are empty.
    """

    # By arm and set: "bpb" for each seed, and the "difference", "interval" and "verdict".
    arms: dict[str, dict[str, dict[str, Any]]]
    # By set: the "documents" and "bytes" that were scored, or a task's "examples"; and how many
    # were "left_out" or "shortened".
    sets: dict[str, dict[str, int]]
    seeds: list[int]
    # By arm: the "tokens" of a run, and its "epochs" over each source.
    training: dict[str, dict[str, Any]]
    cost: dict[str, float]  # the estimate for the new "runs": "tokens", "flops" and "seconds"
    path: str
    # By set, arm and seed: the log's scores on this very text, each with its "tokens".
    curves: dict[str, dict[str, list[plots.Entries]]] = field(repr=False)

    def __fspath__(self) -> str:
        return self.path

    def __repr__(self) -> str:
        return self.table() or f"<StudyResults {self.path}: no scores>"

    def heading(self, name: str) -> str:
        """Say what one set's scores are of."""
        own = self.sets[name]
        if "examples" in own:
            text = f"the right answers of {plural(own['examples'], 'example')}"
        else:
            text = f"{plural(own['documents'], 'document')}, {byte_size(own['bytes'])}"
        parts = [f"{own['left_out']:,}"] if own["left_out"] else []
        if own.get("shortened"):
            parts.append(f"parts of {own['shortened']:,}")
        return f"{text}, without {' and '.join(parts)} that an arm holds" if parts else text

    def rows(self, name: str) -> dict[str, list[str]]:
        """Return each arm's cells under `COLUMNS`, for one set."""
        rows = {}
        for arm, by_set in self.arms.items():
            scores = by_set[name]
            verdict = _verdict(scores).cells() if scores["verdict"] else ["", "", ""]
            rows[arm] = [f"{fmean(scores['bpb']):.4f}", *verdict]
        return rows

    def table(self) -> str:
        return "\n\n".join(
            f"{name}: {self.heading(name)}\n{side_by_side(COLUMNS, [self.rows(name)])}"
            for name in self.sets
        )

    def plot(self) -> bytes:
        verdicts = {
            name: {arm: _verdict(by_set[name]) for arm, by_set in self.arms.items()}
            for name in self.sets
        }
        return plots.plot_study(self.curves, verdicts)

    def save(self) -> None:
        stored = {"version": _FORMAT_VERSION, **self, "curves": self.curves}
        del stored["path"]
        write_atomically(Path(self.path, RESULTS_FILE), json.dumps(stored).encode())
        write_atomically(Path(self.path, PLOT_FILE), self.plot())

    @classmethod
    def load(cls, folder: str) -> Self:
        path = Path(folder, RESULTS_FILE)
        try:
            stored = json.loads(path.read_bytes())
            if stored.pop("version") == _FORMAT_VERSION:
                results = cls(**stored, path=folder)
                results.table()  # which reads every score
                return results
            problem = "is from a later release: upgrade shardmill"
        except FileNotFoundError:
            problem = "is missing: run the study to its end"
        except (ValueError, LookupError, TypeError, AttributeError):
            problem = "is damaged: run the study's command again, which trains nothing anew"
        raise ShardmillError(f"{path} {problem}")


def is_study(path: object) -> bool:
    """Tell whether a path is the folder of a study, which may not have ended."""
    return isinstance(path, str) and os.path.isfile(os.path.join(path, RECORD_FILE))


def runs_in(path: Path) -> list[Path]:
    """Return the runs of a study, or else the path itself."""
    runs = sorted(path.glob(f"{ARMS_FOLDER}/*/seed-*")) if is_study(str(path)) else []
    return runs or [path]


def _verdict(scores: dict[str, Any]) -> Verdict:
    return Verdict(scores["difference"], scores["interval"], scores["verdict"])
