"""What a run shows of itself: spikes and their documents, trackers, and comparisons."""

import json
import math
import random
import shutil
import signal
from pathlib import Path
from statistics import fmean

import pytest

import shardmill
from shardmill.errors import ShardmillError
from tests.commands import contents
from tests.datasets import byte_tokenizer, make_dataset
from tests.training.runs import SMALL, column, main_of, metrics, rewind, train

SPARSE = SMALL.replace("--log-every 1", "")
WINDOW = ("step", "mean_loss", "max_loss", "max_loss_step")


def traced(capsys, out, step, *flags):
    capsys.readouterr()
    main_of("trace", [str(out), f"--step={step}", "--json", *flags])
    printed = capsys.readouterr()
    return [json.loads(line) for line in printed.out.splitlines()], printed.err


def test_a_line_has_the_mean_and_worst_since_the_last_also_across_a_resume(code, tmp_path, capsys):
    flags = f"--shards {code} --steps 12 --val-every 99 --save-every 7 --keep-checkpoints 9"
    every = column(train(tmp_path / "every", flags))
    expected = []
    for first, last in [(1, 1), (2, 5), (6, 10), (11, 12)]:
        part = every[first - 1 : last]
        expected.append(pytest.approx([last, fmean(part), max(part), every.index(max(part)) + 1]))
    worst = max(every[1:])
    printed = f"(mean {fmean(every[1:]):.4f}, worst {worst:.4f} at step {every.index(worst) + 1})"
    for _ in range(2):
        capsys.readouterr()
        entries = train(tmp_path / "some", f"{flags} --log-every 5")
        assert printed in capsys.readouterr().err
        assert [[entry[key] for key in WINDOW] for entry in entries] == expected
        rewind(tmp_path / "some", 7)


@pytest.mark.slow
def test_a_planted_document_shows_in_the_default_log_and_the_trace_names_it(tmp_path, capsys):
    rng = random.Random(0)
    words = ["the", "cat", "dog", "sat", "on", "a", "mat", "and", "ran", "off"]
    documents = [list(" ".join(rng.choices(words, k=8)).encode()) for _ in range(950)]
    documents[616] = rng.choices(range(128, 256), k=30)
    data = make_dataset(
        tmp_path / "data", documents, [d[1:] for d in documents[:40]], shard_size=10**6
    )
    entries = train(tmp_path / "run", f"--shards {data} --steps 110 --packing best-fit", SPARSE)
    said = capsys.readouterr().err

    spike = max(entries[4:], key=lambda entry: entry["max_loss"] - entry["mean_loss"])
    step = spike["max_loss_step"]
    assert step not in column(entries, "step") and spike["max_loss"] > spike["mean_loss"] + 0.5
    assert f"worst {spike['max_loss']:.4f} at step {step})" in said
    segments, summary = traced(capsys, tmp_path / "run", step)
    assert max(segments, key=lambda each: each["row_loss"])["document"] == 616
    assert "data, document 616 (input.jsonl, row 617) raises it" in summary


def test_the_trace_has_the_steps_own_loss_and_bytes(code, tmp_path, capsys):
    flags = f"--shards {code} --steps 4 --save-every 1 --keep-checkpoints 9 --document-mask"
    entries = train(tmp_path, flags)
    segments, said = traced(capsys, tmp_path, 3)
    assert "weights of step 2, which this step began with" in said
    nats = sum(each["loss"] * each["targets"] for each in segments if each["targets"])
    assert nats / entries[2]["targets"] == pytest.approx(entries[2]["loss"], abs=1e-5)
    rows = {each["row"]: each["row_loss"] for each in segments}
    assert fmean(rows.values()) == pytest.approx(entries[2]["loss"], abs=0.01)
    assert "which have trained on this batch" in traced(capsys, tmp_path, 1)[1]
    assert {each["loss"] for each in traced(capsys, tmp_path, 3, "--no-loss")[0]} == {None}

    shutil.rmtree(tmp_path / "checkpoints")
    without, said = traced(capsys, tmp_path, 3)
    assert "no losses" in said and column(without, "tokens") == column(segments, "tokens")


def test_tensorboard_gets_the_lines_from_before_it_was_turned_on(code, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train(tmp_path, f"--shards {code} --steps 2")
    entries = train(tmp_path, f"--shards {code} --steps 4 --tensorboard --sample-prompt <i>")
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    logged = [event.value for event in board.Scalars("max_loss")]
    assert logged == pytest.approx(column(entries, "max_loss"))
    (text,) = board.Tensors("samples/text_summary")[0].tensor_proto.string_val
    assert text.startswith(b"<pre><b>&lt;i&gt;</b>")


def wandb_records(path):
    """A .wandb file is a log in LevelDB's format, of W&B's protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, record = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) and left < 7:
            at += left
            continue
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        record, at = record + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # a whole record, or the last part of one
            yield Record.FromString(record)
            record = b""


def wandb_history(path):
    for record in wandb_records(path):
        if items := record.history.item:
            yield {i.key or ".".join(i.nested_key): json.loads(i.value_json) for i in items}


def wandb_ending(run):
    """Whether it was marked as preempted, and its exit code."""
    (path,) = run.glob("wandb/offline-*/*.wandb")
    records = {record.WhichOneof("record_type"): record for record in wandb_records(path)}
    return "preempting" in records, records["exit"].exit.exit_code


@pytest.mark.slow
def test_wandb_gets_one_run_through_a_resume_no_secret_and_how_it_ended(
    code, tmp_path, monkeypatch, capsys
):
    import wandb

    def fail(trainer, metrics):
        raise ShardmillError("the server said no") from OSError("https://me:hush@example.com")

    def preempt(trainer, metrics):
        signal.raise_signal(signal.SIGTERM)

    more = {"steps": 9, "seq_len": 8, "batch_size": 1, "wandb": True, "peak_tflops": 1}

    for name in ("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path / name))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setattr("sys.argv", ["train", "--text=https://me:hush@example.com/a?key=hush"])
    try:
        train(tmp_path / "a", f"--shards {code} --steps 2 --wandb")
        entries = train(tmp_path / "a", f"--shards {code} --steps 4")
        with pytest.raises(ShardmillError):
            shardmill.train(code, out=tmp_path / "b", callbacks=[fail], **more)
        with pytest.raises(SystemExit):
            shardmill.train(code, out=tmp_path / "c", callbacks=[preempt], **more)
    finally:
        wandb.teardown()
    files, (other,) = (sorted(tmp_path.glob(f"{run}/wandb/offline-*/*.wandb")) for run in "ab")
    assert len(files) == 2 and files[0].name == files[1].name != other.name
    assert b"https://example.com/a" in other.read_bytes()  # W&B keeps the command line
    assert not any(b"hush" in data for data in contents(tmp_path).values())
    assert "Traceback" not in capsys.readouterr().err
    assert [wandb_ending(tmp_path / run) for run in "bc"] == [(False, 1), (True, 1)]
    history = [line for file in files for line in wandb_history(file)]
    for name in ("step", "loss", "val_bpb"):
        assert column(history, name) == column(entries, name)


@pytest.mark.slow
def test_compare_has_what_differs_and_counts_text_alike_in_any_vocabulary(
    tmp_path, fitted, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    text = "The same words, in each of the documents."
    Path("text.jsonl").write_text(f"{json.dumps({'text': text})}\n" * 200)
    byte_tokenizer().save(tmp_path / "bytes")
    for name, tokenizer, flags in [("a", "bytes", "--log-every 2"), ("b", fitted, "--lr 0.02")]:
        shardmill.prepare("text.jsonl", out=f"data-{name}", tokenizer=tokenizer, workers=1)
        flags += " --seq-len 42 --packing best-fit --keep-val-copies"
        train(name, f"--shards data-{name} --steps 3 {flags}")
    a, b = metrics("a")[-1], metrics("b")[-1]
    assert a["bytes"] == 3 * 8 * len(text)  # a row holds one document of bytes
    per_token = math.log(2) * b["val_bpb"] / b["val_loss"]
    assert b["bytes"] >= a["bytes"] and b["bytes"] == pytest.approx(
        b["targets"] * 3 / per_token, 0.1
    )

    capsys.readouterr()
    main_of("compare", ["a", "b", "--out=plots/a.png"])
    header, *lines = capsys.readouterr().out.splitlines()
    rows = {" ".join(line.split()[:-2]): line.split()[-2:] for line in lines}
    assert header.split() == ["a", "b"] and not rows.keys() & {"seq-len", "log-every"}
    assert rows["vocabulary"] == ["257", "400"] and rows["lr"][1] == "0.02"
    assert rows["bits per byte"] == [f"{a['val_bpb']:.4f}", f"{b['val_bpb']:.4f}"]
    assert Path("plots/a.png").read_bytes().startswith(b"\x89PNG")
    compared = shardmill.compare([shardmill.Run("a"), "b"], out="plots/a.png")
    assert compared.scores["bits per byte"] == [a["val_bpb"], b["val_bpb"]]
    assert json.loads(json.dumps(compared))["progress"]["step"] == [3, 3]
    with pytest.raises(ShardmillError, match="data-a is not a run"):
        main_of("compare", ["a", "data-a"])


def test_compare_shows_no_text_for_a_run_that_did_not_count_it(code, tmp_path, capsys):
    fixture = Path(__file__).parents[2] / "fixtures/v1/checkpoint"
    old = shutil.copytree(fixture / "run", tmp_path / "old")
    train(old, f"--shards {fixture}/data", size="")  # up to its first validation
    train(tmp_path / "new", f"--shards {code} --steps 2")
    main_of("compare", [str(old), f"{tmp_path}/new", f"--out={tmp_path}/a/b.png"])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["embedding-lr-mult", "1.0", "3.5"] in rows
    assert ["text", "-"] in [row[:2] for row in rows]
