"""A run that is given another length."""

import shlex
import tomllib

import pytest

from shardmill.errors import ShardmillError
from tests.training.runs import column, main, metrics, saved_steps, train


def settings_of(out):
    tables = tomllib.loads((out / "settings.toml").read_text()).values()
    return {name: value for table in tables for name, value in table.items()}


def contents(out):
    files = (path for path in out.rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


@pytest.mark.parametrize("flags", ["", "--warmup 3 --cooldown 0.5 --final-lr 0.1"])
def test_the_last_step_at_the_full_rate_keeps_its_checkpoint(code, tmp_path, flags):
    rates = column(train(tmp_path, f"--shards {code} --steps 20 --save-every 2 {flags}"), "lr")
    last_at_peak = len(rates) - rates[::-1].index(max(rates))
    assert saved_steps(tmp_path) == [last_at_peak, 20]


def test_extending_tells_of_the_rate_and_its_offer_equals_the_longer_run(code, tmp_path, capsys):
    short = tmp_path / "a run"
    train(short, f"--shards {code} --steps 10")
    before = contents(short)
    capsys.readouterr()
    main(["--out", str(short), "--steps", "20", "--dry-run"])
    said = capsys.readouterr().out
    assert "the rate goes from 14.3% of its peak at step 10 to 71.4% at the next" in said

    offer = shlex.split(said.splitlines()[-1])[2:]
    main(offer)
    whole = train(tmp_path / "whole", f"--shards {code} --steps 20")
    for name in ("loss", "lr", "bytes"):
        assert column(metrics(offer[-1]), name) == column(whole, name)
    assert contents(short) == before
    main(offer)  # the same command carries on, as ever
    with pytest.raises(ShardmillError, match="did not start from"):
        main([*offer[:-1], str(tmp_path / "whole")])
    with pytest.raises(ShardmillError, match="is at step 4: give more --steps"):
        main([*offer[:2], "--steps", "4", "--out", str(tmp_path / "none")])
    with pytest.raises(ShardmillError, match="needs a new --out"):
        main(offer[:4])


@pytest.mark.slow
def test_a_longer_run_derives_its_defaults_again_and_keeps_what_was_given(code, tmp_path, capsys):
    size = "--model tiny --layers 1 --width 16 --heads 1 --seq-len 8 --batch-size 1"
    train(tmp_path / "smoke", f"--shards {code} --steps 10 --log-every 1", size)
    main(["--out", str(tmp_path / "smoke"), "--steps", "150"])
    assert "for the new length are --val-every 30 --save-every 30 --warmup 15" in (
        capsys.readouterr().err
    )
    train(tmp_path / "long", f"--shards {code} --steps 150 --log-every 1", size)
    assert settings_of(tmp_path / "smoke") == settings_of(tmp_path / "long")


def test_fewer_steps_than_it_has_change_nothing(code, tmp_path, capsys):
    train(tmp_path, f"--shards {code} --steps 6")
    before = contents(tmp_path)
    main(["--out", str(tmp_path), "--steps", "4"])
    assert "is at step 6, past the 4 asked for: nothing was changed" in capsys.readouterr().out
    assert contents(tmp_path) == before


def test_a_checkpoint_that_was_not_kept_is_answered_with_those_that_were(code, tmp_path):
    train(tmp_path / "a", f"--shards {code} --steps 3")
    with pytest.raises(ShardmillError, match="has kept step-000001, step-000003"):
        train(tmp_path / "b", f"--resume-from {tmp_path}/a/checkpoints/step-000002 --steps 5")
