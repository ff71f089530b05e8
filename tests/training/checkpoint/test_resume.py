"""Stopping, crashing and carrying on."""

import json
import os
import resource
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch

from shardmill.errors import ShardmillError
from shardmill.training.checkpoint.reading import open_checkpoint
from tests import references
from tests.commands import contents, write_jsonl
from tests.datasets import byte_tokenizer
from tests.processes import Program
from tests.servers import http_server
from tests.training.runs import arguments, column, load_run, metrics, rewind, train

FIXTURE = Path(__file__).parents[2] / "fixtures/v1/checkpoint"
KEEPING = "--steps 12 --save-every 5 --keep-checkpoints 9"


def without_clock(entries):
    timed = {"seconds", "tokens_per_second", "mfu"}
    return [{name: entry[name] for name in entry.keys() - timed} for entry in entries]


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--model tiny --dropout 0.2",
        "--model tiny --optimizer sophia --hessian-every 2",
        "--packing best-fit --document-mask",
        "--precision fp16",
    ],
)
def test_resumed_run_logs_exactly_what_an_unbroken_one_does(tmp_path, code, prose, flags):
    flags = f"--shards {code}:3 {prose}:1 {KEEPING} {flags}"
    unbroken = train(tmp_path, flags)
    rewind(tmp_path, 5)
    resumed = train(tmp_path, flags)
    assert without_clock(resumed) == without_clock(unbroken)
    assert resumed[:5] == unbroken[:5]  # with the same clock, so not done again


@pytest.mark.slow
def test_signals_save_and_a_kill_loses_nothing(tmp_path, code):
    flags = f"--shards {code} --steps 120 --val-every 1000 --save-every 7"
    out = tmp_path / "broken"
    for number in (signal.SIGINT, signal.SIGKILL, signal.SIGTERM):
        logged, program = len(metrics(out)), Program("-m", "train", *arguments(out, flags))
        while len(metrics(out)) < logged + 9:
            assert program.process.is_alive(), program.output
            time.sleep(0.002)
        os.kill(program.process.pid, number)
        status = program.wait()
        if number != signal.SIGKILL:
            step = open_checkpoint(out).state.step
            assert (status, step) == (128 + number, len(metrics(out)))
            assert f"saved at step {step}" in program.output
    assert column(train(out, flags)) == pytest.approx(column(train(tmp_path / "whole", flags)))


def test_finished_run_is_left_alone_until_it_is_given_more_steps(tmp_path, code):
    first = train(tmp_path, f"--shards {code} --steps 3")
    assert train(tmp_path, f"--shards {code} --steps 3") == first
    longer = train(tmp_path, "--steps 5")
    assert longer[:3] == first
    assert column(longer, "step") == [1, 2, 3, 4, 5]
    kept = sorted(path.name for path in tmp_path.glob("checkpoints/*"))
    assert kept == ["step-000001", "step-000005"]  # the first is from before the cooldown


def test_batch_size_and_sources_may_change_on_the_way(tmp_path, code, prose):
    train(tmp_path, f"--shards {code} --steps 2")
    entries = train(tmp_path, f"--shards {code}:1 {prose}:1 --batch-size 4 --tokens 768")
    assert column(entries, "tokens") == [256, 512, 640, 768]
    assert entries[-1]["source_loss"].keys() == {"code", "prose"}


def test_changed_settings_and_data_are_refused_by_name(tmp_path, code, prose):
    before = train(tmp_path, f"--shards {code} --steps 2 --lr 0.01")
    with pytest.raises(ShardmillError, match=r"--lr was 0.01 and is now 0.02"):
        train(tmp_path, f"--shards {code} --steps 4 --lr 0.02")
    with pytest.raises(ShardmillError, match="different data"):
        train(tmp_path, f"--shards {prose} --steps 4")
    assert metrics(tmp_path) == before


def test_run_and_data_can_move(tmp_path, code):
    unbroken = train(tmp_path / "old", f"--shards {code} {KEEPING}")
    rewind(tmp_path / "old", 10)
    run, data = (
        (tmp_path / "old").rename(tmp_path / "new"),
        shutil.copytree(code, tmp_path / "data"),
    )
    assert column(train(run, f"--shards {data}")) == column(unbroken)


def test_divergence_stops_the_run_and_leaves_a_good_checkpoint(tmp_path, code):
    flags = "--model tiny --steps 50 --lr 1e4 --weight-decay 1 --warmup 0 --save-every 1"
    with pytest.raises(ShardmillError, match=r"is (nan|inf) at step"):
        train(tmp_path, f"--shards {code} {flags}")
    model, _ = load_run(tmp_path)
    assert model(torch.arange(32)[None]).isfinite().all()
    json.dumps(metrics(tmp_path), allow_nan=False)


def test_overflow_in_fp16_skips_the_step_and_lowers_the_scale(tmp_path, code):
    """With one target a step, the first loss scale is too large."""
    flags = "--model tiny --precision fp16 --steps 12 --batch-size 1 --seq-len 1 --val-tokens 8"
    entries = train(tmp_path, f"--shards {code} {flags}")
    skipped = 12 - len(column(entries, "grad_norm"))
    assert 0 < skipped < 12
    assert open_checkpoint(tmp_path).state.loss_scaler["scale"] == 2 ** (16 - skipped)


def test_full_disk_keeps_the_last_checkpoint(tmp_path, code):
    train(tmp_path, f"--shards {code} --steps 2")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    weights = tmp_path / "checkpoints/step-000002/model.safetensors"
    resource.setrlimit(resource.RLIMIT_FSIZE, (weights.stat().st_size // 2, limits[1]))
    try:
        with pytest.raises(ShardmillError, match="make room"):
            train(tmp_path, "--steps 4")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert open_checkpoint(tmp_path).state.step == 2
    assert column(train(tmp_path, "--steps 4"), "step") == [1, 2, 3, 4]


@pytest.mark.parametrize("name", ["state.json", "model.safetensors", "optimizer.safetensors"])
def test_damaged_checkpoint_is_named(tmp_path, code, name):
    train(tmp_path, f"--shards {code} --steps 1")
    file = tmp_path / "checkpoints/step-000001" / name
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(ShardmillError, match=f"{name} is damaged"):
        train(tmp_path, "--steps 2")


def test_checkpoint_of_a_later_format_is_refused(tmp_path):
    shutil.copytree(FIXTURE / "run", tmp_path / "run")
    state = next(tmp_path.glob("run/checkpoints/*/state.json"))
    state.write_text(json.dumps(json.loads(state.read_text()) | {"version": 5}))
    with pytest.raises(ShardmillError, match="upgrade shardmill"):
        load_run(tmp_path / "run")


def test_epochs_count_what_was_done_at_another_batch_size(tmp_path, code):
    whole = train(tmp_path, f"--shards {code} --epochs 0.05 --save-every 8 --keep-checkpoints 9")
    rewind(tmp_path, 8)
    resumed = train(tmp_path, f"--shards {code} --epochs 0.05 --batch-size 32")
    assert abs(resumed[-1]["tokens"] - whole[-1]["tokens"]) < 2 * 32 * 32
    assert resumed[-1]["step"] > 8


def test_a_links_secret_is_never_stored_and_may_be_renewed(tmp_path):
    write_jsonl(tmp_path / "www/text.jsonl", references.prose(400))
    byte_tokenizer().save(tmp_path / "bytes")
    with http_server(tmp_path / "www") as server:
        for steps in (1, 2):
            url = f"{server.url}/text.jsonl?signature=secret{steps}"
            train(tmp_path / "run", f"--text {url} --tokenizer {tmp_path}/bytes --steps {steps}")
    assert column(metrics(tmp_path / "run"), "step") == [1, 2]
    assert not any(b"secret1" in d or b"secret2" in d for d in contents(tmp_path / "run").values())


def test_a_folder_does_not_capture_a_built_in_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "gpt2/text.jsonl", references.prose(400))
    train("run", "--text gpt2 --tokenizer gpt2 --steps 1")
    assert column(train("run", "--steps 2"), "step") == [1, 2]
