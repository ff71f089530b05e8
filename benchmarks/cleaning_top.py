"""Times curate --top and --where beside prep, on ten copies that have a score."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import xxhash

import shardmill
from benchmarks.corpus import ten_copies
from benchmarks.curating import curate
from benchmarks.jobs import in_turns, prep, times_row
from benchmarks.table import Row

_CHOICES = (["--top", "quality:0.1"], ["--where", "quality > 0.5"])


def run(corpus: Path, work: Path) -> Iterator[Row]:
    text, shards = ten_copies(corpus, "parquet", work), work / "scored-ten"
    shardmill.score(shardmill.prepare(text, shards), {"quality": _random_scores})
    prepared, *runs = in_turns(work, prep(text), *(curate(shards, *flags) for flags in _CHOICES))
    shutil.rmtree(shards)
    for flags, own in zip(_CHOICES, runs, strict=True):
        yield times_row(f"curate `{' '.join(flags)}`, ten copies", own, "prep, GPT-2", prepared)


def _random_scores(texts: list[str]) -> list[float]:
    return [xxhash.xxh32_intdigest(text.encode()) / 2**32 for text in texts]
