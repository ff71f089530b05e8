"""llm.c's numerical test: GPT-2 124M, ten steps on one batch of Tiny Shakespeare."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import shardmill
from benchmarks.shards import write_shard
from shardmill.model.hf.load import open_pretrained
from shardmill.model.objective import Objective
from shardmill.tokenizer import load_tokenizer
from tests.marks import soak
from tests.training.runs import column, train

pytestmark = pytest.mark.slow

GPT2 = "openai-community/gpt2"
TOKENS = np.fromstring(Path(__file__).with_name("llmc_batch.txt").read_text(), np.uint16, sep=" ")
LOSSES = [
    5.270007, 4.059707, 3.375123, 2.800783, 2.315382,
    1.849029, 1.394656, 0.999147, 0.624080, 0.376511,
]  # fmt: skip


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """The first 257 tokens of llm.c's val file, which make the one batch of every epoch."""
    folder = tmp_path_factory.mktemp("llmc")
    write_shard(folder / "tiny_train_000001.bin", TOKENS)
    write_shard(folder / "tiny_val_000000.bin", TOKENS)
    return folder


def test_the_batch_is_the_start_of_tiny_shakespeare(tinyshakespeare):
    speeches = [speech + "\n\n" for speech in tinyshakespeare.read_text().split("\n\n")[:100]]
    assert np.array_equal(load_tokenizer("gpt2").encode_documents(speeches).tokens[:257], TOKENS)


def in_transformers_layout(model):
    """Our gradients under transformers' names: q, k and v joined, and matrices transposed."""
    found = {"wte.weight": model.embedding.weight.grad}
    found["wpe.weight"] = model.position_embedding.weight.grad
    modules = {"ln_f": [model.norm]}
    for layer, block in enumerate(model.blocks):
        attention = block.attention
        modules |= {
            f"h.{layer}.ln_1": [block.attention_norm],
            f"h.{layer}.attn.c_attn": [attention.query, attention.key, attention.value],
            f"h.{layer}.attn.c_proj": [attention.out],
            f"h.{layer}.ln_2": [block.mlp_norm],
            f"h.{layer}.mlp.c_fc": [block.mlp.up],
            f"h.{layer}.mlp.c_proj": [block.mlp.down],
        }
    for name, parts in modules.items():
        found[f"{name}.weight"] = torch.cat([part.weight.grad for part in parts]).t()
        found[f"{name}.bias"] = torch.cat([part.bias.grad for part in parts])
    return found


def test_logits_and_all_gradients(shards):
    from transformers import GPT2LMHeadModel

    batch = next(shardmill.Loader(shards, seq_len=64, batch_size=4, shuffle=False))
    model, _, _ = open_pretrained(GPT2)
    (Objective(model)(batch.x, batch.y)[0] / 256).backward()
    with torch.no_grad():
        logits = model(batch.x)
    gradients = in_transformers_layout(model)

    assert logits[0, 0, :3].tolist() == pytest.approx([-43.43175, -39.83647, -43.06604], abs=1e-3)
    for name, published in {
        "wte.weight": [-0.002320, 0.002072, 0.003717],
        "wpe.weight": [-0.005111, -0.000011, -0.003262],
        "ln_f.weight": [-0.000022, 0.000811, 0.001161],
    }.items():
        assert gradients[name].flatten()[:3].tolist() == pytest.approx(published, abs=1e-5)

    reference = GPT2LMHeadModel.from_pretrained(GPT2).eval()
    expected = reference(batch.x).logits
    F.cross_entropy(expected.flatten(0, 1), batch.y.flatten()).backward()
    torch.testing.assert_close(logits, expected, atol=2e-3, rtol=0)
    theirs = {name: p.grad for name, p in reference.transformer.named_parameters()}
    assert len({name.split(".", 2)[-1] if name[0] == "h" else name for name in theirs}) == 16
    torch.testing.assert_close(gradients, theirs, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("steps", [4, soak(10)])
def test_the_losses_from_the_command(tmp_path, shards, steps):
    adamw = "--lr 1e-4 --betas 0.9 0.999 --weight-decay 0.01 --decay-all"
    plain = "--clip 0 --schedule constant --warmup 0"
    size = "--batch-size 4 --seq-len 64 --device cpu"
    flags = f"--shards {shards} --init {GPT2} --steps {steps} {adamw} {plain}"
    np.testing.assert_allclose(column(train(tmp_path, flags, size)), LOSSES[:steps], atol=0.002)
