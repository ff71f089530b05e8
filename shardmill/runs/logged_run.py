"""Reads from a run's logs its settings, and its scores with the text that each is of."""

import json
import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from shardmill.errors import ShardmillError
from shardmill.evals.tasks import TASKS
from shardmill.training.checkpoint.init_weights import run_tokenizer
from shardmill.training.checkpoint.logs import Entry, MetricsLog, PositionLog
from shardmill.training.checkpoint.state import InputRecord
from shardmill.training.config.sections import SETTINGS
from shardmill.training.config.setting import OnResume
from shardmill.training.data.text_corpus import source_checksum

ABSENT = "-"
BPB, LOSS = "bits per byte", "val loss"
_TASK_METRICS = {"accuracy": "accuracy", "accuracy_norm": "accuracy_norm", "bpb": "answers' bpb"}
_OF_A_SET = "set "  # a held-out set's text begins so, to tell it from a run's own validation
# What decides the results: all that shapes a run, and what it is scored on.
_SCORED_ON = ("val_tokens", "keep_val_copies", *TASKS, "task", "eval_limit")
_COMPARED = [
    name
    for name, each in SETTINGS.items()
    if each.on_resume != OnResume.COSMETIC or name in _SCORED_ON
]
# Runs are seeds of one group even if they differ in these, which hardly change what is learned.
_NOT_OF_A_GROUP = {
    name.replace("_", "-")
    for name, each in SETTINGS.items()
    if name == "seed" or each.on_resume in (OnResume.COSMETIC, OnResume.MACHINE)
} - {"precision"}
# A run that validates on a loader's rows logs no checksum of their text. These settings decide it.
_OF_VAL_WINDOWS = ("seq_len", "packing", "val_tokens", "val_fraction", "keep_val_copies")


class Measure(NamedTuple):
    """A metric on one text. Two scores are compared only if they have the same measure."""

    metric: str
    text: str  # a checksum of what was scored. For a loss, that includes the vocabulary

    @property
    def is_accuracy(self) -> bool:
        return self.metric.startswith("accuracy")

    @property
    def is_of_a_set(self) -> bool:
        return self.text.startswith(_OF_A_SET)


class Score(NamedTuple):
    measure: Measure
    subject: str  # a source or a task, or nothing for a run's whole validation
    value: float


class LoggedRun:
    """What a run has logged so far. It may still be training."""

    def __init__(self, run: Path) -> None:
        if not (positions := PositionLog(run).positions()):
            raise ShardmillError(f"{run} is not a run: give a folder that `shardmill train` wrote")
        first, last = positions[0], positions[-1]
        self.path, self.settings = run, last.settings
        self._record = last.record or InputRecord(data_checksums={})
        self.tokenizer = run_tokenizer(run)
        self.entries = MetricsLog(run).read()
        self.latest = self.entries[-1] if self.entries else {}
        self.sources = [source.location for source in self.settings.sources]
        self._checksums = list(map(source_checksum, last.first_loader["sources"]))
        weights = first.mix.whole.schedule.weights
        values = [getattr(self.settings, name) for name in _OF_VAL_WINDOWS]
        self._windows = json.dumps([self._checksums, weights, values, self.vocabulary])

    def choices(self) -> dict[str, str]:
        """Return, as text, all that may explain why this run's scores differ from another's."""
        stored, record = self.settings.to_stored(), self._record
        chosen = {name.replace("_", "-"): as_shown(stored.get(name)) for name in _COMPARED}
        sources = (
            f"{as_shown(location)}:{weight:.4g}" for location, weight in self.settings.sources
        )
        chosen[self.settings.source_kind] = " ".join(sources)
        checksums = record.data_checksums.values() or self._checksums
        return {
            "vocabulary": f"{self.tokenizer.vocab_size:,}" if self.tokenizer else ABSENT,
            "data checksum": " ".join(map(_abridged, checksums)),
            "init checksum": (record.init_checksum or ABSENT)[:6],
            **chosen,
            "shardmill": record.shardmill_version or ABSENT,
            "torch": record.torch_version or ABSENT,
        }

    def group_key(self) -> str:
        """Return what is the same for runs that differ only in their seed, and are equally far."""
        choices = {k: v for k, v in self.choices().items() if k not in _NOT_OF_A_GROUP}
        return json.dumps([choices, self.latest.get("step")])

    def latest_scores(self) -> dict[Measure, Score]:
        """Return the scores of the last validation, and the last of the sets and of the tasks.

        A run takes all its scores at its end, so any that it lacks there are of earlier weights.
        """
        found: dict[Measure, Score] = {}
        has_ended = self.latest.get("step") == self.settings.steps
        entries = self.entries[-1:] if has_ended else self.entries
        for read in (self._set_scores, self._val_scores, self._task_scores):
            each_line = (list(read(entry)) for entry in reversed(entries))
            for score in next(filter(None, each_line), []):
                found.setdefault(score.measure, score)
        return found

    def lacks_val_split(self, source: str) -> bool:
        return bool(self.settings.shards) and self._record.lacks_val_split(source)

    def curve(self, measure: Measure) -> list[Entry]:
        """Return the lines of the log that have this measure, each with it as `score`."""
        curve = []
        for entry in self.entries:
            found = chain(self._set_scores(entry), self._val_scores(entry))
            scores = {score.measure: score.value for score in found}
            if measure in scores:
                curve.append(entry | {"score": scores[measure]})
        return curve

    @property
    def vocabulary(self) -> str:
        return self.tokenizer.fingerprint if self.tokenizer else ""

    def _val_scores(self, entry: Entry) -> Iterator[Score]:
        for key, metric, more in [("val_bpb", BPB, ""), ("val_loss", LOSS, self.vocabulary)]:
            for name, value in entry.get(f"source_{key}", {}).items():
                text = entry.get("source_val_text", {}).get(name, self._windows + name)
                yield Score(Measure(metric, text + more), name, value)
            if entry.get(key) is not None:
                text = entry.get("val_text", self._windows)
                yield Score(Measure(metric, text + more), "", entry[key])

    def _set_scores(self, entry: Entry) -> Iterator[Score]:
        for name, text in entry.get("val_set_text", {}).items():
            yield Score(Measure(BPB, _OF_A_SET + text), name, entry["val_set_bpb"][name])

    def _task_scores(self, entry: Entry) -> Iterator[Score]:
        files = [getattr(self.settings, name) for name in (*TASKS, "task", "eval_limit")]
        for task, scores in entry.get("tasks", {}).items():
            text = entry.get("task_text", {}).get(task, json.dumps([task, files]))
            for key, metric in _TASK_METRICS.items():
                if key in scores:
                    yield Score(Measure(metric, text), task, scores[key])


def _abridged(checksum: str) -> str:
    return "-".join(part[:6] for part in checksum.split("-"))


def as_shown(value: Any) -> str:
    if isinstance(value, tuple):
        return " ".join(map(as_shown, value))
    return ABSENT if value is None else str(value).removeprefix(os.getcwd() + os.sep)
