"""What a GPU does differently. Each test also runs on the CPU, as far as that goes.

`make gpu-check` runs this file with the Python at hand, so it uses no conftest and no tokenizer.
"""

import tomllib

import numpy as np
import pytest
import torch

from benchmarks.shards import write_shard
from shardmill.errors import ShardmillError
from tests.training.runs import column, rewind, train, train_under_torchrun

GPUS = torch.cuda.device_count()
ON_A_GPU = [pytest.mark.cuda, pytest.mark.skipif(not GPUS, reason="needs a GPU")]
SIZE = "--layers 2 --width 64 --heads 2 --seq-len 128 --batch-size 5 --steps 8 --log-every 1"
EXACT = "--device cpu --precision fp32"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=ON_A_GPU)])
def device(request):
    torch.compiler.reset()  # each test's model would count against one limit on recompiling
    return request.param


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Flags for short documents that count upwards, which a few steps begin to learn."""
    spans = np.random.default_rng(0).integers((1, 5), (60, 41), (2000, 2))
    tokens = np.concatenate([[0, *range(first, first + length)] for first, length in spans])
    path = tmp_path_factory.mktemp("data") / "counting.bin"
    write_shard(path, tokens.astype(np.uint16))
    return f"--shards {path} --vocab-size 101 --delimiter 0 --val-fraction 0.1"


def machine_settings(run):
    return tomllib.loads((run / "settings.toml").read_text())["machine"]


def assert_learns_alike(found, expected, tolerance):
    assert expected[-1]["val_loss"] < expected[0]["loss"] - 0.2
    for name in ("loss", "val_loss"):
        np.testing.assert_allclose(column(found, name), column(expected, name), atol=tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(
    "flags", ["", "--model tiny", "--model tiny --optimizer sophia --hessian-every 3 --lr 0.003"]
)
def test_half_precision_follows_fp32(tmp_path, data, device, precision, flags):
    if device == "cuda" and precision == "bf16" and not torch.cuda.is_bf16_supported(False):
        pytest.skip("this GPU has no bf16")
    expected = train(tmp_path / "fp32", f"{data} {flags} {EXACT}", SIZE)
    half = f"--device {device} --precision {precision} --no-compile"
    found = train(tmp_path / "half", f"{data} {flags} {half}", SIZE)
    assert_learns_alike(found, expected, 0.05)
    assert column(found) != column(expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--model tiny --micro-batch-size 3",
        "--document-mask --packing best-fit --kv-heads 1 --activation-checkpointing",
        "--model speedrun-plus-tiny",
    ],
)
def test_compiled_follows_eager(tmp_path, data, device, flags, monkeypatch):
    """On a GPU the second goes through FlexAttention, against the CPU's dense mask."""
    if device == "cpu":  # trace the whole graph and its backward, but spare the C++ compiler
        compile = torch.compile
        monkeypatch.setattr(
            torch,
            "compile",
            lambda function, **more: compile(function, backend="aot_eager", **more),
        )
    expected = train(tmp_path / "eager", f"{data} {flags} {EXACT}", SIZE)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    found = train(tmp_path / "compiled", f"{data} {flags} --device {device} --compile", SIZE)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs
    assert machine_settings(tmp_path / "compiled")["compile"]
    assert_learns_alike(found, expected, 0.05 if device == "cuda" else 1e-4)


def test_checkpoint_moves_between_the_device_and_the_cpu(tmp_path, data, device):
    flags = f"{data} --save-every 2 --keep-checkpoints 9 --precision fp32 --no-compile"
    unbroken = train(tmp_path, f"{flags} --device {device}", SIZE)
    for step, place in ((2, "cpu"), (6, device)):
        rewind(tmp_path, step)
        assert_learns_alike(train(tmp_path, f"{flags} --device {place}", SIZE), unbroken, 0.05)


@pytest.mark.cuda
@pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_gpus_follow_one_process(tmp_path, data, parallel):
    expected = train(tmp_path / "alone", f"{data} {EXACT}", SIZE)
    found = train_under_torchrun(
        tmp_path / "two", f"{data} --device cuda --parallel {parallel}", 2, SIZE
    )
    assert_learns_alike(found, expected, 0.05)


@pytest.mark.skipif(GPUS, reason="needs a machine with no GPU")
def test_asking_for_a_missing_gpu_names_the_way_out(tmp_path, data):
    with pytest.raises(ShardmillError, match="use --device cpu"):
        train(tmp_path, f"{data} --device cuda", SIZE)
