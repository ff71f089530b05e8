"""Copies of remote shards in a local folder."""

import contextlib
import gc
import os
import time
from pathlib import Path
from threading import Event, Timer

import psutil
import pytest

from shardmill import Loader, ShardmillError
from shardmill.storage.caches.cache_folder import CacheFolder
from tests.loader.helpers import contents, take
from tests.processes import Program
from tests.servers import proxy_server

SIZE = {"seq_len": 100, "batch_size": 6, "epochs": 1}


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def copies(cache):
    found = []
    for path in [path for path in cache.glob("*/*") if not path.suffix]:
        with contextlib.suppress(FileNotFoundError):  # the cache may be making room just now
            found.append(path.read_bytes())
    return found


def train_shards(folder):
    return [path.read_bytes() for path in folder.glob("*_train_*.bin")]


def wait_until(is_done):
    deadline = time.monotonic() + 30
    while not is_done():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def wait_for_all(folder, cache, index=False):
    """Wait for the shards, and with `index` for their starts and masks, which may come later."""
    wanted = set(train_shards(folder))
    for kind in ("starts", "mask") if index else ():
        wanted.update(path.read_bytes() for path in folder.glob(f"index/*_train_*.{kind}"))
    wait_until(lambda: wanted <= set(copies(cache)))


@pytest.mark.parametrize(("name", "packing"), [("ours", "concat"), ("chat", "best-fit")])
def test_once_it_is_filled_nothing_is_fetched(folder, web, cache, name, packing):
    settings = SIZE | {"packing": packing}
    expected = contents(list(Loader(folder / name, **settings)))
    web.drop_every = 2000
    loader = Loader(f"{web.url}/{name}", cache_dir=cache, **settings)
    assert contents(list(loader)) == expected
    wait_for_all(folder / name, cache, index=True)
    again = Loader(f"{web.url}/{name}", cache_dir=cache, **settings)
    web.requests.clear()
    assert contents(list(again)) == expected
    assert web.requests == []
    for path in cache.glob("*/*"):  # as a cleaner of /tmp does
        path.unlink()
    assert contents(list(again)) == expected


@pytest.mark.slow
def test_the_first_batch_does_not_wait_for_it(folder, web, cache):
    web.bytes_per_second = 2000
    next(Loader(f"{web.url}/ours", cache_dir=cache, **SIZE))
    assert not set(copies(cache)) >= set(train_shards(folder / "ours"))


@contextlib.contextmanager
def held_downloads(web, folder):
    """Yield a URL of `ours`, and an event. Whole shards are sent only once that is set."""
    whole, may_go = {f"bytes=0-{len(shard) - 1}" for shard in train_shards(folder)}, Event()

    def answer(request, forward):
        if request.headers.get("range") in whole:
            may_go.wait(30)
        return forward(request)

    with proxy_server(web.url) as proxy:
        proxy.answer = answer
        try:
            yield f"{proxy.url}/ours", may_go
        finally:
            may_go.set()


# With `order`, no row is fetched ahead, so this reader always outruns the server.
HURRIED = {"seq_len": 100, "batch_size": 2, "order": lambda step: [step, 90 - step]}


def test_a_reader_that_outruns_the_server_waits_for_quick_copies(folder, web, cache, monkeypatch):
    monkeypatch.setattr("shardmill.shards.cache._START_SECONDS", 30)
    web.latency = 0.05
    with held_downloads(web, folder / "ours") as (url, may_go):
        loader = Loader(url, cache_dir=cache, **HURRIED)
        batches = take(loader, 1)
        Timer(0.5, may_go.set).start()
        batches += take(loader, 1)
        assert set(train_shards(folder / "ours")) <= set(copies(cache))
        assert contents(batches) == contents(take(Loader(folder / "ours", **HURRIED), 2))


@pytest.mark.parametrize(
    "limits", [{"_START_SECONDS": 0.1}, {"_START_SECONDS": 60, "_QUICK_BYTES": 1000}]
)
def test_it_does_not_wait_for_slow_or_large_copies(folder, web, cache, monkeypatch, limits):
    for name, value in limits.items():
        monkeypatch.setattr(f"shardmill.shards.cache.{name}", value)
    web.latency = 0.02
    with held_downloads(web, folder / "ours") as (url, _):
        batches = take(Loader(url, cache_dir=cache, **HURRIED), 4)
        assert not copies(cache)
        assert contents(batches) == contents(take(Loader(folder / "ours", **HURRIED), 4))


@pytest.mark.parametrize(("name", "harm"), [("chat", "flip"), ("ours", "cut"), ("ours", "delete")])
def test_copies_may_be_harmed_while_they_are_read(folder, web, cache, name, harm):
    settings = SIZE | {"packing": "concat", "prefetch": 0}
    loader = Loader(f"{web.url}/{name}", cache_dir=cache, **settings)
    batches = take(loader, 1)
    wait_for_all(folder / name, cache)
    batches += take(loader, 2)
    for path in [path for path in cache.glob("*/*") if not path.suffix]:
        data = path.read_bytes()
        if harm == "delete":
            path.unlink()
        else:
            path.write_bytes(bytes(byte ^ 1 for byte in data) if harm == "flip" else data[:10])
    batches += list(loader)
    assert contents(batches) == contents(list(Loader(folder / name, **settings)))
    if psutil.LINUX:  # a file that is still open would keep its space on the disk
        wait_until(lambda: not [f for f in open_paths() if str(cache) in f and "deleted" in f])


def open_paths():
    return [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]


def test_ranks_fetch_each_shard_once_between_them(folder, web, cache):
    web.latency = 0.05
    ranks = [
        Loader(f"{web.url}/ours", cache_dir=cache, rank=rank, world_size=3, **SIZE)
        for rank in range(3)
    ]
    for loader in ranks:
        next(loader)
    wait_for_all(folder / "ours", cache)
    sizes = {f"bytes=0-{len(shard) - 1}" for shard in train_shards(folder / "ours")}
    whole = [path for path, headers in web.requests if headers["Range"] in sizes]
    assert len(whole) == len(set(whole)) == len(train_shards(folder / "ours"))


def test_it_stays_under_its_size_and_only_unused_data_gives_way(folder, web, cache, capsys):
    def filled(name):
        loader = Loader(f"{web.url}/{name}", cache_dir=cache, cache_size="19kB", **SIZE)
        batches = [(batch.x.tolist(), batch.y.tolist()) for batch in loader]
        assert batches == [(b.x.tolist(), b.y.tolist()) for b in Loader(folder / name, **SIZE)]
        return loader

    cache.mkdir()
    (own := cache / "notes.txt").write_text("mine" * 10_000)
    first, notes = filled("ours"), []
    wait_until(lambda: notes.append(capsys.readouterr().err) or "is full" in "".join(notes))
    held = set(copies(cache))
    assert 12_000 < sum(map(len, held)) <= 19_000
    second = filled("llmc")
    assert set(copies(cache)) == held
    del first, second
    gc.collect()
    _third = filled("llmc")
    wait_for_all(folder / "llmc", cache)
    assert sum(map(len, copies(cache))) <= 19_000 and own.exists()


def test_a_shard_with_the_wrong_checksum_stops_the_loader(folder, web, cache):
    shard = sorted((folder / "ours").glob("*_train_*.bin"))[1]
    shard.write_bytes(shard.read_bytes()[:-2] + b"\1\1")
    loader = Loader(f"{web.url}/ours", cache_dir=cache, **SIZE)
    with pytest.raises(ShardmillError, match=f"{shard.name} is damaged"):
        wait_until(lambda: not list(loader))
    assert shard.read_bytes() not in copies(cache)


@pytest.mark.parametrize("name", ["ours", "llmc"])
@pytest.mark.parametrize("files", ["*/*", "*/*.blocks"])
def test_damaged_copies_are_fetched_again(folder, web, cache, name, files):
    """Under best-fit, the cache also has an index: ours, or what a scan found."""
    settings = SIZE | {"packing": "best-fit"}
    expected = contents(list(Loader(folder / name, **settings)))
    with Loader(f"{web.url}/{name}", cache_dir=cache, **settings) as loader:
        list(loader)
        wait_for_all(folder / name, cache, index=True)
    for path in cache.glob(files):
        path.write_bytes(bytes(path.stat().st_size))
    again = Loader(f"{web.url}/{name}", cache_dir=cache, **settings)
    assert contents(list(again)) == expected
    wait_for_all(folder / name, cache, index=True)
    web.requests.clear()
    assert contents(list(again)) == expected and web.requests == []


def test_an_addition_to_a_full_cache_does_not_list_it(cache, monkeypatch):
    folder, listings, iterdir = CacheFolder(cache, 300 * 104), [], Path.iterdir
    monkeypatch.setattr(Path, "iterdir", lambda path: listings.append(path) or iterdir(path))
    for group in ("old", "new"):
        with folder.reading(folder.group(group)):
            for number in range(300):
                folder.add(folder.group(group) / f"{number:032x}", 100, [bytes(100)])
    assert len(listings) <= 3
    assert [len(list(folder.group(group).glob("*.blocks"))) for group in ("old", "new")] == [0, 300]


def test_a_new_version_of_a_shard_with_no_manifest_is_not_served_from_the_old(folder, web, cache):
    list(loader := Loader(f"{web.url}/llmc", cache_dir=cache, **SIZE))
    wait_for_all(folder / "llmc", cache)
    loader.close()
    shard = folder / "llmc/web_train_000001.bin"
    shard.write_bytes(shard.read_bytes()[:3500] + b"\1\1" + shard.read_bytes()[3502:])
    batches = list(Loader(f"{web.url}/llmc", cache_dir=cache, **SIZE))
    assert contents(batches) == contents(list(Loader(folder / "llmc", **SIZE)))


def test_the_index_of_a_scan_is_kept(folder, web, cache, monkeypatch):
    settings = SIZE | {"packing": "best-fit"}
    expected = contents(take(Loader(folder / "llmc", **settings), 5))
    assert contents(take(Loader(f"{web.url}/llmc", cache_dir=cache, **settings), 5)) == expected
    monkeypatch.setattr("shardmill.shards.dataset.scan_starts", lambda *_: pytest.fail("scanned"))
    assert contents(take(Loader(f"{web.url}/llmc", cache_dir=cache, **settings), 5)) == expected


@pytest.mark.slow
def test_what_a_killed_process_was_fetching_is_fetched_again(folder, web, cache):
    web.bytes_per_second = 500
    loader = f"shardmill.Loader('{web.url}/ours', cache_dir='{cache}', seq_len=8, batch_size=1)"
    program = f"import shardmill\nfor _ in {loader}: pass"
    reader = Program("-c", program)
    try:
        wait_until(lambda: any(cache.glob("*/*.draft")))
    finally:
        reader.process.kill()
        reader.wait()
    web.bytes_per_second = None
    next(_loader := Loader(f"{web.url}/ours", cache_dir=cache, **SIZE))
    wait_for_all(folder / "ours", cache)
    assert not any(cache.glob("*/*.draft"))


def test_bad_settings_are_refused_and_local_shards_are_not_copied(folder, web, cache):
    with pytest.raises(ShardmillError, match="cache_size needs cache_dir"):
        Loader(f"{web.url}/ours", cache_size=100)
    with pytest.raises(ShardmillError, match="not a size"):
        Loader(f"{web.url}/ours", cache_dir=cache, cache_size="lots")
    with pytest.raises(ShardmillError, match="cannot hold a cache"):
        next(Loader(f"{web.url}/ours", cache_dir=folder / "ours/manifest.json"))
    list(Loader(folder / "ours", cache_dir=cache, **SIZE))
    assert not cache.exists()
