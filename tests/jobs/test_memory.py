import shutil
import sys

import numpy as np
import pytest

from benchmarks import jobs
from benchmarks.measure import measure
from tests.commands import write_jsonl, write_llmc
from tests.references import prose

WITH_OWN_PEAK = """
import atexit, re
from shardmill.cli.main import main
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
main()
"""


@pytest.mark.slow
def test_memory_does_not_grow_with_the_corpus(tmp_path, fitted):
    """Both sizes are past that at which segments stop growing."""
    text = write_jsonl(tmp_path / "text.jsonl", prose(2000))
    text.write_bytes(text.read_bytes() * 40)
    peaks = []
    for copies in (8, 24):
        source, first, second = (tmp_path / f"{name}{copies}" for name in "abc")
        source.mkdir()
        for number in range(copies):
            shutil.copyfile(text, source / f"{number}.jsonl")  # links would be read once
        runs = jobs.prep(source, fitted)(first), jobs.retokenize(first, fitted)(second)
        peaks.append([run.measured.peak_bytes for run in runs])
    for small, large in zip(*peaks, strict=True):
        # The peak varies by 40 MB with how a worker's two threads overlap.
        assert large - small < 16 * text.stat().st_size / 10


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
