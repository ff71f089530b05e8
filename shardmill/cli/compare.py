"""`shardmill compare`."""

from collections.abc import Sequence

from shardmill.cli.command import Parser, local_path
from shardmill.console import say, side_by_side
from shardmill.errors import SettingError
from shardmill.storage.atomic import write_atomically

_ABOUT = (
    "Print the settings in which runs differ and their results, and plot their bits per byte "
    "against text and against time."
)


def main(prog: str, arguments: Sequence[str]) -> None:
    parser = Parser(prog, _ABOUT)
    parser.add_argument("runs", type=local_path, nargs="+", metavar="RUN")
    about = "the plot (compare.png)"
    parser.add_argument("--out", type=local_path, default="compare.png", metavar="PNG", help=about)
    args = parser.parse_args(arguments)
    if args.out.suffix.lower() != ".png":
        raise SettingError(f"--out is the plot, so its name ends in .png. This is {args.out}")

    from shardmill.training.comparison import RunRecord, differing_settings, results
    from shardmill.training.plots import plot_comparison

    by_name = {str(run): RunRecord(run) for run in args.runs}
    records = list(by_name.values())
    tables = [differing_settings(records), results(records)]
    print(side_by_side(list(by_name), [table for table in tables if table]))
    if curves := {name: record.curve for name, record in by_name.items() if record.curve}:
        args.out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(args.out, plot_comparison(curves))
        say(f"bits per byte are plotted in {args.out}")
