"""`report`: it samples the datasets, gathers each section's facts, and writes the page."""

import json
import os
from dataclasses import dataclass

from shardmill.calls import Facts, operation
from shardmill.console import plural, printable, say
from shardmill.errors import ShardmillError, named
from shardmill.ops.inspect.info import Info
from shardmill.ops.report import page, sections
from shardmill.ops.report.distributions import Distribution
from shardmill.ops.report.options import ReportOptions
from shardmill.ops.report.sample import Sample
from shardmill.runs.study_results import StudyResults, is_study
from shardmill.shards.identity import Hints
from shardmill.shards.open import open_to_inspect
from shardmill.storage.folder import Folder, parent_and_name, shown


@dataclass(frozen=True)
class Report(Facts):
    """What the page shows. It also works as the page's path."""

    path: str
    datasets: list[Info]
    notes: list[str]  # what cannot be shown, and why
    lengths: Distribution | None
    languages: Distribution | None
    domains: Distribution | None
    columns: list[Distribution]
    removals: list[sections.Removals | None]  # for each dataset
    studies: list[StudyResults]

    def __fspath__(self) -> str:
        return self.path

    def __repr__(self) -> str:
        return f"<Report {self.path}>"  # a notebook would otherwise print every excerpt


@operation(ReportOptions)
def report(options: ReportOptions) -> Report:
    """Write one HTML page on some datasets or studies, and return the facts that it shows.

    >>> facts = shardmill.report(["shards/web", "shards/code"], out="report.html")
    >>> [each.path for each in facts.datasets], facts.languages.levels[0].label
    (['shards/web', 'shards/code'], 'en')
    """
    folder, name = parent_and_name(options.out)
    _check_replaceable(folder, name)
    studies = [StudyResults.load(each) for each in options.data if is_study(each)]
    data = [each for each in options.data if not is_study(each)]
    opened = [open_to_inspect(each, Hints.of(options)) for each in data]
    samples = [Sample(each) for each in opened]
    facts = Report(
        path=shown(folder.path(name)),
        datasets=[sample.info for sample in samples],
        notes=[note for sample in samples for note in sample.notes],
        lengths=sections.lengths(samples),
        languages=sections.languages(samples),
        domains=sections.domains(samples),
        columns=sections.columns(samples),
        removals=[sections.removals(each, opened) for each in opened],
        studies=studies,
    )
    problems = [problem for each in facts.removals if each for problem in each.problems]
    for note in [*facts.notes, *(f"some examples are missing: {each}" for each in problems)]:
        say(note)
    folder.write(name, page.render(facts))
    return facts


def print_report(facts: Report, options: ReportOptions) -> None:
    if options.json:
        print(json.dumps(facts, indent=1))
    else:
        datasets = [plural(len(facts.datasets), "dataset")] if facts.datasets else []
        subjects = " and ".join(datasets + [f"the study {each.path}" for each in facts.studies])
        print(printable(f"wrote {facts.path}, on {subjects}: open it in a browser"))


def _check_replaceable(folder: Folder, name: str) -> None:
    """Refuse a place that holds anything but an earlier report or an empty file."""
    if stat := folder.stat(name):
        start = folder.read(name, 0, min(stat.size, len(page.SIGNATURE)))
        is_free = start in (b"", page.SIGNATURE)
    else:
        is_free = bool(name) and not os.path.exists(folder.path(name))
    if not is_free:
        raise ShardmillError(
            f"{shown(folder.path(name))} exists, and is not a report: give {named('out')} the "
            "name of a new file, such as report.html"
        )
