"""Two scores stand side by side only if they are of the same text."""

import json
import random
import re
import shlex
import shutil

import pytest
import torch

import shardmill
from shardmill.errors import ShardmillError
from shardmill.tokenizer import load_tokenizer
from shardmill.training.data.val_text import sample_split
from tests.commands import run
from tests.datasets import FIXTURES, byte_tokenizer, make_dataset
from tests.models import make_run, small_model
from tests.references import prose as stories
from tests.training.plan.test_defaults import ROWS, documents
from tests.training.runs import column, metrics, train

STILL = "--steps 1 --lr 1e-12 --batch-size 2 --peak-tflops 1"


@pytest.fixture
def base(tmp_path):
    return make_run(tmp_path / "base", small_model(), byte_tokenizer())


@pytest.fixture
def compared(tmp_path, monkeypatch):
    """Gives the table's cells by their label, and the lines below it."""
    monkeypatch.setattr("shardmill.runs.plots.plot_comparison", lambda curves: b"")

    def compare(*runs):
        text = run("shardmill", "compare", *runs, "--out", tmp_path / "plot.png").out
        rows = [re.split(r"  +", line) for line in text.splitlines()]
        return {row[0]: row[1:] for row in rows if len(row) == len(runs) + 1 and row[0]}, text

    return compare


@pytest.mark.parametrize("seed", range(6))
def test_the_sample_is_the_same_text_in_any_vocabulary(tmp_path, fitted, seed):
    rng = random.Random(seed)
    texts = [text * rng.choice([1, 1, 9]) + "東京" for text in stories(rng.choice([3, 40]))]
    size, found = rng.choice([50, 3000, 10**6]), []
    for number, tokenizer in enumerate([byte_tokenizer(), load_tokenizer(fitted)]):
        ids = list(map(tokenizer.encode, texts))
        val = shardmill.open(make_dataset(tmp_path / str(number), ids, tokenizer=tokenizer))
        text = sample_split(val, size, tokenizer, tokenizer.delimiter, lambda n: n == 1)
        pieces = [piece.tokens[1:] for stretch in text.stretches for piece in stretch]
        found.append((text, list(map(tokenizer.decode_bytes, pieces))))
    (by_byte, exact), (by_word, whole_tokens) = found
    assert by_byte.identity == by_word.identity
    assert all(
        a.startswith(b) and len(a) - len(b) < 20 for a, b in zip(whole_tokens, exact, strict=True)
    )
    if size == 10**6:
        assert exact == [text.encode() for text in [texts[0], *texts[2:]]]
    assert sum(map(len, exact)) <= size


def test_mixes_of_other_weights_are_compared_source_by_source(
    tmp_path, base, code, prose, compared
):
    for name, (a, b) in {"a": (9, 1), "b": (3, 7)}.items():
        train(tmp_path / name, f"--shards {code}:{a} {prose}:{b} --init {base} {STILL}", "")
    rows, text = compared(tmp_path / "a", tmp_path / "b")
    assert "bits per byte" not in rows and "val loss" not in rows
    for name in ("code", "prose"):
        expected = f"{metrics(tmp_path / 'a')[0]['source_val_bpb'][name]:.4f}"
        assert rows[f"{name} bits per byte"] == [expected, expected]

    train(tmp_path / "c", f"--shards {code} --init {base} {STILL}", "")
    rows, text = compared(tmp_path / "a", tmp_path / "c")
    assert len(set(rows["code bits per byte"])) == 1 and "prose bits per byte" not in rows
    assert f"evaluate {tmp_path}/c --shards {prose}" in text


def test_runs_on_other_text_get_no_figure_and_commands_that_give_one(tmp_path, base, compared):
    val = documents(6, 1)
    for name, own in {"unsplit": [], "all": val, "filtered": val[:4]}.items():
        data = make_dataset(tmp_path / f"{name}-data", documents(9), own)
        train(tmp_path / name, f"--shards {data} --init {base} {STILL}", "")
    rows, text = compared(tmp_path / "unsplit", tmp_path / "all", tmp_path / "filtered")
    assert not [label for label in rows if "bits" in label or "loss" in label]
    assert not (tmp_path / "plot.png").exists()
    first, *others = follow(text)
    assert others == [first, first] and "186 B of text" in first


def follow(advice):
    """Run the commands, and return what each `evaluate` prints."""
    commands = [shlex.split(line) for line in advice.splitlines() if line.startswith("  shardmill")]
    printed = [(command[1], run(*command).out) for command in commands]
    return [text for name, text in printed if name == "evaluate"]


def test_the_advice_covers_streamed_text_and_other_vocabularies(
    tmp_path, fitted, compared, monkeypatch, inline_workers
):
    monkeypatch.chdir(tmp_path)
    byte_tokenizer().save("bytes")
    rows = [json.dumps({"story": text, "text": "no"}) for text in stories(40)]
    (tmp_path / "a.jsonl").write_text("\n".join(rows))
    for name, tokenizer, share in [("a", "bytes", 0.1), ("b", fitted, 0.3)]:
        flags = f"--text a.jsonl --text-field story --tokenizer {tokenizer} --val-fraction {share}"
        train(name, f"{flags} --steps 1 --val-tokens 9999", ROWS)
    one, other = follow(compared("a", "b")[1])
    assert one.split(", ")[-1] == other.split(", ")[-1]  # the bytes of text
    assert f"{metrics('a')[-1]['val_bpb']:.1f}" == f"{float(one.split()[5]):.1f}"


def test_tasks_are_compared_only_on_the_same_examples(tmp_path, base, code, compared):
    for name, question in [("a", "One"), ("b", "One"), ("c", "Two")]:
        row = {"question": question, "choices": ["x", "y"], "answer": 0}
        (tmp_path / "quiz.jsonl").write_text(json.dumps(row))
        flags = f"--shards {code} --init {base} {STILL} --task {tmp_path}/quiz.jsonl"
        train(tmp_path / name, flags, "")
    rows, text = compared(*(tmp_path / name for name in "abc"))
    assert [cell == "-" for cell in rows["quiz accuracy"]] == [False, False, True]
    assert "same examples of quiz" in text and "-" not in rows["bits per byte"]


def test_stored_runs_compare_with_their_like(tmp_path, compared):
    stored = FIXTURES / "v1-3d4b139/checkpoint"
    shutil.copytree(stored / "run", tmp_path / "copy")
    assert "bits per byte" in compared(stored / "run", tmp_path / "copy")[0]
    assert "bits per byte" not in compared(stored / "run", stored / "mixed-run")[0]


@pytest.mark.parametrize("rows", ["--seq-len 8", "--seq-len 32 --packing best-fit --document-mask"])
def test_a_fine_tune_that_learned_nothing_scores_as_its_base(tmp_path, rows):
    base = make_run(tmp_path / "base", small_model(), byte_tokenizer(), seq_len=16)
    data = make_dataset(tmp_path / "data", documents(9), documents(7, 1, length=12))
    train(tmp_path / "tuned", f"--shards {data} --init {base} {STILL} {rows}", "")
    train(tmp_path / "twice", f"--shards {data} --init {tmp_path}/tuned {STILL} {rows}", "")
    before = shardmill.Run(base).evaluate(data)
    for name in ("tuned", "twice"):
        assert shardmill.Run(tmp_path / name).evaluate(data) == pytest.approx(before)


@pytest.mark.parametrize("rows", ["", "--packing best-fit --document-mask"])
def test_validation_on_a_whole_split_equals_evaluate(tmp_path, rows):
    data = make_dataset(tmp_path / "data", documents(9), documents(7, 1, length=6))
    last = train(tmp_path / "run", f"--shards {data} --steps 3 {rows}", ROWS)[-1]
    scores = shardmill.Run(tmp_path / "run").evaluate(data)
    export = shardmill.Run(tmp_path / "run").export(tmp_path / "export")
    assert shardmill.Run(export).evaluate(data) == pytest.approx(scores)
    assert [last["val_loss"], last["val_bpb"]] == pytest.approx([scores["loss"], scores["bpb"]])


def test_a_fine_tune_logs_step_0_once(tmp_path, base, plots):
    data = make_dataset(tmp_path / "data", documents(9), documents(3, 1))
    flags = f"--shards {data} --init {base} --lr 0.01 --batch-size 2 --peak-tflops 1"
    train(tmp_path / "run", f"{flags} --steps 1", "")
    shutil.rmtree(tmp_path / "run/checkpoints")
    train(tmp_path / "run", f"{flags} --steps 1", "")
    entries = train(tmp_path / "run", f"{flags} --steps 2", "")
    assert [entry["step"] for entry in entries] == [0, 1, 2]
    first, *later = column(entries, "val_bpb")
    assert first == pytest.approx(shardmill.Run(base).evaluate(data)["bpb"]) and first not in later


def test_of_data_with_no_val_split_evaluate_scores_what_the_run_held_out(tmp_path, base):
    data = make_dataset(tmp_path / "data", documents(20))
    flags = f"--shards {data} --steps 2 --val-fraction 0.2"
    last = train(tmp_path / "run", flags, ROWS)[-1]
    other = make_dataset(tmp_path / "other", documents(9, 5), documents(2, 6))
    train(tmp_path / "tuned", f"--shards {other} --init {tmp_path}/run {STILL}", "--seq-len 16")
    for name in ("run", "tuned"):
        scores = shardmill.Run(tmp_path / name).evaluate(data)
        assert (scores["split"], scores["bytes"]) == ("val", 4 * 31)
        assert scores["bpb"] == pytest.approx(last["val_bpb"])
    assert shardmill.Run(tmp_path / "run").evaluate(data, split="train")["bytes"] == 20 * 31
    assert shardmill.Run(base).evaluate(data)["bytes"] == 20 * 31
    recut = make_dataset(tmp_path / "recut", documents(20), shard_size=99)
    export = shardmill.Run(tmp_path / "run").export(tmp_path / "export")
    for model, shards in [(tmp_path / "tuned", recut), (export, data)]:
        with pytest.raises(ShardmillError, match="may have been trained on its text"):
            shardmill.Run(model).evaluate(shards)


def test_a_delimiter_inside_a_conversation_does_not_end_it(tmp_path, base):
    turns = [1, 2, 3, 256, 4, 5, 6]
    data = make_dataset(tmp_path / "data", [turns] * 2, masks=[[0, 0, 1, 0, 0, 1, 1]] * 2)
    logits = small_model()(torch.tensor([[256, *turns[:-1]]]))[0]
    losses = torch.nn.functional.cross_entropy(logits, torch.tensor(turns), reduction="none")
    expected = losses[[2, 5, 6]].mean().item()
    assert shardmill.Run(base).evaluate(data)["loss"] == pytest.approx(expected)
