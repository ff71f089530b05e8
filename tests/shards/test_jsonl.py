"""`convert --to jsonl`, killed at any moment."""

import errno
import json
import os

import pytest

from shardmill.storage.folder import Folder
from shardmill.storage.lock import locked
from tests.commands import contents, refused, run, states_during
from tests.datasets import make_dataset

pytestmark = pytest.mark.usefixtures("warm_tokenizers")

TEXTS = {"val": ["a", "b"], "train": ["c", "d", "e"]}


@pytest.fixture
def source(tmp_path):
    train, val = ([text.encode() for text in TEXTS[split]] for split in ("train", "val"))
    return make_dataset(tmp_path / "source", train, val)


def visible(folder):
    files = contents(folder).items()
    return {name: data for name, data in files if "/." not in f"/{name}"}


@pytest.mark.parametrize("dst", ["text.jsonl", "new", "there", "replaced"])
def test_a_kill_leaves_nothing_that_looks_finished(source, tmp_path, dst):
    out, flags = tmp_path / "out", ["--to", "jsonl", *["--overwrite"] * (dst == "replaced")]
    (out / dst if dst in ("there", "replaced") else out).mkdir(parents=True)
    for split in TEXTS if dst == "replaced" else ():
        (out / dst / f"{split}.jsonl").write_text("old\n")
    before = visible(out)
    states = states_during(lambda: run("shardmill", "convert", source, out / dst, *flags), out)
    finished = contents(out)
    rows = [json.loads(line) for data in finished.values() for line in data.splitlines()]
    assert sorted((row["text"], row["split"]) for row in rows) == [
        (text, split) for split in TEXTS for text in TEXTS[split]
    ]
    unfinished = [state for state in states if visible(state) != finished]
    assert len(unfinished) > 2
    for state in unfinished:
        assert visible(state) == before or (state / dst / "UNFINISHED").exists()
        assert dst != "new" or not (state / dst).exists()
        run("shardmill", "convert", source, state / dst, *flags)
        assert contents(state) == finished


def test_a_failure_in_train_leaves_no_val(source, tmp_path):
    shard = source / "data_train_000001.bin"
    shard.write_bytes(shard.read_bytes()[:-2] + b"z\0")
    assert "damaged" in refused("shardmill", "convert", source, tmp_path / "out", "--to", "jsonl")
    assert os.listdir(tmp_path) == ["source"]


def test_bytes_that_are_no_text_stop_it_or_are_replaced(tmp_path):
    source = make_dataset(tmp_path / "source", ["\ufffd".encode(), b"a\xf0b"])
    arguments = ["shardmill", "convert", source, tmp_path / "a.jsonl", "--to", "jsonl"]
    assert "document 1 in the train split" in refused(*arguments)
    run(*arguments, "--invalid-utf8", "replace")
    assert json.loads((tmp_path / "a.jsonl").read_bytes().splitlines()[1])["text"] == "a\ufffdb"


def test_two_cannot_write_one_folder(source, tmp_path):
    with locked(Folder(str(tmp_path / ".out.converting")), "out"):
        arguments = [source, tmp_path / "out", "--to", "jsonl"]
        assert "another job" in refused("shardmill", "convert", *arguments)


def test_a_disk_that_fills_at_the_last_moment_leaves_the_old_files(source, tmp_path, monkeypatch):
    def fsync(descriptor):
        if b'"val"' in b"".join(contents(tmp_path / "out", "**/*.draft").values()):
            raise OSError(errno.ENOSPC, "No space left on device")

    command = ["shardmill", "convert", source, tmp_path / "out", "--to", "jsonl", "--overwrite"]
    run(*command)
    before = contents(tmp_path / "out")
    monkeypatch.setattr(os, "fsync", fsync)
    assert "Make room" in refused(*command)
    assert contents(tmp_path / "out") == before
