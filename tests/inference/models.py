"""Small models, and runs that hold them."""

from dataclasses import asdict, replace

import torch

from train.checkpoint import save_checkpoint
from train.model import GPT
from train.presets import PRESETS

GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"


def small_model(preset="tiny", **changes):
    """A preset's options at a small size, with no weight left at zero or one."""
    base = PRESETS[preset]
    size = {"vocab_size": 257, "context": 32, "layers": 2, "width": 32, "heads": 4}
    size |= {"kv_heads": base.kv_heads and 2}
    torch.manual_seed(0)
    model = GPT(replace(base, **size | changes))
    for parameter in model.parameters():
        parameter.detach().add_(torch.randn_like(parameter) * 0.2)
    return model.eval()


def make_run(folder, model, tokenizer, **settings):
    state = {
        "step": 1,
        "model": asdict(model.config),
        "vocabulary": tokenizer and tokenizer.fingerprint,
        "settings": {"seq_len": model.config.context} | settings,
    }
    save_checkpoint(folder, state, {"model": model.state_dict()})
    if tokenizer:
        tokenizer.save(folder / "tokenizer")
    return str(folder)


@torch.no_grad()
def logits_of(model, tokens):
    """Of one row, read in one pass, by our model or by transformers'."""
    tokens = torch.tensor([list(map(int, tokens))])
    return (model.logits(model(tokens)) if isinstance(model, GPT) else model(tokens).logits)[0]


def from_transformers(name):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model
