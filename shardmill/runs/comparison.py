"""Works out which settings differ between runs, and which of their scores can be compared."""

import json
import os
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shardmill.console import byte_size, short
from shardmill.errors import ShardmillError, flag
from shardmill.evals.tasks import TASKS
from shardmill.training.checkpoint.init_weights import run_tokenizer
from shardmill.training.checkpoint.logs import Entry, MetricsLog, PositionLog
from shardmill.training.checkpoint.state import InputRecord
from shardmill.training.config.options import TEXT_SETTINGS, Settings
from shardmill.training.config.sections import SETTINGS
from shardmill.training.config.setting import OnResume
from shardmill.training.data.corpus import source_names
from shardmill.training.data.text_corpus import source_checksum

Table = dict[str, list[str]]  # a cell for each run, by the row's label

_ABSENT = "-"
_COPY = "held-out"  # the folder that the advised commands write
_BPB, _LOSS = "bits per byte", "val loss"
# What decides the results: all that shapes a run, and what it is scored on.
_SCORED_ON = ("val_tokens", "keep_val_copies", *TASKS, "task", "eval_limit")
_COMPARED = [
    name
    for name, each in SETTINGS.items()
    if each.on_resume != OnResume.COSMETIC or name in _SCORED_ON
]
# The fields of a line of metrics that say how far a run is, with their labels and formats.
_PROGRESS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "step": ("step", "{:,}".format),
    "tokens": ("tokens", short),
    "bytes": ("text", byte_size),
    "seconds": ("seconds", "{:,.0f}".format),
}
# A run that validates on a loader's rows logs no checksum of their text. These settings decide it.
_OF_VAL_WINDOWS = ("seq_len", "packing", "val_tokens", "val_fraction", "keep_val_copies")


class Measure(NamedTuple):
    """A metric on one text. Two scores are compared only if they have the same measure."""

    metric: str
    text: str  # a checksum of what was scored. For a loss, that includes the vocabulary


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
        chosen = {name.replace("_", "-"): _shown(stored.get(name)) for name in _COMPARED}
        sources = (f"{_shown(location)}:{weight:.4g}" for location, weight in self.settings.sources)
        chosen[self.settings.source_kind] = " ".join(sources)
        checksums = record.data_checksums.values() or self._checksums
        return {
            "vocabulary": f"{self.tokenizer.vocab_size:,}" if self.tokenizer else _ABSENT,
            "data checksum": " ".join(map(_abridged, checksums)),
            "init checksum": (record.init_checksum or _ABSENT)[:6],
            **chosen,
            "shardmill": record.shardmill_version or _ABSENT,
            "torch": record.torch_version or _ABSENT,
        }

    def progress(self) -> dict[str, str]:
        """Return how far the run is, as text."""
        latest = self.latest
        cells = {label: form(latest[k]) for k, (label, form) in _PROGRESS.items() if k in latest}
        if cells and latest["step"] < self.settings.steps:
            cells["step"] += f" of {self.settings.steps:,}"
        return cells

    def latest_scores(self) -> dict[Measure, Score]:
        """Return the scores of the last validation, and of the last time that tasks were scored."""
        found: dict[Measure, Score] = {}
        for read in (self._val_scores, self._task_scores):
            each_line = (list(read(entry)) for entry in reversed(self.entries))
            for score in next(filter(None, each_line), []):
                found.setdefault(score.measure, score)
        return found

    def lacks_val_split(self, source: str) -> bool:
        return bool(self.settings.shards) and self._record.lacks_val_split(source)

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
    """Groups the runs' latest scores by their measure."""

    def __init__(self, runs: list[LoggedRun]) -> None:
        self._runs = runs
        self._scores: dict[Measure, dict[LoggedRun, Score]] = defaultdict(dict)
        for run in runs:
            for measure, score in run.latest_scores().items():
                self._scores[measure][run] = score
        self._labels = self._label_shared()

    def settings(self) -> Table:
        """Return the settings in which the runs differ."""
        settings = _joined([run.choices() for run in self._runs])
        return {label: cells for label, cells in settings.items() if len(set(cells)) > 1}

    def progress(self) -> dict[str, list[float | None]]:
        return {key: [run.latest.get(key) for run in self._runs] for key in _PROGRESS}

    def scores(self) -> dict[str, list[float | None]]:
        """Return the scores that compare, by their labels."""
        return {label: self._values(measure) for measure, label in self._labels.items()}

    def results(self) -> Table:
        """Return the progress and the scores as text."""
        results = _joined([run.progress() for run in self._runs])
        for measure, label in self._labels.items():
            form = "{:.4f}" if measure.metric in (_BPB, _LOSS) else "{:.2%}"
            values = self._values(measure)
            results[label] = [_ABSENT if value is None else form.format(value) for value in values]
        return results

    def curves(self) -> dict[str, dict[str, list[Entry]]]:
        """Return each run's bits per byte over time, for each text that runs share."""
        shared = [measure for measure in self._labels if measure.metric == _BPB]
        of_the_whole_mix = [measure for measure in shared if self._labels[measure] == _BPB]
        return {
            self._labels[measure]: {str(run.path): run.curve(measure) for run in self._runs}
            for measure in of_the_whole_mix or shared
        }

    def advice(self) -> list[str]:
        """Return lines on the scores that are left out, and on how to get ones that compare."""
        lines = []
        for run in self._runs:
            if not any(measure.metric == _BPB for measure in run.latest_scores()):
                cause = "it has not been validated" if run.tokenizer else "it has no tokenizer"
                lines.append(f"{run.path} has no bits per byte, since {cause}")
        validated = {run for m, own in self._scores.items() if m.metric == _LOSS for run in own}
        # The measures that only some of the validated runs have.
        unshared = [measure for measure, own in self._scores.items() if own.keys() < validated]
        metric = _BPB if all(run.tokenizer for run in self._runs) else _LOSS
        texts = [measure for measure in unshared if measure.metric == metric]
        sources = [source for measure in texts for source in self._sources_of(measure)]
        if sources:
            lines.append(
                "The runs were validated on different text. Only shared figures are shown."
            )
            lines += self._commands(sources)
        elif texts:
            lines.append("The runs weigh their sources differently, so each is shown by itself.")
        of_tasks = [measure for measure in unshared if "accuracy" in measure.metric]
        tasks = {score.subject for measure in of_tasks for score in self._scores[measure].values()}
        if tasks:
            flags = " ".join(f"{flag(t if t in TASKS else 'task')} FILE" for t in sorted(tasks))
            lines.append(
                f"Not all were scored on the same examples of {', '.join(sorted(tasks))}. For "
                f"each, run `shardmill evaluate RUN {flags}`."
            )
        return lines

    def _values(self, measure: Measure) -> list[float | None]:
        own = self._scores[measure]
        return [own[run].value if run in own else None for run in self._runs]

    def _sources_of(self, measure: Measure) -> Iterator[tuple[LoggedRun, str]]:
        """Yield each run with this measure, and the source of its text. A whole mix has none."""
        for run, score in self._scores[measure].items():
            names = source_names(run.sources) if len(run.sources) > 1 else [""]
            if score.subject in names:
                yield run, run.sources[names.index(score.subject)]

    def _commands(self, sources: list[tuple[LoggedRun, str]]) -> list[str]:
        """Return the commands that score every run on the val split of one of these sources."""
        usable = [(run, data) for run, data in sources if not run.lacks_val_split(data)]
        if not usable:
            return [
                "Their data has no val split. Prepare text that none was trained on, and give "
                "each to `shardmill evaluate RUN --shards DIR --split train`."
            ]
        (owner, data), lines = usable[0], ["To score them all on one text, such as this:"]
        if owner.settings.text:
            reading = _as_flags(owner.settings, (*TEXT_SETTINGS, "val_fraction", "allow_lossy"))
            lines.append(
                _command("prep", data, *reading, "--tokenizer", owner.path, "--out", _COPY)
            )
            data = _COPY
        for number, run in enumerate(self._runs, 1):
            own = data
            if run.vocabulary != owner.vocabulary:
                own = f"{_COPY}-{number}"
                lines.append(_command("retokenize", data, own, run.path))
            lines.append(_command("evaluate", run.path, "--shards", own))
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


def _abridged(checksum: str) -> str:
    return "-".join(part[:6] for part in checksum.split("-"))


def _as_flags(settings: Settings, names: Sequence[str]) -> list[str]:
    values = {name: value for name in names if (value := getattr(settings, name))}
    return [flag(name) if v is True else f"{flag(name)}={v}" for name, v in values.items()]


def _command(*words: object) -> str:
    return f"  shardmill {shlex.join(_shown(str(word)) for word in words)}"


def _joined(columns: list[dict[str, str]]) -> Table:
    labels = dict.fromkeys(label for column in columns for label in column)
    return {label: [column.get(label, _ABSENT) for column in columns] for label in labels}


def _shown(value: Any) -> str:
    if isinstance(value, tuple):
        return " ".join(map(_shown, value))
    return _ABSENT if value is None else str(value).removeprefix(os.getcwd() + os.sep)
