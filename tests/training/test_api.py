"""`shardmill.train` and its run, from Python, with presets."""

import errno
import fcntl
import json
import os
import shutil
import signal
import stat
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import shardmill
from shardmill import ShardmillError
from shardmill.model import gpt
from shardmill.training.config.options import Settings
from tests.commands import attempt
from tests.datasets import make_dataset
from tests.training.runs import column, metrics, rewind, train

SIZE = {"seq_len": 32, "batch_size": 8, "val_tokens": 1024, "log_every": 1, "device": "cpu"}
SMALL = SIZE | {"layers": 2, "width": 32, "heads": 2}


def test_keywords_give_the_run_of_the_flags_in_the_same_folder(tmp_path, code, prose, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = shardmill.train(
        {shardmill.open(code): 3, prose: 1}, tokens="1k", lr=1e-2, tied=True, **SMALL
    )
    flags = f"--shards {code}:3 {prose}:1 --tokens 1000 --lr 0.01 --tied"
    assert column(run.metrics) == column(train(tmp_path / "flags", flags))
    size = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
    assert attempt("train", *flags.split(), *size).out.startswith(f"{run.path}: 4 steps")


def test_the_run_does_what_the_commands_do(tmp_path, code, capsys):
    run = shardmill.train(code, out=tmp_path / "run", steps=3, **SMALL)
    text, scores = run.generate("def", max_tokens=9, seed=1), run.evaluate(shards=code, limit=3)
    assert not capsys.readouterr().out
    assert (
        attempt("generate", run.path, "--prompt=def", "--max-tokens=9", "--seed=1").out
        == f"{text}\n"
    )
    assert (
        json.loads(attempt("evaluate", run.path, f"--shards={code}", "--limit=3", "--json").out)
        == scores
    )
    with pytest.raises(ShardmillError, match=r"^prompt takes text"):
        run.generate(3)
    exported = shardmill.Run(run.export(tmp_path / "export"))
    assert exported.generate(["def"], samples=2, max_tokens=9, seed=1, seq_len=32)[0] == text


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"optimizer": "lion"}, "^optimizer: 'lion' is not one of muon, adamw, sophia"),
        ({"schedule": "step"}, "^schedule: 'step' is not one of"),
        ({"micro_batch_size": 2.5}, "^micro_batch_size: 2.5 is not a count"),
        ({"steps": True}, "^steps: True is not a count"),
        ({"tied": "no"}, "^tied: 'no' is not True or False"),
        ({"bach_size": 4}, "did you mean batch_size"),
        ({"steps": 1, "epochs": 1}, "^steps and epochs exclude each other"),
        ({"kv_heads": 3}, "^kv_heads=3 must divide heads=2"),
        ({"sophia_rho": 0.1}, "^sophia_rho needs optimizer"),
        ({"model": shardmill.GPTConfig()}, "^model takes a preset's name or an nn.Module"),
        ({"optimizer": lambda model: None}, "^optimizer takes a name"),
        ({"optimizer": torch.optim.SGD([torch.zeros(1)])}, "not the model's"),
        ({"optimizer": lambda model: None, "lr": 0.1}, "^lr does nothing to your own optimizer"),
        ({"optimizer": torch.optim.AdamW}, "^optimizer takes a name"),
        ({"optimizer": lambda m: [torch.optim.SGD(m.parameters()) for _ in "ab"]}, "twice"),
        ({"optimizer": lambda m: torch.optim.Optimizer(m.parameters(), {})}, "needs an lr"),
        ({"config": 3}, "^config: 3 is not a path"),
        ({"callbacks": print}, "list of functions"),
    ],
)
def test_a_mistake_names_its_keyword(tmp_path, code, keywords, message):
    with pytest.raises(ShardmillError, match=message) as caught:
        shardmill.train(code, out=tmp_path, **SMALL | keywords)
    assert "--" not in str(caught.value).split("`")[0] and not metrics(tmp_path)


@pytest.mark.parametrize(
    "changes", [{"norm": "batch"}, {"layers": 0}, {"tied": "no"}, {"heads": 5}]
)
def test_a_config_names_its_bad_keyword(changes):
    with pytest.raises(ShardmillError, match=f"^{next(iter(changes))}"):
        shardmill.GPTConfig(**changes)


def test_settings_check_themselves():
    with pytest.raises(ShardmillError, match="lion"):
        Settings(optimizer="lion")


def test_a_val_split_is_not_taken_for_its_train_split(tmp_path, code):
    with pytest.raises(ShardmillError, match="opened otherwise"):
        shardmill.train(shardmill.open(code, "val"), out=tmp_path, **SMALL)


def test_callbacks_hear_of_every_step_in_any_thread(tmp_path, code):
    seen = []
    settings = SMALL | {"steps": 5, "log_every": 4, "callbacks": [lambda _, now: seen.append(now)]}
    run = ThreadPoolExecutor().submit(shardmill.train, code, out=tmp_path, **settings).result()
    assert column(seen, "step") == [1, 2, 3, 4, 5]
    assert seen[-1].items() < run.metrics[-1].items() and "val_bpb" in seen[-1]


def test_a_callback_may_use_the_model_and_training_does_not_notice(tmp_path, code, monkeypatch):
    def probe(trainer, _):
        trainer.model.eval()(torch.zeros(1, trainer.step, dtype=torch.int64)).sum().backward()

    def backend(graph, _):
        graphs.append(graph)
        return graph

    def losses(out, *callbacks):
        torch.compiler.reset()
        graphs.clear()
        more = {"steps": 3, "dropout": 0.5, "precision": "bf16", "compile": True, "layers": 1}
        run = shardmill.train(code, out=tmp_path / out, callbacks=callbacks, **SMALL | more)
        return column(run.metrics), len(graphs)

    graphs, compile = [], torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **more: compile(f, backend=backend, **more))
    assert losses("probed", probe) == losses("alone")


def test_ctrl_c_saves_and_then_interrupts_the_script(tmp_path, code):
    callbacks = [lambda trainer, _: trainer.step == 2 and signal.raise_signal(signal.SIGINT)]
    with pytest.raises(KeyboardInterrupt):
        shardmill.train(code, out=tmp_path, steps=9, callbacks=callbacks, **SMALL)
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == ["step-000003"]


@pytest.mark.parametrize("optimizer", ["muon", "sophia"])
def test_an_edit_to_the_gpt_trains_saves_and_resumes(tmp_path, code, monkeypatch, optimizer):
    class Gated(gpt.Block):
        def __init__(self, config, layer):
            super().__init__(config, layer)
            self.gate = torch.nn.Parameter(torch.zeros(config.width))
            self.unused = torch.nn.Linear(4, 4)
            self.register_buffer("steps", torch.tensor(7))
            self.register_buffer("scale", torch.tensor(0.5), persistent=False)

        def forward(self, x, *more):
            self.steps += self.training
            return x + self.scale * self.gate * super().forward(x, *more)

    monkeypatch.setattr(gpt, "Block", Gated)
    flags = f"--shards {code} --steps 4 --optimizer {optimizer} --save-every 2 --keep-checkpoints 9"
    unbroken = train(tmp_path, flags)
    rewind(tmp_path, 2)
    assert column(train(tmp_path, flags)) == column(unbroken)
    block = shardmill.Run(tmp_path).model.blocks[1]
    assert (block.steps, block.scale) == (11, 0.5) and 0 < block.gate.abs().max() < 0.2
    with pytest.raises(ShardmillError, match=r"no place for this model's blocks\.0\.gate"):
        shardmill.Run(tmp_path).export(tmp_path / "export")


def test_it_trains_on_a_file_system_with_no_locks_and_no_folder_sync(tmp_path, code, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    def files_only(descriptor, fsync=os.fsync):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")
        fsync(descriptor)

    def second(trainer, _):
        with pytest.raises(ShardmillError, match="another process is training"):
            shardmill.train(code, out=tmp_path, steps=1, **SMALL)

    monkeypatch.setattr(fcntl, "flock", no_locks)
    monkeypatch.setattr(os, "fsync", files_only)
    shardmill.train(code, out=tmp_path, steps=1, callbacks=[second], **SMALL)
    assert column(train(tmp_path, "--steps 2"), "step") == [1, 2]


@pytest.mark.parametrize("out", [None, "tuned"])
@pytest.mark.parametrize("source", ["shards", "text"])
def test_init_is_known_by_its_weights(tmp_path, code, monkeypatch, out, source):
    def tune(init, stop_at=0):
        stop = [lambda trainer, _: trainer.step == stop_at and trainer.stop()]
        data = {source: code if source == "shards" else "text.txt"}
        return shardmill.train(**data, init=init, out=out, steps=4, callbacks=stop, **SIZE)

    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text("def main(self): pass\n" * 50)
    train("base", f"--shards {code} --steps 1")
    first = tune("base", stop_at=1)
    os.rename("base", "moved")
    assert (tune("moved", stop_at=2).path, first.metrics[-1]["step"]) == (first.path, 2)
    train("moved", "--steps 2")
    if out:
        with pytest.raises(ShardmillError, match="not those that it started from"):
            tune("moved")
    else:
        assert tune("moved").path != first.path
    shutil.rmtree("moved")
    resumed = tune("moved") if out else shardmill.train(out=first.path, device="cpu")
    assert column(resumed.metrics, "step") == [1, 2, 3, 4]


def test_another_model_over_a_runs_settings_brings_its_own_shape(tmp_path, code):
    def shape(flags):
        train(out := tmp_path / str(len(flags)), f"{flags} --steps 1", size="--seq-len 32")
        model = tomllib.loads((out / "settings.toml").read_text())["model"]
        return model["layers"], model["width"], model["activation"]

    train(tmp_path / "first", f"--shards {code} --steps 1")
    (tmp_path / "my.toml").write_text(f'shards = "{code}"\nmodel = "speedrun-tiny"\nlayers = 1')
    assert shape(f"--config {tmp_path}/first/settings.toml") == (2, 32, "relu2")
    assert shape(f"--config {tmp_path}/first/settings.toml --model tiny") == (4, 128, "gelu")
    assert shape(f"--config {tmp_path}/my.toml --model tiny") == (1, 128, "gelu")


def test_validation_counts_sentencepieces_bytes_as_evaluate_does(tmp_path, styles):
    tokenizer, text = shardmill.load_tokenizer(styles["sentencepiece"]), "the mill"
    ids = tokenizer.encode(text).tolist()
    data = make_dataset(tmp_path / "data", [ids * 2] * 50, [*[ids] * 32, []], tokenizer=tokenizer)
    run = shardmill.train(data, out=tmp_path / "run", steps=1, **SMALL)
    scores = run.evaluate(data)
    assert scores["bytes"] == 32 * len(text) < 32 * tokenizer.byte_lengths[ids].sum()
    assert run.metrics[0]["val_bpb"] == pytest.approx(scores["bpb"], rel=1e-5)
