"""When checkpoints are written, and what goes on meanwhile. Run as a program, it is one rank."""

import datetime
import re
import signal
import sys
import threading
import time

import pytest
import torch.distributed as dist

import shardmill
from shardmill.errors import ShardmillError
from shardmill.training.callbacks import validation
from shardmill.training.checkpoint import writing
from shardmill.training.checkpoint.writing import save_checkpoint
from shardmill.training.trainer import Trainer
from tests.processes import run_on_ranks
from tests.training.checkpoint.test_resume import without_clock
from tests.training.runs import arguments, main, metrics, saved_steps, train


def test_training_goes_on_while_the_weights_of_an_earlier_step_are_written(
    tmp_path, code, monkeypatch
):
    flags = f"--shards {code} --schedule constant --save-every 4 --keep-checkpoints 9"
    train(tmp_path / "short", f"{flags} --steps 4")
    train_step, is_past = Trainer.train_step, threading.Event()

    def stepping(self, *more):
        result = train_step(self, *more)
        if self.step == 7:
            is_past.set()
        return result

    def late(*more):
        assert is_past.wait(30)
        save_checkpoint(*more)

    monkeypatch.setattr(Trainer, "train_step", stepping)
    monkeypatch.setattr(writing, "save_checkpoint", late)
    train(tmp_path / "long", f"{flags} --steps 8")
    for name in ("model", "optimizer"):
        files = tmp_path.glob(f"*/checkpoints/step-000004/{name}.safetensors")
        short, long = (file.read_bytes() for file in files)
        assert short == long


def test_the_clock_saves_too_and_displaces_no_planned_checkpoint(tmp_path, code, monkeypatch):
    written = []

    def noting(run, state, *more):
        written.append(state.step)
        save_checkpoint(run, state, *more)

    monkeypatch.setattr(writing, "save_checkpoint", noting)
    flags = f"--shards {code} --steps 7 --save-every 3 --keep-checkpoints 3"
    train(tmp_path / "often", f"{flags} --save-minutes 1e-9")
    assert (written, saved_steps(tmp_path / "often")) == ([1, 2, 3, 4, 5, 6, 7], [3, 6, 7])
    written.clear()
    train(tmp_path / "never", f"{flags} --save-minutes 0")
    assert written == [3, 6, 7]


def test_a_failure_and_the_sigterm_that_follows_spare_a_write_under_way(
    tmp_path, code, monkeypatch
):
    train_step = Trainer.train_step

    def failing(self, *more):
        if self.step == 2:
            raise ShardmillError("diverged")
        return train_step(self, *more)

    def late(*more):
        time.sleep(0.5)
        handlers.append(signal.getsignal(signal.SIGTERM))
        save_checkpoint(*more)

    handlers = []
    monkeypatch.setattr(Trainer, "train_step", failing)
    monkeypatch.setattr(writing, "save_checkpoint", late)
    with pytest.raises(ShardmillError, match="diverged"):
        train(tmp_path, f"--shards {code} --steps 6 --save-every 2")
    assert saved_steps(tmp_path) == [2] and handlers != [signal.getsignal(signal.SIGTERM)]


@pytest.mark.parametrize("steps", [2, 6])
def test_a_signal_cuts_validation_short_and_the_next_start_makes_up_for_it(
    tmp_path, code, monkeypatch, steps
):
    flags = f"--shards {code} --steps {steps} --val-every 2 --micro-batch-size 4 --schedule cosine"
    unbroken, validate, passes = train(tmp_path / "unbroken", flags), validation.held_out_loss, []

    def signalling(batches):
        for batch in batches:
            passes.append(batch)
            signal.raise_signal(signal.SIGTERM)
            yield batch

    with monkeypatch.context() as patch:
        patch.setattr(
            validation, "held_out_loss", lambda o, b, *more: validate(o, signalling(b), *more)
        )
        with pytest.raises(SystemExit, match=str(128 + signal.SIGTERM)):
            main(arguments(tmp_path / "run", flags))
    assert (len(passes), saved_steps(tmp_path / "run")) == (1, [2])
    assert not any("val_loss" in entry for entry in metrics(tmp_path / "run"))
    assert without_clock(train(tmp_path / "run", flags)) == without_clock(unbroken)


@pytest.mark.slow
def test_the_summary_counts_all_of_the_time(tmp_path, code, monkeypatch, capsys):
    def slow(*more):
        time.sleep(1)
        save_checkpoint(*more)

    monkeypatch.setattr(writing, "save_checkpoint", slow)
    entries = train(tmp_path, f"--shards {code} --steps 2 --save-every 1")
    rate = float(re.search(r"([\d.]+) tokens/s", capsys.readouterr().out)[1])
    assert rate < entries[-1]["tokens"] / 2 < entries[-1]["tokens_per_second"]


@pytest.mark.slow
def test_a_save_that_outlasts_the_collectives_timeout_ends_well(tmp_path, code):
    flags = arguments(tmp_path, f"--shards {code} --steps 3 --save-every 2")
    run_on_ranks("-m", "tests.training.checkpoint.test_saving", *flags)
    assert saved_steps(tmp_path) == [1, 3]  # the first is from before the cooldown


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_an_optimizer_state_that_is_not_finite_is_never_saved(tmp_path, code, value):
    def spoil(trainer, metrics):
        if trainer.step == 2:
            next(iter(trainer.optimizers[0].state.values()))["exp_avg_sq"].view(-1)[0] = value

    shape = {"layers": 1, "width": 8, "heads": 1, "seq_len": 8, "batch_size": 2, "peak_tflops": 1}
    more = {"optimizer": "adamw", "steps": 2, "save_every": 1, "callbacks": [spoil]}
    with pytest.raises(ShardmillError, match="exp_avg_sq is not finite at step 2"):
        shardmill.train(code, out=tmp_path, **shape, **more)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-000001"]


if __name__ == "__main__":

    def very_slow(run, state, *more):
        time.sleep(8 * (state.step == 2))
        save_checkpoint(run, state, *more)

    def impatient(self, *more, train_step=Trainer.train_step):
        if self.step == 1:
            dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=5))
        return train_step(self, *more)

    writing.save_checkpoint, Trainer.train_step = very_slow, impatient
    main(sys.argv[1:])
