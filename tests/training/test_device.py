"""The choices made for a GPU, and where tensors are put, with no GPU at hand."""

from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from shardmill.errors import ShardmillError
from shardmill.model.config import GPTConfig
from shardmill.model.device import pick_device
from shardmill.model.gpt import GPT
from shardmill.model.objective import Objective
from shardmill.training.extras.sophia import SophiaG
from shardmill.training.optim.muon import Muon
from tests.model.test_gpt import OPTIONS, SMALL
from tests.training.runs import train


@pytest.fixture
def gpu(monkeypatch):
    """Call with a GPU's facts to have torch report one."""

    def insert(name="NVIDIA H100 80GB HBM3", capability=(9, 0), memory=80e9, taken=0):
        for function, answer in {
            "is_available": True,
            "device_count": 1,
            "set_device": None,
            "get_device_name": name,
            "get_device_capability": capability,
            "get_device_properties": SimpleNamespace(total_memory=memory),
            "mem_get_info": (memory - taken, memory),
            "memory_reserved": 0,
        }.items():
            monkeypatch.setattr(torch.cuda, function, lambda *_, answer=answer: answer)

    return insert


@pytest.mark.parametrize(
    ("facts", "chosen"),
    [
        ((), "bf16, compiled, 4 accumulation steps of 128 rows"),
        (("H100", (9, 0), 80e9, 60e9), "bf16, compiled, 16 accumulation steps of 32 rows"),
        (("Tesla T4", (7, 5), 16e9), "fp16, compiled, 16 accumulation steps of 32 rows"),
        (("Tesla P100", (6, 0), 16e9), "fp16, 64 accumulation steps of 8 rows"),
    ],
)
def test_plan_suits_the_gpu(tmp_path, code, gpu, capsys, facts, chosen):
    gpu(*facts)
    flags = f"--shards {code} --model gpt2 --vocab-size 50257 --tokens 10B --dry-run"
    train(tmp_path, flags, size="")
    plan = capsys.readouterr().out
    assert "19,074 of 512 x 1024" in plan
    needed, _, _, available = plan.split(f"{chosen}, about")[1].split()[:4]
    assert float(available) / 3 < float(needed) < float(available)


def test_rank_with_no_gpu_of_its_own_is_told_so(gpu, monkeypatch):
    gpu()
    monkeypatch.setenv("LOCAL_RANK", "1")
    with pytest.raises(ShardmillError, match="--nproc-per-node 1"):
        pick_device()


@pytest.mark.parametrize("option", ["gpt2", "grouped-query", "swiglu", "dropout", "speedrun"])
def test_no_tensor_is_left_on_the_cpu(option, monkeypatch):
    """Fake tensors compute nothing, but refuse an operation that mixes devices.

    A CPU build of torch aborts on the gradient of a fake CUDA tensor, so meta stands for the gpu.
    """
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)  # meta has no autocast
    with FakeTensorMode(), torch.device("meta"):
        model = GPT(GPTConfig(**OPTIONS[option] | SMALL))
        tokens, draws = torch.zeros(2, 32, dtype=torch.int64), torch.zeros(2, 32)
    with tokens.fake_mode:
        objective = Objective(model)
        for more in ({}, {"positions": tokens}, {"draws": draws}):
            total, each = objective(tokens, tokens, **more)
            total.backward()
        Muon([p for p in model.parameters() if p.ndim == 2], 0.1, 0.1).step()
        sophia = SophiaG(model.parameters(), 0.1, (0.9, 0.9), 0.1, 0.1)
        sophia.update_hessian(64)
        sophia.step()
        with pytest.raises(RuntimeError, match="device"):
            objective(tokens, tokens, positions=torch.zeros(2, 32, dtype=torch.int64))
    assert {each.device, *(p.grad.device for p in model.parameters())} == {tokens.device}


def test_fast_matmuls_keep_all_of_fp32s_digits():
    left, right = torch.randn(2, 300, 300, generator=torch.Generator().manual_seed(0))
    with pick_device("cpu").fast_matmuls():
        found = left @ right
    assert (found - left.double() @ right.double()).abs().max() < 2e-4  # bf16 would be at 0.1
    assert torch.get_float32_matmul_precision() == "highest"
