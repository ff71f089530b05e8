"""Measures how prep's time and memory grow from one copy of the corpus to ten, in three formats."""

from pathlib import Path

from benchmarks.corpus import in_form, ten_copies
from benchmarks.jobs import Timed, in_turns, prep, time_ratio_row
from benchmarks.table import Row

_FORMS = {"parquet": "Parquet", "jsonl": "JSONL", "jsonl.zst": "`.jsonl.zst`"}


def run(corpus: Path, work: Path) -> list[Row]:
    programs = []
    for form in _FORMS:
        one = in_form(corpus, form, work)
        programs += [prep(one), prep(ten_copies(one, form, work))]
    runs = in_turns(work, *programs)
    one_copy, ten_times = runs[::2], runs[1::2]
    pairs = zip(_FORMS.values(), one_copy, ten_times, strict=True)
    rows = [growth_row(f"prep from {name}", one, ten) for name, one, ten in pairs]
    parquet, jsonl, _ = ten_times
    return [*rows, time_ratio_row("prep from JSONL, ten copies", jsonl, "from Parquet", parquet)]


def growth_row(job: str, one: Timed, ten: Timed) -> Row:
    memory = ten.measured.peak_bytes / one.measured.peak_bytes
    ratio = f"{ten.seconds / one.seconds:.1f}x the time, {memory:.2f}x the memory"
    return Row(f"{job}, ten copies", str(ten), "one copy", str(one), ratio)
