"""Measures the loader: its speed beside nanoGPT's get_batch, its padding, and its memory.

Each probe runs in a process of its own, and prints its figures as JSON.
"""

import gc
import itertools
import json
import os
import random
import resource
import shutil
import statistics
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import shardmill
from benchmarks.measure import measure_module
from benchmarks.shards import write_shard
from benchmarks.table import Row
from shardmill.console import byte_size, short
from shardmill.shards.formats import llmc

ROWS, SEQ_LEN = 64, 1024  # the defaults of `Loader`
LARGE_BYTES = 2_000_000_000  # about four times what the loader maps into memory
SPARSE_SHARD_TOKENS = 100_000_000
MEMORY_PROBE_ROWS = 32
VARIANTS: dict[str, dict[str, Any]] = {
    "default settings": {},
    '`packing="best-fit"`': {"packing": "best-fit"},
    "`mmap=False`": {"mmap": False},
}
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "RAYON_NUM_THREADS", "FASTOKENS_BPE_THREADS"), "1")


def run(corpus: Path, work: Path) -> Iterator[Row]:
    """Yield the rows on padding and memory. `headlines` yields those on speed."""
    dataset = work / "gpt2"
    with tempfile.TemporaryDirectory(dir=work) as scratch:
        yield _padding(dataset)
        yield from _scale(dataset, Path(scratch))
        yield _streaming(Path(scratch))


def speed_rows(dataset: Path, work: Path) -> Iterator[Row]:
    with tempfile.TemporaryDirectory(dir=work) as scratch:
        large, size = _large_dataset(dataset, Path(scratch)), byte_size(LARGE_BYTES)
        for variant in VARIANTS:
            yield _speed_row(f"`Loader` on {size}, {variant}", _probe("warm", large, variant))
        job = f"`Loader` on {size}, default settings, from a cold disk"
        yield _speed_row(job, _probe("cold", large))
    size = byte_size(sum(path.stat().st_size for path in dataset.glob("*_train_*.bin")))
    job = f"`Loader` on the corpus's {size} of shards, default settings, from a cold disk"
    yield _speed_row(job, _probe("cold", dataset))


def _speed_row(job: str, rates: dict[str, float]) -> Row:
    return Row(
        job=job,
        ours=f"{short(rates['ours'])} tokens/s",
        peer="nanoGPT-style `get_batch`",
        theirs=f"{short(rates['nanogpt'])} tokens/s",
        ratio=f"{rates['ours'] / rates['nanogpt']:.1f}x",
    )


def _large_dataset(dataset: Path, scratch: Path) -> Path:
    """Repeat a dataset's tokens, in shards of prep's default size with an index and checksums."""
    tokens = shardmill.open(dataset).tokens
    head = tokens.read(0, min(len(tokens), 10**8))
    bare, large = scratch / "bare", scratch / "large"
    bare.mkdir()
    write_shard(bare / "bare_train_000001.bin", np.resize(head, LARGE_BYTES // head.itemsize))
    flags = ["--to", "llmc", "--shard-size", "100M", "--tokenizer", "gpt2"]
    measure_module("shardmill", "convert", bare, large, *flags)
    shutil.rmtree(bare)
    os.sync()
    return large


def _padding(dataset: Path) -> Row:
    found = _probe("padding", dataset)
    return Row(
        "Best-fit at 2,048 tokens, one epoch",
        f"{found['targets']:,} targets, {found['padding']:.2%} padding",
        "the dataset",
        f"{found['tokens']:,} tokens",
        f"{found['targets'] / found['tokens']:.2%} kept",
    )


def _scale(dataset: Path, scratch: Path) -> Iterator[Row]:
    tokens = shardmill.open(dataset).tokens
    head = tokens.read(0, min(len(tokens), 8192))
    large = _probe("scale", _sparse(scratch, 1000, head), env=_ONE_THREAD)
    small = _probe("scale", _sparse(scratch, 1, head), env=_ONE_THREAD)
    yield Row(
        "First batch of 100B tokens in 1,000 sparse shards, 256 open files at most",
        f"{large['seconds']:.3f} s after the imports",
        "one such shard",
        f"{small['seconds']:.3f} s",
        "",
    )
    grown, limit = large["grown"], large["limit"]
    job = "Growth in memory over 50,000 batches of those"
    yield Row(
        job, byte_size(grown), "the limit on memory maps", byte_size(limit), f"{grown / limit:.0%}"
    )


def _streaming(scratch: Path) -> Row:
    large = _probe("stream", _text(scratch, 10**7), env=_ONE_THREAD)["peak"]
    small = _probe("stream", _text(scratch, 10**4), env=_ONE_THREAD)["peak"]
    job = "Memory to stream all of 10M short rows"
    return Row(job, byte_size(large), "10K rows", byte_size(small), f"{large / small:.2f}x")


def _sparse(scratch: Path, shards: int, head: np.ndarray) -> Path:
    """Write llm.c shards that begin with real tokens, and go on with a hole that takes no disk."""
    folder = scratch / f"sparse{shards}"
    folder.mkdir()
    header = llmc.header(SPARSE_SHARD_TOKENS, head.dtype)
    for number in range(shards):
        with open(folder / f"sparse_train_{number:06}.bin", "wb") as file:
            file.write(header + head.tobytes())
            file.truncate(len(header) + SPARSE_SHARD_TOKENS * head.itemsize)
    return folder


def _text(scratch: Path, rows: int) -> Path:
    import pyarrow as pa
    import pyarrow.parquet as pq

    path, group = scratch / f"{rows}.parquet", min(rows, 100_000)
    with pq.ParquetWriter(path, pa.schema({"text": pa.string()})) as writer:
        for first in range(0, rows, group):
            texts = [f"Row {n // 10_000} {n % 10_000}" for n in range(first, first + group)]
            writer.write_table(pa.table({"text": texts}))
    return path


def _probe(name: str, *arguments: object, env: dict[str, str] | None = None) -> dict[str, Any]:
    measured = measure_module("benchmarks.loader", name, *arguments, env=env)
    return json.loads(measured.stdout) | {"peak": measured.peak_bytes}


def _nanogpt_batches(dataset: str) -> Iterator[tuple[Any, Any]]:
    """Make batches as nanoGPT does: a new memory map, random offsets, and two tensors a row.

    nanoGPT reads one file, so each batch comes from one random shard. These are the loader's
    own files and not copies, since how a file entered the page cache changes the cost of a read.
    """
    import torch

    shards = sorted(Path(dataset).glob("*_train_*.bin"))
    while True:
        data = np.memmap(random.choice(shards), np.uint16, "r", offset=1024)
        offsets = torch.randint(len(data) - SEQ_LEN, (ROWS,))
        x = [torch.from_numpy(data[i : i + SEQ_LEN].astype(np.int64)) for i in offsets]
        y = [torch.from_numpy(data[i + 1 : i + 1 + SEQ_LEN].astype(np.int64)) for i in offsets]
        yield torch.stack(x), torch.stack(y)


def _tokens_per_second(batches: Iterator[Any], count: int) -> float:
    started = time.perf_counter()
    deque(itertools.islice(batches, count), maxlen=0)
    return count * ROWS * SEQ_LEN / (time.perf_counter() - started)


def _probe_warm(dataset: str, variant: str) -> dict[str, float]:
    """Return the median rates with the data in the page cache.

    The two take turns, so that a drift in the machine's speed favours neither.
    """
    deque(shardmill.open(dataset).tokens.chunks(), maxlen=0)
    loader, get_batch = shardmill.Loader(dataset, **VARIANTS[variant]), _nanogpt_batches(dataset)
    assert next(loader).x.shape == next(get_batch)[0].shape
    ours, nanogpt = [], []
    for _ in range(25):
        ours.append(_tokens_per_second(loader, 256))
        nanogpt.append(_tokens_per_second(get_batch, 256))
    return {"ours": statistics.median(ours), "nanogpt": statistics.median(nanogpt)}


def _probe_cold(dataset: str) -> dict[str, float]:
    """Return the median rates over rounds that each begin with an empty page cache and new rows."""
    os.sync()  # only pages that are on the disk can be dropped
    ours, nanogpt = [], []
    for seed in range(7):
        _drop_from_page_cache(dataset)
        nanogpt.append(_tokens_per_second(_nanogpt_batches(dataset), 64))
        _drop_from_page_cache(dataset)
        with shardmill.Loader(dataset, seed=seed) as loader:
            ours.append(_tokens_per_second(loader, 64))
        del loader  # pages that are still mapped would stay in the cache
        gc.collect()
    return {"ours": statistics.median(ours), "nanogpt": statistics.median(nanogpt)}


def _drop_from_page_cache(dataset: str) -> None:
    for path in Path(dataset).rglob("*.bin*"):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _use_one_core() -> None:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def _probe_padding(dataset: str) -> dict[str, float]:
    loader = shardmill.Loader(dataset, seq_len=2048, packing="best-fit", epochs=1)
    targets = rows = 0
    for batch in loader:
        targets += int((batch.y >= 0).sum())
        rows += int((batch.row_id >= 0).sum())
    tokens = loader.sources[0].data.num_tokens
    return {"tokens": tokens, "targets": targets, "padding": 1 - targets / (rows * 2048)}


def _probe_scale(folder: str) -> dict[str, float]:
    _use_one_core()
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    from shardmill import Loader
    from shardmill.loader.fetch.mapped import BUDGET_BYTES

    started = time.perf_counter()
    loader = Loader(folder, seq_len=SEQ_LEN, batch_size=MEMORY_PROBE_ROWS)
    next(loader)
    seconds = time.perf_counter() - started
    before = psutil.Process().memory_info().rss
    deque(itertools.islice(loader, 50_000), maxlen=0)
    grown = psutil.Process().memory_info().rss - before
    return {"seconds": seconds, "grown": grown, "limit": BUDGET_BYTES}


def _probe_stream(path: str) -> dict[str, float]:
    from shardmill.loader.text_loader import TextLoader

    _use_one_core()
    tokenizer = shardmill.load_tokenizer("gpt2")
    loader = TextLoader(
        {path: 1}, tokenizer, seq_len=SEQ_LEN, batch_size=MEMORY_PROBE_ROWS, epochs=1
    )
    return {"batches": sum(1 for _ in loader)}


if __name__ == "__main__":
    probes = {
        "warm": _probe_warm,
        "cold": _probe_cold,
        "padding": _probe_padding,
        "scale": _probe_scale,
        "stream": _probe_stream,
    }
    print(json.dumps(probes[sys.argv[1]](*sys.argv[2:])))
