import shutil

import pytest

from benchmarks import jobs
from tests.commands import write_jsonl
from tests.references import prose


@pytest.mark.slow
def test_memory_does_not_grow_with_the_corpus(tmp_path, fitted):
    """Both sizes are past that at which steps stop growing."""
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
        assert large < 1.25 * small
