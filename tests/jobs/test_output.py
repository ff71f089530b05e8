"""What a job does with whatever is at its output."""

import errno
import fcntl
import json
import os
import shutil
import socket
import time

import pytest

from tests.commands import (
    contents,
    finish,
    refused,
    run,
    start,
    stream,
    with_flags,
    write_bare,
    write_jsonl,
)
from tests.references import expected, prose

pytestmark = pytest.mark.usefixtures("inline_workers")


@pytest.fixture
def prep(tmp_path, fitted):
    source = write_jsonl(tmp_path / "text/text.jsonl", prose(40))
    return ["prep", source.parent, "--out", tmp_path / "out", "--tokenizer", fitted]


def test_a_finished_job_touches_nothing(prep, tmp_path):
    def times():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}

    run(*prep)
    before = times()
    assert "nothing to do" in run(*prep, "--workers", 3, "--on-error", "skip").out
    assert times() == before


def test_changed_inputs_and_settings_are_refused_by_name(prep, tmp_path):
    run(*prep)
    assert "--val-fraction was 0.01, not 0.5" in refused(*prep, "--val-fraction", 0.5)
    write_jsonl(tmp_path / "text/more.jsonl", ["more"])
    assert "more.jsonl is new" in refused(*prep)
    write_jsonl(tmp_path / "text/text.jsonl", prose(41))
    assert "text.jsonl has changed" in refused(*prep)
    (tmp_path / "text/text.jsonl").unlink()
    assert "text.jsonl is no longer an input" in refused(*prep)


def test_a_finished_job_with_a_shard_missing_is_not_called_done(prep, tmp_path):
    run(*prep, "--shard-size", 500)
    (tmp_path / "out/text_train_000002.bin").unlink()
    assert "text_train_000002.bin is missing" in refused(*prep, "--shard-size", 500)


def test_overwrite_deletes_only_what_we_wrote(prep, tmp_path):
    out = tmp_path / "out"
    run(*prep, "--shard-size", 500)
    theirs = {"notes.txt": b"a", "other_train_000001.bin": b"b", "index/mine": b"c"}
    for name, data in theirs.items():
        (out / name).write_bytes(data)
    run(*prep, "--overwrite")
    run(*with_flags(prep, "--out", tmp_path / "fresh"))
    assert contents(out) == contents(tmp_path / "fresh") | theirs


@pytest.mark.parametrize(
    "name", ["text_train_000007.bin", "manifest.json", "tokenizer/tokenizer.json"]
)
def test_someone_elses_file_is_never_written_over(prep, tmp_path, name):
    path = tmp_path / "out" / name
    path.parent.mkdir(parents=True)
    path.write_text("{}")
    assert f"{name} is in the way" in refused(*prep, "--overwrite")
    assert contents(tmp_path / "out") == {name: b"{}"}


def test_mending_a_bad_row_is_all_it_takes(prep, tmp_path, fitted):
    source = write_jsonl(tmp_path / "text/text.jsonl", prose(1000))
    with source.open("a") as file:
        file.write("{broken\n")
    assert "text.jsonl, line 1001" in refused(*prep, "--workers", 1, "--val-fraction", 0)
    write_jsonl(source, prose(1001))
    run(*prep, "--val-fraction", 0)
    assert stream(tmp_path / "out") == expected(fitted, prose(1001))


def test_without_file_locks_a_lease_keeps_others_out_until_it_lapses(prep, tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    def leased(seconds_ago):
        holder = {"machine": "elsewhere", "pid": 1, "time": time.time() - seconds_ago}
        (tmp_path / "out/.shardmill/lease-1").write_text(json.dumps(holder))

    monkeypatch.setattr(fcntl, "flock", unsupported)
    (tmp_path / "out/.shardmill").mkdir(parents=True)
    leased(1)
    assert "another job is writing" in refused(*prep)
    leased(100)
    run(*prep)
    assert not (tmp_path / "out/.shardmill").exists()


def test_a_name_that_is_not_utf8_is_printed(prep, tmp_path):
    out = tmp_path / os.fsdecode(b"caf\xe9")
    ended = finish(start(*with_flags(prep, "--out", out), env={"PYTHONIOENCODING": "utf-8:strict"}))
    assert ended.status == 0 and "40 documents" in ended.out


def test_other_shards_in_the_folder_stop_it_and_stay(prep, tmp_path):
    write_bare(tmp_path / "out/train.bin", range(99))
    assert "train.bin may be a shard" in refused(*prep)
    run(*prep, "--overwrite")
    assert (tmp_path / "out/train.bin").stat().st_size == 2 * 99


def test_a_finished_job_with_its_index_gone_is_not_called_done(prep, tmp_path):
    run(*prep)
    shutil.rmtree(tmp_path / "out/index")
    assert "is missing" in refused(*prep)


@pytest.mark.slow
def test_a_cluster_that_is_not_there_leaves_the_environment_as_it_was(prep, monkeypatch):
    monkeypatch.delenv("RAY_USAGE_STATS_ENABLED", raising=False)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        message = refused(*prep, "--ray", f"127.0.0.1:{deaf.getsockname()[1]}")
    assert "no cluster answers" in message
    assert "RAY_USAGE_STATS_ENABLED" not in os.environ
