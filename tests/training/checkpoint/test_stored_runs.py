"""The runs in tests/fixtures still open, and resume to the results that they had when written."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.datasets import FIXTURES, RELEASES
from tests.training.runs import column, load_run, main, metrics, rewind, train

# Each run, and the flags that say where its data lies now.
RUNS = {
    ("v1", "run"): "--shards data",
    ("v1-3d4b139", "run"): "--shards data",
    ("v1-3d4b139", "mixed-run"): "--shards data:3 more:1",
    ("v1-3d4b139", "text-run"): "--text sums.jsonl",
    ("v1-3d4b139", "init-run"): "--shards more --init run",
}


def enter(monkeypatch, release, name):
    """Go to a release's runs, and return the results of one."""
    monkeypatch.chdir(FIXTURES / release / "checkpoint")
    with open("expected.json" if name == "run" else f"expected-{name}.json") as file:
        return json.load(file)


@pytest.mark.parametrize(("release", "name"), RUNS)
def test_a_stored_run_opens_and_resumes(tmp_path, monkeypatch, release, name):
    expected = enter(monkeypatch, release, name)
    model, tokenizer = load_run(name)
    tokens = torch.tensor([tokenizer.encode(expected["prompt"]).tolist()])
    logits = model(tokens)[0, -1, 48:56]
    assert logits.tolist() == pytest.approx(expected["logits"], abs=1e-4)

    run = shutil.copytree(name, tmp_path / "run")
    entries = train(run, f"{RUNS[release, name]} --val-tokens 64", size="--device cpu")
    assert column(entries) == pytest.approx(expected["losses"], abs=1e-3)
    assert entries[-1].get("bytes") == expected.get("bytes")
    if release != "v1":  # which did not note them
        assert column(entries, "val_loss") == pytest.approx(expected["val_losses"], abs=1e-3)


@pytest.mark.parametrize("release", RELEASES)
def test_stored_settings_repeat_their_run(tmp_path, monkeypatch, release):
    expected = enter(monkeypatch, release, "run")
    entries = train(tmp_path, "--config run/settings.toml --shards data", size="")
    assert column(entries) == pytest.approx(expected["losses"], abs=1e-3)


def test_a_stored_run_leaves_out_copies_of_val_documents_once_it_is_told_to(tmp_path, monkeypatch):
    expected = enter(monkeypatch, "v1-3d4b139", "mixed-run")
    run = shutil.copytree("mixed-run", tmp_path / "run")
    entries = train(run, "--shards data:3 more:1 --val-tokens 64 --no-keep-val-copies", size="")
    assert column(entries) == pytest.approx(expected["losses"], abs=1e-3)
    assert entries[-1]["val_loss"] != pytest.approx(expected["val_losses"][-1], abs=1e-3)


def test_the_same_command_resumes_a_stored_run_with_its_shares_rows_and_validation(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "v2-33e0e4f/checkpoint", tmp_path / "stored"))
    expected = json.loads(Path("expected.json").read_text())
    (run,) = Path("runs").iterdir()
    for _ in range(2):  # the second time from a checkpoint of today's format
        main(expected["flags"].replace("--save-every 4", "--save-every 2").split())
        assert list(Path("runs").iterdir()) == [run]
        assert column(metrics(run)) == pytest.approx(expected["losses"], abs=1e-3)
        assert column(metrics(run), "val_loss") == pytest.approx(expected["val_losses"], abs=1e-3)
        rewind(run, 6)
    main(["--out", str(run), "--epochs", "0.55"])  # of 822 tokens: it does not count padding
    assert metrics(run)[-1]["step"] == 8
