"""Remote shards give what the same shards on a disk give."""

import itertools
import multiprocessing
import pickle
import time

import numpy as np
import pytest

import shardmill
from shardmill import Loader
from tests import hub as hub_stand_in
from tests.commands import contents as files_in
from tests.commands import run, stream, write_llmc
from tests.datasets import make_dataset
from tests.loader.helpers import contents, take, through_json
from tests.servers import http_server, s3_server

SIZE = {"seq_len": 100, "batch_size": 6}


@pytest.fixture(params=[pytest.param("s3", marks=pytest.mark.slow), "http", "hub"])
def url(request, folder, monkeypatch):
    """HTTP drops its connections, and the Hub redirects each shard to a signed link."""
    if request.param == "http":
        # llmc is read in rows of 202 bytes, and the others in whole blocks, which have checksums.
        is_llmc = request.node.callspec.params.get("name") == "llmc"
        with http_server(folder, drop_every=150 if is_llmc else 900) as server:
            yield server.url
        assert server.drops
    elif request.param == "hub":
        monkeypatch.setattr(hub_stand_in, "_LFS_BYTES", 1000)
        with hub_stand_in.hub_server("org/shards", folder, token="hf_test") as server:
            for name, value in (server.env | {"HF_TOKEN": "hf_test"}).items():
                monkeypatch.setenv(name, value)
            yield "hf://datasets/org/shards"
        assert server.cdn.requests
    else:
        with s3_server() as server:
            for name, value in server.env.items():
                monkeypatch.setenv(name, value)
            server.fs.mkdir("bucket")
            server.fs.pipe({f"bucket/{name}": data for name, data in files_in(folder).items()})
            yield "s3://bucket"


def combinations():
    """`make test` has every pair of a server, a dataset and a packing, and `make soak` the rest."""
    axes = ["s3", "http", "hub"], ["ours", "chat", "llmc"], ["concat", "best-fit"]
    for (i, url), (j, name), (k, packing) in itertools.product(*map(enumerate, axes)):
        marks = [pytest.mark.slow] if url == "s3" else []
        if (i + j + k) % 2:
            marks.append(pytest.mark.soak)
        yield pytest.param(url, name, packing, marks=marks)


@pytest.mark.parametrize(("url", "name", "packing"), list(combinations()), indirect=["url"])
def test_batches_and_states_are_those_from_a_disk(folder, url, name, packing):
    settings = SIZE | {"packing": packing, "epochs": 1}
    expected = list(Loader(folder / name, **settings))
    local, remote = Loader(folder / name, **settings), Loader(f"{url}/{name}", **settings)
    seen = take(remote, 3)
    local.load_state_dict(through_json(remote.state_dict()))
    seen += take(local, 3)
    remote.load_state_dict(through_json(local.state_dict()))
    states = [loader.state_dict() for loader in (local, remote)]
    assert [state["sources"][0].pop("name") for state in states][1] == f"{url}/{name}"
    assert states[0] == states[1]
    assert contents(seen + list(remote)) == contents(expected)
    assert len(expected) > 10


def test_open_reads_documents_a_pattern_and_one_shard(folder, url):
    for name in ["ours", "llmc/", "llmc/web_train_*.bin", "llmc/web_train_000002.bin"]:
        local, remote = shardmill.open(f"{folder}/{name}"), shardmill.open(f"{url}/{name}")
        assert (len(remote), remote.splits) == (len(local), local.splits)
        assert [remote.text(n) for n in (0, 7, -1)] == [local.text(n) for n in (0, 7, -1)]
        assert remote[3:9][-1].tolist() == local[8].tolist()


@pytest.mark.slow
def test_the_other_commands_read_from_there_too(folder, url, tmp_path):
    assert "bytes257" in run("shardmill", "info", f"{url}/ours").out
    run("shardmill", "verify", f"{url}/ours")
    run("shardmill", "curate", f"{url}/ours", "--out", tmp_path / "copy", "--workers", 1)
    assert stream(tmp_path / "copy") == stream(folder / "ours")


def test_ranks_mix_remote_and_local_sources(folder, web):
    def batches(ours, rank):
        return take(Loader({ours: 2, folder / "chat": 1}, rank=rank, world_size=2, **SIZE), 30)

    for rank in range(2):
        assert contents(batches(f"{web.url}/ours", rank)) == contents(
            batches(folder / "ours", rank)
        )


def test_a_manifest_spares_the_listing_and_rows_come_many_at_once(folder, web):
    loader = Loader(f"{web.url}/ours", epochs=1, **SIZE)
    assert not [path for path, _ in web.requests if path.endswith(("/", ".bin"))]
    web.latency = 0.5  # so that requests overlap on a busy machine too
    for _ in loader:
        if web.most_at_once > 20:
            web.latency = 0
    assert web.most_at_once > 20


@pytest.mark.parametrize("batches", [1, 4])
def test_checked_rows_take_few_more_bytes_than_they_use(folder, web, batches):
    """Even at the start, when nearly every row needs a page of checksums."""
    make_dataset(folder / "large", [np.arange(9_000_000) % 251], shard_size=10**7)
    loader = Loader(f"{web.url}/large", seq_len=1024, batch_size=16, order=_spread_out(batches))
    web.bytes_sent = 0
    used = sum(2 * batch.x.numel() for batch in loader)
    assert used < web.bytes_sent < 2.5 * used


def _spread_out(steps):
    return lambda step: np.arange(16) * 500 + 130 * step if step < steps else []


@pytest.mark.slow
def test_a_link_that_has_expired_is_asked_for_again(folder, monkeypatch):
    monkeypatch.setattr(hub_stand_in, "_LFS_BYTES", 1000)
    with hub_stand_in.hub_server("org/shards", folder) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        hub.link_seconds = 1
        loader = Loader("hf://datasets/org/shards/ours", epochs=1, **SIZE)
        first = list(loader)
        time.sleep(1)
        assert contents(list(loader)) == contents(first)
        assert hub.cdn.denied


def _send_batches(loader, pipe):
    pipe.send(contents(take(loader, 30)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("is_cached", [False, True])
def test_a_forked_or_pickled_loader_goes_on(folder, web, tmp_path, is_cached):
    settings = SIZE | {"packing": "best-fit"}
    expected = contents(take(Loader(folder / "ours", **settings), 32)[2:])
    loader = Loader(f"{web.url}/ours", cache_dir=tmp_path / "c" if is_cached else None, **settings)
    take(loader, 2)
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=_send_batches, args=(loader, theirs), daemon=True)
    child.start()
    assert ours.poll(30) and ours.recv() == expected
    child.join()
    assert contents(take(pickle.loads(pickle.dumps(loader)), 30)) == expected
    assert contents(take(loader, 30)) == expected


def test_a_large_scan_is_announced_once(tmp_path, capsys):
    write_llmc(tmp_path / "web_train_000001.bin", [50256, *range(99)] * 30_000)
    with http_server(tmp_path) as web:
        loader = Loader(f"{web.url}/web_train_000001.bin", **SIZE)
        batches = take(loader, 3)
        assert "no index" not in capsys.readouterr().err and web.bytes_sent < 3_000_000
        assert all(batch.position.max() == 99 for batch in batches)
        assert capsys.readouterr().err.count("has no index of its documents") == 1
