"""The flags that all jobs share. Importing this costs nothing, so that --help is quick."""

from shardmill.console import Parser, count


def add_job_flags(parser: Parser, *, tokenizes: bool = True) -> None:
    group = parser.add_argument_group("running")
    add = group.add_argument
    add("--workers", type=count, metavar="N", help="default: one for each usable core")
    add("--ray", metavar="ADDRESS", help="run on this Ray cluster: HOST:PORT, or auto")
    add("--overwrite", action="store_true", help="replace what an earlier job wrote at the output")
    if tokenizes:
        about = "reference leaves the fast engine out; the tokens are the same"
        add("--engine", choices=["auto", "reference"], default="auto", help=about)
    else:
        parser.set_defaults(engine="auto")
