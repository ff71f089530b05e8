"""The loader: speed beside nanoGPT's get_batch, padding, 100B tokens, and streaming's memory.

Each probe runs in a process of its own, on one core, and prints its figures as JSON.
"""

import itertools
import json
import os
import resource
import statistics
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import shardmill
from benchmarks.measure import measure
from benchmarks.shards import write_shard
from benchmarks.table import Row
from shardmill.console import byte_size, short
from shardmill.shards.formats import llmc
from shardmill.shards.stream import Extent

ROWS, SEQ_LEN = 32, 1024
SPARSE_SHARD_TOKENS = 100_000_000
LARGE_BYTES = 4_000_000_000


def run(corpus: Path, work: Path) -> list[Row]:
    dataset, batches = work / "gpt2", f"Batches of {ROWS} x {SEQ_LEN}"
    with tempfile.TemporaryDirectory(dir=work) as scratch:
        large = _repeated(dataset, Path(scratch))
        size = byte_size(LARGE_BYTES)
        return [
            *_speed(f"{batches} in one core's CPU time", "speed", dataset),
            *_speed(f"The same from {size}, past the budget", "large", large),
            *_speed(f"The same {size} from a cold disk, in wall time", "cold", large),
            _padding(dataset),
            *_scale(dataset, Path(scratch)),
            *_streaming(Path(scratch)),
        ]


def _speed(job: str, probe: str, dataset: Path) -> Iterator[Row]:
    rates = _probe(probe, dataset)["rates"]
    theirs = rates.pop("nanogpt")
    for name, ours in rates.items():
        yield Row(
            f"{job}, {name}",
            f"{short(ours)} tokens/s",
            "nanoGPT-style `get_batch`",
            f"{short(theirs)} tokens/s",
            f"{ours / theirs:.1f}x",
        )


def _repeated(dataset: Path, scratch: Path) -> Path:
    """One large shard with checksums, of the dataset's tokens over and over."""
    tokens = shardmill.open(dataset).tokens
    head = tokens.read(0, min(len(tokens), 10**8))
    bare, large = scratch / "large.bin", scratch / "large.npy"
    write_shard(bare, np.resize(head, LARGE_BYTES // head.itemsize))
    measure([sys.executable, "-m", "shardmill", "convert", bare, large, "--to", "npy"])
    bare.unlink()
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
    large, small = (_probe("scale", _sparse(scratch, shards, head)) for shards in (1000, 1))
    yield Row(
        "First batch of 100B tokens in 1,000 sparse shards, 256 open files at most",
        f"{large['seconds']:.3f} s after the imports",
        "one such shard",
        f"{small['seconds']:.3f} s",
        "",
    )
    grown, budget = large["grown"], large["budget"]
    job = "Growth in memory over 50,000 batches of those"
    yield Row(job, byte_size(grown), "the budget", byte_size(budget), f"{grown / budget:.0%}")


def _streaming(scratch: Path) -> Iterator[Row]:
    large, small = (_probe("stream", _text(scratch, rows)) for rows in (10**7, 10**4))
    yield _memory_row("Memory to stream all of 10M short rows", large, "10K rows", small)


def _memory_row(job: str, large: dict[str, Any], peer: str, small: dict[str, Any]) -> Row:
    ours, theirs = large["peak"], small["peak"]
    return Row(job, byte_size(ours), peer, byte_size(theirs), f"{ours / theirs:.2f}x")


def _sparse(scratch: Path, shards: int, head: np.ndarray) -> Path:
    """llm.c shards that begin with real tokens, and go on with a hole that takes no disk."""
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


def _probe(name: str, *paths: Path) -> dict[str, Any]:
    threads = dict.fromkeys(("OMP_NUM_THREADS", "RAYON_NUM_THREADS", "FASTOKENS_BPE_THREADS"), "1")
    measured = measure([sys.executable, "-m", "benchmarks.loader", name, *paths], threads)
    return json.loads(measured.stdout) | {"peak": measured.peak_bytes}


def _nanogpt_batches(shard: Extent) -> Iterator[tuple[Any, Any]]:
    """As nanoGPT does it: a new memory map, random offsets, and two tensors for each row."""
    import torch

    while True:
        data = np.memmap(shard.path, np.uint16, "r", shard.offset)
        offsets = torch.randint(len(data) - SEQ_LEN, (ROWS,))
        x = [torch.from_numpy(data[i : i + SEQ_LEN].astype(np.int64)) for i in offsets]
        y = [torch.from_numpy(data[i + 1 : i + 1 + SEQ_LEN].astype(np.int64)) for i in offsets]
        yield torch.stack(x), torch.stack(y)


def _loader(dataset: str, **more: Any) -> Iterator[Any]:
    return shardmill.Loader(dataset, seq_len=SEQ_LEN, batch_size=ROWS, **more)


def _first_shard(dataset: str) -> Extent:
    """Not a copy: how a file came into the page cache changes the cost of a read."""
    return shardmill.open(dataset).tokens.extents[0]


def _rate(feed: Iterator[Any], batches: int, clock: Callable[[], float]) -> float:
    started = clock()
    deque(itertools.islice(feed, batches), maxlen=0)
    return batches * ROWS * SEQ_LEN / (clock() - started)


def _from_memory(dataset: str, feeds: dict[str, Iterator[Any]]) -> dict[str, Any]:
    """The median of rounds in which they take turns, so that a drifting clock favours none.

    In CPU time: the data is cached and there is one core, so wall time adds only other programs.
    """
    deque(shardmill.open(dataset).tokens.chunks(), maxlen=0)
    feeds = feeds | {"nanogpt": _nanogpt_batches(_first_shard(dataset))}
    rates: dict[str, list[float]] = {name: [] for name in feeds}
    for _, (name, feed) in itertools.product(range(25), feeds.items()):
        rates[name].append(_rate(feed, 256, time.process_time))
    return {"rates": {name: statistics.median(found) for name, found in rates.items()}}


def _probe_speed(dataset: str) -> dict[str, Any]:
    feeds = {}
    # get_batch has no thread either. On one core ours can only cost, and the last rows show what.
    for prefetch, packing in itertools.product((0, 2), ("concat", "best-fit")):
        name = f"{packing}, {'with' if prefetch else 'no'} prefetch thread"
        feeds[name] = _loader(dataset, packing=packing, prefetch=prefetch)
    return _from_memory(dataset, feeds)


def _probe_large(shard: str) -> dict[str, Any]:
    feeds = {"concat": {}, "concat, `mmap=False`": {"mmap": False}}
    return _from_memory(shard, {n: _loader(shard, prefetch=0, **o) for n, o in feeds.items()})


def _probe_cold(shard: str) -> dict[str, Any]:
    """Each round has new loaders and new rows, and begins with none of the file in the cache."""
    makers: dict[str, Callable[[int], Iterator[Any]]] = {
        "nanogpt": lambda _: _nanogpt_batches(_first_shard(shard)),
        "concat": lambda seed: _loader(shard, seed=seed),
        "concat, `mmap=False`": lambda seed: _loader(shard, seed=100 + seed, mmap=False),
    }
    rates: dict[str, list[float]] = {name: [] for name in makers}
    for seed, (name, make) in itertools.product(range(7), makers.items()):
        for path in (shard, *Path(f"{shard}.shardmill").glob("index/*")):
            with open(path, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        rates[name].append(_rate(make(seed), 64, time.perf_counter))
    return {"rates": {name: statistics.median(found) for name, found in rates.items()}}


def _probe_padding(dataset: str) -> dict[str, float]:
    loader = shardmill.Loader(dataset, seq_len=2048, packing="best-fit", epochs=1)
    counts = [(int((batch.y >= 0).sum()), int((batch.row_id >= 0).sum())) for batch in loader]
    targets, rows = map(sum, zip(*counts, strict=True))
    tokens = loader.sources[0].data.num_tokens
    return {"tokens": tokens, "targets": targets, "padding": 1 - targets / (rows * 2048)}


def _probe_scale(folder: str) -> dict[str, float]:
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    from shardmill import Loader
    from shardmill.loader.fetch.mapped import BUDGET_BYTES

    started = time.perf_counter()
    loader = Loader(folder, seq_len=SEQ_LEN, batch_size=ROWS)
    next(loader)
    seconds = time.perf_counter() - started
    before = psutil.Process().memory_info().rss
    deque(itertools.islice(loader, 50_000), maxlen=0)
    grown = psutil.Process().memory_info().rss - before
    return {"seconds": seconds, "grown": grown, "budget": BUDGET_BYTES}


def _probe_stream(path: str) -> dict[str, float]:
    from shardmill.loader.text_loader import TextLoader

    tokenizer = shardmill.load_tokenizer("gpt2")
    loader = TextLoader({path: 1}, tokenizer, seq_len=SEQ_LEN, batch_size=ROWS, epochs=1)
    return {"batches": sum(1 for _ in loader)}


if __name__ == "__main__":
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    probes = {
        "speed": _probe_speed,
        "large": _probe_large,
        "cold": _probe_cold,
        "padding": _probe_padding,
        "scale": _probe_scale,
        "stream": _probe_stream,
    }
    print(json.dumps(probes[sys.argv[1]](*sys.argv[2:])))
