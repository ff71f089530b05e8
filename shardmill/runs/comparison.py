"""Works out which settings differ between runs, and which of their scores can be compared."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any

from shardmill.console import byte_size, short
from shardmill.errors import flag
from shardmill.evals.tasks import TASKS
from shardmill.evals.tasks.hub import HUB_TASKS
from shardmill.runs.logged_run import ABSENT, BPB, LOSS, LoggedRun, Measure, Score, as_shown
from shardmill.runs.seed_groups import group_by_seed, judge_groups
from shardmill.runs.verdicts import HEADINGS, Verdict
from shardmill.training.checkpoint.logs import Entry
from shardmill.training.config.options import TEXT_SETTINGS, Settings
from shardmill.training.data.corpus import source_names

Table = dict[str, list[str]]  # a cell for each run, by the row's label

_COPY = "held-out"  # the folder that the advised commands write
# The fields of a line of metrics that say how far a run is, with their labels and formats.
_PROGRESS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "step": ("step", "{:,.0f}".format),
    "tokens": ("tokens", short),
    "bytes": ("text", byte_size),
    "seconds": ("seconds", "{:,.0f}".format),
}


class Comparison:
    """Sorts the runs' latest scores by their measure, and the runs into groups of seeds."""

    def __init__(self, runs: list[LoggedRun]) -> None:
        self._runs = runs
        self._scores: dict[Measure, dict[LoggedRun, Score]] = defaultdict(dict)
        for run in runs:
            for measure, score in run.latest_scores().items():
                self._scores[measure][run] = score
        self._labels = self._label_shared()
        paths, keys = [str(run.path) for run in runs], [run.group_key() for run in runs]
        self.groups = group_by_seed(paths, keys, [run.settings.seed for run in runs])

    def settings(self) -> Table:
        """Return the settings in which the runs differ."""
        settings = _joined([run.choices() for run in self._runs])
        return {label: cells for label, cells in settings.items() if len(set(cells)) > 1}

    def progress(self) -> dict[str, list[float | None]]:
        return {key: [run.latest.get(key) for run in self._runs] for key in _PROGRESS}

    def scores(self) -> dict[str, list[float | None]]:
        """Return the scores that compare, by their labels."""
        return {label: self._values(measure) for measure, label in self._labels.items()}

    def verdicts(self) -> dict[str, list[Verdict | None]]:
        """Return how each group's scores differ from the first's, if any has several seeds."""
        if len(self.groups) in (1, len(self._runs)):
            return {}
        return {
            label: judge_groups(self.groups, self._values(measure), not measure.is_accuracy)
            for measure, label in self._labels.items()
        }

    def tables(self) -> list[Table]:
        """Return the settings, and then the progress and the scores, with a cell for each group."""
        settings = {
            label: [", ".join(dict.fromkeys(group.of(cells))) for group in self.groups]
            for label, cells in self.settings().items()
        }
        results = _joined([_progress(group.of(self._runs)) for group in self.groups])
        verdicts = self.verdicts()
        for measure, label in self._labels.items():
            form = ".2%" if measure.is_accuracy else ".4f"
            scores = (group.of(self._values(measure)) for group in self.groups)
            results[label] = [ABSENT if None in own else f"{fmean(own):{form}}" for own in scores]
            if any(judged := verdicts.get(label, [])):
                cells = (each.cells(form) if each else ["", "", ""] for each in judged)
                for heading, *row in zip(HEADINGS, *cells, strict=True):
                    results[f"{label}: {heading}"] = row
        return [table for table in (settings, results) if table]

    def curves(self) -> dict[str, dict[str, list[list[Entry]]]]:
        """Return the bits per byte over time of each group's runs, for each text that runs share.

        A mix's sources are left out if the whole mix compares.
        """
        shared = [measure for measure in self._labels if measure.metric == BPB]
        if any(self._labels[measure] == BPB for measure in shared):
            shared = [each for each in shared if each.is_of_a_set or self._labels[each] == BPB]
        return {
            self._labels[measure]: {
                group.name: [run.curve(measure) for run in group.of(self._runs)]
                for group in self.groups
            }
            for measure in shared
        }

    def advice(self) -> list[str]:
        """Return lines on the scores that are left out, and on how to get ones that compare."""
        lines = []
        for run in self._runs:
            if not any(measure.metric == BPB for measure in run.latest_scores()):
                cause = "it has not been validated" if run.tokenizer else "it has no tokenizer"
                lines.append(f"{run.path} has no bits per byte, since {cause}")
        validated = {run for m, own in self._scores.items() if m.metric == LOSS for run in own}
        # The measures that only some of the validated runs have.
        unshared = [measure for measure, own in self._scores.items() if own.keys() < validated]
        metric = BPB if all(run.tokenizer for run in self._runs) else LOSS
        texts = [each for each in unshared if each.metric == metric and not each.is_of_a_set]
        if any(
            each.is_of_a_set and len(own) == len(self._runs) for each, own in self._scores.items()
        ):
            texts = []  # a held-out set already compares them all
        sources = [source for measure in texts for source in self._sources_of(measure)]
        if sources:
            lines.append(
                "The runs were validated on different text. Only shared figures are shown."
            )
            lines += self._commands(sources)
        elif texts:
            lines.append("The runs weigh their sources differently, so each is shown by itself.")
        if sets := self._subjects(measure for measure in unshared if measure.is_of_a_set):
            flags = " ".join(f"{name}=DATA" for name in sets)
            lines.append(
                f"Not all were scored on the same text of {', '.join(sets)}. For each, run "
                f"`shardmill evaluate RUN --val-set {flags}`."
            )
        if tasks := self._subjects(measure for measure in unshared if measure.is_accuracy):
            flags = " ".join(map(_task_flag, tasks))
            lines.append(
                f"Not all were scored on the same examples of {', '.join(tasks)}. For "
                f"each, run `shardmill evaluate RUN {flags}`."
            )
        return lines

    def _values(self, measure: Measure) -> list[float | None]:
        own = self._scores[measure]
        return [own[run].value if run in own else None for run in self._runs]

    def _subjects(self, measures: Iterable[Measure]) -> list[str]:
        return sorted({score.subject for each in measures for score in self._scores[each].values()})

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


def _progress(runs: list[LoggedRun]) -> dict[str, str]:
    """Return how far some runs are on average, as text. All are at the same step."""
    latest, steps, cells = runs[0].latest, runs[0].settings.steps, {}
    for key, (label, form) in _PROGRESS.items():
        if all(key in run.latest for run in runs):
            cells[label] = form(fmean(run.latest[key] for run in runs))
    if cells and latest["step"] < steps:
        cells["step"] += f" of {steps:,}"
    return cells


def _task_flag(task: str) -> str:
    if task in TASKS:
        return f"{flag(task)} FILE"
    return f"--task {task if task in HUB_TASKS else 'FILE'}"


def _as_flags(settings: Settings, names: Sequence[str]) -> list[str]:
    values = {name: value for name in names if (value := getattr(settings, name))}
    return [flag(name) if v is True else f"{flag(name)}={v}" for name, v in values.items()]


def _command(*words: object) -> str:
    return f"  shardmill {shlex.join(as_shown(str(word)) for word in words)}"


def _joined(columns: list[dict[str, str]]) -> Table:
    labels = dict.fromkeys(label for column in columns for label in column)
    return {label: [column.get(label, ABSENT) for column in columns] for label in labels}
