"""The trainer with a user's module and optimizer. Run as a program, it is one rank."""

import json
import os
import sys

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import shardmill
from shardmill import ShardmillError
from shardmill.model.device import Device
from tests.commands import attempt
from tests.models import DECODER, from_transformers
from tests.processes import run_on_ranks
from tests.training.checkpoint.test_resume import without_clock
from tests.training.runs import column, metrics
from tests.training.test_api import SIZE

CONFIG = shardmill.GPTConfig(vocab_size=257, context=32, layers=1, width=16, heads=2)


class Awkward(nn.Module):
    """Tied, frozen and unused weights, dropout, a buffer that any call changes, and extra state."""

    def __init__(self, dropout=0.2, counts=True):
        super().__init__()
        self.embedding, self.head = nn.Embedding(257, 16), nn.Linear(16, 257)
        self.head.weight = self.embedding.weight
        self.mix, self.unused = nn.Linear(16, 16), nn.Linear(16, 16)
        self.frozen = nn.Linear(16, 16).requires_grad_(False)
        self.dropout, self.counts, self.passes = nn.Dropout(dropout), counts, 0
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, ids):
        self.calls, self.passes = (
            self.calls + self.counts,
            self.passes + self.training * self.counts,
        )
        hidden = self.mix(self.frozen(self.embedding(ids))).cumsum(dim=1).tanh()
        return self.head(self.dropout(hidden)) / (2 + self.calls + self.passes)

    def get_extra_state(self):
        return {"passes": self.passes, "shape": (1, 2)}

    def set_extra_state(self, state):
        assert state["shape"] == (1, 2)
        self.passes = state["passes"]


class Averaging(torch.optim.Optimizer):
    """Keeps numbers, lists of tensors, and a count in its groups, as research optimizers do."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "count": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                state["recent"] = [*state.get("recent", [])[-2:], p.grad.clone()]
                state["norm"] = state.get("norm", 0.0) + p.grad.norm().item()
                p -= group["lr"] * sum(state["recent"]) / state["norm"] * group["count"]


def two_optimizers(model):
    return [Averaging(model.mix.parameters(), 0.1), torch.optim.Adam(model.head.parameters(), 0.01)]


def llama(**changes):
    config = transformers.LlamaConfig(**DECODER | changes, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config)


def train(out, data, make, seed=0, stop_at=0, **settings):
    torch.manual_seed(seed)
    callbacks = [lambda trainer, _: trainer.step == stop_at and trainer.is_main and trainer.stop()]
    settings = SIZE | {"steps": 6} | settings
    return shardmill.train(data, out=out, model=make(), callbacks=callbacks, **settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (Awkward, {"optimizer": two_optimizers, "micro_batch_size": 3}),
        (Awkward, {"optimizer": "muon", "precision": "bf16"}),
        (Awkward, {"optimizer": "sophia", "hessian_every": 2, "precision": "fp16"}),
        (lambda: llama(attention_dropout=0.1), {"document_mask": True, "packing": "best-fit"}),
        (
            lambda: shardmill.GPT(CONFIG),
            {"optimizer": lambda model: torch.optim.NAdam(model.parameters())},
        ),
    ],
)
def test_a_stopped_run_resumes_exactly_whatever_the_new_module_holds(
    tmp_path, code, make, settings
):
    unbroken = train(tmp_path / "unbroken", code, make, **settings)
    assert len(train(tmp_path / "run", code, make, stop_at=3, **settings).metrics) == 3
    resumed = train(tmp_path / "run", code, make, seed=1, **settings)
    assert without_clock(resumed.metrics) == without_clock(unbroken.metrics)
    assert unbroken.metrics[-1]["val_bpb"] > 0
    torch.testing.assert_close(list(resumed.model.parameters()), list(unbroken.model.parameters()))


def test_it_equals_a_plain_loop_whose_groups_keep_their_own_rates(tmp_path, code):
    def sgd(model):
        groups = [
            {"params": model.head.parameters(), "lr": 2.0},
            {"params": model.mix.parameters()},
        ]
        return torch.optim.SGD(groups, lr=0.1, momentum=0.5)

    def make():
        return Awkward(dropout=0, counts=False)

    settings = {"schedule": "linear", "warmup": 0, "clip": 0, "micro_batch_size": 3}
    run = train(tmp_path, code, make, optimizer=sgd, **settings)
    torch.manual_seed(0)
    optimizer = sgd(model := make())
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 6)
    for entry, batch in zip(
        run.metrics, shardmill.Loader(code, seq_len=32, batch_size=8), strict=False
    ):
        loss = F.cross_entropy(model(batch.x).flatten(0, 1), batch.y.flatten())
        assert (entry["loss"], entry["lr"]) == pytest.approx(
            (loss.item(), schedule.get_last_lr()[0]), rel=1e-5
        )
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    torch.testing.assert_close(list(run.model.parameters()), list(model.parameters()))


def test_a_transformers_model_generates_exports_and_is_traced(tmp_path, code):
    run = train(tmp_path / "run", code, lambda: llama().bfloat16().eval(), steps=20, lr=0.01)
    assert run.model.dtype == torch.float32 and run.metrics[-1]["loss"] < 4
    theirs = from_transformers(run.export(tmp_path / "export"))
    tokens = theirs.generate(torch.tensor([[256, *b"def "]]), max_new_tokens=8)[0, 1:].tolist()
    assert run.generate(["def ", "x"], temperature=0, max_tokens=8)[0] == bytes(tokens).decode()
    expected = shardmill.Run(tmp_path / "export").evaluate(code, limit=5, seq_len=32)
    found = shardmill.Run(run.path, llama()).evaluate(code, limit=5)
    assert found["bpb"] == pytest.approx(expected["bpb"], rel=1e-4)
    traced = attempt("trace", run.path, "--step", 1, "--json").out.splitlines()
    first = next(shardmill.Loader(code, seq_len=32, batch_size=8)).x.flatten().tolist()
    assert [token for line in traced for token in json.loads(line)["tokens"]] == first


class Frugal(torch.optim.Optimizer):
    """State that torch's own loading would cast or garble, and some that is no parameter's."""

    def __init__(self, model, extra="text"):
        super().__init__(model.mix.parameters(), {"lr": 0.1})
        self.extra = extra

    @torch.no_grad()
    def step(self):
        self.state["steps"] = self.state.get("steps", 0) + 1
        for p in self.param_groups[0]["params"]:
            assert self.state[p].setdefault("extra", self.extra) == self.extra
            total = self.state[p].setdefault("total", torch.zeros_like(p, dtype=torch.bfloat16))
            p -= self.param_groups[0]["lr"] * total.add_(p.grad) / self.state["steps"]


def test_an_optimizers_state_comes_back_as_it_was(tmp_path, code):
    unbroken = train(tmp_path / "unbroken", code, Awkward, optimizer=Frugal)
    train(tmp_path / "run", code, Awkward, optimizer=Frugal, stop_at=2)
    resumed = train(tmp_path / "run", code, Awkward, optimizer=Frugal)
    assert without_clock(resumed.metrics) == without_clock(unbroken.metrics)


def test_a_state_that_cannot_be_saved_shows_at_the_first_step(tmp_path, code):
    with pytest.raises(ShardmillError, match=r"cannot hold mix\.weight:extra, a set"):
        train(tmp_path, code, Awkward, optimizer=lambda model: Frugal(model, {1}))
    assert not metrics(tmp_path)


def test_weights_that_no_optimizer_has_stay_out_of_the_norm(tmp_path, code):
    """In fp16, their gradients are never unscaled."""
    run = train(tmp_path, code, Awkward, optimizer=Frugal, precision="fp16")
    assert max(column(run.metrics, "grad_norm")) < 10


def test_an_optimizer_is_left_at_its_own_rate_for_the_next_call(tmp_path, code):
    model = Awkward()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for stop_at in (2, 0):
        train(tmp_path / "first", code, lambda: model, stop_at=stop_at, optimizer=optimizer)
        assert optimizer.param_groups[0]["lr"] == 0.01
    optimizer.param_groups[0]["lr"] = 0.5
    second = train(tmp_path / "second", code, lambda: model, optimizer=optimizer)
    assert second.metrics[0]["lr"] == 0.5


def test_a_weight_frozen_since_the_checkpoint_is_named(tmp_path, code):
    train(tmp_path, code, Awkward, stop_at=1)
    model = Awkward()
    model.mix.requires_grad_(False)
    with pytest.raises(ShardmillError, match=r"it trained mix\.bias, which no optimizer has now"):
        train(tmp_path, code, lambda: model)


def test_frozen_weights_need_no_room_for_gradients_and_moments(tmp_path, code, monkeypatch):
    def make():
        model = Awkward()
        model.unused = nn.Linear(2000, 2000).requires_grad_(False)  # 16 MB, or trained, 64 MB
        return model

    monkeypatch.setattr(Device, "memory", 440_000_000)
    with torch.no_grad():  # which the trainer overrides
        assert train(tmp_path, code, make, steps=1).metrics


class Sharpened(shardmill.GPT):
    def logits(self, hidden):
        return super().logits(hidden) * 50


def with_another_head():
    model = shardmill.GPT(CONFIG)
    model.head = nn.Sequential(nn.ReLU(), nn.Linear(16, 257))
    return model


@pytest.mark.parametrize(
    "make", [lambda: shardmill.GPT(CONFIG), lambda: Sharpened(CONFIG), with_another_head]
)
def test_a_changed_gpt_is_trained_as_its_forward_says_and_left_usable(tmp_path, code, make):
    run = train(tmp_path, code, make, steps=1, precision="bf16", optimizer="muon")
    torch.manual_seed(0)
    batch = next(shardmill.Loader(code, seq_len=32, batch_size=8))
    assert run.metrics[0]["loss"] == pytest.approx(make()(batch.x, batch.y).item(), rel=5e-3)
    assert run.model(batch.x).isfinite().all()
    ended = attempt("generate", tmp_path, "--max-tokens", 2)
    is_stock = type(run.model) is shardmill.GPT and run.model.head is None
    assert ended.status == 0 if is_stock else "shardmill.Run(" in ended.err


def test_what_changed_is_refused_on_resuming(tmp_path, code):
    def adam(lr):
        return lambda model: torch.optim.Adam(model.parameters(), lr)

    before = train(tmp_path, code, llama, stop_at=2, optimizer=adam(0.01)).metrics
    for make, optimizer, message in [
        (llama, adam(0.02), "lr=0.01.*is now.*lr=0.02"),
        (llama, None, "pass it to `shardmill.train` as optimizer="),
        (lambda: llama(intermediate_size=8), adam(0.01), r"gate_proj.weight should be \[8, 32\]"),
        (lambda: None, adam(0.01), "pass it to `shardmill.train` as model="),
        (lambda: "tiny", adam(0.01), "model was python and is now tiny"),
    ]:
        with pytest.raises(ShardmillError, match=message):
            train(tmp_path, code, make, optimizer=optimizer)
    assert metrics(tmp_path) == before


class IgnoresPositions(Awkward):
    def forward(self, ids, position_ids=None):
        return super().forward(ids)


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (lambda: nn.Embedding(257, 100), {}, "100 tokens are fewer than the data's 257"),
        (lambda: nn.Sequential(Awkward(), nn.Flatten(0, 1)), {}, r"It returned \[32, 257\]"),
        (Awkward, {"document_mask": True}, "needs Awkward.forward to take position_ids"),
        (
            lambda: IgnoresPositions(counts=False),
            {"document_mask": True},
            "attends to the previous document",
        ),
        (llama, {"seq_len": 65}, "beyond the model's context of 64"),
        (Awkward, {"layers": 2}, "^layers does nothing to your own model"),
        (Awkward, {"parallel": "fsdp"}, "is for presets"),
        (Awkward, {"init": "gpt2"}, "^model and init exclude each other"),
    ],
)
def test_what_a_module_cannot_do_is_refused_before_anything_is_written(
    tmp_path, code, make, settings, message
):
    with pytest.raises(ShardmillError, match=message):
        train(tmp_path / "run", code, make, **settings)
    assert not (tmp_path / "run").exists()


def sharded(out, data, stop_at=0):
    def optimizer(model):
        return torch.optim.AdamW(model.parameters(), 0.01)

    settings = {"optimizer": optimizer, "parallel": "fsdp", "layers": 1, "width": 16}
    return without_clock(train(out, data, lambda: "tiny", stop_at=stop_at, **settings).metrics)


def on_any_ranks(out, data, **more):
    settings = {"optimizer": "muon", "batch_size": 5, "micro_batch_size": 1}
    return train(out, data, lambda: Awkward(dropout=0, counts=False), **settings | more)


@pytest.mark.slow
def test_two_ranks_stop_and_resume_in_one_script_and_match_one_process(tmp_path, code):
    run_on_ranks("-m", "tests.training.test_modules", tmp_path / "two", code)
    alone = on_any_ranks(tmp_path / "alone", code).metrics
    for name in ("loss", "grad_norm", "val_bpb"):
        assert column(metrics(tmp_path / "two"), name) == pytest.approx(
            column(alone, name), rel=1e-3
        )


if __name__ == "__main__":
    # The other rank starts from other weights, and only the first asks to stop.
    assert len(on_any_ranks(*sys.argv[1:], seed=int(os.environ["RANK"]), stop_at=3).metrics) == 3
    on_any_ranks(*sys.argv[1:], seed=7)
    out, data = sys.argv[1:]
    sharded(f"{out}-fsdp", data, stop_at=3)
    resumed, unbroken = sharded(f"{out}-fsdp", data), sharded(f"{out}-unbroken", data)
    assert resumed == unbroken
