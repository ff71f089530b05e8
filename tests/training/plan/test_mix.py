"""Weights that change in a run, by a schedule or on resuming."""

import json
import shutil

import pytest

import shardmill
from shardmill import ShardmillError
from tests.commands import run, write_jsonl
from tests.references import prose as texts
from tests.training.runs import column, rewind, train, train_on_ranks

pytestmark = pytest.mark.slow

STEADY = "--schedule constant --warmup 0 --val-every 2 --save-every 2 --keep-checkpoints 99"


def sources_at(out, step):
    lines = run("shardmill", "trace", out, "--step", step, "--json").out.splitlines()
    return [(line["source"], line["tokens"]) for line in map(json.loads, lines)]


def assert_its_settings_repeat_it(out, entries):
    again = train(out.with_name("again"), f"--config {out}/settings.toml")
    assert column(again) == column(entries)
    return again


def test_annealing_is_one_command_and_resumes_on_other_ranks(tmp_path, code, prose, capsys):
    flags = f"--shards {prose}:1 {code}:0 --mix-schedule 25%..75%:0,1 --steps 8 {STEADY}"
    entries = train(out := tmp_path / "run", flags)
    used = [list(losses) for losses in column(entries, "source_loss")]
    assert used[:2] == [["prose"]] * 2 and used[6:] == [["code"]] * 2 and len(used[4]) == 2
    epochs = 1024 / shardmill.open(code).num_tokens
    plan = capsys.readouterr().err
    assert "code: 50.0% of the mix" in plan and f"{epochs:.3g} epochs" in plan
    assert "linearly to 0% / 100% from 512 to 1.54K tokens" in plan
    assert column(entries, "val_loss") == pytest.approx(
        [entry["source_val_loss"]["prose"] for entry in entries[1::2]]
    )
    assert "code" in entries[1]["source_val_loss"]
    assert {source for source, _ in sources_at(out, 7)} == {"code"}
    assert_its_settings_repeat_it(out, entries)
    rewind(out, 4)
    assert column(train_on_ranks(out, "")) == pytest.approx(column(entries), rel=1e-4)


def test_val_loss_keeps_the_weights_that_the_run_began_with(tmp_path, code, prose):
    out = tmp_path / "run"
    train(out, f"--shards {prose}:3 {code}:1 --steps 2 {STEADY}")
    entries = train(out, f"--shards {prose}:0 {code}:1 --steps 4")
    for entry in entries[1::2]:
        losses = entry["source_val_loss"]
        assert entry["val_loss"] == pytest.approx(0.75 * losses["prose"] + 0.25 * losses["code"])
    again = assert_its_settings_repeat_it(out, entries)
    assert column(again, "val_loss") == column(entries, "val_loss")


def test_settings_repeat_a_run_through_any_changes_of_its_mix(tmp_path, code, prose, capsys):
    out, moved = tmp_path / "run", shutil.copytree(code, tmp_path / "moved" / "code")
    starts = [
        f"--shards {prose} {STEADY} --packing best-fit",
        f"--shards {prose}:3 {code}:1 --mix-schedule 0..3k:1,2",  # a source joins, in mid-ramp
        f"--shards {prose}:3 {code}:1 --mix-schedule 0..3k:1,2",  # the same command
        f"--shards {prose}:0.75 {moved}:0.25",  # the same weights keep the schedule
        f"--shards {prose}:0 {moved}:1",  # others replace it
        f"--shards {moved}",
        "",
    ]
    seen = []
    for number, flags in enumerate(starts, 1):
        entries = train(out, f"{flags} --steps {2 * number}")
        notes = capsys.readouterr().err
        assert ("replace the --mix-schedule" in notes) == (number == 5)
        assert ("val_loss no longer counts" in notes) == (number > 5)
        seen.append(sources_at(out, 2 * number))
    assert [len(entry["source_loss"]) for entry in entries[2:10]] == [2] * 6 + [1] * 2
    again = assert_its_settings_repeat_it(out, entries)
    assert [sources_at(tmp_path / "again", 2 * n) for n in range(1, 8)] == seen
    assert column(again, "val_loss")[:5] == column(entries, "val_loss")
    rewind(out, 4)  # its own file also resumes it
    assert column(train(out, f"--config {tmp_path}/again/settings.toml")) == column(entries)


def test_text_follows_a_schedule_on_ranks_with_uneven_rows(tmp_path, fitted):
    a, b = (write_jsonl(tmp_path / f"{name}.jsonl", texts(300)) for name in "ab")
    flags = f"--tokenizer {fitted} --batch-size 5 --val-fraction 0.1 {STEADY}"
    out = tmp_path / "run"
    train_on_ranks(out, f"--text {a}:1 {b}:0 --mix-schedule 320:0,1 --steps 4 {flags}")
    (tmp_path / "moved").mkdir()
    moved = b.rename(tmp_path / "moved" / b.name)
    entries = train_on_ranks(out, f"--text {a}:1 {moved}:0 --steps 5 {flags}")
    used = [list(losses) for losses in column(entries, "source_loss")]
    assert used == [["a.jsonl"]] * 2 + [["b.jsonl"]] * 3
    assert str(b) not in (out / "settings.toml").read_text()


def test_a_source_that_comes_back_goes_on_from_its_place(tmp_path, code, prose):
    out = tmp_path / "run"
    train(out, f"--shards {prose}:2 {code}:1 --steps 2 {STEADY}")
    with pytest.raises(ShardmillError, match="different data"):
        shardmill.train(prose, out=out, steps=4, dry_run=True)
    for steps, rest in ((4, f"{code}:0"), (6, ""), (8, f"{code}:3")):
        entries = train(out, f"--shards {prose}:1 {rest} --steps {steps}")
    rows = [tuple(tokens) for n in range(1, 9) for _, tokens in sources_at(out, n)]
    long = [tokens for tokens in rows if len(tokens) > 16]
    assert len(set(long)) == len(long) > 32
    assert_its_settings_repeat_it(out, entries)


def test_other_text_does_not_take_the_place_of_a_resting_source(tmp_path, fitted, capsys):
    a, b, c = (write_jsonl(tmp_path / f"{n}.jsonl", texts(300 + n)) for n in range(3))
    out, flags = tmp_path / "run", f"--tokenizer {fitted} --val-fraction 0.1 {STEADY}"
    for steps, other in ((2, f"{b}:1"), (4, f"{b}:0"), (6, f"{c}:1")):
        entries = train(out, f"--text {a}:1 {other} --steps {steps} {flags}")
    assert f"val_loss no longer counts {b}" in capsys.readouterr().err
    assert entries[-1]["val_loss"] == pytest.approx(entries[-1]["source_val_loss"][a.name])
    assert_its_settings_repeat_it(out, entries)


@pytest.mark.parametrize("from_file", [False, True])
def test_a_schedule_follows_its_sources_or_gives_way(tmp_path, code, prose, capsys, from_file):
    train(out := tmp_path / "run", f"--shards {prose}:9 {code}:1 --mix-schedule 0:1,3 --steps 1")
    base = {"config": out / "settings.toml", "out": tmp_path / "new"} if from_file else {"out": out}

    def plan(*sources, **more):
        capsys.readouterr()
        shardmill.train(*sources, steps=100_000, dry_run=True, **base, **more)
        return "".join(capsys.readouterr())

    assert "code: 75.0%" in plan() and "code: 75.0%" in plan({code: 0.1, prose: 0.9})
    assert "code: 75.0%" in plan({prose: 9, code: 1, f"{prose}/.": 0})
    assert "code: 10.0%" in plan(mix_schedule=[]) and "code: 10.0%" in plan(mix_schedule="none")
    swapped = plan({prose: 1, code: 9})
    assert "code: 90.0%" in swapped and "replace the mix_schedule" in swapped


@pytest.mark.parametrize(
    "schedule",
    [
        'mix_schedule = ["50%:0,1"]',
        'mix-schedule = {"50%" = [0, 1]}',
        '[mix_schedule]\n"50%" = {code = 1, prose = 0}',
        '[data.mix_schedule]\n"50%" = [0, 1]',
    ],
)
def test_toml_takes_the_flags_form_and_pythons(tmp_path, code, prose, schedule, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in (code, prose):
        (tmp_path / path.name).symlink_to(path)
    (tmp_path / "mix.toml").write_text(f'shards = ["prose:1", "code:0"]\n{schedule}\n')
    plan = run("shardmill", "train", "--config", "mix.toml", "--steps", 10, "--dry-run").out
    assert "code: 50.0% of the mix" in plan


@pytest.mark.parametrize(
    ("times", "message"),
    [
        ("8..10B", "a unit at both ends"),
        ("80..100%", "a unit at both ends"),
        ("80%-100%", r"FROM\.\.TO"),
        ("80%...100%", r"FROM\.\.TO"),
    ],
)
def test_a_mistyped_ramp_is_refused(tmp_path, code, prose, times, message):
    with pytest.raises(ShardmillError, match=message):
        train(tmp_path, f"--shards {prose} {code} --mix-schedule {times}:1,3")


def test_python_takes_weights_by_source(tmp_path, code, prose):
    size = {"layers": 1, "width": 32, "heads": 2, "seq_len": 32, "batch_size": 4, "steps": 2}
    schedule = {"50%": {code: 1, prose: 0}}
    done = shardmill.train({prose: 1, code: 0}, out=tmp_path, mix_schedule=schedule, **size)
    assert [list(entry["source_loss"]) for entry in done.metrics] == [["prose"], ["code"]]


def test_mistakes_are_refused_or_shown(tmp_path, code, prose, capsys):
    out = tmp_path / "run"
    with pytest.raises(ShardmillError, match="a weight for each source"):
        train(out, f"--shards {prose} {code} --mix-schedule 50%:1")
    train(out, f"--shards {prose} {code} --mix-schedule 1B:1,3 --steps 2")
    assert "from 1B tokens on, which is past the end" in capsys.readouterr().err
    with pytest.raises(ShardmillError, match="in their earlier order"):
        train(out, f"--shards {code} {prose} --mix-schedule 1B:1,3 --steps 4")
    assert "80%..100%" in run("shardmill", "train", "--help").out
