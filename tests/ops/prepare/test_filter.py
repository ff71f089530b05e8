"""`prepare(filter=...)`."""

import csv
import gzip
import json
import os
import random
import re
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill
from shardmill import ShardmillError
from shardmill.ops.filter_digest import CodeDigest
from tests.commands import ROOT, manifest, stream
from tests.references import expected, prose

ROWS = [{"text": text, "score": number % 5} for number, text in enumerate(prose(600))]


@pytest.fixture
def prepare(fitted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    defaults = {"out": "out", "tokenizer": fitted, "val_fraction": 0}
    return lambda source, **more: shardmill.prepare(source, **defaults | more)


@pytest.mark.parametrize("form", ["a.jsonl", "a.parquet", "a.csv", "rows"])
def test_it_sees_whole_rows_and_what_it_drops_is_counted(prepare, inline_workers, fitted, form):
    pq.write_table(pa.Table.from_pylist(ROWS), "a.parquet", 50, compression="none")
    with open("a.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([ROWS[0], *(row.values() for row in ROWS)])
    source = ROWS if form == "rows" else form
    data = prepare(source, filter=lambda row: int(row["score"]) > 2)
    assert stream(Path("out")) == expected(fitted, [r["text"] for r in ROWS if r["score"] > 2])
    assert manifest(Path("out"))["counts"]["skipped"] == {"filtered": 360}
    assert form == "a.csv" or data.origin(-1).endswith(" 600")


@pytest.mark.parametrize("source", ["a.jsonl", ROWS], ids=["file", "rows"])
def test_a_pair_removes_the_row_under_its_reason(prepare, inline_workers, source):
    def keep(row):
        pairs = [(False, "too short"), (False, "spam"), (True, "fine")]
        return [*pairs, np.False_, re.match("", "")][row["score"]]

    assert len(prepare(source, filter=keep)) == 240
    skipped = manifest(Path("out"))["counts"]["skipped"]
    assert skipped == {"too short": 120, "spam": 120, "filtered": 120}


@pytest.mark.parametrize("answer", ["a cleaned text", 0.3, 7, [False], {"keep": False}, (1, 2)])
def test_what_is_no_truth_value_is_an_error(prepare, inline_workers, answer):
    with pytest.raises(ShardmillError, match=r"filter returned .* must return True, False"):
        prepare("a.jsonl", filter=lambda row: answer, on_error="skip")


@pytest.mark.parametrize("file", ["late.jsonl.gz", "a.csv", "a.parquet", "odd.jsonl"])
def test_a_file_gives_the_same_documents_with_it_as_without(prepare, inline_workers, file):
    rows = [{"content": "long " * 200}] * 300 + [{"content": "a b", "note": "c d"}]
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    Path("late.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    Path("a.csv").write_text("stars,review\n5,very good\n1,very bad\n")
    pq.write_table(pa.table({"review": ["very good"], "tags": [[{"id": 1}]]}), "a.parquet")
    Path("odd.jsonl").write_text('{"text": "a \\ud800"}\nnull\n"bare text"\n{"text": ""}\n')
    for out, keep in (("all", None), ("kept", bool)):
        prepare(file, out=out, filter=keep)
    assert stream(Path("kept")) == stream(Path("all"))
    assert manifest(Path("kept"))["counts"] == manifest(Path("all"))["counts"]


def test_a_text_comes_as_a_row(prepare, inline_workers):
    Path("a.txt").write_text("keep me|drop me|keep that")
    for source, more in (("a.txt", {"separator": "|"}), (["keep me", "drop me", "keep that"], {})):
        data = prepare(source, filter=lambda row: "keep" in row["text"], overwrite=True, **more)
        assert [data.text(0), data.text(1), len(data)] == ["keep me", "keep that", 2]


@pytest.mark.parametrize(("source", "row"), [("a.jsonl", "a.jsonl, line"), (ROWS, "<source>, row")])
def test_an_exception_names_the_row(prepare, inline_workers, source, row):
    def keep(row):
        return not row["text"].startswith("No. 500 ") or row["--chat is"]

    raised = r"the filter raised KeyError\('--chat is'\) in keep, line \d+"
    with pytest.raises(ShardmillError, match=f"{row} 501: {raised}"):
        prepare(source, filter=keep)
    assert len(prepare(source, filter=keep, on_error="skip")) == 599
    assert manifest(Path("out"))["counts"]["skipped"] == {"filter error": 1}


def test_state_and_chance_are_refused_in_workers_and_work_on_an_iterable(prepare, inline_workers):
    seen, chance, lock = set(), random.Random(0), threading.Lock()

    def is_new(row):
        return row["score"] not in seen and not seen.add(row["score"])

    for keep in (is_new, lambda row: chance.random() < 0.5):
        with pytest.raises(ShardmillError, match="filter gave two answers"):
            prepare("a.jsonl", filter=keep, overwrite=True)
    with pytest.raises(ShardmillError, match="filter cannot be sent to the workers"):
        prepare("a.jsonl", filter=lambda row: lock, overwrite=True)
    assert len(prepare(ROWS, filter=is_new, overwrite=True)) == 5


SCRIPT = """
import functools, re, helpers
from helpers import is_long
WORDS, LEAST, unrelated = {"mill", "river", "bread", "stone"}, 1, 0
class Judge:
    pattern = re.compile("No")
    def __init__(self, most): self.most = most
    def __call__(self, row): return row["score"] <= self.most and self.pattern.match(row["text"])
def above(least): return lambda row: row["score"] > least
@functools.cache
def is_odd(number, base=2): return number % base
judge, good = functools.partial(Judge(4)), above(LEAST)
keep = lambda row: (
    any(word in WORDS for word in row["text"].split()) and row["score"] != helpers.BAD
    and is_long(row) and good(row) and judge(row) and is_odd(row["score"])
)
"""
HELPERS = "BAD = 0\ndef is_long(row): return len(row['text']) > 10\n"
EDITS = [
    ('"bread"', '"flour"'), ("}, 1, 0", "}, 2, 0"), ('"No"', '"N"'), ("<=", "<"), ("(4)", "(3)"),
    ("base=2", "base=3"), ("% base", "// base"), ("BAD = 0", "BAD = 1"), ("> 10", "> 11"),
]  # fmt: skip


def test_a_change_to_anything_that_it_uses_is_refused(prepare, inline_workers, monkeypatch):
    def prepare_with(old, new):
        Path("helpers.py").write_text(HELPERS.replace(old, new))
        sys.modules.pop("helpers", None)
        script = {"__name__": "__main__"}
        exec(SCRIPT.replace(old, new), script)
        prepare("a.jsonl", filter=script["keep"])

    monkeypatch.syspath_prepend(os.getcwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    prepare_with("", "")
    prepare_with("}, 1, 0", "}, 1, 99\n\n# a comment")
    for edit in EDITS:
        with pytest.raises(ShardmillError, match="another dataset: filter has changed"):
            prepare_with(*edit)
    del sys.modules["helpers"]
    with pytest.raises(ShardmillError, match="filter was <lambda>, not unset"):
        prepare("a.jsonl")


def test_stored_digests_stay_the_same_when_shardmills_modules_move(monkeypatch):
    tokenizer = shardmill.load_tokenizer(ROOT / "tests/fixtures/v1/dataset/text/tokenizer")
    assert CodeDigest().of(tokenizer).hex() == "f7e65f498d0795b45713bf9a0419ac06"  # as in 0.2.0
    before = CodeDigest().of(shardmill.load_tokenizer)
    monkeypatch.setattr(shardmill.load_tokenizer, "__module__", "shardmill.elsewhere")
    assert CodeDigest().of(shardmill.load_tokenizer) == before != CodeDigest().of(shardmill.open)


@pytest.mark.slow
def test_a_script_with_no_main_guard_runs_once_and_is_known_again(prepare, fitted):
    call = f"shardmill.prepare('a.jsonl', 'out', {fitted!r}, filter=keep, workers=2)"
    script = f"{SCRIPT}import shardmill\nprint(len({call}), sum(map(bool, map(keep, ROWS))))"
    script = f"import json\nROWS = map(json.loads, open('a.jsonl'))\n{script}"
    script = script.replace("workers=2", "workers=2, val_fraction=0")
    Path("helpers.py").write_text(HELPERS)
    Path("train.py").write_text(script)
    for seed, arguments in enumerate((["train.py"], ["-c", script])):
        env = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONHASHSEED": str(seed)}
        ended = subprocess.run([sys.executable, *arguments], env=env, capture_output=True)
        assert ended.returncode == 0, ended.stderr.decode()
        written, wanted = map(int, ended.stdout.split())
        assert written == wanted > 0
        assert (b"nothing to do" in ended.stderr) == bool(seed)


def test_a_module_that_workers_would_see_otherwise_is_refused(prepare, monkeypatch):
    Path("limits.py").write_text("LEAST = 1\ndef keep(row): return row['score'] > LEAST\n")
    monkeypatch.syspath_prepend(os.getcwd())
    import limits

    limits.LEAST = 3
    for keep in (limits.keep, lambda row: row["score"] > limits.LEAST):
        with pytest.raises(ShardmillError, match=r"filter uses limits.\w+, which is not what"):
            prepare("a.jsonl", filter=keep)
    del sys.modules["limits"]
