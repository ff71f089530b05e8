"""Times curate beside datatrove's MinHash, beside prep and on ten times the data. Times search."""

import json
import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import shardmill
from benchmarks.corpus import all_documents, ten_copies
from benchmarks.jobs import Program, Timed, in_turns, ours, prep, times_row
from benchmarks.measure import measure, measure_module
from benchmarks.table import Row
from shardmill.console import byte_size
from shardmill.jobs.executors import ONE_THREAD

# datatrove's MinHash fails with the xxhash that we pin, so it gets an environment of its own.
_DATATROVE = ["datatrove==0.10.1", "xxhash<4", "spacy", "pyarrow", "orjson", "regex", "tokenizers"]
_ITEMS, _ITEM_WORDS, _QUOTED = 10_000, 150, 100  # about the size of HellaSwag's validation set


def run(corpus: Path, work: Path) -> list[Row]:
    texts = list(all_documents(corpus))
    jobs = {
        "near dedup": ["--dedup", "near"],
        "decontamination": ["--decontaminate", _test_set(texts, work / "test.jsonl")],
        "a shuffle": ["--shuffle"],
    }
    one, distinct = work / "gpt2", work / "ten-distinct"
    shardmill.prepare(made_distinct(texts), distinct)
    on_one = [curate(one, *flags) for flags in jobs.values()]
    on_ten = [curate(distinct, *flags) for flags in jobs.values()]
    compile_kernels(work, *on_one)
    prepared, *runs = in_turns(work, prep(corpus), *on_one, *on_ten)
    small_runs, large_runs = runs[: len(jobs)], runs[len(jobs) :]

    rows = []
    for job, small, large in zip(jobs, small_runs, large_runs, strict=True):
        rows.append(times_row(f"curate, {job}", small, "prep, GPT-2", prepared))
        rows.append(
            times_row(f"curate, {job}, ten times the documents", large, "the corpus", small)
        )
    shutil.rmtree(distinct)
    return [*rows, *_many_copies(texts, work), *_search(corpus, work)]


def curate(source: Path, *flags: object) -> Program:
    return lambda out: ours(out, "shardmill", "curate", source, "--out", out, *flags)


def compile_kernels(work: Path, *programs: Program) -> None:
    """Run each program once without timing it, to fill numba's cache."""
    for program in programs:
        with tempfile.TemporaryDirectory(dir=work) as out:
            program(Path(out))


def _test_set(texts: list[str], path: Path) -> Path:
    """Write a test set of random words from the corpus, with a few items that quote it."""
    rng = random.Random(0)
    words = " ".join(rng.choices(texts, k=1000)).split()
    items = [rng.choices(words, k=_ITEM_WORDS) for _ in range(_ITEMS)]
    items += [text.split()[:_ITEM_WORDS] for text in rng.choices(texts, k=_QUOTED)]
    path.write_text("".join(json.dumps({"text": " ".join(item)}) + "\n" for item in items))
    return path


def made_distinct(texts: list[str]) -> Iterator[dict[str, str]]:
    """Yield the corpus, and nine versions with each document's words in another order."""
    yield from ({"text": text} for text in texts)
    rng = random.Random(0)
    for _ in range(9):
        for text in texts:
            words = re.findall(r"\s*\S+", text)
            rng.shuffle(words)
            yield {"text": "".join(words)}


def near_dedup_beside_datatrove(corpus: Path, work: Path) -> Row:
    own = curate(work / "gpt2", "--dedup", "near")
    compile_kernels(work, own)
    texts = list(all_documents(corpus))
    near, theirs, ratio = beside_datatrove(own, "minhash_peer.py", texts, work)
    return Row("curate, near dedup", near, "datatrove's four MinHash stages", theirs, ratio)


def datatrove_program(name: str, work: Path) -> list[Path]:
    """Return the command that runs one of the programs here, with datatrove and spaCy.

    DATATROVE_PYTHON may name a Python that has them. Otherwise they are installed under `work`.
    """
    environment = work / "datatrove"
    python = Path(os.environ.get("DATATROVE_PYTHON") or environment / "bin/python")
    if not os.environ.get("DATATROVE_PYTHON") and not python.exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        install = [environment / "bin/pip", "install", "--quiet", *_DATATROVE]
        subprocess.run(install, check=True, capture_output=True)
    return [python, Path(__file__).with_name(name)]


def beside_datatrove(
    own: Program, peer: str, texts: list[str], work: Path, copies: int = 1
) -> tuple[str, str, str]:
    """Time our program on so many copies of `texts`. Return its result, the peer's and the ratio.

    datatrove is slow, so it gets every tenth document of one copy. Its time, less that to start, is
    then scaled up by the bytes of text.
    """
    program = datatrove_program(peer, work)

    def datatrove(part: list[str]) -> Program:
        folder = Path(tempfile.mkdtemp(dir=work))
        for number in range(2):
            pq.write_table(pa.table({"text": part[number::2]}), folder / f"{number}.parquet")
        return lambda out: Timed(measure([*program, folder, out], ONE_THREAD), 0)

    peers = datatrove(["one two three four five six"] * 4), datatrove(texts[::10])
    timed, start, theirs = in_turns(work, own, *peers)
    scale = sum(len(text.encode()) for text in texts) / sum(len(t.encode()) for t in texts[::10])
    seconds = start.seconds + (theirs.seconds - start.seconds) * scale * copies
    peak = byte_size(theirs.measured.peak_bytes)
    result = f"{seconds:.1f} s, {peak} (scaled from {theirs.seconds:.1f} s)"
    return str(timed), result, f"{seconds / timed.seconds:.1f}x as fast"


def _many_copies(texts: list[str], work: Path) -> Iterator[Row]:
    text = " ".join(max(texts, key=len).split()[:100])
    for kind, ending in {"copies of one document": "", "near copies of one": " {}"}.items():
        sources = [work / f"copies-{count}" for count in (250_000, 1_000_000)]
        for source, count in zip(sources, (250_000, 1_000_000), strict=True):
            rows = ({"text": text + ending.format(number)} for number in range(count))
            shardmill.prepare(rows, source, val_fraction=0, overwrite=True)
        few, many = in_turns(work, *(curate(source, "--dedup", "near") for source in sources))
        yield times_row(f"curate, near dedup, a million {kind}", many, "a quarter of them", few)


def _search(corpus: Path, work: Path) -> Iterator[Row]:
    ten = work / "ten-gpt2"
    measure_module("prep", ten_copies(corpus, "parquet", work), "--out", ten)
    size = json.loads((ten / "manifest.json").read_bytes())["counts"]["text_bytes"]
    command = ["shardmill", "search", ten, "in the same way as", "--workers", 2]
    os.sync()
    for flags in ([], ["--ignore-case"]):
        runs = [measure_module(*command, *flags) for _ in range(3)]
        seconds = statistics.median(run.seconds for run in runs)
        own = f"{seconds:.1f} s, {byte_size(max(run.peak_bytes for run in runs))}"
        job = " ".join(["search", *(f"`{flag}`" for flag in flags)]) + ", ten copies"
        yield Row(
            job, own, "its text", byte_size(size), f"{byte_size(size / seconds / 2)}/s a core"
        )
