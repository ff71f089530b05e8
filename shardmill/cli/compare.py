"""`shardmill compare`."""

from collections.abc import Sequence

from shardmill.cli.command import Parser, local_path
from shardmill.console import printable, report, say, side_by_side
from shardmill.errors import SettingError
from shardmill.storage.atomic import write_atomically

_ABOUT = (
    "Print the settings in which runs differ and their scores on the same text, and plot their "
    "bits per byte against text and against time."
)


def main(prog: str, arguments: Sequence[str]) -> None:
    parser = Parser(prog, _ABOUT)
    parser.add_argument("runs", type=local_path, nargs="+", metavar="RUN")
    about = "the plot (compare.png)"
    parser.add_argument("--out", type=local_path, default="compare.png", metavar="PNG", help=about)
    args = parser.parse_args(arguments)
    if args.out.suffix.lower() != ".png":
        raise SettingError(f"--out is the plot, so its name ends in .png. This is {args.out}")

    from shardmill.runs.comparison import Comparison, RunRecord
    from shardmill.training.callbacks.plots import plot_comparison

    runs = list(dict.fromkeys(args.runs))
    comparison = Comparison([RunRecord(run) for run in runs])
    print(side_by_side(list(map(str, runs)), comparison.tables()))
    if advice := comparison.advice():
        report("\n" + printable("\n".join(advice)))
    if curves := comparison.curves():
        args.out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(args.out, plot_comparison(curves))
        say(f"bits per byte are plotted in {args.out}")
