"""info, show, search and verify as Python calls."""

import json
from pathlib import Path

import pytest

import shardmill
from tests.commands import read_llmc, run, write_bare, write_jsonl
from tests.references import expected, prose

TEXTS = [*prose(40), "A zebra crossed here, and then another Zebra."]


@pytest.fixture
def data(tmp_path, monkeypatch, fitted, inline_workers):
    monkeypatch.chdir(tmp_path)
    return shardmill.prepare(write_jsonl(Path("a.jsonl"), TEXTS), "a", fitted, val_fraction=0)


def test_info_returns_what_json_prints(data, fitted, capsys):
    capsys.readouterr()
    facts = shardmill.info(data)
    assert capsys.readouterr().out == ""
    assert facts == shardmill.info("a") == json.loads(run("shardmill", "info", "a", "--json").out)
    assert (facts.documents, facts["tokens"]) == (len(TEXTS), len(expected(fitted, TEXTS)))
    assert facts.splits["train"].tokens == facts.tokens
    assert shardmill.info([Path("a")]) == [facts]


def test_a_dataset_is_inspected_as_it_was_opened(data, fitted):
    file = write_bare(Path("bare/train.bin"), expected(fitted, TEXTS), "<u4")
    bare = shardmill.open(file, tokenizer=fitted, dtype="uint32")
    assert (shardmill.info(bare).vocab_size, shardmill.info(bare).documents) == (400, len(TEXTS))
    assert [each.text for each in shardmill.show(bare, doc=-1)] == TEXTS[-1:]
    with pytest.raises(shardmill.ShardmillError, match="a slice"):
        shardmill.info(data[2:4])


def test_search_returns_a_list_of_what_json_prints(data):
    hits = shardmill.search(data, "zebra", ignore_case=True)
    printed = run("shardmill", "search", "a", "zebra", "--ignore-case", "--json").out
    assert hits == [json.loads(line) for line in printed.splitlines()]
    assert [(hit.document, hit.line, hit.match) for hit in hits] == [
        (40, 41, "zebra"),
        (40, 41, "Zebra"),
    ]
    assert list(hits[0]) == ["split", "document", "position", "file", "line", "match", "context"]


def test_the_verdict_of_verify_is_false_for_a_damaged_dataset(data):
    (shard,) = Path("a").glob("*.bin")
    verdict = shardmill.verify(data)
    assert verdict and (verdict.faults, verdict.tokens) == ([], len(read_llmc(shard)))
    shard.write_bytes(shard.read_bytes()[:-1] + b"\xff")
    verdict = shardmill.verify("a")
    assert not verdict and not verdict.sound
    assert [shard.name in fault for fault in verdict.faults] == [True]
