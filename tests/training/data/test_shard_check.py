"""The trainer against its data: damaged, changed, moved, and with nothing to learn.

Run as a program, it is one rank, for which all data is large.
"""

import json
import os
import re
import shutil
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import shardmill
from shardmill.errors import ShardmillError
from shardmill.training.data import shard_check
from shardmill.training.data.shard_corpus import ShardCorpus
from tests.commands import refused, run, write_jsonl, write_llmc
from tests.datasets import make_dataset, zero_in_place
from tests.marks import soak
from tests.processes import run_on_ranks
from tests.training.checkpoint.test_damage import KEYWORDS, TINY, damage, flip
from tests.training.runs import arguments, column, main, metrics, train

DOCUMENTS = [list(b"%d squared is %d" % (n, n * n)) for n in range(150)]
HELD_OUT = [list(b"%d cubed is %d" % (n, n**3)) for n in range(3)]
SHARD = "data_train_000002.bin"


def chat(folder, is_target=lambda number: True):
    masks = [[is_target(n)] * len(ids) for n, ids in enumerate(DOCUMENTS)]
    return make_dataset(folder, DOCUMENTS, HELD_OUT, masks=masks)


def flip_near_the_end(data):
    return flip(data, len(data) - 8)


@pytest.fixture
def data(tmp_path):
    return chat(tmp_path / "data")


@pytest.fixture
def large(monkeypatch):
    """All data counts as large."""
    monkeypatch.setattr(shard_check, "EAGER_BYTES", 0)


@pytest.mark.parametrize(
    "name", [SHARD, "data_val_000000.bin", f"index/{SHARD}.mask", f"index/{SHARD}.starts"]
)
def test_small_data_is_checked_before_anything_is_written(tmp_path, data, name):
    damage(data / name, flip_near_the_end)
    with pytest.raises(ShardmillError, match=f"{name} is damaged.*--no-verify"):
        train(tmp_path / "run", f"--shards {data} --steps 1", TINY)
    assert not (tmp_path / "run").exists()


def test_the_check_can_be_turned_off_and_is_back_at_the_next_start(tmp_path, data):
    shardmill.train(data, out=tmp_path / "run", steps=1, **KEYWORDS)
    damage(data / SHARD, flip_near_the_end)
    assert len(train(tmp_path / "run", "--steps 2 --no-verify", "")) == 2
    with pytest.raises(ShardmillError, match=f"{SHARD} is damaged.*give verify=False"):
        shardmill.train(out=tmp_path / "run", steps=3)


def test_a_large_dataset_stops_the_run_before_a_damaged_row_is_used(tmp_path, data, large):
    def spoil(trainer, _):
        if trainer.step == 3:
            zero_in_place(data / SHARD, 1024, 1024)

    whole = shardmill.train(data, out=tmp_path / "whole", steps=60, **KEYWORDS)
    with pytest.raises(ShardmillError, match=f"{SHARD} is damaged"):
        shardmill.train(data, out=tmp_path / "run", steps=60, callbacks=[spoil], **KEYWORDS)
    assert metrics(tmp_path / "run")[0]["loss"] == whole.metrics[0]["loss"]
    assert not list(tmp_path.glob("run/checkpoints/*"))


def test_a_short_run_says_what_it_did_not_checksum(tmp_path, large, monkeypatch, capsys):
    shard, has_ended = write_llmc(tmp_path / "a.bin", np.arange(2000) % 200), threading.Event()
    monkeypatch.setattr(shard_check, "GRACE_SECONDS", 0)
    monkeypatch.setattr(shard_check, "cancellable_checksum", lambda *_: has_ended.wait(30) and None)
    train(tmp_path / "run", f"--shards {shard} --vocab-size 256 --steps 1", TINY)
    has_ended.set()
    assert "ended with 0 B of its" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("has_val", [False, soak(True)])
def test_ranks_stop_together(tmp_path, has_val):
    """One rank meets the damage: in its rows, or in its share of the search for copies of val."""
    data = make_dataset(tmp_path / "data", DOCUMENTS, HELD_OUT if has_val else ())
    damage(data / SHARD, flip_near_the_end)
    flags = arguments(tmp_path / "run", f"--shards {data} --steps 10000 --parallel fsdp", TINY)
    out = run_on_ranks("-m", "tests.training.data.test_shard_check", *flags, "--document-mask")
    assert sorted(re.findall(rf"rank (\d) stopped: \S+{SHARD} is damaged", out)) == ["0", "1"], out
    assert not list(tmp_path.glob("run/checkpoints/*"))


@pytest.mark.parametrize("size", ["small", "large"])
def test_shards_with_no_manifest_may_move_but_not_change(tmp_path, request, size):
    if size == "large":
        request.getfixturevalue("large")
    tokens = np.random.default_rng(0).integers(0, 200, 20_000)
    old, out = write_llmc(tmp_path / "old/a.bin", tokens).parent, tmp_path / "run"
    train(out, f"--shards {old} --vocab-size 256 --steps 1", TINY)
    new = write_llmc(tmp_path / "new/b.bin", tokens)
    train(out, f"--shards {new} --steps 2", "")
    train(out, "--steps 3 --no-verify", "")
    tokens[5000] ^= 1  # far from the samples by which the loader knows a shard
    write_llmc(new, tokens)
    with pytest.raises(ShardmillError, match=r"b\.bin has changed"):
        train(out, "--steps 4", "")


def test_the_same_command_finds_its_run_after_a_copy_and_a_rename(tmp_path, data, monkeypatch):
    def stop(trainer, _):
        if trainer.step == 2:
            trainer.stop()

    unbroken = shardmill.train(data, out=tmp_path / "unbroken", steps=4, **KEYWORDS)
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    first = shardmill.train(data, steps=4, callbacks=[stop], **KEYWORDS)
    before, traced = first.metrics, run("shardmill", "trace", first.path, "--step", 1).out
    monkeypatch.chdir(shutil.copytree(".", tmp_path / "there", copy_function=shutil.copyfile))
    shutil.copytree(data, "renamed", copy_function=shutil.copyfile)
    shutil.rmtree(data)
    assert "give --shards its new path" in refused("shardmill", "train", "--out", first.path)

    resumed = shardmill.train("renamed", steps=4, **KEYWORDS)
    assert list(Path("runs").iterdir()) == [first.path] and resumed.metrics[:2] == before
    assert column(resumed.metrics) == column(unbroken.metrics)
    again = run("shardmill", "trace", first.path, "--step", 1).out
    assert again == traced.replace(": data,", ": renamed,")


def test_text_may_be_moved_or_touched_but_not_edited(tmp_path, data):
    old, out = write_jsonl(tmp_path / "old/a.jsonl", map(str, range(300))), tmp_path / "run"
    train(out, f"--text {old} --tokenizer {data} --steps 1", TINY)
    new = old.parent.rename(tmp_path / "new") / old.name
    assert len(train(out, f"--text {new} --steps 2", "")) == 2
    os.utime(new, (1, 1))
    assert len(train(out, "--steps 3", "")) == 3
    new.write_text(new.read_text().replace("299", "992"))
    with pytest.raises(ShardmillError, match="different data"):
        train(out, "--steps 4", "")


def test_text_too_large_to_hash_is_told_why_it_may_not_be_touched(tmp_path, data, monkeypatch):
    monkeypatch.setattr("shardmill.loader.rows.text._HASHED_BYTES", 100)
    path, out = write_jsonl(tmp_path / "a.jsonl", map(str, range(300))), tmp_path / "run"
    train(out, f"--text {path} --tokenizer {data} --steps 1", TINY)
    os.utime(path, (1, 1))
    with pytest.raises(ShardmillError, match="modification times"):
        train(out, "--steps 2", "")


def test_data_with_no_target_is_refused_by_name(tmp_path, data):
    silent, out = chat(tmp_path / "questions", lambda number: False), tmp_path / "run"
    for shards in (silent, f"{data} {silent}"):
        with pytest.raises(ShardmillError, match="questions has no target"):
            train(out, f"--shards {shards} --steps 1", TINY)
    assert not out.exists()
    assert train(out, f"--shards {data} {silent}:0 --steps 1", TINY)[0]["targets"]
    message = refused("shardmill", "evaluate", out, "--shards", silent, "--split", "train")
    assert "nothing to score" in message


def test_conversations_with_no_reply_are_refused_as_text_too(tmp_path, data):
    rows = [{"messages": [{"role": "user", "content": f"What is {n}?"}]} for n in range(50)]
    (path := tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = f"--text {path} --chat --tokenizer {data} --steps 1 --seq-len 128"
    with pytest.raises(ShardmillError, match=r"questions\.jsonl has no target"):
        train(tmp_path / "run", flags, TINY)
    rows[7]["messages"].append({"role": "assistant", "content": "Seven."})
    path.write_text("\n".join(map(json.dumps, rows)))
    assert len(train(tmp_path / "run", flags, TINY)) == 1


def test_no_loss_is_shown_where_there_is_no_target(tmp_path, capsys, plots):
    masks = [[n == 0] * len(ids) for n, ids in enumerate(DOCUMENTS)]
    data, heard = make_dataset(tmp_path / "data", DOCUMENTS, masks=masks), []
    note = [lambda _, metrics: heard.append(metrics["loss"])]
    done = shardmill.train(
        data, out=tmp_path / "run", steps=2, callbacks=note, tensorboard=True, **KEYWORDS
    )
    assert column(done.metrics) == [None, None] and np.isnan(heard).all()
    assert "val_loss" not in done.metrics[-1]
    said = capsys.readouterr().err
    assert "its held-out rows have no target" in said and "loss 0" not in said


if __name__ == "__main__":
    rank, shard_check.EAGER_BYTES = os.environ["RANK"], 0
    if "data_val_000000.bin" not in os.listdir(sys.argv[sys.argv.index("--shards") + 1]):
        ShardCorpus.find_val_copies = lambda *_: None  # which would read all before step 1
    try:
        main(sys.argv[1:])
    except ShardmillError as error:
        os.write(1, f"rank {rank} stopped: {error}\n".encode())
