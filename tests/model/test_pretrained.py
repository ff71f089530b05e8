import json
import os

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from shardmill.errors import ShardmillError
from shardmill.model.gpt import GPT
from shardmill.model.hf.architectures import ARCHITECTURES
from shardmill.model.hf.load import open_pretrained
from shardmill.model.hf.transformers_class import describe_class, load_class, read_config
from shardmill.model.weights import unique_state
from shardmill.tokenizer import load_tokenizer
from tests.datasets import byte_tokenizer
from tests.models import (
    DECODER,
    GPT2,
    SMOLLM2,
    from_transformers,
    logits_of,
    make_run,
    save_with_transformers,
    small_model,
)

TOKENS = range(3, 250, 9)
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    kept = {key: value for key, value in config.items() if value is not None}
    (folder / "config.json").write_text(json.dumps(kept))


def assert_same_logits(folder):
    model, _, _ = open_pretrained(folder)
    expected = logits_of(from_transformers(folder), TOKENS)
    torch.testing.assert_close(logits_of(model, TOKENS), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "repo", "parameters"), [("gpt2", GPT2, 124_439_808), (SMOLLM2, SMOLLM2, 134_515_008)]
)
def test_published_models_give_transformers_logits(name, repo, parameters):
    model, tokenizer, _ = open_pretrained(name)
    text = "The quick brown fox jumps over 13 lazy dogs, naïvely."
    tokens = tokenizer.encode(text).tolist()
    assert tokens == transformers.AutoTokenizer.from_pretrained(repo).encode(text)
    assert tokenizer.fingerprint == load_tokenizer(name).fingerprint
    assert type(model) is GPT
    assert sum(parameter.numel() for parameter in model.parameters()) == parameters
    expected = logits_of(from_transformers(repo), tokens)
    torch.testing.assert_close(logits_of(model, tokens), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt2", {}),
        ("gpt2", {"n_inner": 40, "tie_word_embeddings": False, "layer_norm_epsilon": 0.1}),
        ("gpt2", {"activation_function": "gelu_pytorch_tanh"}),
        ("llama", {"dtype": torch.bfloat16, "shard": "20kB"}),
        ("llama", {"tie_word_embeddings": True, "head_dim": 16, "rms_norm_eps": 0.1}),
        ("llama", {"rope_parameters": LLAMA3_ROPE}),
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("nanochat", {}),
    ],
)
def test_what_transformers_saves_gives_its_logits(tmp_path, kind, options):
    save_with_transformers(tmp_path, kind, **options)
    assert type(open_pretrained(tmp_path)[0]) is GPT
    assert_same_logits(tmp_path)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt2", {"activation_function": "gelu"}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("llama", {"hidden_act": "gelu", "dtype": torch.bfloat16, "shard": "20kB"}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "rope_theta": 50.0}}),
        ("llama", {"attention_bias": True}),
        ("mistral", {"sliding_window": 8}),
        ("qwen2", {}),
        ("qwen3", {"tie_word_embeddings": True}),
        ("gemma3_text", {"sliding_window": 8, "head_dim": 8}),
        ("olmo2", {}),
        ("smollm3", {"pad_token_id": 0}),
        ("gpt_neox", {}),
        ("mixtral", {}),  # whose experts have other names in a file than in memory
        ("mamba", {}),
    ],
)
def test_what_our_gpt_cannot_hold_loads_in_its_own_class(tmp_path, kind, options):
    save_with_transformers(tmp_path, kind, **options)
    model, _, _ = open_pretrained(tmp_path)
    assert type(model) is type(from_transformers(tmp_path))
    assert_same_logits(tmp_path)
    again = load_class(read_config(describe_class(model)), unique_state(model))  # a checkpoint's
    assert torch.equal(logits_of(again, TOKENS), logits_of(model, TOKENS))


def test_of_a_multimodal_model_the_text_part_loads(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=DECODER | {"head_dim": 8},
        vision_config=sizes | {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    whole = transformers.Gemma3ForConditionalGeneration(config).eval()
    whole.save_pretrained(tmp_path)
    byte_tokenizer().save(tmp_path)
    found = logits_of(open_pretrained(tmp_path)[0], TOKENS)
    torch.testing.assert_close(found, logits_of(whole, TOKENS))


def test_a_special_token_may_have_no_embedding(tmp_path):
    """As Gemma 3's token for an image has none in its text models."""
    save_with_transformers(tmp_path, "gemma3_text", vocab_size=257, head_dim=8)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.add_tokens(["<image_soft_token>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path)
    assert open_pretrained(tmp_path)[1].vocab_size == 258
    assert_same_logits(tmp_path)


def test_a_kernel_that_the_config_names_is_not_fetched(tmp_path):
    save_with_transformers(tmp_path, "qwen3")
    expected = logits_of(from_transformers(tmp_path), TOKENS)
    edit_config(tmp_path, attn_implementation="some/kernel", _attn_implementation="some/kernel")
    assert torch.equal(logits_of(open_pretrained(tmp_path)[0], TOKENS), expected)


def test_rope_as_transformers_4_wrote_it(tmp_path):
    save_with_transformers(tmp_path)
    scaling = {key: value for key, value in LLAMA3_ROPE.items() if key != "rope_theta"}
    edit_config(tmp_path, rope_parameters=None, rope_theta=500, rope_scaling=scaling)
    assert_same_logits(tmp_path)


def test_a_head_of_its_own_outranks_the_config(tmp_path):
    save_with_transformers(tmp_path)
    edit_config(tmp_path, tie_word_embeddings=True)
    assert_same_logits(tmp_path)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("gpt2", {"num_attention_heads": 2}),
        ("llama", {"rope_parameters": LLAMA3_ROPE, "original_max_position_embeddings": 8}),
        ("llama", {"rope_parameters": {"rope_theta": 50.0, "a_key_of_tomorrow": 2}}),
        ("nanochat", {"a_key_of_tomorrow": True}),
    ],
)
def test_a_key_that_is_not_known_means_its_own_class(tmp_path, kind, changes):
    save_with_transformers(tmp_path, kind)
    edit_config(tmp_path, **changes)
    assert type(open_pretrained(tmp_path)[0]) is type(from_transformers(tmp_path))
    assert_same_logits(tmp_path)


@pytest.mark.parametrize("key", ["rms_norm_eps", "rope_theta", "tie_word_embeddings"])
def test_a_null_in_the_config_does_not_become_gpt2s_default(key):
    llama = ARCHITECTURES["llama"]
    config = llama.write_config(small_model("llama-135m").config)
    assert llama.read_config(config | {"head_dim": None}) is not None
    assert llama.read_config(config | {key: None}) is None


def test_rope_scaling_may_blend_from_a_frequency_of_zero():
    assert small_model("llama-135m", rope_scaling=[8, 0, 4, 16]).config.rope_scaling == (
        8,
        0,
        4,
        16,
    )


def test_a_loaded_model_can_be_trained_and_saved(tmp_path):
    save_with_transformers(tmp_path, "gpt2")
    before = (tmp_path / "model.safetensors").read_bytes()
    model, _, _ = open_pretrained(tmp_path)
    model(torch.tensor([TOKENS])).sum().backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    save_file(model.state_dict(), tmp_path / "again")  # refuses views and shared storage
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert (tmp_path / "model.safetensors").read_bytes() == before


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("llama", {"model_type": "gpt_neox"}, "is missing from its weights"),
        ("llama", {"model_type": "mine", "auto_map": {"AutoConfig": "a.B"}}, "code is never run"),
        ("llama", {"model_type": "t5"}, "a t5 model is not a causal LM"),
        ("bert", {}, "a bert model looks ahead"),
        ("llama", {"is_causal": False}, "a llama model looks ahead"),
        ("qwen3", {"intermediate_size": 64}, r"should be \[32, 64\], and is \[32, 48\]"),
        ("qwen3", {"hidden_act": "none"}, "transformers gives KeyError"),
        ("qwen3", {"vocab_size": 100}, "100 embeddings for its tokenizer's 257"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantized"),
        ("llama", {"hidden_size": None}, "has no 'hidden_size'"),
        ("llama", {"num_hidden_layers": 3}, "blocks.2.*is missing"),
        ("llama", {"intermediate_size": 64}, r"should be \[64, 32\], and is \[48, 32\]"),
        ("llama", {"vocab_size": 100}, "100 embeddings for its tokenizer's 257"),
    ],
)
def test_what_would_give_other_logits_is_refused(tmp_path, kind, changes, message):
    save_with_transformers(tmp_path, kind)
    edit_config(tmp_path, **changes)
    with pytest.raises(ShardmillError, match=message):
        open_pretrained(tmp_path)


def test_pickled_weights_are_not_read(tmp_path):
    save_with_transformers(tmp_path)
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ShardmillError, match="pickled weights are never read"):
        open_pretrained(tmp_path)


def test_damaged_and_missing_files_are_named(tmp_path):
    save_with_transformers(tmp_path, shard="20kB")
    part = sorted(tmp_path.glob("*.safetensors"))[1]
    part.write_bytes(part.read_bytes()[:-10])
    with pytest.raises(ShardmillError, match=f"{part.name} is damaged"):
        open_pretrained(tmp_path)
    part.unlink()
    with pytest.raises(ShardmillError, match=f"lacks {part.name}"):
        open_pretrained(tmp_path)
    (tmp_path / "config.json").unlink()
    with pytest.raises(ShardmillError, match=r"neither a config\.json nor a checkpoint"):
        open_pretrained(tmp_path)
    with pytest.raises(ShardmillError, match="no such folder"):
        open_pretrained(str(tmp_path / "absent"))


def test_a_folder_of_runs_and_a_file_each_get_a_way_out(tmp_path):
    for age, name in enumerate(["b", "c", "a"]):
        os.utime(make_run(tmp_path / name, small_model(), None), (age, age))
    with pytest.raises(ShardmillError, match=f"the newest is {tmp_path / 'a'}$"):
        open_pretrained(tmp_path)
    with pytest.raises(ShardmillError, match="is a file"):
        open_pretrained(tmp_path / "a/checkpoints/step-000001/model.safetensors")
