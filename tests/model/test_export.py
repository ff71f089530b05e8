import json
import re
import resource

import pytest
import torch
from transformers import AutoTokenizer, GenerationConfig

import shardmill
from shardmill.model.config import PRESETS
from shardmill.model.hf.load import open_pretrained
from shardmill.tokenizer import load_tokenizer
from shardmill.tokenizer.chat import ChatEncoder
from tests.commands import refused, run
from tests.datasets import FIXTURES, byte_tokenizer
from tests.models import SMOLLM2, from_transformers, logits_of, make_run, small_model
from tests.tokenizer.chat_templates import PLAIN, small_tokenizer

TOKENS = range(3, 250, 9)
CLASSES = {
    "tiny": "GPT2LMHeadModel",
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "speedrun": "NanoChatForCausalLM",
}
EXPORTABLE = [name for name in PRESETS if name.split("-")[0] in CLASSES and "plus" not in name]
VARIANTS = [
    ("tiny", {"bias": False, "norm_weights": False}),
    ("tiny", {"tied": False, "activation": "relu2", "mlp_width": 40, "dropout": 0.1}),
    ("llama-135m", {"tied": False, "bias": True, "head_size": 16, "norm_weights": False}),
    ("llama-135m", {"rope_base": 500.0, "rope_scaling": (8.0, 1.0, 4.0, 16), "norm_eps": 0.1}),
    ("speedrun", {"kv_heads": 1, "head_size": 16, "tied": True, "softcap": None}),
    ("speedrun", {"activation": "gelu", "softcap": 2.0, "rope_base": 100.0, "vocab_size": 320}),
]


def exported(tmp_path, model, *flags, tokenizer=None):
    trained = make_run(tmp_path / "run", model, tokenizer or byte_tokenizer())
    run("export", trained, tmp_path / "out", *flags)
    return tmp_path / "out"


@pytest.mark.parametrize(("preset", "changes"), [(name, {}) for name in EXPORTABLE] + VARIANTS)
def test_an_export_gives_the_same_logits_in_transformers_and_back_here(tmp_path, preset, changes):
    model = small_model(preset, **changes)
    folder = exported(tmp_path, model)
    theirs, (back, tokenizer, _) = from_transformers(folder), open_pretrained(folder)
    assert type(theirs).__name__ == CLASSES[preset.split("-")[0]]
    assert tokenizer.fingerprint == byte_tokenizer().fingerprint
    for other in (theirs, back):
        torch.testing.assert_close(
            logits_of(other, TOKENS), logits_of(model, TOKENS), atol=1e-4, rtol=1e-4
        )


@pytest.mark.parametrize(
    ("preset", "changes", "needed"),
    [
        ("gpt3-125m", {}, "GPT2LMHeadModel.* --positions learned$"),
        ("quokka-230m", {}, "LlamaForCausalLM.* --norm rms --activation swiglu$"),
        ("tiny", {"kv_heads": 2}, "GPT2LMHeadModel.* --kv-heads 4$"),
        ("tiny", {"head_size": 16}, "--head-size"),
        ("tiny", {"activation": "swiglu"}, "--activation gelu$"),
        ("tiny", {"softcap": 30.0}, "--softcap 0$"),
        ("llama-135m", {"qk_norm": True}, "LlamaForCausalLM.* --no-qk-norm$"),
        ("llama-135m", {"heads": 6, "head_size": 8}, "--heads that divide --width$"),
        ("speedrun", {"norm_weights": True}, "NanoChatForCausalLM.* --no-norm-weights$"),
        ("speedrun", {"bias": True, "embedding_norm": False}, "--no-bias --embedding-norm$"),
    ],
)
def test_any_other_shape_is_refused_by_the_option_in_the_way(tmp_path, preset, changes, needed):
    trained = make_run(tmp_path / "run", small_model(preset, **changes), byte_tokenizer())
    assert re.search(needed, refused("export", trained, tmp_path / "out"))
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "name"), [("tiny", "llama"), ("llama-135m", "gpt2"), ("speedrun", SMOLLM2)]
)
def test_transformers_tokenizes_as_we_do_whatever_the_class(tmp_path, preset, name):
    ours = load_tokenizer(name)
    model = small_model(preset, vocab_size=ours.vocab_size)
    theirs = AutoTokenizer.from_pretrained(exported(tmp_path, model, tokenizer=ours))
    text = "It's 1234567  o'clock\n\n\tin 東京 🙂 , DON'T go ."
    assert theirs.encode(text) == ours.encode(text).tolist()
    assert theirs.decode(ours.encode(text).tolist()) == text
    assert theirs.bos_token_id == ours.delimiter


@pytest.mark.parametrize("preset", ["tiny", "llama-135m", "speedrun"])
def test_transformers_generates_what_we_do(tmp_path, preset):
    folder = exported(tmp_path, small_model(preset))
    flags = ["--prompt", "Hello", "--temperature", "0", "--max-tokens", "20", "--json"]
    ours = json.loads(run("generate", tmp_path / "run", *flags).out)["tokens"]
    model, tokenizer = from_transformers(folder), AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(tokenizer.bos_token + "Hello", return_tensors="pt")
    assert model.generate(**inputs, max_new_tokens=20)[0, 6:].tolist() == ours
    assert model.generation_config.eos_token_id == tokenizer.eos_token_id == 256


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags", "end_of_turn"),
    [("llama", ["--chat"], 128009), (f"{SMOLLM2}-Instruct", [], 2)],
)
def test_the_chat_template_gives_the_tokens_of_the_shards(tmp_path, name, flags, end_of_turn):
    ours = load_tokenizer(name)
    folder = exported(tmp_path, small_model(vocab_size=ours.vocab_size), *flags, tokenizer=ours)
    messages = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]
    expected = ChatEncoder(ours).encode([json.dumps(messages)])[0].tokens.tolist()
    theirs = AutoTokenizer.from_pretrained(folder)
    assert theirs.apply_chat_template(messages)["input_ids"] == expected
    assert end_of_turn in GenerationConfig.from_pretrained(folder).eos_token_id


@pytest.mark.parametrize("roles", [{}, {"bos_token": "<s>"}])
def test_an_export_begins_a_conversation_as_the_shards_do(tmp_path, roles):
    ours = load_tokenizer(small_tokenizer(chat_template="{{ bos_token }}" + PLAIN, **roles))
    folder = exported(tmp_path, small_model(vocab_size=ours.vocab_size), tokenizer=ours)
    question = [{"role": "user", "content": "Why?"}]
    theirs = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        question, add_generation_prompt=True
    )["input_ids"]
    assert theirs == ChatEncoder(ours).prompt(question).tolist()
    assert ours.decode(theirs) == roles.get("bos_token", "<|endoftext|>") + "<|u|>Why?<|a|>"


def test_an_export_has_the_keys_that_llama_cpp_and_transformers_4_read(tmp_path):
    files = byte_tokenizer().files()
    spec = json.loads(files["tokenizer.json"])
    del spec["model"]["type"]  # as in GPT-2's own file
    (tmp_path / "untyped.json").write_text(json.dumps(spec))
    folder = exported(tmp_path, small_model(), tokenizer=load_tokenizer(tmp_path / "untyped.json"))
    config, settings, spec = (
        json.loads((folder / f"{name}.json").read_text())
        for name in ("config", "tokenizer_config", "tokenizer")
    )
    assert (config["n_ctx"], spec["model"]["type"]) == (32, "BPE")
    assert settings["model_input_names"] == ["input_ids", "attention_mask"]


def test_exporting_an_export_changes_nothing(tmp_path):
    first = exported(tmp_path, small_model("speedrun"), "--chat")
    run("export", first, tmp_path / "second")
    for file in first.iterdir():
        assert file.read_bytes() == (tmp_path / "second" / file.name).read_bytes(), file.name


def test_an_export_replaces_an_earlier_one_and_nothing_else(tmp_path):
    folder = exported(tmp_path, small_model())
    (folder / "README.md").write_text("mine")
    full = (folder / "model.safetensors").stat().st_size
    run("export", tmp_path / "run", folder, "--dtype", "bf16")
    assert (folder / "model.safetensors").stat().st_size < 0.55 * full
    assert (folder / "README.md").read_text() == "mine"
    assert len({file.stat().st_mode for file in folder.iterdir()}) == 1

    (folder / "config.json").write_text("{}")
    trained = tmp_path / "run"
    assert "config.json that is not from an export" in refused("export", trained, folder)
    assert "is a run" in refused("export", trained, trained)
    assert "is a file" in refused("export", trained, folder / "README.md")


def test_an_export_with_damaged_rows_is_refused_and_can_be_replaced(tmp_path):
    folder = exported(tmp_path, small_model())
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"shardmill_rows": {"packing": "x"}}))
    assert "config.json is damaged" in refused("export", folder, tmp_path / "second")
    assert shardmill.export(tmp_path / "run", folder) == folder
    assert json.loads((folder / "config.json").read_text()) == config


def test_an_export_that_runs_out_of_room_leaves_the_earlier_one_whole(tmp_path):
    folder = exported(tmp_path, small_model(), "--dtype", "bf16")
    before = {file.name: file.read_bytes() for file in folder.iterdir()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        assert "make room" in refused("export", tmp_path / "run", folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == before


@pytest.mark.parametrize(
    ("release", "expected"),  # from the run that it was made from
    [("v1", [-0.2399, 1.1003, 0.0036]), ("v1-3d4b139", [-0.3198, -0.4483, -0.3189])],
)
def test_a_stored_export_still_gives_its_logits(release, expected, tmp_path):
    folder = FIXTURES / release / "export"
    model, tokenizer, _ = open_pretrained(folder)
    tokens = tokenizer.encode_documents(["Hello"]).tokens
    again = shardmill.Run(folder).export(tmp_path)
    for each in (model, from_transformers(folder), from_transformers(again)):
        assert logits_of(each, tokens)[-1, :3].tolist() == pytest.approx(expected, abs=1e-3)
