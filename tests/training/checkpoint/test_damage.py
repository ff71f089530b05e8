"""Damage to a run's files gives a message or the right result, and a lost lock stops the run."""

import itertools
import json
import re
import shutil
import threading
from collections import deque
from pathlib import Path

import pytest

import shardmill
from shardmill.errors import ShardmillError
from shardmill.training.checkpoint import writing
from tests.commands import attempt, contents, refused, run
from tests.datasets import make_dataset
from tests.training.checkpoint.test_resume import FIXTURE
from tests.training.runs import column, metrics, rewind, train

TINY = "--layers 1 --width 8 --heads 2 --seq-len 16 --batch-size 2 --log-every 1 --device cpu"
TINY += " --model tiny --peak-tflops 1"
KEYWORDS = {"layers": 1, "width": 8, "heads": 2, "seq_len": 16, "batch_size": 2, "val_tokens": 32}


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def flip_a_digit(data):
    """In JSON, this mostly leaves a valid file."""
    digits = [found.start() for found in re.finditer(rb"\d", data)]
    return flip(data, digits[-len(digits) // 20] if digits else len(data) // 2)


def zero_half(data):
    return data[: len(data) // 2].ljust(len(data), b"\0")


def nulls_for_values(data):
    """Its keys and version stay."""
    try:
        return json.dumps(dict.fromkeys(json.loads(data)) | {"version": 1}).encode()
    except ValueError:
        return b'{"step": 1}\n'


DAMAGE = {
    "truncated": lambda data: data[: len(data) // 2],
    "emptied": lambda data: b"",
    "half zeroed": zero_half,
    "bit flipped": flip_a_digit,
    "deleted": lambda data: None,
    "a list": lambda data: b"[1]\n",
    "nulls": nulls_for_values,
}


def damage(path, how):
    data = how(path.read_bytes())
    path.unlink() if data is None else path.write_bytes(data)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    documents = [list(b"%d squared is %d" % (n, n * n)) for n in range(20)]
    return make_dataset(tmp_path_factory.mktemp("data"), documents[3:], documents[:3])


@pytest.fixture(scope="module")
def whole(tmp_path_factory, data):
    """A run of 8 steps that has the checkpoints of 2 and 4, and every kind of file."""
    out = tmp_path_factory.mktemp("whole") / "run"
    flags = "--curriculum lfr --lfr-phases 1:1 0.5:2 --steps 8 --save-every 2 --keep-checkpoints 9"
    train(out, f"--shards {data} {flags} --val-tokens 32", TINY)
    rewind(out, 4)
    return out


def use(folder, data, left_out=()):
    """What each command makes of a run: its result, or else its message. Training comes last."""
    export, tuned = folder.parent / "export", folder.parent / "tuned"
    machine = ["--shards", data, "--device", "cpu", "--peak-tflops", 1]
    commands = {
        "generate": [folder, "--prompt", "1 sq", "--max-tokens", 4, "--seed", 1],
        "evaluate": [folder, "--shards", data, "--limit", 1, "--json"],
        "export": [folder, export],
        "trace": [folder, "--step", 5, "--json"],
        "trace --no-loss": [folder, "--step", 5, "--json"],
        "train --init": [folder, "--out", tuned, "--steps", 1, "--val-tokens", 16, *machine],
        "train --out": [folder, "--save-every", 9, *machine],
    }
    results = {
        "export": lambda: contents(export),
        "train --init": lambda: column(metrics(tuned)),
        "train --out": lambda: contents(max(folder.glob("checkpoints/*")), "model.*"),
    }
    found = {}
    for name in (name for name in commands if name not in left_out):
        words = commands[name]
        ended = attempt("shardmill", *name.split(), *words)  # a traceback would be raised here
        result = None if ended.status else results[name]() if name in results else ended.out
        found[name] = result, ended.err.partition("error: ")[2]
        if not ended.status and "no losses: " in ended.err:  # trace goes on without the weights
            found[name] = None, ended.err.partition("no losses: ")[2]
    return found


def sweep(tmp_path, original, data, kinds):
    """For each file and kind of damage: what a command gave or said, and its right result."""

    def copy():
        shutil.rmtree(tmp_path / "copy", ignore_errors=True)
        return shutil.copytree(original, tmp_path / "copy/run")

    expected = use(copy(), data)
    assert all(result for result, _ in expected.values()), expected
    # These four open a run in the same way, so they take turns.
    readers = deque(["generate", "evaluate", "export", "train --init"])
    names = [name for name, held in contents(original).items() if held and "000002/" not in name]
    for name, kind in itertools.product(sorted(names), kinds):
        damage((folder := copy()) / name, DAMAGE[kind])
        readers.rotate()
        for command, (result, message) in use(folder, data, list(readers)[1:]).items():
            yield (name, kind, command), result, message, expected[command][0]


@pytest.mark.slow
def test_any_damage_gives_a_message_or_the_right_result(tmp_path, whole, data):
    for case, result, message, expected in sweep(tmp_path, whole, data, DAMAGE):
        if result is None:
            name = Path(case[0]).name
            assert name in message and "restore it" in message, (case, message)
        else:
            assert result == expected, case


@pytest.mark.slow
def test_damage_to_a_run_with_no_checksums_gives_no_traceback(tmp_path):
    old, data = shutil.copytree(FIXTURE / "run", tmp_path / "old"), FIXTURE / "data"
    damage(old / "places.jsonl", lambda text: text.replace(b'"/data', b'"' + bytes(data)))
    for case, result, message, _ in sweep(tmp_path, old, data, ["truncated", "a list", "nulls"]):
        assert result or "restore it" in message, (case, message)


def test_a_flipped_name_in_an_optimizer_with_no_checksum_is_noticed(tmp_path):
    out = shutil.copytree(FIXTURE / "run", tmp_path / "run")
    file = out / "checkpoints/step-000003/optimizer.safetensors"
    damage(file, lambda data: flip(data, data.index(b"momentum")))
    message = refused("shardmill", "train", "--out", out, "--shards", FIXTURE / "data")
    assert f"{file} is damaged" in message


@pytest.mark.parametrize("word", [b"fingerprint", b"sources", b":1.0"])
def test_a_flip_in_sources_with_no_checksum_is_noticed(tmp_path, word):
    out = shutil.copytree(FIXTURE / "run", tmp_path / "run")
    file = out / "checkpoints/step-000003/state.json"
    damage(file, lambda data: flip(data, data.index(word) + 2))
    message = refused("shardmill", "train", "--out", out, "--shards", FIXTURE / "data")
    assert f"{file} is damaged" in message


def test_the_advice_for_zeroed_weights_works_and_loses_nothing(tmp_path, whole):
    out = shutil.copytree(whole, tmp_path / "run")
    damage(out / "checkpoints/step-000004/model.safetensors", zero_half)
    before = contents(out)
    message = refused("shardmill", "train", "--out", out)
    assert "model.safetensors is damaged" in message and contents(out) == before
    shutil.rmtree(re.search(r"remove (\S+) to go back to step-000002", message)[1])
    assert column(train(out, "", "--device cpu")[2:]) == column(metrics(whole)[2:])


def test_the_advice_for_a_damaged_tokenizer_works(tmp_path, whole):
    out = shutil.copytree(whole, tmp_path / "run")
    damage(out / "tokenizer/vocabulary.json", lambda data: data.replace(b"256", b"255"))
    shutil.rmtree(re.search(r"remove (\S+) and run", refused("shardmill", "generate", out))[1])
    run("shardmill", "train", "--out", out)
    assert contents(out / "tokenizer") == contents(whole / "tokenizer")


def test_weights_with_no_checksums_open_with_a_note(tmp_path, whole):
    out = shutil.copytree(whole, tmp_path / "run")
    assert "checksums.json" not in run("shardmill", "export", out, tmp_path / "export").err
    (out / "checkpoints/step-000004/checksums.json").unlink()
    assert "has no checksums.json" in run("shardmill", "export", out, tmp_path / "export").err


def test_a_damaged_older_checkpoint_does_not_stop_the_run(tmp_path, data):
    def strike(trainer, _):
        if trainer.step == 3:
            (tmp_path / "checkpoints/step-000002/state.json").write_text("")

    shardmill.train(data, out=tmp_path, steps=2, **KEYWORDS)
    shardmill.train(data, out=tmp_path, steps=3, callbacks=[strike])
    kept = sorted(path.name for path in tmp_path.glob("checkpoints/*"))
    assert kept == ["step-000001", "step-000003"]  # the first is from before the cooldown


@pytest.mark.parametrize("name", ["metrics.jsonl", "places.jsonl"])
@pytest.mark.parametrize("torn", [b'{"step": 3, "lo', b"\0" * 40, '{"é'.encode()[:-1]])
def test_a_torn_line_blocks_no_resume(tmp_path, whole, name, torn):
    out = shutil.copytree(whole, tmp_path / "run")
    first, rest = (out / name).read_bytes().split(b"\n", 1)
    (out / name).write_bytes(b"\n".join([first, torn, rest + torn]))
    assert f"{name} has 2 damaged lines" in run("shardmill", "train", "--out", out).err
    assert column(metrics(out)) == column(metrics(whole))


def test_a_changed_loader_state_is_not_traced(tmp_path, whole):
    out = shutil.copytree(whole, tmp_path / "run")
    damage(out / "places.jsonl", lambda data: data.replace(b'"step": 4, "ro', b'"step": 3, "ro'))
    found, expected = (run("shardmill", "trace", folder, "--step", 5) for folder in (out, whole))
    assert found.out == expected.out and "1 damaged line" in found.err


@pytest.mark.parametrize(
    "more", [{"log_every": 1, "tensorboard": True}, {"save_every": 2}, {"log_every": 9}]
)
def test_a_run_whose_folder_was_taken_over_writes_nothing_more(tmp_path, data, plots, more):
    out, theirs = tmp_path / "run", {}

    def take_over(trainer, _):
        if trainer.step == 2:
            shutil.rmtree(out)
            shardmill.train(data, out=out, steps=1, seed=1, **KEYWORDS, **more)
            theirs.update(contents(out))

    with pytest.raises(ShardmillError, match="taken over by another process"):
        shardmill.train(data, out=out, steps=6, callbacks=[take_over], **KEYWORDS, **more)
    assert theirs and contents(out) == theirs


@pytest.mark.parametrize(
    "during",
    ["training.checkpoint.writing.save_checkpoint", "training.checkpoint.writing.save_tensors"],
)
def test_a_checkpoint_under_way_stays_out_of_a_folder_that_was_taken_over(
    tmp_path, whole, data, monkeypatch, during
):
    out, write, threads = tmp_path / "run", getattr(writing, during.split(".")[-1]), []
    is_paused, is_taken_over = threading.Event(), threading.Event()

    def pause(trainer, _):
        """A suspended process logs nothing while its folder changes hands."""
        if trainer.step == 3:  # the step after the first checkpoint
            is_paused.set()
            assert is_taken_over.wait(60)

    def suspended(*arguments):
        threads.append(threading.current_thread())
        assert is_paused.wait(60)
        shutil.rmtree(out)
        shutil.copytree(whole, out)
        is_taken_over.set()
        write(*arguments)

    monkeypatch.setattr(f"shardmill.{during}", suspended)
    with pytest.raises(ShardmillError, match="taken over by another process"):
        shardmill.train(data, out=out, steps=4, callbacks=[pause], **KEYWORDS)
    assert contents(out) == contents(whole) and threading.main_thread() not in threads
