"""The typed state of a checkpoint, and the settings that it stores."""

import json
from dataclasses import FrozenInstanceError

import pytest

import shardmill
from shardmill.errors import ShardmillError
from shardmill.training.checkpoint.reading import open_checkpoint
from shardmill.training.checkpoint.state import CheckpointState, Legacy
from shardmill.training.checkpoint.state_json import from_json, to_json
from tests.datasets import FIXTURES

SIZE = {"layers": 1, "width": 8, "heads": 1, "seq_len": 8, "batch_size": 2, "val_tokens": 16}
KEYS = """version first_version step tokens bytes seconds wall_seconds window unprinted by_the_clock
owes_validation before_cooldown loader loss_scaler model vocabulary reach settings defaults
record"""


def as_read(state):
    return json.loads(json.dumps(to_json(state)))


def test_a_plain_run_stores_the_keys_of_format_4_and_reads_them_back(tmp_path, prose):
    shardmill.train(prose, out=tmp_path, steps=1, peak_tflops=1, keep_val_copies=True, **SIZE)
    checkpoint = open_checkpoint(tmp_path)
    stored = json.loads((checkpoint.path / "state.json").read_text())
    assert stored.keys() == set(KEYS.split()) and stored["version"] == 4
    assert as_read(checkpoint.state) == stored and checkpoint.state.legacy == Legacy()


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("v[12]*/checkpoint/**/state.json")))
def test_an_upgraded_state_keeps_its_legacy_once_it_is_saved_again(path):
    state = from_json(CheckpointState, json.loads(path.read_text()))
    assert state.legacy.is_named_by_equal_shares and state.resume_fault() is None
    assert from_json(CheckpointState, as_read(state)) == state


def test_a_setting_that_a_checkpoint_lacks_has_its_default(tmp_path, prose):
    def note(trainer, _):
        configs.append(trainer.config)

    configs = []
    shardmill.train(prose, out=tmp_path, steps=1, peak_tflops=1, callbacks=[note], **SIZE)
    assert configs[0].storage.mmap and open_checkpoint(tmp_path).state.settings.mmap is None
    with pytest.raises(FrozenInstanceError):
        configs[0].optimizer.lr = 1
    shardmill.train(out=tmp_path, new_vocabulary=False, dry_run=True)
    with pytest.raises(ShardmillError, match="on_error was not set and is now skip"):
        shardmill.train(out=tmp_path, on_error="skip", dry_run=True)


def test_a_short_run_says_where_its_plot_is(tmp_path, prose, capsys, monkeypatch):
    monkeypatch.setattr("shardmill.runs.plots.plot_losses", lambda entries, title: b"a plot")
    shardmill.train(prose, out=tmp_path, steps=1, peak_tflops=1, **SIZE)
    assert f"the losses are plotted in {tmp_path / 'loss.png'}" in capsys.readouterr().err
