"""`shardmill compare`: sets runs side by side."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardmill.calls import Facts, operation
from shardmill.checks import as_run
from shardmill.console import printable, report, say, side_by_side
from shardmill.errors import SettingError, named
from shardmill.options import Options, argument, option


def as_run_folder(setting: str, value: Any) -> Path:
    """Return a run's folder, from its path or from a `Run`."""
    return Path(as_run(setting, value))


@dataclass(frozen=True)
class CompareOptions(Options):
    """Print the settings in which runs differ, and their scores on the same text.

    Runs that differ only in their seed are grouped, and each group is judged against the first.
    Also plot their bits per byte, against the text trained on and against time.
    """

    runs: tuple[Path, ...] = argument(
        "the runs' folders, or a study's", metavar="RUN", check=as_run_folder
    )
    out: Path = option(Path("compare.png"), "the plot (default: compare.png)", metavar="PNG")

    def check_conflicts(self) -> None:
        if not self.runs:
            raise SettingError(f"{named('runs')} is empty: give a run", "runs")
        if self.out.suffix.lower() != ".png":
            problem = f"is the plot, so its name must end in .png. This is {self.out}"
            raise SettingError(f"{named('out')} {problem}", "out")


@dataclass(frozen=True)
class Compared(Facts):
    """Each list has an entry for each run, which is None where a run has no such figure."""

    runs: list[str]
    settings: dict[str, list[str]]  # only those that differ, as text
    progress: dict[str, list[float | None]]  # "step", "tokens", "bytes" of text and "seconds"
    scores: dict[str, list[float | None]]  # only those that were taken on the same text
    advice: list[str]  # lines on scores that are left out, and how to get ones that compare
    plot: str | None  # the PNG file; None if the runs share no bits per byte
    groups: dict[str, list[str]]  # the runs that differ only in their seed
    # By score and group: its "difference" from the first group's, the "interval" and the "verdict".
    verdicts: dict[str, dict[str, dict[str, Any]]]
    tables: list[dict[str, list[str]]] = field(repr=False)  # as printed, with a cell for each group


@operation(CompareOptions)
def compare(options: CompareOptions) -> Compared:
    """Return the settings in which runs differ, and their scores on the same text.

    `runs` are paths or `Run`s, and may still be training. Their bits per byte are plotted in `out`.

    >>> size = {"steps": 2, "seq_len": 32, "batch_size": 2, "layers": 1}
    >>> runs = [shardmill.train("shards/web", lr=lr, **size) for lr in (0.01, 0.02)]
    >>> compared = shardmill.compare(runs, out="rates.png")
    >>> compared.settings
    {'lr': ['0.01', '0.02']}
    >>> len(compared.scores["bits per byte"])
    2
    """
    # These import torch, which --help should not wait for.
    from shardmill.runs.comparison import Comparison, LoggedRun
    from shardmill.runs.plots import plot_comparison
    from shardmill.runs.study_results import runs_in
    from shardmill.storage.atomic import write_atomically

    runs = list(dict.fromkeys(run for path in options.runs for run in runs_in(path)))
    comparison = Comparison([LoggedRun(run) for run in runs])
    if curves := comparison.curves():
        options.out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(options.out, plot_comparison(curves))
    return Compared(
        runs=list(map(str, runs)),
        settings=comparison.settings(),
        progress=comparison.progress(),
        scores=comparison.scores(),
        advice=comparison.advice(),
        plot=str(options.out) if curves else None,
        groups={group.name: list(map(str, group.of(runs))) for group in comparison.groups},
        verdicts={
            label: {
                group.name: verdict._asdict()
                for group, verdict in zip(comparison.groups, verdicts, strict=True)
                if verdict
            }
            for label, verdicts in comparison.verdicts().items()
        },
        tables=comparison.tables(),
    )


def print_comparison(compared: Compared, options: CompareOptions) -> None:
    print(side_by_side(list(compared.groups), compared.tables))
    if compared.advice:
        report("\n" + printable("\n".join(compared.advice)))
    if compared.plot:
        say(f"bits per byte are plotted in {compared.plot}")
