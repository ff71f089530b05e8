"""Small models, and runs that hold them."""

from dataclasses import replace

import torch
import transformers

from shardmill.model.config import PRESETS
from shardmill.model.weights import new_gpt
from shardmill.training.checkpoint.state import CheckpointState, InputRecord
from shardmill.training.checkpoint.writing import save_checkpoint
from shardmill.training.config.options import Settings
from tests.datasets import byte_tokenizer

GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
DECODER = {
    "vocab_size": 260,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}
SMALL_GPT2 = {"vocab_size": 257, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64}


def small_model(preset="tiny", **changes):
    """A preset's options at a small size, with no weight left at zero or one."""
    base = PRESETS[preset]
    size = {"vocab_size": 257, "context": 32, "layers": 2, "width": 32, "heads": 4}
    size |= {"kv_heads": base.kv_heads and 2}
    torch.manual_seed(0)
    model = new_gpt(replace(base, **size | changes))
    for parameter in model.parameters():
        parameter.detach().add_(torch.randn_like(parameter) * 0.2)
    return model.eval()


def make_run(folder, model, tokenizer, **settings):
    settings = Settings(**{"seq_len": model.config.context} | settings)
    state = CheckpointState(
        step=1,
        tokens=0,
        text_bytes=0,
        seconds=0,
        loader={},
        loss_scaler={},
        record=InputRecord(data_checksums={}),
        shape=model.config,
        vocabulary=tokenizer and tokenizer.fingerprint,
        max_seq_len=settings.seq_len,
        settings=settings,
    )
    save_checkpoint(folder, state, {"model": model.state_dict()})
    if tokenizer:
        tokenizer.save(folder / "tokenizer")
    return str(folder)


@torch.no_grad()
def logits_of(model, tokens):
    """Of one row, read in one pass, by our model or by transformers'."""
    tokens = torch.tensor([list(map(int, tokens))])
    return getattr(output := model(tokens), "logits", output)[0]


def from_transformers(name):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model


def save_with_transformers(folder, kind="llama", dtype=torch.float32, shard="1GB", **options):
    config = transformers.AutoConfig.for_model(
        kind, **(SMALL_GPT2 if kind == "gpt2" else DECODER) | options
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.detach().add_(torch.randn_like(parameter) * 0.2)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    byte_tokenizer().save(folder)
