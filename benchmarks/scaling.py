"""prep's time and memory from one copy of the corpus to ten, in three forms."""

from pathlib import Path

from benchmarks.corpus import in_form, ten_copies
from benchmarks.jobs import Timed, in_turns, prep, slower
from benchmarks.table import Row

_FORMS = {"parquet": "Parquet", "jsonl": "JSONL", "jsonl.zst": "`.jsonl.zst`"}


def run(corpus: Path, work: Path) -> list[Row]:
    programs = []
    for form in _FORMS:
        one = in_form(corpus, form, work)
        programs += [prep(one), prep(ten_copies(one, form, work))]
    runs = in_turns(work, *programs)
    pairs = zip(_FORMS.values(), runs[::2], runs[1::2], strict=True)
    rows = [growth(f"prep from {name}", one, ten) for name, one, ten in pairs]
    return [*rows, slower("prep from JSONL, ten copies", runs[3], "from Parquet", runs[1])]


def growth(job: str, one: Timed, ten: Timed) -> Row:
    memory = ten.measured.peak_bytes / one.measured.peak_bytes
    ratio = f"{ten.seconds / one.seconds:.1f}x the time, {memory:.2f}x the memory"
    return Row(f"{job}, ten copies", str(ten), "one copy", str(one), ratio)
