"""Times the commands when they have next to nothing to do."""

import statistics
import sys
from pathlib import Path

from benchmarks.corpus import documents
from benchmarks.jobs import in_turns, prep
from benchmarks.measure import measure
from benchmarks.table import Row

_COMMANDS = ("prep", "retokenize", "shardmill", "train", "shardmill generate", "shardmill evaluate")


def run(corpus: Path, work: Path) -> list[Row]:
    text = "\n\n".join(documents(min(corpus.glob("*.parquet"))))
    first_megabyte = text.encode()[:1_000_000].decode(errors="ignore")
    (work / "small.txt").write_bytes(first_megabyte.encode())
    seconds = {
        "`--help`, the slowest command's": max(
            _seconds("-m", *c.split(), "--help") for c in _COMMANDS
        ),
        "`info`": _seconds("-m", "shardmill", "info", work / "gpt2"),
        "prep, GPT-2, a file of 1 MB": in_turns(work, prep(work / "small.txt"))[0].seconds,
    }
    floor = _seconds("-c", "import numpy")
    return [
        Row(
            job,
            f"{taken:.2f} s",
            "importing NumPy",
            f"{floor:.2f} s",
            f"{taken / floor:.1f}x the time",
        )
        for job, taken in seconds.items()
    ]


def _seconds(*arguments: object) -> float:
    return statistics.median(measure([sys.executable, *arguments]).seconds for _ in range(5))
