"""What keeps a step fast on a GPU, as far as a CPU can show it."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from shardmill.model.config import GPTConfig
from shardmill.model.decoder import Decoder
from shardmill.model.gpt import GPT, Block
from shardmill.training.trainer import Trainer
from tests.commands import ROOT, run, write_jsonl
from tests.models import save_with_transformers
from tests.references import prose
from tests.training.runs import SMALL, arguments, column, load_run, main, metrics, train

NOT_ON_A_GPU_IMAGE = ["orjson", "fastokens", "zstandard", "datasets", "llama_models", "ray", "s3fs"]
# It runs each argument as `python -m` would, so that torch is imported once.
ONE_AFTER_ANOTHER = """
import runpy, sys
for command in sys.argv[1:]:
    print("$", command)
    sys.argv = command.split()
    try:
        runpy.run_module(sys.argv[0], run_name="__main__")
    except SystemExit as end:
        assert not end.code, command
"""


@pytest.fixture
def traced(monkeypatch):
    """Compile without the C++ compiler. Call for the number of graphs so far."""
    compile = torch.compile
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda f, **more: compile(f, backend="aot_eager", **more))
    return lambda: torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.mark.slow
def test_nothing_compiles_after_the_first_step(tmp_path, code, traced, monkeypatch):
    train_step, graphs = Trainer.train_step, []

    def counted(trainer, *more):
        result = train_step(trainer, *more)
        graphs.append(traced())
        if trainer.step == 4:
            signal.raise_signal(signal.SIGTERM)
        return result

    flags = f"--shards {code} --steps 9 --batch-size 7 --micro-batch-size 3 --val-every 2"
    flags += " --val-tokens 350 --model tiny --optimizer sophia --hessian-every 3"
    expected, before = train(tmp_path / "eager", flags), traced()
    monkeypatch.setattr(Trainer, "train_step", counted)
    with pytest.raises(SystemExit, match=str(128 + signal.SIGTERM)):
        main(arguments(tmp_path / "run", f"{flags} --compile"))
    assert before < graphs[0] == traced()
    for name in ("loss", "targets"):
        found = column(metrics(tmp_path / "run"), name)
        assert len(found) == 4 and found == pytest.approx(column(expected, name)[:4], rel=1e-4)


@pytest.mark.parametrize("flags", ["", "--optimizer sophia --hessian-every 1", "--precision fp16"])
def test_a_step_reads_from_the_device_once(tmp_path, code, monkeypatch, flags):
    """Any tensor that comes from the weights stands for one on a GPU."""
    train_step, reads, on_device = Trainer.train_step, [], {}

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, _, arguments=(), options=None):
            result = operation(*arguments, **options or {})
            leaves = torch.utils._pytree.tree_leaves
            if any(id(value) in on_device for value in leaves(arguments)):
                on_device.update((id(t), t) for t in leaves(result) if torch.is_tensor(t))
                if operation is torch.ops.aten._local_scalar_dense.default:
                    reads.append("item")
            return result

    def watched(trainer, *more):
        on_device.update((id(p), p) for p in trainer.model.parameters())
        with Watch(), pytest.MonkeyPatch.context() as patch:
            for name in ("cpu", "tolist"):
                patch.setattr(torch.Tensor, name, noting(name, getattr(torch.Tensor, name)))
            return train_step(trainer, *more)

    def noting(name, method):
        return lambda tensor: (id(tensor) in on_device and reads.append(name)) or method(tensor)

    monkeypatch.setattr(Trainer, "train_step", watched)
    train(tmp_path, f"--shards {code} --steps 3 --micro-batch-size 3 --clip 0.01 {flags}")
    assert reads == ["cpu"] * 3


@pytest.mark.parametrize(("precision", "kept"), [("bf16", torch.bfloat16), ("fp16", torch.float32)])
def test_the_residual_stream_is_in_bf16_where_the_matmuls_are(
    tmp_path, code, monkeypatch, precision, kept
):
    forward, seen = Block.forward, set()

    def noted(block, x, *more):
        seen.update((x.dtype, (y := forward(block, x, *more)).dtype))
        return y

    monkeypatch.setattr(Block, "forward", noted)
    train(tmp_path, f"--shards {code} --steps 1 --model tiny --precision {precision}")
    assert seen == {kept}


def test_decoding_leaves_cudnn_attention_out(tmp_path, code):
    train(tmp_path, f"--shards {code} --steps 1")
    (model, _), seen = load_run(tmp_path), []
    model.norm.register_forward_hook(
        lambda *_: seen.append(torch.backends.cuda.cudnn_sdp_enabled())
    )
    Decoder(model, [[1, 2]], 8).logits()
    assert seen == [False] and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.slow
def test_the_packages_of_a_stock_gpu_image_are_enough(tmp_path, fitted):
    text = write_jsonl(tmp_path / "text.jsonl", prose(400))
    run("prep", text, "--tokenizer", fitted, "--out", tmp_path / "shards")
    (tmp_path / "image").mkdir()
    blocked = f"import sys; sys.modules.update(dict.fromkeys({NOT_ON_A_GPU_IMAGE}))"
    (tmp_path / "image/sitecustomize.py").write_text(blocked)

    tiny = f"{SMALL} --steps 6 --val-tokens 64"
    commands = [
        f"train --shards shards --out run {tiny} --packing best-fit --document-mask",
        "shardmill evaluate run --shards shards",
        "shardmill export run exported",
        f"benchmarks.gpu --profile profile {tiny.replace('size 8', 'size 2')} --document-mask",
        "shardmill generate run --prompt mill --max-tokens 3",
    ]
    env = os.environ | {"PYTHONPATH": f"{tmp_path}/image:{ROOT}"}
    argv = [sys.executable, "-c", ONE_AFTER_ANOTHER, *commands]
    ended = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert ended.stdout.split("$ ")[-1].startswith(f"{commands[-1]}\nmill")
    assert "fastokens is not installed" in ended.stderr
    assert np.isfinite(column(metrics(tmp_path / "run"), "val_bpb")).all()
    assert "so ours is" in ended.stdout
    assert "aten::" in (tmp_path / "profile.kernels.txt").read_text()


@pytest.mark.parametrize("own_model", [False, True])
def test_training_under_a_dense_mask_leaves_cudnn_attention_out(
    tmp_path, code, monkeypatch, own_model
):
    attention, seen = F.scaled_dot_product_attention, set()

    def noted(q, k, v, attn_mask=None, *more, **options):
        y = attention(q, k, v, attn_mask, *more, **options)
        if y.requires_grad and attn_mask is not None:
            may_use_cudnn = torch.backends.cuda.cudnn_sdp_enabled()
            y.register_hook(lambda _: seen.add(may_use_cudnn))
        return y

    monkeypatch.setattr(F, "scaled_dot_product_attention", noted)
    start = ""
    if own_model:
        save_with_transformers(tmp_path / "base", "mixtral", num_local_experts=2, sliding_window=4)
        start = f"--init {tmp_path}/base"
    flags = f"--shards {code} {start} --steps 1 --document-mask --activation-checkpointing"
    train(tmp_path / "run", flags, "--seq-len 32 --batch-size 2")
    assert seen == {False} and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("tied", [True, False])
def test_the_head_follows_autocast_and_keeps_logits_near_minus_100_fine(tied):
    torch.manual_seed(0)
    model = GPT(GPTConfig(vocab_size=67, layers=1, width=32, heads=2, tied=tied))
    if tied:  # as in a pretrained GPT-2, all rows share a part that the last norm's bias meets
        model.head_weight.data[:, 0], model.norm.bias.data[0] = -1, 100
    ids, types = torch.randint(67, (2, 16)), set()

    class Matmuls(TorchDispatchMode):
        def __torch_dispatch__(self, operation, _, arguments=(), options=None):
            if operation in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
                types.add(arguments[-1].dtype)
            return operation(*arguments, **options or {})

    expected = model(ids)
    with Matmuls():
        with torch.autocast("cpu"):
            found = model(ids)
        found.logsumexp(-1).sum().backward()
    assert types == {torch.bfloat16} and found.dtype == torch.float32
    assert (expected.max() < -90) == tied and (found - expected).abs().max() < 0.5
    assert (found.log_softmax(-1) - expected.log_softmax(-1)).abs().max() < 0.02
