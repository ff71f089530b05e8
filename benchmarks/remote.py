"""Times the loader and litData on a web server that waits 30 ms before every reply.

Each probe runs in a process of its own, and prints its figures as JSON.
"""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import shardmill
from benchmarks.corpus import ten_copies
from benchmarks.measure import measure
from benchmarks.table import Row
from shardmill.console import byte_size, short

ROWS, SEQ_LEN, BATCHES, LATENCY = 16, 2048, 500, 0.03
# litData is installed with --no-deps, so it uses our torch. It needs torchvision only for images.
_LITDATA = ["litdata==0.2.78", "obstore", "tifffile"]
_CHUNK_ROWS = 8012  # as in its README's example for language models
_PIECE_TOKENS = (SEQ_LEN + 1) * _CHUNK_ROWS // 4


def run(corpus: Path, work: Path) -> list[Row]:
    from tests.servers import http_server, s3_env

    with tempfile.TemporaryDirectory(dir=work) as scratch, http_server(scratch) as server:
        data, server.latency = Path(scratch, "bucket"), LATENCY
        text = ten_copies(corpus, "parquet", work)
        measure([sys.executable, "-m", "prep", text, "--out", data / "ours"])
        # litData cannot read a web address, so it takes the same server for S3.
        env = _install_litdata(Path(scratch)) | s3_env(server.url)
        _probe("convert", env, data / "ours", data / "theirs")
        os.sync()
        ours, theirs = f"{server.url}/bucket/ours", "s3://bucket/theirs"

        def probe(name: str, env: dict[str, str], *arguments: object) -> dict[str, float]:
            server.bytes_sent = 0
            server.requests.clear()
            with tempfile.TemporaryDirectory(dir=scratch) as caches:
                found = _probe(name, env | {"TMPDIR": caches}, *arguments)
            return found | {"bytes": server.bytes_sent}

        turns = [(probe("cached", {}, ours), probe("theirs", env, theirs)) for _ in range(3)]
        cached, litdata = map(_medians, zip(*turns, strict=True))
        # The server's latency sets the pace of these, so one run of each is enough.
        uncached = {each: probe("ours", {}, ours, each) for each in ("concat", "best-fit")}
        litdata["bytes"] = probe("theirs", env, theirs, BATCHES)["bytes"]
    rows = [row for packing, found in uncached.items() for row in _rows(packing, found, litdata)]
    return [*_cached_rows(cached, litdata), *rows]


def _medians(runs: Sequence[dict[str, float]]) -> dict[str, float]:
    return {key: statistics.median(run[key] for run in runs) for key in runs[0]}


def _cached_rows(ours: dict[str, float], theirs: dict[str, float]) -> Iterator[Row]:
    for span, key in (("one epoch", "overall"), (f"the first {BATCHES} batches", "rate")):
        yield Row(
            job=f"Remote concat, from an empty cache, {span}",
            ours=f"{short(ours[key])} tokens/s",
            peer="litData",
            theirs=f"{short(theirs[key])} tokens/s",
            ratio=f"{ours[key] / theirs[key]:.2f}x the rate",
        )


def _rows(packing: str, ours: dict[str, float], theirs: dict[str, float]) -> Iterator[Row]:
    used = BATCHES * ROWS * SEQ_LEN * np.dtype(np.uint16).itemsize
    forms: list[tuple[str, str, Callable[[float], str], str]] = [
        ("one rank with no cache", "rate", lambda rate: f"{short(rate)} tokens/s", "the rate"),
        ("the first batch", "first", lambda seconds: f"{seconds:.2f} s", "the time"),
        ("fetched", "bytes", lambda n: f"{byte_size(n)}, {n / used:.2f}x those used", "the bytes"),
    ]
    for job, key, form, unit in forms:
        ratio = f"{ours[key] / theirs[key]:.2f}x {unit}"
        yield Row(f"Remote {packing}, {job}", form(ours[key]), "litData", form(theirs[key]), ratio)


def _install_litdata(scratch: Path) -> dict[str, str]:
    """Install litData, and return the environment variables under which it runs."""
    install = ["pip", "install", "--no-deps", "--target", scratch / "packages", *_LITDATA]
    subprocess.run([sys.executable, "-m", *install], check=True, capture_output=True)
    return {
        "PYTHONPATH": str(scratch / "packages"),
        "TMPDIR": str(scratch),
        "LITDATA_DISABLE_VERSION_CHECK": "1",
    }


def _probe(name: str, env: dict[str, str], *arguments: object) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.remote", name, *arguments]
    return json.loads(measure(command, env).stdout.splitlines()[-1])


def _timed(make: Callable[[], Iterable[Any]], most: int | None = None) -> dict[str, float]:
    """Return the seconds to the first batch, and the rates over the first BATCHES and over all.

    Both rates include the wait for the first batch.
    """
    started = time.perf_counter()
    times = [time.perf_counter() - started for _ in itertools.islice(make(), most)]
    early, tokens = times[:BATCHES], ROWS * SEQ_LEN
    return {
        "first": times[0],
        "rate": len(early) * tokens / early[-1],
        "overall": len(times) * tokens / times[-1],
    }


def _probe_ours(url: str, packing: str) -> dict[str, float]:
    from shardmill import Loader

    return _timed(lambda: Loader(url, seq_len=SEQ_LEN, batch_size=ROWS, packing=packing), BATCHES)


def _probe_cached(url: str) -> dict[str, float]:
    from shardmill import Loader

    cache = tempfile.mkdtemp()
    return _timed(lambda: Loader(url, seq_len=SEQ_LEN, batch_size=ROWS, epochs=1, cache_dir=cache))


def _probe_theirs(url: str, most: str | None = None) -> dict[str, float]:
    from litdata import StreamingDataLoader, StreamingDataset, TokensLoader
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # it has no setting for that

    def make() -> Iterable[Any]:
        cache, rows = tempfile.mkdtemp(), TokensLoader(block_size=SEQ_LEN + 1)
        dataset = StreamingDataset(url, cache, rows, shuffle=True, drop_last=True)
        return StreamingDataLoader(dataset, batch_size=ROWS)

    return _timed(make, int(most) if most else None)


def _probe_convert(source: str, out: str) -> dict[str, float]:
    from litdata import TokensLoader
    from litdata.streaming.cache import Cache

    tokens = shardmill.open(source).tokens
    cache = Cache(out, chunk_size=(SEQ_LEN + 1) * _CHUNK_ROWS, item_loader=TokensLoader())
    for number, start in enumerate(range(0, len(tokens), _PIECE_TOKENS)):
        cache[number] = tokens.read(start, min(start + _PIECE_TOKENS, len(tokens)))
    cache.done()
    cache.merge()
    return {}


if __name__ == "__main__":
    probes: dict[str, Callable[..., dict[str, float]]] = {
        "ours": _probe_ours,
        "cached": _probe_cached,
        "theirs": _probe_theirs,
        "convert": _probe_convert,
    }
    print(json.dumps(probes[sys.argv[1]](*sys.argv[2:])))
