"""Block checksums: their format, older datasets without them, and shards with no manifest."""

import os
import shutil
from unittest import mock

import numpy as np
import pytest
import xxhash
from hypothesis import given
from hypothesis import strategies as st

import shardmill
from shardmill import Loader, ShardmillError
from shardmill.shards.stream import Stream
from shardmill.storage.checksums import BlockHasher
from tests import curating
from tests.commands import contents, manifest, refused, run
from tests.datasets import (
    FIXTURES,
    RELEASES,
    byte_tokenizer,
    make_dataset,
    without_block_sums,
    zero_in_place,
)
from tests.loader import helpers
from tests.models import make_run, small_model
from tests.servers import http_server

SHARD = "data_train_000001.bin"
DOCUMENTS = [list(text.encode()) for text in curating.sentences(200)]


@pytest.fixture(autouse=True)
def _own_cache_of_sums(tmp_path, monkeypatch):
    (tmp_path / "sums").mkdir()
    monkeypatch.setattr("shardmill.storage.listed.writable_cache", lambda _: tmp_path / "sums")


@pytest.fixture
def data(tmp_path):
    return make_dataset(tmp_path / "data", DOCUMENTS, shard_size=20_000)


def rows(source, **settings):
    return helpers.contents(list(Loader(source, seq_len=500, batch_size=8, epochs=1, **settings)))


def sums_by_the_manual(data):
    salt = xxhash.xxh3_64_intdigest(data)
    blocks = [data[at : at + 1024].ljust(1024, b"\0") for at in range(0, len(data), 1024)]
    sums = [(xxhash.xxh64_intdigest(block) ^ salt) % 2**32 for block in blocks]
    return b"".join(each.to_bytes(4, "little") for each in sums)


def test_the_sidecar_is_as_the_manual_says(tmp_path):
    masks = [[n % 2] * len(document) for n, document in enumerate(DOCUMENTS)]
    files = contents(make_dataset(tmp_path / "chat", DOCUMENTS, masks=masks, shard_size=30_000))
    for entry in manifest(tmp_path / "chat")["shards"]:
        shard = entry["file"]
        names = [shard, *(f"index/{shard}.{kind}" for kind in ("starts", "origins", "mask"))]
        blocks = files[f"index/{shard}.blocks"]
        assert blocks == b"".join(sums_by_the_manual(files[name]) for name in names)
        assert entry["sidecars"]["blocks"] == xxhash.xxh3_64_hexdigest(blocks)


@given(st.lists(st.sampled_from([0, 1, 13, 1011, 1023, 1024, 1025, 5000]), max_size=8))
def test_the_sums_do_not_depend_on_how_the_bytes_were_cut(sizes):
    pieces, hasher = [np.random.default_rng(size).bytes(size) for size in sizes], BlockHasher()
    for piece in pieces:
        hasher.update(piece)
    assert b"".join(hasher.sums()) == sums_by_the_manual(b"".join(pieces))


def test_rows_longer_than_the_kernels_buffer_are_checked_to_their_end(data):
    (batch,) = Loader(data / SHARD, seq_len=19_999, batch_size=1, epochs=1)
    assert batch.x[0].tolist() == np.fromfile(data / SHARD, "<u2", 19_999, offset=1024).tolist()
    zero_in_place(data / SHARD, 41_000, 2)
    with pytest.raises(ShardmillError, match=f"{SHARD} is damaged"):
        next(Loader(data / SHARD, seq_len=19_999, batch_size=1))


def test_a_shard_of_another_dataset_is_noticed_though_its_sums_came_with_it(tmp_path, data):
    other = make_dataset(tmp_path / "other", [d[::-1] for d in DOCUMENTS], shard_size=20_000)
    for name in (SHARD, f"index/{SHARD}.blocks"):
        shutil.copy(other / name, data / name)
    with pytest.raises(ShardmillError, match=f"{SHARD}.* is damaged"):
        rows(data)


def test_sums_that_are_cut_off_are_named(data):
    os.truncate(data / f"index/{SHARD}.blocks", 8)
    with pytest.raises(ShardmillError, match=rf"{SHARD}\.blocks is damaged"):
        rows(data)


def test_shards_that_were_copied_without_their_index_are_still_checked(data):
    expected = next(Loader(data)).x
    shutil.rmtree(data / "index")
    assert next(Loader(data)).x.equal(expected)
    zero_in_place(data / SHARD, 30_000, 1)
    with pytest.raises(ShardmillError, match=f"{SHARD} is damaged"):
        list(Loader(data, epochs=1))


@pytest.mark.parametrize("mmap", [True, False])
@pytest.mark.parametrize("restore", [shutil.copyfile, os.replace])
def test_the_loader_goes_on_once_the_shard_is_restored(tmp_path, data, restore, mmap):
    expected, sound = rows(data), shutil.copy(data / SHARD, tmp_path)
    loader, batches = Loader(data, seq_len=500, batch_size=8, epochs=1, mmap=mmap), []
    zero_in_place(data / SHARD, 30_000, 512)
    with pytest.raises(ShardmillError, match=f"{SHARD} is damaged"):
        batches.extend(loader)
    restore(sound, data / SHARD)
    assert helpers.contents([*batches, *loader]) == expected


def test_an_open_dataset_reads_on_after_its_folder_is_renamed(tmp_path, data):
    opened, expected = shardmill.open(data), [[256, *document] for document in DOCUMENTS]
    assert [document.tolist() for document in opened] == expected
    data.rename(tmp_path / "moved")
    assert [document.tolist() for document in opened] == expected


@pytest.mark.parametrize("name", ["text", "chat", "lone/part.npy"])
@pytest.mark.parametrize("release", RELEASES)
def test_an_upgrade_adds_the_sums_and_changes_no_shard(tmp_path, release, name):
    folder = shutil.copytree(
        FIXTURES / release / "dataset" / name.partition("/")[0], tmp_path / "d"
    )
    data, before = folder / name.partition("/")[2], contents(folder)
    state = Loader(data, seq_len=4, batch_size=1, packing="concat").state_dict()
    assert "added block checksums" in run("shardmill", "verify", data, "--upgrade").out
    after = contents(folder)
    assert all(after[name] == before[name] for name in before if "manifest" not in name)
    assert all(name.endswith(".blocks") for name in after.keys() - before.keys())
    with mock.patch.object(BlockHasher, "update", side_effect=AssertionError):
        (loader := Loader(data, seq_len=4, batch_size=1)).load_state_dict(state)
        assert next(loader).position.shape == (1, 4) and shardmill.open(data).origin(0)
    assert "already" in run("shardmill", "verify", data, "--upgrade").out


def test_an_upgrade_writes_what_a_job_does_and_never_blesses_damage(data):
    written, entries = contents(data, "*/*"), manifest(data)["shards"]
    sound = (without_block_sums(data) / SHARD).read_bytes()
    assert "whole dataset" in refused("shardmill", "verify", data / SHARD, "--upgrade")
    zero_in_place(data / SHARD, 30_000, 1)
    assert f"{SHARD} is damaged" in refused("shardmill", "verify", data, "--upgrade")
    (data / SHARD).write_bytes(sound)
    run("shardmill", "verify", data, "--upgrade")
    assert contents(data, "*/*") == written and manifest(data)["shards"] == entries


@pytest.mark.parametrize("inside", ["", "tokenizer", "tokenizer/tokenizer.json"])
def test_a_dataset_that_is_given_as_a_tokenizer_is_checked(data, inside):
    path = data / "tokenizer/tokenizer.json"
    path.write_text(path.read_text().replace("endoftext", "endoftexu"))
    with pytest.raises(ShardmillError, match=r"tokenizer\.json is damaged"):
        shardmill.load_tokenizer(data / inside)


def test_damage_can_be_read_on_purpose(data):
    zero_in_place(data / SHARD, 1024, 512)
    assert not shardmill.open(data, verify=False).tokens.read(0, 256).any()
    expected = rows(shardmill.open(data, verify=False))
    with http_server(data) as web:
        assert rows(shardmill.open(web.url, verify=False), cache_dir=data.parent / "c") == expected


@pytest.mark.parametrize("release", RELEASES)
def test_stored_datasets_are_checked_by_the_loader_and_by_evaluate(tmp_path, release):
    data = shutil.copytree(FIXTURES / release / "dataset/text", tmp_path / "text")
    model = make_run(tmp_path / "run", small_model(), shardmill.open(data).tokenizer)
    for shard in data.glob("*.bin"):
        zero_in_place(shard, 1030, 4)
    with pytest.raises(ShardmillError, match=r"train_000001\.bin is damaged"):
        next(Loader(data, seq_len=8, batch_size=2))
    assert "val_000000.bin is damaged" in refused("shardmill", "evaluate", model, "--shards", data)


def test_an_older_shard_is_read_whole_only_once_and_its_sums_may_be_damaged(tmp_path, data):
    expected = rows(data)
    assert rows(without_block_sums(data)) == expected
    with mock.patch.object(BlockHasher, "update", side_effect=AssertionError):
        assert rows(data) == expected
    for path in (tmp_path / "sums").iterdir():
        zero_in_place(path, 0, path.stat().st_size)
    assert rows(data) == expected
    zero_in_place(data / SHARD, 30_000, 1)
    with pytest.raises(ShardmillError, match=f"{SHARD} is damaged"):
        rows(data)


def test_a_large_older_dataset_on_the_web_is_not_downloaded_unasked(data, monkeypatch, capsys):
    monkeypatch.setattr("shardmill.shards.open._BYTES_DOWNLOADED_TO_CHECK", 1000)
    zero_in_place(without_block_sums(data) / SHARD, 30_000, 1)
    with http_server(data) as web:
        assert shardmill.open(web.url)[0].tolist() == [256, *DOCUMENTS[0]]
        assert web.bytes_sent < 10_000 and "no block checksums" in capsys.readouterr().err
        assert run("shardmill", "show", web.url).out and web.bytes_sent < 30_000
        with pytest.raises(ShardmillError, match=f"{SHARD} is damaged"):
            shardmill.open(web.url, verify=True)[0]


@pytest.mark.parametrize("has_manifest", [True, False])
@pytest.mark.parametrize("job", ["curate", "retokenize"])
def test_a_job_stops_at_damage_and_then_gives_what_a_fresh_one_does(
    tmp_path, inline_workers, job, has_manifest
):
    """The damage comes once the job has begun, and makes copies that are none."""
    data = make_dataset(tmp_path / "data", DOCUMENTS * 2, shard_size=10**6)
    byte_tokenizer(300).save(tmp_path / "other")
    shutil.copytree(data / "tokenizer", tmp_path / "own")
    if not has_manifest:
        data = tmp_path / "bare"
        data.mkdir()
        shutil.copy(tmp_path / "data" / SHARD, data)

    def command(out):
        if job == "curate":
            return "curate", data, "--out", out, "--dedup", "exact", "--tokenizer", tmp_path / "own"
        return "retokenize", data, out, tmp_path / "other", "--from", tmp_path / "own"

    def spoiling(stream, start, stop):
        if (tmp_path / "out").exists() and (data / SHARD).read_bytes() == sound:
            zero_in_place(data / SHARD, len(sound) - 5000, 2000)
        return read(stream, start, stop)

    sound, read = (data / SHARD).read_bytes(), Stream.read
    with mock.patch.object(Stream, "read", spoiling):
        assert f"{SHARD} " in refused("shardmill", *command(tmp_path / "out"))
    (data / SHARD).write_bytes(sound)
    for out in ("out", "fresh"):
        run("shardmill", *command(tmp_path / out))
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


def test_a_shard_that_is_deleted_after_opening_is_named(data):
    opened = shardmill.open(data)
    os.remove(data / SHARD)
    with pytest.raises(ShardmillError, match=f"{SHARD} is missing"):
        opened[0]
