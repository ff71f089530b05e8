"""Batched and shared Muon, against a loop over the matrices. Run as a program, it is one rank."""

import math

import pytest
import torch
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode

from shardmill.model.config import PRESETS
from shardmill.model.device import pick_device
from shardmill.model.gpt import GPT
from shardmill.training.distributed import full_tensor, join_ranks, shard_like
from shardmill.training.optim import muon
from shardmill.training.optim.muon import Muon
from tests.processes import run_on_ranks

# Counts and heights that two ranks do not divide, and a matrix of which one rank has no row.
SHAPES = [(8, 8)] * 5 + [(25, 6)] * 3 + [(7, 24)] * 2 + [(1, 9)]


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.count = self.matrices = 0

    def __torch_dispatch__(self, operation, _, arguments=(), options=None):
        self.count += 1
        self.matrices += len(arguments[0]) if operation is torch.ops.aten.bmm.default else 0
        return operation(*arguments, **options or {})


def one_by_one(weight, gradients):
    momentum = torch.zeros_like(weight)
    for gradient in gradients:
        momentum = 0.95 * momentum + gradient
        x = gradient + 0.95 * momentum
        x = x / x.norm()
        for _ in range(5):
            x = 3.4445 * x - 4.7750 * x @ x.T @ x + 2.0315 * x @ x.T @ x @ x.T @ x
        weight = weight * (1 - 0.1 * 0.2) - 0.1 * 0.2 * math.sqrt(max(weight.shape)) * x
    return weight


@pytest.mark.parametrize("scale", [1e-7, 1e4])
def test_in_fp16_it_takes_gradients_of_any_size(monkeypatch, scale):
    """As on a GPU before Ampere."""
    monkeypatch.setattr(muon, "orthogonalization_dtype", lambda _: torch.float16)
    gradient = torch.randn(48, 160, generator=torch.Generator().manual_seed(0)) * scale
    weight = torch.zeros(48, 160, requires_grad=True)
    weight.grad = gradient
    Muon([weight], 0.1, 0.2).step()
    expected = one_by_one(torch.zeros(48, 160), [gradient])
    assert 1e-4 < (weight - expected).norm() / expected.norm() < 0.01


def check_against_the_loop(ranks=None, place=lambda tensor: tensor):
    """Returns how many matrices this rank orthogonalized in a step."""
    torch.manual_seed(0)
    drawn = [torch.randn(4, *shape) for shape in SHAPES]
    parameters = [torch.nn.Parameter(place(values[0].clone())) for values in drawn]
    optimizer = Muon(parameters, lr=0.1, weight_decay=0.2, ranks=ranks)
    for step in (1, 2, 3):
        for parameter, values in zip(parameters, drawn, strict=True):
            parameter.grad = shard_like(parameter, values[step].clone())
        with Operations() as operations:
            optimizer.step()
    for parameter, values in zip(parameters, drawn, strict=True):
        expected = one_by_one(values[0].double(), values[1:].double()).float()
        torch.testing.assert_close(full_tensor(parameter.detach()), expected, atol=2e-5, rtol=0)
    return operations.matrices // 5


def operations_at_12_layers(ranks=None):
    with torch.device("meta"):
        parameters = list(GPT(PRESETS["speedrun"]).blocks.parameters())
    optimizer = Muon(parameters, lr=0.1, weight_decay=0.2, ranks=ranks)
    for parameter in parameters:
        parameter.grad = torch.empty_like(parameter)
    optimizer.step()  # the first also makes the momenta
    with Operations() as operations:
        optimizer.step()
    return operations.count


@pytest.mark.parametrize("elements", [1, 200, 1 << 25])
def test_batches_of_any_size_equal_the_loop(monkeypatch, elements):
    monkeypatch.setattr(muon, "_BATCH_ELEMENTS", elements)
    assert check_against_the_loop() == len(SHAPES)


def test_a_step_takes_few_operations():
    assert operations_at_12_layers() < 300


@pytest.mark.slow
def test_two_ranks_equal_the_loop_with_half_of_the_work_each():
    assert run_on_ranks("-m", "tests.training.optim.test_muon").count("checked") == 2


if __name__ == "__main__":
    with join_ranks(pick_device("cpu")) as ranks:
        mesh = torch.distributed.init_device_mesh("cpu", (2,))
        for place in (lambda copy: copy, lambda full: distribute_tensor(full, mesh, [Shard(0)])):
            assert check_against_the_loop(ranks, place) == 3 + 2 + 1 + 1
        assert operations_at_12_layers(ranks) < 300
        print("checked")
