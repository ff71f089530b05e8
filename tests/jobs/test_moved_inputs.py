"""Inputs are known by their bytes: a move, a copy or a touch is no change, and an edit is one."""

import gzip
import json
import os
import random
import re
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardmill.jobs import input_checksums as checksums
from tests.commands import (
    attempt,
    contents,
    manifest,
    refused,
    run,
    stop_after,
    with_flags,
    write_jsonl,
)
from tests.references import prose


@pytest.fixture
def text(tmp_path):
    documents, folder = prose(3000), tmp_path / "text"
    write_jsonl(folder / "a.jsonl", documents[:1200])
    packed = write_jsonl(folder / "b.jsonl.gz", documents[1200:2400])
    packed.write_bytes(gzip.compress(packed.read_bytes(), 0))
    table = pa.table({"text": documents[2400:]})
    pq.write_table(table, folder / "c.parquet", 50, compression="none")
    return folder


@pytest.fixture
def prep(tmp_path, fitted, inline_workers):
    flags = ["--tokenizer", fitted, "--shard-size", "40k", "--workers", 1]
    return lambda source, out="out": ["prep", source, "--out", tmp_path / out, *flags]


def edit(path, at):
    """Change one letter, and not the size."""
    data = bytearray(path.read_bytes())
    at = data.index(b" the ", at) + 1
    data[at : at + 1] = b"s"
    path.write_bytes(data)


def touched(folder):
    for path in folder.iterdir():
        os.utime(path, (1e9, 1e9))
    return folder


def moved(folder):
    return folder.rename(folder.with_name("elsewhere"))


def copied(folder):
    return shutil.copytree(folder, folder.with_name("copy"), copy_function=shutil.copy)


def shards(folder):
    return {name: data for name, data in contents(folder).items() if name != "manifest.json"}


def sums(folder):
    return [entry["checksum"] for entry in manifest(folder)["inputs"]]


@pytest.mark.parametrize("change", [touched, moved, copied])
def test_the_same_bytes_resume_and_then_stay_finished(prep, text, tmp_path, change):
    run(*prep(text, "unbroken"))
    stop_after(4, *prep(text))
    text = change(text)
    assert "resuming" in run(*prep(text)).err
    assert shards(tmp_path / "out") == shards(tmp_path / "unbroken")
    assert sums(tmp_path / "out") == sums(tmp_path / "unbroken")
    before = contents(tmp_path / "unbroken")
    assert "nothing to do" in run(*prep(text, "unbroken")).out
    assert contents(tmp_path / "unbroken") == before


def test_a_changed_byte_is_refused_wherever_it_is(prep, text, tmp_path):
    run(*prep(text))
    stop_after(2, *prep(text, "unfinished"))
    for path in sorted(text.iterdir()):
        whole = path.read_bytes()
        for at in (0, len(whole) // 2, whole.rindex(b" the ")):
            edit(path, at)
            for out in ("out", "unfinished"):
                assert f"{path.name} has changed" in refused(*prep(text, out))
            path.write_bytes(whole)
    edit(text / "a.jsonl", 0)
    assert f"elsewhere/a.jsonl is not what {text}/a.jsonl was" in refused(*prep(moved(text)))


def test_inputs_that_look_the_same_are_not_read_again(prep, text, monkeypatch):
    run(*prep(text))
    hashed, real = [], checksums.additive_checksum
    monkeypatch.setattr(
        checksums, "additive_checksum", lambda p, *a: hashed.append(p) or real(p, *a)
    )
    run(*prep(text))
    os.utime(text / "b.jsonl.gz", (1e9, 1e9))
    run(*prep(text))
    assert hashed == [str(text / "b.jsonl.gz")]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_an_edit_is_refused_or_wholly_taken_in(prep, text, tmp_path, monkeypatch, seed):
    """As in a large job, most of the input is not hashed yet when it stops."""
    monkeypatch.setattr(checksums, "_AHEAD", 20_000)
    chance = random.Random(seed)
    stop_after(chance.randrange(1, 7), *with_flags(prep(text), "--workers", 2))
    path = text / ("a.jsonl", "c.parquet")[seed % 2]
    edit(path, chance.randrange(path.read_bytes().rindex(b" the ")))
    ended = attempt(*prep(text))
    if ended.status:
        assert f"{path.name} has changed" in ended.err
    else:
        run(*prep(text, "unbroken"))
        assert contents(tmp_path / "out") == contents(tmp_path / "unbroken")
        assert "nothing to do" in run(*prep(touched(text))).out


def test_segments_that_ran_ahead_of_the_check_are_done_again(prep, text, tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "_AHEAD", 1)
    flags = ["--shard-size", "1M"]
    stop_after(3, *with_flags(prep(text), *flags))
    journal = tmp_path / "out/.shardmill/journal/1"
    first, _, third = journal.read_text().splitlines(keepends=True)
    journal.write_text(first + third)  # as if the second's worker had been slow
    edit(text / "a.jsonl", json.loads(third)["step"]["hashed_to"] - 30_000)
    assert "resuming" in run(*with_flags(prep(text), *flags)).err
    run(*with_flags(prep(text, "unbroken"), *flags))
    assert contents(tmp_path / "out") == contents(tmp_path / "unbroken")


def test_parquet_is_hashed_as_far_as_its_rows_lie(prep, tmp_path, monkeypatch):
    """Its first rows fill most of the file, so a share of the rows says little of the bytes."""
    monkeypatch.setattr(checksums, "_AHEAD", 1)
    long = ["".join(prose(3000)[n::8]) for n in range(8)]
    table = pa.table({"text": long + [f"No. {n}" for n in range(2000)]})
    pq.write_table(table, path := tmp_path / "a.parquet", 2, compression="none")
    stop_after(3, *prep(path))
    edit(path, path.read_bytes().index(long[2].encode()) + len(long[2]) // 2)
    assert "a.parquet has changed" in refused(*prep(path))


def test_max_tokens_says_what_it_never_reached(prep, tmp_path):
    documents = prose(4000)
    for number, name in enumerate(["books/1", "books/2", "code/py/1", "code/py/2"]):
        write_jsonl(tmp_path / f"mix/{name}.jsonl", documents[number::4])
    whole = run(*prep(tmp_path / "mix", "whole"), "--max-tokens", "1B").out
    assert "--max-tokens" not in whole
    tokens = manifest(tmp_path / "whole")["counts"]["tokens"]
    for _ in range(2):  # and when it is found finished
        summary = run(*prep(tmp_path / "mix"), "--max-tokens", tokens // 10).out
        left_out = re.search(r"reached in \S+/books/1.jsonl: about (\d+)% of the input", summary)
        assert 87 <= int(left_out[1]) <= 93
        assert re.search(r"never reached 3 of 4 files: \S+/code/py/, \S+/books/2.jsonl", summary)


def test_max_tokens_hashes_little_more_than_it_reads(prep, text, tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "_AHEAD", 1000)
    flags = ["--max-tokens", 5000]
    run(*with_flags(prep(text), *flags))
    first, *others = manifest(tmp_path / "out")["inputs"]
    assert 0 < first["checksum_bytes"] < first["size"] / 2
    assert [entry["checksum_bytes"] for entry in others] == [0, 0]
    assert "nothing to do" in run(*prep(touched(text)), *flags).out
    edit(text / "a.jsonl", 0)
    assert "a.jsonl has changed" in refused(*prep(text), *flags)
