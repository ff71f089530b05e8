"""The GPU's own paths, at the shapes of a real run. The CPU runs each test in miniature.

`make gpu-check` runs this file with the Python at hand, so it uses no conftest and no tokenizer.
"""

import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from shardmill.model.config import PRESETS
from shardmill.model.device import pick_device, tokens_per_chunk
from shardmill.model.document_mask import document_mask
from shardmill.model.fused_loss import head_loss, score_in_one_kernel
from shardmill.model.gpt import GPT, attend
from shardmill.training.trainer import Trainer
from tests.training.runs import column, train, train_on_ranks, train_under_torchrun
from tests.training.test_cuda import (  # noqa: F401
    EXACT,
    SIZE,
    assert_learns_alike,
    data,
    device,
    machine_settings,
)

# ruff: noqa: F811


def compiled(function, device):
    backend = "inductor" if device == "cuda" else "aot_eager"  # which spares the C++ compiler
    return torch.compile(function, fullgraph=True, dynamic=False, backend=backend)


@pytest.mark.parametrize("softcap", [None, 15.0])
def test_compiled_loss_over_several_chunks_equals_fp64(device, softcap):
    torch.manual_seed(0)
    vocab_size, width = (50257, 768) if device == "cuda" else (1003, 48)
    config = replace(PRESETS["gpt2"], layers=1, vocab_size=vocab_size, width=width, softcap=softcap)
    model = GPT(config).to(device)
    torch.nn.init.normal_(model.head_weight, std=3 / width**0.5)
    tokens = int(2.5 * tokens_per_chunk(torch.device(device), vocab_size, width))
    hidden = torch.randn(tokens, width, device=device, requires_grad=True)
    targets = torch.randint(vocab_size, (tokens,), device=device)
    targets[::7], targets[1] = -100, vocab_size - 1
    with pick_device(device, "auto" if device == "cuda" else "bf16").autocast():
        total, each = head_loss(model, hidden, targets, compiled(score_in_one_kernel, device))
    found = [each, *torch.autograd.grad(total, [hidden, model.head_weight])]

    expected = []
    for rows in torch.arange(tokens, device=device).split(1024):
        logits = hidden[rows].double() @ model.head_weight.double().T
        logits = softcap * torch.tanh(logits / softcap) if softcap else logits
        expected.append(F.cross_entropy(logits, targets[rows], reduction="none"))
        expected[-1].sum().backward()
    expected = [torch.cat(expected), hidden.grad, model.head_weight.grad]
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() < 0.02 * theirs.norm()


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("head_size", [64, 128])
def test_block_mask_over_several_blocks_equals_the_dense_mask(device, head_size):
    """In the GPU's own precision, since that decides the size of the tiles."""
    chosen = pick_device(device)
    if chosen.is_cuda and not chosen.has_flex_attention:
        pytest.skip("this GPU takes the dense mask")
    torch.manual_seed(0)
    on_gpu, length = device == "cuda", 1000 if device == "cuda" else 400
    q, k, v = torch.randn(3, 2, 2, length, head_size, device=device, requires_grad=on_gpu)
    index = torch.arange(length, device=device)
    positions = torch.stack([index % 390, index % 7])
    rounded = (part.to(chosen.dtype) for part in (q, k, v))
    flex = (compiled(attend, device) if on_gpu else attend)(
        *rounded, document_mask(positions, flex=True), 0.0
    )
    results = [[flex.float()], [attend(q, k, v, document_mask(positions, flex=False), 0.0)]]
    for result in results if on_gpu else ():  # FlexAttention has no backward pass on a CPU
        result += torch.autograd.grad(result[0].square().sum(), [q, k, v])
    for ours, dense in zip(*results, strict=True):
        errors = (ours - dense).norm(dim=-1) / dense.norm(dim=-1).mean()
        assert errors.max() < (0.1 if on_gpu else 1e-4)  # at each position


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_that_really_runs_out_of_memory_halves_the_micro_batch(tmp_path, data):
    flags = f"{data} --device cuda --no-compile --seq-len 512 --batch-size 512 --width 128"
    expected = train(tmp_path / "roomy", f"{flags} --micro-batch-size 32", SIZE)
    torch.cuda.empty_cache()
    # A limit that the plan cannot see. It leaves 1 GB beside the margin, and the batch takes 3.
    torch.cuda.set_per_process_memory_fraction(0.03 + 1e9 / pick_device().memory)
    try:
        found = train(tmp_path / "tight", flags, SIZE)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert 1 < machine_settings(tmp_path / "tight")["micro_batch_size"] < 512
    assert_learns_alike(found, expected, 0.05)


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_one_rank_under_torchrun_follows_one_process(tmp_path, data, device, parallel):
    """On a GPU this goes through NCCL, and is compiled."""
    expected = train(tmp_path / "alone", f"{data} {EXACT}", SIZE)
    flags = f"{data} --device {device} --parallel {parallel} --micro-batch-size 2 --save-every 3"
    launch = train_under_torchrun if device == "cuda" else train_on_ranks
    assert_learns_alike(launch(tmp_path / "rank", flags, 1, SIZE), expected, 0.05)
    assert machine_settings(tmp_path / "rank")["compile"] == pick_device(device).can_compile


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_host_waits_for_the_gpu_once_a_step(tmp_path, data, monkeypatch):
    train_step, waits = Trainer.train_step, []

    def counted(*arguments):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                return train_step(*arguments)
            finally:
                torch.cuda.set_sync_debug_mode("default")
                waits.append(sum("called a synchronizing" in str(w.message) for w in caught))

    monkeypatch.setattr(Trainer, "train_step", counted)
    entries = train(tmp_path, f"{data} --device cuda --micro-batch-size 2 --document-mask", SIZE)
    assert np.isfinite(column(entries)).all()
    assert waits[2:] == [1] * 6
