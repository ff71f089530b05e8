import sys

import numpy as np
import pytest

from benchmarks.measure import measure
from tests.commands import write_jsonl, write_llmc
from tests.marks import soak
from tests.references import prose

WITH_OWN_PEAK = """
import atexit, re
from shardmill.cli.main import main
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
main()
"""
WITH_SMALL_TASKS = """
from shardmill.cli.main import main
from shardmill.jobs import tasks
tasks._LARGEST_TASK = 256 << 10
main()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("python", "sizes"),
    [
        (["-c", WITH_SMALL_TASKS], [(4, 8), (8, 28)]),
        soak(["-m", "shardmill"], [(8, 40), (24, 40)]),
    ],
    ids=["small tasks", "usual tasks"],
)
def test_memory_does_not_grow_with_the_corpus(tmp_path, fitted, python, sizes):
    """A size is a number of files, and of copies of the text in each.

    Both sizes are past that at which segments stop growing, which small tasks reach sooner.
    """
    text, peaks = write_jsonl(tmp_path / "text.jsonl", prose(2000)).read_bytes(), []
    for files, copies in sizes:
        source, first, second = (tmp_path / f"{name}{files * copies}" for name in "abc")
        source.mkdir()
        for number in range(files):
            (source / f"{number}.jsonl").write_bytes(text * copies)  # links would be read once
        commands = (
            ["prep", source, "--out", first, "--tokenizer", fitted],
            ["retokenize", first, second, fitted],
        )
        runs = [measure([sys.executable, *python, *words, "--workers", 2]) for words in commands]
        peaks.append([run.peak_bytes for run in runs])
    fewer, more = (files * copies * len(text) for files, copies in sizes)
    for small, large in zip(*peaks, strict=True):
        # With the usual tasks, the peak varies by 40 MB with how a worker's two threads overlap.
        assert large - small < (more - fewer) / 10


@pytest.mark.slow
def test_curates_driver_holds_nothing_for_each_document(tmp_path):
    """Half of the documents are copies, so that removing and reporting count too."""
    test_set, peaks = write_jsonl(tmp_path / "test.jsonl", prose(20)), []
    for count in (400_000, 1_300_000):
        tokens = np.random.default_rng(0).integers(1000, 30_000, (count // 2, 12), "<u2")
        tokens[:, 0] = 50256
        source = write_llmc(tmp_path / f"{count}.bin", np.tile(tokens.ravel(), 2))
        flags = [
            "--dedup",
            "near",
            "--decontaminate",
            test_set,
            "--shuffle",
            "--max-tokens",
            4 * count,
        ]
        flags += ["--tokenizer", "gpt2", "--workers", 2, "--out", tmp_path / f"out{count}"]
        measured = measure([sys.executable, "-c", WITH_OWN_PEAK, "curate", source, *flags])
        assert f"removed {count // 2:,} exact duplicate" in measured.stdout
        assert measured.peak_bytes < 600e6
        peaks.append(int(measured.stdout.split()[-1]) * 1024)
    assert peaks[1] - peaks[0] < 8 * 900_000
