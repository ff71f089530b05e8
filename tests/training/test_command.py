"""Flags, settings files, the plan, and what a run leaves in its folder."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import shardmill
from shardmill.errors import ShardmillError
from shardmill.storage.folder import folder_at
from shardmill.storage.lock import locked
from tests.commands import attempt, contents
from tests.training.runs import column, main, metrics, train


def test_help_does_not_import_torch():
    for module in ("train", "shardmill trace"):
        command = [sys.executable, "-X", "importtime", "-m", *module.split(), "--help"]
        result = subprocess.run(command, capture_output=True, text=True, check=True)
        assert "usage:" in result.stdout
        assert " torch" not in result.stderr


@pytest.mark.slow
def test_shards_are_the_only_flag_needed(tmp_path, code, monkeypatch, capsys, plots):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(code, "shards/code")
    for _ in range(2):
        main(["--shards", "shards/", "--steps", "2"])
    [run] = Path("runs").iterdir()
    assert "vocabulary 257" in (errors := capsys.readouterr().err)
    assert "which is at step 2" in errors
    assert {"step", "tokens", "loss", "val_loss", "val_bpb"} < metrics(run)[-1].keys()
    assert (run / "loss.png").read_bytes().startswith(b"\x89PNG")
    main(["--shards", "shards/", "--steps", "2", "--seed", "1", "--dry-run"])
    assert str(run) not in capsys.readouterr().out


def test_dry_run_plans_175b_and_writes_nothing(tmp_path, code, prose, capsys):
    flags = f"--shards {code}:3 {prose}:1 --model gpt3-175b --vocab-size 50257 --tokens 1048576"
    train(tmp_path / "run", f"{flags} --dry-run", size="--device cpu")
    plan = capsys.readouterr().out
    assert "174,579,093,504 parameters" in plan
    assert "2.8 TB" in plan
    assert f"{0.75 * 2**20 / shardmill.open(code).num_tokens:.3g} epochs" in plan
    with pytest.raises(ShardmillError, match="choose a smaller --model"):
        train(tmp_path / "run", flags, size="--device cpu")
    assert not (tmp_path / "run").exists()


def test_flags_override_the_file_and_saved_settings_repeat_the_run(tmp_path, code):
    (tmp_path / "my.toml").write_text(f'shards = "{code}"\ntokens = "1M"\nlr = 0.5\nkv-heads = 1')
    first = train(tmp_path / "first", f"--config {tmp_path / 'my.toml'} --steps 3 --lr 0.003")
    saved = tomllib.loads((tmp_path / "first/settings.toml").read_text())
    assert (saved["length"]["steps"], saved["learning"]["lr"]) == (3, 0.003)
    assert (saved["model"]["kv_heads"], saved["model"]["activation"]) == (1, "relu2")
    again = train(tmp_path / "again", f"--config {tmp_path / 'first/settings.toml'}", size="")
    assert column(again) == column(first)


def test_the_seed_decides_the_run(tmp_path, code):
    runs = [
        train(tmp_path / str(n), f"--shards {code} --steps 2 --seed {n // 2}") for n in range(3)
    ]
    assert column(runs[0]) == column(runs[1]) != column(runs[2])


def test_speed_and_mfu_are_logged_every_so_many_steps(tmp_path, code):
    entries = train(tmp_path, f"--shards {code} --steps 7 --log-every 3 --peak-tflops 0.5")
    assert column(entries, "step") == [1, 3, 6, 7]
    weights, attention = 2 * 12 * 32**2 + 257 * 32, 12 * 2 * 32 * 32
    flops = (6 * weights + attention) * entries[2]["tokens_per_second"]
    assert entries[2]["mfu"] == pytest.approx(flops / 0.5e12, rel=1e-3)


@pytest.mark.slow
def test_tensorboard_holds_the_losses(tmp_path, code):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    entries = train(tmp_path, f"--shards {code} --steps 3 --tensorboard")
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx(column(entries))


def test_folder_of_other_work_is_not_overwritten(tmp_path, code):
    (tmp_path / "tokenizer").mkdir()
    with pytest.raises(ShardmillError, match="would overwrite its tokenizer"):
        train(tmp_path, f"--shards {code} --steps 1")


def test_a_run_writes_and_prunes_through_no_link(tmp_path, code):
    run, disk = tmp_path / "run", tmp_path / "disk"
    train(run, f"--shards {code} --steps 1")
    for name in ("checkpoints", "checkpoints/step-000001", "tokenizer"):
        (run / name).rename(disk)
        (run / name).symlink_to(disk)
        before = contents(disk)
        with pytest.raises(ShardmillError, match=f"{name} is a link"):
            train(run, f"--shards {code} --steps 1")
        assert contents(disk) == before
        (run / name).unlink()
        disk.rename(run / name)


def test_two_trainers_cannot_share_a_folder(tmp_path, code):
    with (
        locked(folder_at(tmp_path), "", name=".lock"),
        pytest.raises(ShardmillError, match="another process is training"),
    ):
        train(tmp_path, f"--shards {code} --steps 1")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "nothing to train on"),
        ("--shards {code} --steps 1 --tokens 1M", "--steps and --tokens exclude each other"),
        ("--shards {code} --model gpt5", "not a preset"),
        ("--shards {code} --heads 5", "--heads 5 does not divide --width 32"),
        ("--shards {code} --kv-heads 3", "must divide --heads"),
        ("--shards {code} --context 16", "beyond the model's context"),
        ("--shards {code} --vocab-size 100", "fewer than the data's 257"),
        ("--shards {code}:-1", "0 or more"),
        ("--shards {code}:0", "every source has weight 0"),
        ("--text {here}/typo.txt --tokenizer {code}", "typo.txt: no such file"),
        ("--shards {code} --chat", "--chat is for --text"),
        ("--shards {code} --betas 0.9", "two numbers"),
        ("--shards {code} --optimizer adamw --sophia-rho 0.1", "needs --optimizer sophia"),
        ("--shards {code} --lfr-phases 1:1", "needs --curriculum lfr"),
        ("--shards {code} --config {here}/typo.toml", "did you mean batch_size"),
        ("--shards {code} --config {here}/value.toml", "value.toml: --lr: 'fast' is not a number"),
    ],
)
def test_mistake_is_named_before_anything_is_written(tmp_path, code, flags, message):
    (tmp_path / "typo.toml").write_text("bach_size = 4")
    (tmp_path / "value.toml").write_text("lr = 'fast'")
    with pytest.raises(ShardmillError, match=message):
        train(tmp_path / "run", flags.format(code=code, here=tmp_path))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("flags", ["--lr 0", "--lr nan", "--steps 0", "--dropout 1", "--seed -1"])
def test_bad_number_takes_one_line(flags):
    ended = attempt("train", *flags.split())
    assert (ended.status, ended.err.count("\n")) == (2, 1) and flags.split()[0] in ended.err
