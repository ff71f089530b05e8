"""Runs the benchmarks and writes their results as one table. Run nothing else meanwhile."""

import compileall
import importlib
import os
import platform
import re
import tempfile
from pathlib import Path

import psutil

import shardmill
from benchmarks.corpus import embedded_corpus
from benchmarks.measure import measure_module
from benchmarks.table import markdown
from shardmill import ShardmillError
from shardmill.cli.dispatch import run_command
from shardmill.cli.parser import Parser
from shardmill.console import byte_size, say

# Each is a module with `run(corpus, work)`, which finds the corpus as GPT-2 shards in `work/gpt2`.
NAMES = [
    "headlines", "fitting", "training", "startup", "preparing", "other_tokenizers", "retokenizing",
    "curating", "cleaning_rules", "cleaning_classifier", "cleaning_top", "cleaning_spans",
    "scaling", "hub", "loader", "remote", "learning",
]  # fmt: skip


def main() -> None:
    parser = Parser("python -m benchmarks", __doc__)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(NAMES)}")
    parser.add_argument("--corpus", type=Path, help="a folder of Parquet with a text column")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks.md"))
    flags = parser.parse_args()
    for name in set(flags.names).difference(NAMES):
        parser.error(f"there is no benchmark {name}")
    if flags.corpus and not any(flags.corpus.glob("*.parquet")):
        raise ShardmillError(f"{flags.corpus} has no .parquet files")

    # pip compiled the peers to bytecode. Do the same for us, in case Python is set not to.
    compileall.compile_dir(Path(shardmill.__file__).parent, quiet=1)
    flags.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=flags.out.parent.resolve()) as scratch:
        work = Path(scratch)
        corpus = flags.corpus.resolve() if flags.corpus else embedded_corpus(work)
        summary = measure_module("prep", corpus, "--out", work / "gpt2").stdout
        heading = f"{_hardware()}. Corpus: {summary.splitlines()[0].rpartition(': ')[2]}.\n\n"
        rows = []
        for name in flags.names or NAMES:
            say(f"measuring {name}")
            for row in importlib.import_module(f"benchmarks.{name}").run(corpus, work):
                rows.append(row)
                # Write after every row, so that a later failure loses no result.
                flags.out.write_text(heading + markdown(rows) + "\n")
    print(flags.out.read_text())


def _hardware() -> str:
    cpus = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpus.read_text()) if cpus.exists() else None
    memory = byte_size(psutil.virtual_memory().total)
    system = f"{platform.system()}, Python {platform.python_version()}"
    return (
        f"{os.cpu_count()} cores of {model[1] if model else platform.machine()}, {memory}, {system}"
    )


if __name__ == "__main__":
    run_command(main)
