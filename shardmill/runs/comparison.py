"""Runs side by side: the settings in which they differ, and their scores on the same text."""

import json
import os
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shardmill.console import byte_size, short
from shardmill.errors import ShardmillError, named
from shardmill.evals.tasks import TASKS
from shardmill.training.checkpoint.init_weights import run_tokenizer
from shardmill.training.checkpoint.run_folder import LOADER_STATES, METRICS, StepLog
from shardmill.training.config.options import SETTINGS, OnResume, Settings, about
from shardmill.training.data.corpus import TEXT_OPTIONS, source_names
from shardmill.training.data.text_corpus import source_checksum

Table = dict[str, list[str]]  # a cell for each run, by the row's label
Entry = dict[str, Any]  # a line of metrics.jsonl

_ABSENT = "-"
_COPY = "held-out"  # the folder that the advised commands write
_BPB, _LOSS = "bits per byte", "val loss"
# What decides the results: all that shapes a run, and what it is scored on.
_SCORED_ON = ("val_tokens", "keep_val_copies", *TASKS, "task", "eval_limit")
_COMPARED = [n for n in SETTINGS if about(n)["rule"] != OnResume.COSMETIC or n in _SCORED_ON]
_PROGRESS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "step": ("step", "{:,}".format),
    "tokens": ("tokens", short),
    "text": ("bytes", byte_size),
    "seconds": ("seconds", "{:,.0f}".format),
}
# What the val rows of a run depend on, if it began in format 2 or earlier and so names no text.
_OF_VAL_WINDOWS = ("seq_len", "packing", "val_tokens", "val_fraction", "keep_val_copies")


class Measure(NamedTuple):
    """Two scores stand side by side only if they are of one measure."""

    metric: str
    text: str  # a checksum of what was scored. For a loss, that includes the vocabulary


class Score(NamedTuple):
    measure: Measure
    subject: str  # a source or a task, or nothing for a run's whole validation
    value: float


class RunRecord:
    """What a run has logged so far. It may still be training."""

    def __init__(self, run: Path) -> None:
        if not (noted := StepLog(run / LOADER_STATES).read()):
            raise ShardmillError(f"{run} is not a run: give a folder that `shardmill train` wrote")
        self.path, self._record = run, noted[-1].get("record", {})
        self.settings = Settings.stored(noted[-1]["settings"])
        self.tokenizer = run_tokenizer(run)
        self.entries = StepLog(run / METRICS).read()
        specs = [spec.rpartition(":") for spec in self.settings.shards or self.settings.text]
        self.sources = [path for path, _, _ in specs]
        state = noted[-1]["loader"]
        saved = (state[0] if isinstance(state, list) else state)["sources"]
        self._checksums = list(map(source_checksum, saved))
        first = noted[0].get("mix", noted[0]["settings"])
        weights = [spec.rpartition(":")[2] for spec in first.get("shards") or first["text"]]
        given = [getattr(self.settings, name) for name in _OF_VAL_WINDOWS]
        self._windows = json.dumps([self._checksums, weights, given, self.vocabulary])

    def choices(self) -> dict[str, str]:
        given = self.settings.given()
        chosen = {name.replace("_", "-"): _shown(given.get(name)) for name in _COMPARED}
        specs = self.settings.shards or self.settings.text
        chosen["shards" if self.settings.shards else "text"] = " ".join(map(_shown_source, specs))
        checksums = self._record.get("data_checksums", {}).values() or self._checksums
        return {
            "vocabulary": f"{self.tokenizer.vocab_size:,}" if self.tokenizer else _ABSENT,
            "data checksum": " ".join(map(_abridged, checksums)),
            "init checksum": self._record.get("init_checksum", _ABSENT)[:6],
            **chosen,
            "shardmill": self._record.get("shardmill_version", _ABSENT),
            "torch": self._record.get("torch_version", _ABSENT),
        }

    def progress(self) -> dict[str, str]:
        latest = self.entries[-1] if self.entries else {}
        cells = {
            name: form(latest[key]) for name, (key, form) in _PROGRESS.items() if key in latest
        }
        if cells and latest["step"] < self.settings.steps:
            cells["step"] += f" of {self.settings.steps:,}"
        return cells

    def latest_scores(self) -> dict[Measure, Score]:
        """Return the scores of the last validation, and of the last time that tasks were scored."""
        found: dict[Measure, Score] = {}
        for read in (self._val_scores, self._task_scores):
            for score in next(filter(None, (list(read(e)) for e in reversed(self.entries))), []):
                found.setdefault(score.measure, score)
        return found

    def lacks_val_split(self, source: str) -> bool:
        checksum = self._record.get("data_checksums", {}).get(source)
        return bool(self.settings.shards and checksum and "-" not in checksum)

    def curve(self, measure: Measure) -> list[Entry]:
        """Return the lines of the log that have this measure, each with it as `score`."""
        curve = []
        for entry in self.entries:
            scores = {score.measure: score.value for score in self._val_scores(entry)}
            if measure in scores:
                curve.append(entry | {"score": scores[measure]})
        return curve

    @property
    def vocabulary(self) -> str:
        return self.tokenizer.fingerprint if self.tokenizer else ""

    def _val_scores(self, entry: Entry) -> Iterator[Score]:
        for key, metric, more in [("val_bpb", _BPB, ""), ("val_loss", _LOSS, self.vocabulary)]:
            for name, value in entry.get(f"source_{key}", {}).items():
                text = entry.get("source_val_text", {}).get(name, self._windows + name)
                yield Score(Measure(metric, text + more), name, value)
            if entry.get(key) is not None:
                text = entry.get("val_text", self._windows)
                yield Score(Measure(metric, text + more), "", entry[key])

    def _task_scores(self, entry: Entry) -> Iterator[Score]:
        files = [getattr(self.settings, name) for name in (*TASKS, "task", "eval_limit")]
        for task, scores in entry.get("tasks", {}).items():
            text = entry.get("task_text", {}).get(task, json.dumps([task, files]))
            for metric in ("accuracy", "accuracy_norm"):
                if metric in scores:
                    yield Score(Measure(metric, text), task, scores[metric])


class Comparison:
    def __init__(self, runs: list[RunRecord]) -> None:
        self._runs = runs
        self._scores: dict[Measure, dict[RunRecord, Score]] = defaultdict(dict)
        for run in runs:
            for measure, score in run.latest_scores().items():
                self._scores[measure][run] = score
        self._labels = self._label_shared()

    def tables(self) -> list[Table]:
        """Return the settings that differ, how far each run is, and the scores that compare."""
        settings = _joined([run.choices() for run in self._runs])
        differing = {label: cells for label, cells in settings.items() if len(set(cells)) > 1}
        results = _joined([run.progress() for run in self._runs])
        for measure, label in self._labels.items():
            form = "{:.4f}" if measure.metric in (_BPB, _LOSS) else "{:.2%}"
            own = self._scores[measure]
            results[label] = [
                form.format(own[r].value) if r in own else _ABSENT for r in self._runs
            ]
        return [table for table in (differing, results) if table]

    def curves(self) -> dict[str, dict[str, list[Entry]]]:
        """Return each run's bits per byte over time, for each text that runs share."""
        shared = [measure for measure in self._labels if measure.metric == _BPB]
        return {
            self._labels[measure]: {str(run.path): run.curve(measure) for run in self._runs}
            for measure in [each for each in shared if self._labels[each] == _BPB] or shared
        }

    def advice(self) -> list[str]:
        """Return lines on the scores that are left out, and on how to get ones that compare."""
        lines = []
        for run in self._runs:
            if not any(measure.metric == _BPB for measure in run.latest_scores()):
                cause = "it has not been validated" if run.tokenizer else "it has no tokenizer"
                lines.append(f"{run.path} has no bits per byte, since {cause}")
        validated = {run for m, own in self._scores.items() if m.metric == _LOSS for run in own}
        apart = [m for m, own in self._scores.items() if own.keys() < validated]
        texts = [m for m in apart if m.metric == (_BPB if self._all_have_bytes else _LOSS)]
        sources = [source for measure in texts for source in self._sources_of(measure)]
        if sources:
            lines.append(
                "The runs were validated on different text. Only shared figures are shown."
            )
            lines += self._commands(sources)
        elif texts:
            lines.append("The runs weigh their sources differently, so each is shown by itself.")
        tasks = {
            s.subject for m in apart if "accuracy" in m.metric for s in self._scores[m].values()
        }
        if tasks:
            flags = " ".join(f"{named(t if t in TASKS else 'task')} FILE" for t in sorted(tasks))
            lines.append(
                f"Not all were scored on the same examples of {', '.join(sorted(tasks))}. For "
                f"each, run `shardmill evaluate RUN {flags}`."
            )
        return lines

    @property
    def _all_have_bytes(self) -> bool:
        return all(run.tokenizer for run in self._runs)

    def _sources_of(self, measure: Measure) -> Iterator[tuple[RunRecord, str]]:
        """Yield where its text lies, for each run that has it. That of a whole mix lies nowhere."""
        for run, score in self._scores[measure].items():
            names = source_names(run.sources) if len(run.sources) > 1 else [""]
            if score.subject in names:
                yield run, run.sources[names.index(score.subject)]

    def _commands(self, sources: list[tuple[RunRecord, str]]) -> list[str]:
        """Say how to score every run on the val split of one of these."""
        usable = [(run, data) for run, data in sources if not run.lacks_val_split(data)]
        if not usable:
            return [
                "Their data has no val split. Prepare text that none was trained on, and give "
                "each to `shardmill evaluate RUN --shards DIR --split train`."
            ]
        (owner, data), lines = usable[0], ["To score them all on one text, such as this:"]
        if owner.settings.text:
            reading = _as_flags(owner.settings, (*TEXT_OPTIONS, "val_fraction", "allow_lossy"))
            lines.append(
                _command(
                    "prep", data, *reading, named("tokenizer"), owner.path, named("out"), _COPY
                )
            )
            data = _COPY
        for number, run in enumerate(self._runs, 1):
            own = data
            if run.vocabulary != owner.vocabulary:
                own = f"{_COPY}-{number}"
                lines.append(_command("retokenize", data, own, run.path))
            lines.append(_command("evaluate", run.path, named("shards"), own))
        return lines

    def _label_shared(self) -> dict[Measure, str]:
        """Name each measure that two runs have, or that the only run has."""
        labels, counts = {}, Counter[str]()
        for measure, own in self._scores.items():
            if len(own) < min(len(self._runs), 2):
                continue
            subjects = "/".join(dict.fromkeys(s.subject for s in own.values() if s.subject))
            label = f"{subjects} {measure.metric}".strip()
            counts[label] += 1
            labels[measure] = label if counts[label] == 1 else f"{label} (text {counts[label]})"
        return labels


def _shown_source(spec: str) -> str:
    path, _, weight = spec.rpartition(":")
    return f"{_shown(path)}:{float(weight):.4g}"


def _abridged(checksum: str) -> str:
    return "-".join(part[:6] for part in checksum.split("-"))


def _as_flags(settings: Settings, names: Sequence[str]) -> list[str]:
    given = {name: value for name in names if (value := getattr(settings, name))}
    return [named(name) if v is True else f"{named(name)}={v}" for name, v in given.items()]


def _command(*words: object) -> str:
    return f"  shardmill {shlex.join(_shown(str(word)) for word in words)}"


def _joined(columns: list[dict[str, str]]) -> Table:
    labels = dict.fromkeys(label for column in columns for label in column)
    return {label: [column.get(label, _ABSENT) for column in columns] for label in labels}


def _shown(value: Any) -> str:
    if isinstance(value, tuple):
        return " ".join(map(_shown, value))
    return _ABSENT if value is None else str(value).removeprefix(os.getcwd() + os.sep)
