"""`--val-set`: the same text for every run, in the log, the plot and `compare`."""

import csv
import gzip
import json
import math
import random
import re
import shutil
from statistics import fmean, stdev

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
import torch

import shardmill
from shardmill.errors import ShardmillError
from shardmill.tokenizer import load_tokenizer
from tests.commands import refused, run, write_jsonl
from tests.curating import write_rows
from tests.datasets import make_dataset
from tests.marks import soak
from tests.references import prose as stories
from tests.training.runs import metrics, rewind, train, train_on_ranks

TEXTS = [f"{text} 東京" for text in stories(12, words=20)]
SHORT = "--steps 2 --peak-tflops 1"


def bits_per_byte(run_folder, texts, seq_len=32):
    """Score each document by itself, with nothing but the model's logits."""
    trained, nats = shardmill.Run(run_folder), 0.0
    for text in texts:
        ids = [trained.tokenizer.delimiter, *trained.tokenizer.encode(text).tolist()]
        for start in range(0, len(ids) - 1, seq_len):
            row = torch.tensor(ids[start : start + seq_len + 1])
            with torch.no_grad():
                logits = trained.model(row[None, :-1])[0]
            nats += torch.nn.functional.cross_entropy(logits, row[1:], reduction="sum").item()
    return nats / math.log(2) / len("".join(texts).encode())


def in_vocabulary(folder, tokenizer, train, val):
    train, val = (list(map(tokenizer.encode, texts)) for texts in (train, val))
    return make_dataset(folder, train, val, tokenizer=tokenizer)


def test_every_form_of_a_set_gives_the_models_own_score_in_any_vocabulary(
    tmp_path, code, fitted, styles
):
    other, tokenizer = stories(40, seed=1), load_tokenizer(fitted)
    pq.write_table(pa.table({"text": TEXTS[::-1]}), tmp_path / "a.parquet")
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([["id", "Text"], *enumerate(TEXTS)])
    plain = write_jsonl(tmp_path / "a.jsonl", TEXTS)
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(plain.read_bytes()))
    for name, texts in {"train": other, "validation": TEXTS, "test": other[:3]}.items():
        write_jsonl(tmp_path / f"folder/{name}.jsonl", texts)
    splits = [(other, "train"), (TEXTS, "validation")]
    write_rows(tmp_path / "rows.jsonl", [{"text": t, "split": s} for own, s in splits for t in own])
    in_vocabulary(tmp_path / "split", tokenizer, other, TEXTS)
    in_vocabulary(tmp_path / "whole", tokenizer, TEXTS, [])
    forms = ["a.parquet", "a.csv", "a.jsonl.gz", "folder", "rows.jsonl", "split", "whole"]
    sets = " ".join(f"{name}={tmp_path / name}" for name in forms)

    pieces = in_vocabulary(
        tmp_path / "pieces", load_tokenizer(styles["sentencepiece"]), other, TEXTS
    )
    checksums = set()
    for number, flags in enumerate([code, f"{pieces} --packing best-fit --document-mask"]):
        out = tmp_path / f"run{number}"
        last = train(out, f"--shards {flags} --val-set {sets} {SHORT}")[-1]
        expected = dict.fromkeys(forms, bits_per_byte(out, TEXTS))
        assert last["val_set_bpb"] == pytest.approx(expected, rel=1e-5)
        checksums |= set(last["val_set_text"].values())
        again = json.loads(run("shardmill", "evaluate", out, "--val-set", plain, "--json").out)
        assert again["val_set"]["a"]["bpb"] == pytest.approx(expected["whole"], rel=1e-5)
        checksums.add(again["val_set"]["a"]["text"])
    assert len(checksums) == 1


def test_evaluate_reads_a_set_as_prep_would_and_says_what_it_scored(tmp_path, code):
    train(tmp_path / "run", f"--shards {code} {SHORT}")
    (tmp_path / "a.txt").write_text("@".join(TEXTS), "utf-16")
    reading = ["--separator", "@", "--encoding", "utf-16"]
    command = ["evaluate", tmp_path / "run", *reading]
    printed = run("shardmill", *command, "--val-set", tmp_path / "a.txt", "--limit", 3).out
    assert f"{bits_per_byte(tmp_path / 'run', TEXTS[:3]):.4f} bits per byte (3 documents" in printed
    assert "the files of --val-set" in refused("shardmill", *command, "--shards", code)


def test_a_large_set_is_sampled_by_its_text_alone(tmp_path, code, prose, capsys):
    texts = [*stories(200), "\n".join(stories(200, seed=2))]
    found = []
    for number, data in enumerate([code, prose]):
        file = write_jsonl(tmp_path / f"{number}.jsonl", random.Random(number).sample(texts, 201))
        flags = f"--shards {data} --val-set big={file} --val-set-size 4kB {SHORT} --seed {number}"
        found.append(train(tmp_path / f"run{number}", flags)[-1]["val_set_text"])
        size = re.search(r"big: \d+ documents, (\S+) kB, sampled from", capsys.readouterr().err)[1]
        assert 3.7 < float(size) <= 4
    assert found[0] == found[1]


def test_by_default_no_more_is_scored_than_was_trained_on_in_between(tmp_path, code):
    file = write_jsonl(tmp_path / "a.jsonl", ["x" * 2000])  # 10 steps count as 1,280 bytes
    flags = f"--shards {code} --val-set {file} --steps 25 --batch-size 1 --peak-tflops 1"
    for name, more, steps in [("default", "", [20, 25]), ("given", "--val-every 10", [10, 20, 25])]:
        entries = train(tmp_path / name, f"{flags} {more}")
        assert [entry["step"] for entry in entries if "val_set_bpb" in entry] == steps


@pytest.mark.usefixtures("plots")
def test_a_resumed_run_keeps_its_sets_and_plots_them(tmp_path, code, monkeypatch):
    figures = []
    monkeypatch.setattr("shardmill.runs.plots._png", lambda figure: figures.append(figure) or b"x")
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "a.jsonl", [{"one": text, "two": "no"} for text in TEXTS])
    flags = "--val-set wiki=a.jsonl --text-field one --val-every 1 --keep-checkpoints 2"
    whole = train(tmp_path / "run", f"--shards {code} {flags} {SHORT}")
    monkeypatch.chdir(code)
    rewind(tmp_path / "run", 1)
    run("train", "--out", tmp_path / "run")
    scores = [entry["val_set_bpb"]["wiki"] for entry in metrics(tmp_path / "run")]
    assert scores == [entry["val_set_bpb"]["wiki"] for entry in whole]
    assert list(figures[-1].axes[1].lines[0].get_ydata()) == scores

    (tmp_path / "a.jsonl").unlink()
    run("train", "--out", tmp_path / "run", "--steps", 3, "--val-set", "none")
    assert "val_set_bpb" not in metrics(tmp_path / "run")[-1]


def test_text_that_the_tokenizer_would_drop_is_refused(tmp_path):
    lower = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate("ab ")}, []))
    lower.add_special_tokens(["<|endoftext|>"])
    lower.decoder = tokenizers.decoders.Fuse()
    data = in_vocabulary(tmp_path / "data", load_tokenizer(lower), ["ab ba " * 99], ["a b"])
    flags = f"--shards {data} --val-set {write_jsonl(tmp_path / 'a.jsonl', ['abc'])} {SHORT}"
    with pytest.raises(ShardmillError, match="loses text"):
        train(tmp_path / "run", flags)
    assert "val_set_bpb" in train(tmp_path / "run", f"{flags} --allow-lossy")[-1]


def test_conversations_are_refused(tmp_path, code):
    chat = make_dataset(tmp_path / "chat", [[1, 2]], masks=[[0, 1]])
    with pytest.raises(ShardmillError, match="holds conversations"):
        train(tmp_path / "run", f"--shards {code} --val-set {chat} {SHORT}")


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["fsdp", soak("ddp")])
def test_ranks_share_a_set_even_if_one_gets_no_row(tmp_path, code, parallel):
    sets = [write_jsonl(tmp_path / f"{n}.jsonl", own) for n, own in [("a", TEXTS), ("b", ["Hi"])]]
    flags = f"--shards {code} --val-set {sets[0]} {sets[1]} --parallel {parallel} {SHORT}"
    scores = train_on_ranks(tmp_path / "run", flags)[-1]["val_set_bpb"]
    expected = [bits_per_byte(tmp_path / "run", texts) for texts in (TEXTS, ["Hi"])]
    assert list(scores.values()) == pytest.approx(expected, rel=1e-5)


def test_compare_groups_seeds_and_judges_the_groups_on_the_set(tmp_path, code, prose, monkeypatch):
    figures = []
    monkeypatch.setattr("shardmill.runs.plots._png", lambda figure: figures.append(figure) or b"x")
    monkeypatch.chdir(tmp_path)
    file, scores = write_jsonl(tmp_path / "wiki.jsonl", TEXTS), {}
    for name, data, seeds in [("code", code, [0, 1, 2]), ("prose", prose, [2, 0, 1])]:
        for seed in seeds:
            entries = train(
                f"{name}-{seed}", f"--shards {data} --val-set {file} {SHORT} --seed {seed}"
            )
            scores[f"{name}-{seed}"] = entries[-1]["val_set_bpb"]["wiki"]

    compared = shardmill.compare(list(scores))
    assert compared.scores["wiki bits per byte"] == list(scores.values())
    assert list(compared.groups) == ["code-*", "prose-*"] and not compared.advice
    differences = [scores[f"prose-{seed}"] - scores[f"code-{seed}"] for seed in range(3)]
    mean, margin = fmean(differences), 4.3027 * stdev(differences) / math.sqrt(3)
    verdict = compared.verdicts["wiki bits per byte"]["prose-*"]
    assert verdict["interval"] == pytest.approx([mean - margin, mean + margin], abs=1e-5)
    assert len(figures[-1].axes[0].lines) == len(figures[-1].axes[0].collections) == 2
    printed = run("shardmill", "compare", *scores).out
    assert re.search(rf"wiki bits per byte: verdict +{verdict['verdict']}\n", printed)

    # A copy of a run is no further seed, and a set whose text has changed is not compared.
    assert len(shardmill.compare(["code-0", shutil.copytree("code-0", "copy")]).groups) == 2
    train("later", f"--shards {prose} --val-set {write_jsonl(file, TEXTS[1:])} {SHORT}")
    changed = shardmill.compare(["code-0", "later"])
    assert not changed.scores and "evaluate RUN --val-set wiki=DATA" in json.dumps(changed.advice)

    # Nor is a score that a run took before it trained on.
    run("train", "--out", "code-1", "--steps", 3, "--val-set", "none")
    assert "wiki bits per byte" not in shardmill.compare(["code-0", "code-1"]).scores
