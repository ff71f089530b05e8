"""Running out of memory, and failing to compile. Run as a program, it is one of two ranks."""

import os
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import shardmill
from shardmill.errors import ShardmillError
from shardmill.model.gpt import MLP
from tests.processes import run_on_ranks
from tests.training.runs import column, metrics, rewind, train
from tests.training.test_cuda import machine_settings

FLAGS = "--steps 4 --val-every 2 --save-every 2 --keep-checkpoints 9 --model tiny"


class Limited(nn.Module):
    """Runs out of memory above `rows`, or with no gradients, above `val_rows`."""

    def __init__(self, rows=99, val_rows=99):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(257, 16), nn.Linear(16, 257)
        self.rows, self.val_rows = rows, val_rows

    def forward(self, ids):
        if len(ids) > (self.rows if torch.is_grad_enabled() else self.val_rows):
            raise torch.OutOfMemoryError
        return self.head(self.embedding(ids).cumsum(dim=1).tanh())


def train_module(out, data, model, **more):
    size = {"steps": 4, "seq_len": 16, "batch_size": 12, "val_tokens": 512, "device": "cpu"}
    return shardmill.train(data, out=out, model=model, **size | more).metrics


def assert_same(found, expected):
    for name in ("loss", "val_loss", "grad_norm", "targets"):
        assert column(found, name) == pytest.approx(column(expected, name), rel=1e-4), name


def limit_blocks(patch, rows, in_backward=False):
    """Make a GPT run out of memory above `rows`, or with checkpointing, above two."""

    def fail(*_):
        raise torch.OutOfMemoryError

    def forward(mlp, x):
        y = mlp.down(torch.nn.functional.gelu(mlp.up(x), approximate="tanh"))
        is_recomputed = torch._C._autograd._top_saved_tensors_default_hooks(False)
        if y.requires_grad and len(x) > (2 if is_recomputed else rows):
            y.register_hook(fail) if in_backward else fail()
        return y

    patch.setattr(MLP, "forward", forward)


@pytest.mark.parametrize(("limits", "rows"), [((5, 99), 3), ((1, 99), 1), ((99, 6), 6)])
def test_the_micro_batch_is_halved_until_it_fits(tmp_path, code, capsys, limits, rows):
    expected = train_module(tmp_path / "roomy", code, Limited())
    assert "memory of the" not in capsys.readouterr().err
    assert_same(train_module(tmp_path / "run", code, Limited(*limits)), expected)
    assert f"allows {12 // rows} accumulation steps of {rows} row" in capsys.readouterr().err
    assert machine_settings(tmp_path / "run")["micro_batch_size"] == rows


def test_one_process_also_gives_way_at_a_later_step(tmp_path, code):
    def crowd(trainer, _):
        trainer.model.rows = 12 // (trainer.step + 1)

    expected = train_module(tmp_path / "roomy", code, Limited())
    assert_same(train_module(tmp_path / "run", code, Limited(), callbacks=[crowd]), expected)
    assert machine_settings(tmp_path / "run")["micro_batch_size"] == 3


def test_checkpointing_follows_one_row_also_on_a_resume(tmp_path, code, monkeypatch, capsys):
    expected = train(tmp_path, f"--shards {code} {FLAGS}")
    rewind(tmp_path, 2)
    limit_blocks(monkeypatch, 0, in_backward=True)
    assert_same(train(tmp_path, f"--shards {code} {FLAGS}"), expected)
    assert "4 accumulation steps of 2 rows with activation checkpointing" in capsys.readouterr().err
    assert machine_settings(tmp_path)["activation_checkpointing"]


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--micro-batch-size 2", "lower --micro-batch-size from 2"),
        ("--no-activation-checkpointing", "one row a pass is too much, so lower --seq-len"),
    ],
)
def test_what_the_user_gave_stays(tmp_path, code, monkeypatch, flags, advice):
    limit_blocks(monkeypatch, 0)
    with pytest.raises(ShardmillError, match=advice):
        train(tmp_path, f"--shards {code} {FLAGS} {flags}")
    assert not metrics(tmp_path)


def test_a_module_with_no_memory_for_one_row_is_told_so(tmp_path, code):
    with pytest.raises(ShardmillError, match="no memory for one row of 16 tokens: lower seq_len"):
        train_module(tmp_path, code, Limited(rows=0))


@pytest.mark.slow
def test_with_no_compiler_one_line_says_so_and_it_goes_on(tmp_path, code, monkeypatch, capfd):
    expected = train(tmp_path / "eager", f"--shards {code} {FLAGS} --layers 1")
    usual = capfd.readouterr().err.splitlines()
    torch.compiler.reset()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    with torch._inductor.config.patch({"cpp.cxx": (str(tmp_path / "no-compiler"),)}):
        found = train(tmp_path / "run", f"--shards {code} {FLAGS} --layers 1 --compile")
    assert_same(found, expected)
    lines = capfd.readouterr().err.splitlines()
    assert len(lines) == len(usual) + 1
    assert sum("uncompiled (InvalidCxxCompiler" in line for line in lines) == 1
    assert not machine_settings(tmp_path / "run")["compile"]


def test_an_error_of_the_model_is_not_blamed_on_the_compiler(tmp_path, code, monkeypatch, capsys):
    class Broken(Limited):
        def forward(self, ids):
            if self.training:
                raise KeyError("the model's own")
            return super().forward(ids)

    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    with pytest.raises(KeyError, match="the model's own") as caught:
        train_module(tmp_path, code, Broken(), compile=True)
    assert caught.value.__context__ is None and "uncompiled" not in capsys.readouterr().err


CASES = [
    ("ddp", "forward", 1),
    ("fsdp", "forward", 0),
    ("fsdp", "backward", 1),
    ("fsdp", "compiler", 4),
]


@pytest.mark.slow
def test_when_one_rank_fails_all_give_way(tmp_path, code):
    expected = train(tmp_path / "alone", f"--shards {code} {FLAGS}")
    output = run_on_ranks("-m", "tests.training.test_trials", tmp_path, code)
    for parallel, place, rows in CASES:
        run = tmp_path / f"{parallel}-{place}"
        assert_same(metrics(run), expected)
        chosen = machine_settings(run)
        assert chosen["micro_batch_size"] == (rows or 2) and not chosen["compile"]
        assert chosen["activation_checkpointing"] == (rows == 0)
    assert output.count("uncompiled (on another rank)") == 1


if __name__ == "__main__":
    out, data = sys.argv[1:]
    is_hit = os.environ["RANK"] == "1"
    torch.compile = None if is_hit else lambda function, **_: function
    for parallel, place, rows in CASES:
        flags = f"--shards {data} {FLAGS} --parallel {parallel}"
        with pytest.MonkeyPatch.context() as patch:
            if place == "compiler":
                flags += " --compile"
            elif is_hit:
                limit_blocks(patch, rows, in_backward=place == "backward")
            train(Path(out, f"{parallel}-{place}"), flags)
