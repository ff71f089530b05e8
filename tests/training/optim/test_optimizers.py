import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import shardmill
from shardmill.training.extras.sophia import SophiaG
from shardmill.training.optim.muon import Muon
from tests.training.runs import column, load_run, train


def steps_of(optimizer, parameter, gradients):
    for gradient in gradients:
        parameter.grad = torch.tensor(gradient)
        optimizer.step()
    return parameter.detach().numpy()


@pytest.mark.parametrize("shape", [(8, 8), (24, 6), (6, 24)])
def test_muon_follows_its_rule_stated_on_singular_values(shape):
    weights, *gradients = np.random.default_rng(0).normal(size=(5, *shape))
    parameter = torch.tensor(weights, requires_grad=True)
    ours = steps_of(Muon([parameter], lr=0.1, weight_decay=0.2, momentum=0.9), parameter, gradients)

    velocity = 0
    for gradient in gradients:
        velocity = 0.9 * velocity + gradient
        u, s, vt = np.linalg.svd(gradient + 0.9 * velocity, full_matrices=False)
        s /= np.linalg.norm(s)
        for _ in range(5):
            s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
        weights = weights * (1 - 0.1 * 0.2) - 0.1 * 0.2 * math.sqrt(max(shape)) * (u * s) @ vt
    np.testing.assert_allclose(ours, weights, atol=1e-5)


def test_muon_agrees_with_torchs_to_bf16_precision():
    gradients = np.random.default_rng(0).normal(size=(4, 16, 48)).astype(np.float32)
    ours, theirs = (torch.zeros(16, 48, requires_grad=True) for _ in range(2))
    reference = torch.optim.Muon([theirs], 0.1, 0.2, 0.9, adjust_lr_fn="match_rms_adamw")
    expected = steps_of(reference, theirs, gradients)
    found = steps_of(Muon([ours], lr=0.1, weight_decay=0.2, momentum=0.9), ours, gradients)
    assert np.linalg.norm(found - expected) < 0.03 * np.linalg.norm(expected)


def test_sophia_follows_the_published_rule():
    random, tokens = np.random.default_rng(0), 512
    weights, m, h = random.normal(size=200), 0, 0
    parameter = torch.tensor(weights, requires_grad=True)
    sophia = SophiaG([parameter], lr=0.01, betas=(0.965, 0.99), rho=0.05, weight_decay=0.2)
    for step in range(1, 26):
        gradient, sampled = random.normal(size=(2, 200))
        steps_of(sophia, parameter, [gradient])
        m = 0.965 * m + 0.035 * gradient
        ratio = np.minimum(abs(m) / (0.05 * tokens * h + 1e-15), 1)
        weights = weights * (1 - 0.01 * 0.2) - 0.01 * np.sign(m) * ratio
        if step % 10 == 0:
            parameter.grad = torch.tensor(sampled)
            sophia.update_hessian(tokens)
            h = 0.99 * h + 0.01 * sampled**2
    np.testing.assert_allclose(parameter.detach(), weights, atol=1e-12)
    assert 0 < sophia.count_unclipped() == (ratio < 1).sum() < 200


def test_sophia_ignores_an_estimate_that_overflowed():
    first, second = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    sophia = SophiaG([first, second], lr=0.01, betas=(0.9, 0.5), rho=0.05, weight_decay=0)
    for last in (1, math.inf):
        first.grad, second.grad = torch.ones(2), torch.tensor([1.0, last])
        sophia.update_hessian(4)
        assert [sophia.state[p]["hessian"].tolist() for p in (first, second)] == [[2, 2]] * 2


@pytest.mark.slow
def test_sophias_hessian_comes_from_labels_sampled_from_the_model(tmp_path, code):
    """For a norm's bias, n g'^2 estimates the Fisher information, which is known exactly."""
    flags = "--model tiny --optimizer sophia --hessian-every 1 --betas 0.9 0.99 --lr 1e-9"
    train(tmp_path, f"--shards {code} --steps 100 {flags}")
    model, _ = load_run(tmp_path)
    with shardmill.Loader(code, seq_len=32) as loader, torch.no_grad():
        p = model(next(loader).x).softmax(dim=2).flatten(0, 1)
        fisher = (p @ model.head_weight**2 - (p @ model.head_weight) ** 2).mean()
    saved = load_file(tmp_path / "checkpoints/step-000100/optimizer.safetensors")
    estimate = saved["norm.bias:hessian"].mean().item() / (1 - 0.99**100)
    assert estimate == pytest.approx(fisher.item(), rel=0.15)


def test_adamw_run_equals_a_plain_loop_with_the_rule_written_out(tmp_path, code):
    flags = "--model tiny --lr 0.01 --clip 0.5 --schedule linear --warmup 0 --weight-decay 0.3"
    train(tmp_path / "start", f"--shards {code} --steps 1 --model tiny")
    flags = flags.replace("--model tiny", f"--init {tmp_path / 'start'}")
    _, *entries = train(tmp_path / "run", f"--shards {code} --steps 8 {flags}")

    model, _ = load_run(tmp_path / "start")
    moments = dict.fromkeys(model.parameters(), (0, 0))
    loader = shardmill.Loader(code, seq_len=32, batch_size=8)
    for step, (entry, batch) in enumerate(zip(entries, loader, strict=False), 1):
        loss = F.cross_entropy(model(batch.x).flatten(0, 1), batch.y.flatten())
        gradients = torch.autograd.grad(loss, list(moments))
        norm = torch.cat([g.flatten() for g in gradients]).norm().item()
        assert entry["loss"] == pytest.approx(loss.item(), rel=2e-4)
        assert entry["grad_norm"] == pytest.approx(norm, rel=2e-3)  # Adam magnifies rounding
        lr = 0.01 * (1 - (step - 1) / 8)
        for p, g in zip(moments, gradients, strict=True):
            (m, v), g = moments[p], g * min(1, 0.5 / norm)
            moments[p] = m, v = 0.9 * m + 0.1 * g, 0.95 * v + 0.05 * g**2
            update = m / (1 - 0.9**step) / ((v / (1 - 0.95**step)).sqrt() + 1e-8)
            p.data -= lr * (update + (0.3 * p.data if p.ndim == 2 else 0))


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adamw", "muon", "sophia"])
def test_optimizer_lowers_validation_loss_on_real_text(tmp_path, code, optimizer):
    flags = f"--optimizer {optimizer} --steps 60 --lr 0.005 --val-every 20"
    entries = train(tmp_path, f"--shards {code} {flags} --val-tokens 8192")
    first, second, third = column(entries, "val_loss")
    val = shardmill.open(code, "val")
    shares = np.unique(np.concatenate(list(val)), return_counts=True)[1] / val.num_tokens
    assert third < second < first
    assert third < -(shares * np.log(shares)).sum()  # the best that ignores the context
    if optimizer == "sophia":
        assert 0 < entries[-1]["unclipped"] < 1


@pytest.mark.parametrize(
    ("flags", "heights"),
    [
        ("--schedule linear --final-lr 0.2", [1, 0.8, 0.6, 0.4]),
        ("--schedule cosine --final-lr 0", [1, 0.85355, 0.5, 0.14645]),
        ("--schedule cooldown --cooldown 0.5", [1, 1, 1, 0.5]),
        ("--schedule constant", [1, 1, 1, 1]),
    ],
)
def test_schedule(tmp_path, code, flags, heights):
    entries = train(tmp_path, f"--shards {code} --steps 6 --warmup 2 --lr 0.01 {flags}")
    assert column(entries, "lr") == pytest.approx(0.01 * np.array([0.5, 1, *heights]), rel=1e-4)
