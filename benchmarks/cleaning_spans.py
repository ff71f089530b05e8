"""Times curate --dedup-spans beside prep, on text with few repeats and on text with many."""

import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import shardmill
from benchmarks.corpus import all_documents, ten_copies
from benchmarks.curating import compile_kernels, curate, made_distinct
from benchmarks.jobs import in_turns, prep, times_row
from benchmarks.table import Row

_PAGES_WITH_PASSAGE = 1_000_000


def run(corpus: Path, work: Path) -> Iterator[Row]:
    compile_kernels(work, curate(work / "gpt2", "--dedup-spans"))
    texts = list(all_documents(corpus))
    yield _beside_prep("the corpus", corpus, work)
    yield _beside_prep("ten copies", ten_copies(corpus, "parquet", work), work)

    passage = " ".join(max(texts, key=len).split()[:100])
    made = {
        "ten times the distinct text": made_distinct(texts),
        "one passage on a million pages": (
            {"text": f"Page {number}: {passage}"} for number in range(_PAGES_WITH_PASSAGE)
        ),
    }
    for name, rows in made.items():
        folder = _as_parquet(rows, work / "spans-text")
        yield _beside_prep(name, folder, work)
        shutil.rmtree(folder)


def _beside_prep(name: str, text: Path, work: Path) -> Row:
    shards = work / "spans-gpt2"
    shardmill.prepare(text, shards, val_fraction=0)  # a passage in val would leave no train
    prepared, cut = in_turns(work, prep(text), curate(shards, "--dedup-spans"))
    shutil.rmtree(shards)
    return times_row(f"curate, repeated spans, {name}", cut, "prep, GPT-2", prepared)


def _as_parquet(rows: Iterable[dict[str, str]], folder: Path) -> Path:
    folder.mkdir()
    table = pa.table({"text": pa.array((row["text"] for row in rows), pa.large_string())})
    pq.write_table(table, folder / "text.parquet", row_group_size=1000)
    return folder
