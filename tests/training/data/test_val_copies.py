"""A run never validates on what it trains on."""

import json
import re

import pytest
import torch

import shardmill
from shardmill.shards.documents import DocumentReader
from shardmill.training.callbacks.validation import Validation
from shardmill.training.data import val_copies
from tests.commands import run, write_jsonl, write_llmc
from tests.datasets import byte_tokenizer, make_dataset
from tests.models import logits_of
from tests.servers import http_server
from tests.training.runs import column, train

TINY = "--layers 1 --width 8 --heads 1 --seq-len 16 --batch-size 2 --device cpu --peak-tflops 1"
ALL = "--steps 1 --val-tokens 100000"
SHARED = [f"<{n:03}>" for n in range(300)]


def own(letter, count=20):
    """A document repeats one token, so that a target tells which document it is from."""
    return [[ord(letter) + n] * (5 + n % 4) for n in range(count)]


@pytest.fixture
def scored(monkeypatch):
    """The targets of each source in the last run's validation, without delimiters."""
    targets, real = {}, Validation.__init__

    def spy(validation, *arguments):
        real(validation, *arguments)
        targets.clear()
        for number, batch in validation._rows.items():
            targets[number] = [[y for y in row if 0 <= y < 256] for row in batch.y.tolist()]

    monkeypatch.setattr(Validation, "__init__", spy)
    return targets


def tokens_in(rows):
    return {token for row in rows for token in row}


def texts_in(rows):
    return {text for row in rows for text in re.findall(r"<\d+>", bytes(row).decode())}


@pytest.fixture(scope="module")
def by_hash(tmp_path_factory):
    """The same texts, split at two fractions, and other texts."""
    folder = tmp_path_factory.mktemp("by_hash")
    byte_tokenizer().save(folder / "bytes")
    others = [f"<{n}>" for n in range(500, 800)]
    for name, texts, fraction in [("a", SHARED, 0.3), ("b", SHARED, 0.1), ("c", others, 0.1)]:
        flags = ["--tokenizer", folder / "bytes", "--val-fraction", fraction, "--workers", 1]
        run("prep", write_jsonl(folder / f"{name}.jsonl", texts), "--out", folder / name, *flags)
    return folder


def texts_of(folder, split):
    data = shardmill.open(folder, split)
    return {data.text(n) for n in range(len(data))}


@pytest.fixture
def large(monkeypatch, tmp_path):
    """All data counts as large. Returns the ranges of tokens that were searched."""
    searched, real = [], DocumentReader.spans

    def spy(reader, start, stop):
        searched.append((start, stop))
        return real(reader, start, stop)

    monkeypatch.setattr(DocumentReader, "spans", spy)
    monkeypatch.setattr(val_copies, "SMALL_TOKENS", 0)
    monkeypatch.setattr(val_copies, "SCAN_TOKENS", 50)
    monkeypatch.setenv("SHARDMILL_CACHE", str(tmp_path / "cache"))
    return searched


@pytest.mark.parametrize("packing", ["concat", "best-fit"])
def test_another_sources_copies_are_left_out_and_counted(tmp_path, scored, capsys, packing):
    val = own("A")
    a = make_dataset(tmp_path / "a", own("a"), val, shard_size=37)
    longer = [*val[1], 0]
    b = make_dataset(tmp_path / "b", [*val[::2], longer], own("0", 9))
    train(tmp_path / "run", f"--shards {a} {b} {ALL} --packing {packing}", TINY)
    assert "a: leaving out 10 documents that the run also trains on" in capsys.readouterr().err
    assert tokens_in(scored[0]) == tokens_in(val[1::2])
    assert tokens_in(scored[1]) == tokens_in(own("0", 9))


def test_the_loss_is_that_of_the_documents_that_are_left(tmp_path):
    clean, copy = list(b"only in the val"), list(b"in both of them")
    data = make_dataset(tmp_path / "data", [copy, *own("a")], [copy, clean, copy])
    (loss,) = column(train(tmp_path / "run", f"--shards {data} {ALL} --lr 0.1", TINY), "val_loss")
    logits = logits_of(shardmill.Run(tmp_path / "run").model, [256, *clean[:-1]])
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor(clean))
    assert loss == pytest.approx(expected.item(), abs=1e-5)


def test_a_large_source_that_a_field_split_is_searched(tmp_path, by_hash, scored, large):
    a, b = tmp_path / "by_id", by_hash / "a"
    rows = [{"text": text, "id": number} for number, text in enumerate(SHARED)]
    shardmill.prepare(rows, a, by_hash / "bytes", split_by="id", val_fraction=0.3, workers=1)
    train(tmp_path / "run", f"--shards {a} {b} {ALL} --packing best-fit", TINY)
    held_out = texts_of(a, "val") & texts_of(b, "val")
    assert texts_in(scored[0]) == texts_in(scored[1]) == held_out < texts_of(a, "val")


def test_fractions_of_the_hash_that_differ_leak_nothing(tmp_path, by_hash, scored, capsys):
    a, b = by_hash / "a", by_hash / "b"
    leaked = texts_of(a, "val") & texts_of(b, "train")
    train(tmp_path / "run", f"--shards {a} {b} {ALL} --packing best-fit", TINY)
    assert f"a: leaving out {len(leaked)} documents" in capsys.readouterr().err
    assert texts_in(scored[0]) == texts_of(a, "val") - leaked == texts_of(b, "val")


def test_small_sources_that_share_nothing_lose_nothing(tmp_path, by_hash, scored, capsys):
    train(tmp_path / "run", f"--shards {by_hash}/a {by_hash}/c {ALL} --packing best-fit", TINY)
    assert "leaving out" not in capsys.readouterr().err
    assert texts_in(scored[0]) == texts_of(by_hash / "a", "val")


def test_large_sources_that_the_hash_split_are_not_searched(
    tmp_path, by_hash, scored, large, capsys
):
    train(tmp_path / "run", f"--shards {by_hash}/a {by_hash}/b {ALL} --packing best-fit", TINY)
    assert "a: leaving out the 67% that another source may train on" in capsys.readouterr().err
    assert texts_in(scored[0]) == texts_in(scored[1]) == texts_of(by_hash / "b", "val")
    assert not large


@pytest.mark.parametrize("by", ["files", "rows"])
def test_a_split_that_the_user_stated_is_searched(tmp_path, by_hash, large, capsys, by):
    """Its manifest has a fraction too, but the hash did not keep copies together."""
    splits = {"train": SHARED[:50], "validation": SHARED[45:60]}
    (tmp_path / "text").mkdir()
    for split, texts in splits.items():
        stated = {"split": split} if by == "rows" else {}
        with (tmp_path / f"text/{split if by == 'files' else 'all'}.jsonl").open("a") as file:
            file.writelines(json.dumps({"text": text} | stated) + "\n" for text in texts)
    data, flags = tmp_path / "data", ["--tokenizer", by_hash / "bytes", "--val-fraction", 1e-9]
    run("prep", tmp_path / "text", "--out", data, *flags)
    train(tmp_path / "run", f"--shards {data} --steps 1 --dry-run", TINY)
    assert "data: leaving out 5 documents" in capsys.readouterr().out


def test_remote_sources_are_not_searched(tmp_path, by_hash, scored, large, capsys):
    local = make_dataset(tmp_path / "local", own("a"), own("A"))
    with http_server(by_hash) as server:
        sources = f"{server.url}/a {server.url}/b"
        train(tmp_path / "run", f"--shards {sources} {ALL} --packing best-fit", TINY)
        assert texts_in(scored[0]) == texts_of(by_hash / "b", "val") and not large
        train(tmp_path / "other", f"--shards {server.url}/a {local} --steps 1 --dry-run", TINY)
    assert "local: not compared with the train split of a" in capsys.readouterr().out


def test_a_tail_loses_what_the_head_has_too(tmp_path, scored):
    head, fresh = own("a"), own("A", 4)
    data = make_dataset(tmp_path / "data", [*head, head[3], *fresh[:2], head[0], *fresh[2:]])
    tail = 4 + sum(len(document) + 1 for document in [*fresh, head[0]])  # it begins in head[3]
    fraction = (tail + 0.5) / shardmill.open(data).num_tokens
    flags = f"--shards {data} {ALL} --val-fraction {fraction} --packing best-fit"
    train(tmp_path / "run", flags, TINY)
    assert tokens_in(scored[0]) == tokens_in(fresh)


def test_a_first_token_split_is_searched_once(tmp_path, scored, large, capsys):
    """As in llm.c's shards, the last val document goes on in train."""
    val = own("A", 8)
    stream = [token for ids in [*val, *own("a"), val[2], val[7]] for token in (256, *ids)]
    cut = stream.index(val[7][0]) + 5
    write_llmc(tmp_path / "data/web_val_000000.bin", stream[:cut])
    write_llmc(tmp_path / "data/web_train_000001.bin", stream[cut:])
    byte_tokenizer().save(tmp_path / "bytes")
    flags = f"--shards {tmp_path}/data --tokenizer {tmp_path}/bytes {ALL} --packing best-fit"
    for out, is_searched in [("first", True), ("second", False)]:
        large.clear()
        train(tmp_path / out, flags, TINY)
        assert "leaving out 2 documents" in capsys.readouterr().err
        assert tokens_in(scored[0]) == tokens_in([*val[:2], *val[3:7]])
        assert bool(large) == is_searched


def test_a_document_that_the_cut_runs_through_is_no_copy_of_itself(tmp_path, capsys):
    data = make_dataset(tmp_path / "data", [list(range(200)) * 3])
    assert column(train(tmp_path / "run", f"--shards {data} {data} {ALL}", TINY), "val_loss")
    assert "leaving out" not in capsys.readouterr().err


def test_with_nothing_left_it_trains_with_no_validation(tmp_path, scored, capsys):
    data = make_dataset(tmp_path / "data", own("a"), own("a", 9))
    entries = train(tmp_path / "unscored", f"--shards {data} {ALL}", TINY)
    assert column(entries, "loss") and not any("val_loss" in entry for entry in entries)
    assert "gets no validation loss" in capsys.readouterr().err
    train(tmp_path / "run", f"--shards {data} {ALL} --keep-val-copies --packing best-fit", TINY)
    assert tokens_in(scored[0]) == tokens_in(own("a", 9))


def test_copies_stay_out_from_when_their_source_is_added_until_after_it_is_dropped(
    tmp_path, scored
):
    val = own("A")
    a = make_dataset(tmp_path / "a", own("a"), val)
    b = make_dataset(tmp_path / "b", val[:10], own("0", 9))
    starts = [f"{a} {b}:0", f"{a} {b}", f"{a} {b}:0", f"{a}"]
    for steps, sources in enumerate(starts, 1):
        flags = f"--shards {sources} {ALL} --steps {steps} --packing best-fit"
        train(tmp_path / "run", flags, TINY)
        assert tokens_in(scored[0]) == tokens_in(val if steps == 1 else val[10:])
