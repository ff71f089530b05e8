"""Servers that fail, and shards that are not what they were."""

import json

import pytest

import shardmill
from shardmill import Loader, ShardmillError
from tests.commands import contents as files_in
from tests.loader.helpers import contents, take
from tests.servers import http_server, s3_server

SIZE = {"seq_len": 100, "batch_size": 6, "epochs": 1}


def a_shard(folder):
    return sorted(folder.glob("*_train_*.bin"))[1]


def test_throttling_is_waited_out_and_an_outage_skips_nothing(folder, web):
    expected = contents(list(Loader(folder / "ours", **SIZE)))
    loader = Loader(f"{web.url}/ours", **SIZE)
    web.refusals += [429, 503, 500] * 3
    assert contents(list(loader)) == expected and not web.refusals
    web.refusals += [503] * 100_000
    with pytest.raises(ShardmillError, match="gave up after 12 attempts"):
        list(loader)
    web.refusals.clear()
    assert contents(list(loader)) == expected


@pytest.mark.parametrize("name", ["ours", "llmc"])
def test_a_shard_that_changes_on_the_web_is_an_error(folder, web, name):
    loader, shard = Loader(f"{web.url}/{name}", **SIZE), a_shard(folder / name)
    list(loader)
    shard.write_bytes(shard.read_bytes()[:-2] + b"\1\0")
    with pytest.raises(ShardmillError, match=f"{shard.name}.* changed"):
        list(loader)


@pytest.mark.slow
def test_a_shard_that_changes_in_s3_is_an_error(folder, monkeypatch):
    with s3_server() as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        server.fs.mkdir("bucket")
        server.fs.pipe({f"bucket/{n}": data for n, data in files_in(folder / "ours").items()})
        loader, shard = Loader("s3://bucket", **SIZE), a_shard(folder / "ours")
        list(loader)
        server.fs.pipe(f"bucket/{shard.name}", shard.read_bytes()[:-2] + b"\1\1")
        with pytest.raises(ShardmillError, match=f"{shard.name}.* changed"):
            list(loader)
        for absent in ["s3://bucket/nothing", "s3://nothing/ours"]:
            with pytest.raises(ShardmillError, match=absent):
                shardmill.open(absent)


def test_a_shard_that_is_cut_off_or_missing_is_named(folder, web):
    shard = a_shard(folder / "ours")
    shard.write_bytes(shard.read_bytes()[:-2])
    with pytest.raises(ShardmillError, match=f"{shard.name} has .* bytes and should have"):
        list(Loader(f"{web.url}/ours", **SIZE))
    shard.unlink()
    with pytest.raises(ShardmillError, match=f"{shard.name} is missing"):
        list(Loader(f"{web.url}/ours", **SIZE))


def test_a_state_is_refused_for_other_shards_at_the_same_address(folder, web):
    loader = Loader(f"{web.url}/llmc", **SIZE)
    take(loader, 1)
    state, shard = loader.state_dict(), a_shard(folder / "llmc")
    shard.write_bytes(shard.read_bytes()[:-2] + b"\1\1")
    with pytest.raises(ShardmillError, match="different data"):
        Loader(f"{web.url}/llmc", **SIZE).load_state_dict(state)


def test_a_server_without_ranges_is_refused(folder):
    with http_server(folder, ranges=False) as web, pytest.raises(ShardmillError, match="range"):
        list(Loader(f"{web.url}/ours", **SIZE))


def test_an_address_with_nothing_there_says_what_is_needed(web):
    with pytest.raises(ShardmillError, match=r"404.*need a manifest\.json"):
        shardmill.open(f"{web.url}/nothing")
    with pytest.raises(ShardmillError, match="hf://datasets/org/name"):
        shardmill.open("hf://org")


def test_a_password_and_a_signature_are_sent_but_never_shown(folder, web):
    url = web.url.replace("//", "//me:hunter2@") + "/ours?signature=hunter3"
    loader = Loader(url, **SIZE)
    list(loader)
    assert all(p.endswith("hunter3") and h["Authorization"] for p, h in web.requests)
    a_shard(folder / "ours").unlink()
    with pytest.raises(ShardmillError) as failure:
        list(loader)
    data = shardmill.open(url)
    assert "hunter" not in f"{failure.value} {json.dumps(loader.state_dict())} {data} {data.path}"
