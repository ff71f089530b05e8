"""An export is its base's kind: by itself, after fine-tuning, and in transformers 4.57."""

import copy
import json
import os
import shutil
import subprocess

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

import shardmill
from shardmill.tokenizer.definition import GPT2_PATTERN, from_ranks
from tests.commands import run, write_jsonl
from tests.datasets import make_dataset
from tests.marks import soak
from tests.models import DECODER, from_transformers, logits_of, save_with_transformers
from tests.references import prose
from tests.training.runs import rewind, train

ROWS = "--seq-len 16 --batch-size 2 --device cpu --val-tokens 16"
TOKENS = range(3, 250, 6)  # more than any window here
SPECIALS = {"<|endoftext|>": 256, "<|turn|>": 257, "<|pad|>": 258, "<s>": 259}
GENERATION = {
    "bos_token_id": 259,
    "eos_token_id": [256, 257],
    "pad_token_id": 258,
    "do_sample": True,
    "temperature": 0.6,
    "suppress_tokens": [259],
}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|turn|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
ROPE = {"rope_theta": 50.0, "head_dim": 8}
GEMMA = {
    "head_dim": 8,
    "sliding_window": 4,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_theta": 500.0,
    "rope_local_base_freq": 20.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32}
KINDS = {
    "gpt2": {},
    "llama": ROPE,
    "qwen2": {"rope_theta": 50.0, "tie_word_embeddings": True},
    "qwen3": ROPE | {"rope_scaling": YARN},
    "mistral": ROPE | {"sliding_window": 8},
    "gemma3_text": GEMMA,
    "gpt_neox": {"rotary_emb_base": 50, "rotary_pct": 0.5},
    "mixtral": ROPE | {"num_local_experts": 4},
    "qwen3_moe": ROPE | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}
# What transformers 4.57 reads in place of the keys that 5 saves.
OLDER_KEYS = {
    "gpt2": {"n_ctx": 64},
    "qwen3": {"rope_theta": 50, "rope_scaling": YARN},
    "gemma3_text": {key: value for key, value in GEMMA.items() if "rope" in key},
    "gpt_neox": KINDS["gpt_neox"],
    "qwen3_moe": {"rope_theta": 50, "rope_scaling": None, "num_experts": 4},
}


def read(folder, name="config"):
    return json.loads((folder / f"{name}.json").read_text())


def write(folder, name, value):
    (folder / f"{name}.json").write_text(json.dumps(value))


def shapes(folder):
    return {name: each.shape for name, each in load_file(folder / "model.safetensors").items()}


def vocabulary(specials=SPECIALS, merged=()):
    ranks = {token: n for n, token in enumerate([*(bytes([b]) for b in range(256)), *merged])}
    definition = from_ranks(ranks, r"[\s\S]+" if merged else GPT2_PATTERN, specials, {})
    return tokenizers.Tokenizer.from_str(definition.tokenizer_json.decode())


def make_base(folder, kind):
    """Its tokenizer adds a BOS and pads on the left, and it has two stop ids."""
    options = copy.deepcopy(KINDS[kind])  # transformers changes them
    save_with_transformers(folder, kind, vocab_size=260, **options)
    (folder / "vocabulary.json").unlink()
    spec = vocabulary()
    spec.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 259)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=spec,
        bos_token="<s>",
        eos_token="<|turn|>",
        pad_token="<|pad|>",
        extra_special_tokens=["<|endoftext|>"],
        padding_side="left",
        model_max_length=48,
        chat_template=TEMPLATE,
    ).save_pretrained(folder)
    write(folder, "generation_config", GENERATION)
    return folder


def behaviour(folder):
    """What a user sees of the tokenizer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    batch = dict(tokenizer(["a", "the door"], padding=True))
    return batch, tokenizer.special_tokens_map, tokenizer.model_max_length, tokenizer.chat_template


def make_shards(folder, spec):
    """Their tokenizer has no settings at all."""
    tokenizer = shardmill.load_tokenizer(spec)
    ids = [tokenizer.encode(text[:200]).tolist() for text in prose(6, seed=3)]
    return make_dataset(folder, ids[1:], ids[:1], tokenizer=tokenizer)


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return make_shards(tmp_path_factory.mktemp("shards"), vocabulary())


def tuned(base, shards, flags=""):
    out = base.with_name(f"{base.name}-run")
    train(out, f"--shards {shards} --init {base} --steps 2 --lr 0.01 {flags}", ROWS)
    return out


def export(source):
    """Also checks that transformers gives the logits that the model gives here."""
    ours = shardmill.Run(source)
    out = ours.export(source.with_name(f"{source.name}-export"))
    expected = logits_of(ours.model, TOKENS)
    found = logits_of(from_transformers(out), TOKENS)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    return out


@pytest.mark.parametrize("kind", [soak(k) if k in ("llama", "mixtral") else k for k in KINDS])
def test_an_export_has_its_bases_config_names_and_settings(tmp_path, shards, kind):
    base = make_base(tmp_path / "base", kind)
    for out in export(base), export(tuned(base, shards)):
        assert read(out).items() >= read(base).items()
        assert read(out).items() >= OLDER_KEYS.get(kind, {"rope_theta": 50}).items()
        assert shapes(out) == shapes(base)
        assert read(out, "generation_config") == GENERATION
        assert behaviour(out) == behaviour(base)
        settings = read(out, "tokenizer_config")  # 4.57 fails on what 5 saves for these
        assert settings["tokenizer_class"] == "PreTrainedTokenizerFast"
        assert settings["model_input_names"] == ["input_ids", "attention_mask"]
        assert "extra_special_tokens" not in settings


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_the_kind_outlasts_the_base_a_resume_and_a_second_run(tmp_path, shards, kind):
    base = make_base(tmp_path / "base", kind)
    first = tuned(base, shards, "--save-every 1 --keep-checkpoints 2")
    base = base.rename(tmp_path / "gone")
    rewind(first, 1)
    train(first, "", ROWS)
    second = tuned(first, shards)
    shutil.rmtree(first)
    out = export(second)
    assert (shapes(out), behaviour(out)) == (shapes(base), behaviour(base))
    assert read(out).items() >= read(base).items()
    assert read(out, "generation_config") == GENERATION
    assert shardmill.Run(second).tokenizer.chat_template == TEMPLATE


def without_prefix(base):
    weights = load_file(base / "model.safetensors")
    return {name.removeprefix("transformer."): each for name, each in weights.items()}


def with_a_head(base, change=0):
    weights = load_file(base / "model.safetensors")
    return weights | {"lm_head.weight": weights["model.embed_tokens.weight"] + change}


@pytest.mark.parametrize(
    ("kind", "weights"),
    [
        ("gpt2", without_prefix),
        ("qwen2", with_a_head),
        ("mixtral", lambda base: from_transformers(base).state_dict()),  # with fused experts
    ],
)
def test_the_names_are_those_of_the_bases_files(tmp_path, shards, kind, weights):
    base = make_base(tmp_path / "base", kind)
    usual, unusual = shapes(base), {name: each.clone() for name, each in weights(base).items()}
    save_file(unusual, base / "model.safetensors", {"format": "pt"})
    assert shapes(export(tuned(base, shards))) == shapes(base) != usual


def test_a_head_with_values_of_its_own_is_exported_as_untied(tmp_path):
    base = make_base(tmp_path / "base", "qwen2")
    weights = {name: each.clone() for name, each in with_a_head(base, change=1).items()}
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    assert read(export(base))["tie_word_embeddings"] is False


def test_a_multimodal_gemma_keeps_its_vision_tower_and_its_processor(tmp_path, shards):
    base = make_base(tmp_path / "base", "gemma3_text")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=DECODER | copy.deepcopy(GEMMA),
        vision_config=sizes | {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(base)
    weights = {  # as in the published files
        name.replace("vision_tower.", "vision_tower.vision_model."): each.clone()
        for name, each in load_file(base / "model.safetensors").items()
    }
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    write(base, "preprocessor_config", {"size": 8})
    out = export(tuned(base, shards))
    assert shapes(out) == shapes(base)
    assert read(out)["text_config"]["rope_local_base_freq"] == 20
    assert read(out, "preprocessor_config") == {"size": 8}


def test_a_run_that_recorded_no_base_exports_with_the_usual_names(tmp_path, shards):
    base = make_base(tmp_path / "base", "mixtral")
    [checkpoint] = tuned(base, shards).glob("checkpoints/step-*")
    state = read(checkpoint, "state")
    del state["base"]
    write(checkpoint, "state", state)
    (checkpoint / "checksums.json").unlink()
    out = export(tmp_path / "base-run")
    assert (shapes(out), read(out)["rope_theta"]) == (shapes(base), 50)


def test_a_pretrained_module_of_the_users_keeps_its_generation_settings(tmp_path, shards):
    model = from_transformers(make_base(tmp_path / "base", "qwen3"))
    sizes = {"steps": 1, "seq_len": 16, "batch_size": 2, "val_tokens": 16}
    out = shardmill.train(shards, model=model, out=tmp_path / "run", **sizes).export(tmp_path / "x")
    assert read(out, "generation_config").items() >= GENERATION.items()


def test_what_training_changes_reaches_the_export(tmp_path, shards):
    base = make_base(tmp_path / "base", "llama")
    write(base, "generation_config", {"eos_token_id": 257})
    out = export(tuned(base, shards, "--context 128 --seq-len 128 --rope-base 900"))
    assert (read(out)["max_position_embeddings"], read(out)["rope_theta"]) == (128, 900)
    assert read(out, "tokenizer_config")["model_max_length"] == 128
    assert read(out, "generation_config") == {"eos_token_id": [257, 256]}  # it learned to end so
    assert read(export(base), "generation_config") == {"eos_token_id": 257}


def test_a_run_on_conversations_exports_the_prompt_and_the_stop_that_it_learned(tmp_path):
    base = make_base(tmp_path / "base", "qwen3")
    write(base, "generation_config", {"eos_token_id": 256})
    rows = [
        {"messages": [{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": "No"}]}
        for n in range(20)
    ]
    (text := tmp_path / "chat.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = shardmill.prepare(text, tmp_path / "chat", tokenizer=base, chat=True, workers=1)
    out = export(tuned(base, tmp_path / "chat", "--seq-len 32"))
    theirs = transformers.AutoTokenizer.from_pretrained(out)
    trained = [document.tolist() for document in data]
    assert theirs.apply_chat_template(rows[0]["messages"])["input_ids"] in trained
    assert read(out, "generation_config") == {"eos_token_id": [256, 257]}
    assert behaviour(out)[:3] == behaviour(base)[:3]


@pytest.mark.parametrize("file", ["generation_config", "config"])
def test_generate_stops_where_the_base_does(tmp_path, shards, file):
    def sample(model):
        flags = ["--prompt=Hi", "--temperature=0", "--max-tokens=9", "--json"]
        return json.loads(run("generate", model, *flags).out)["tokens"]

    base = make_base(tmp_path / "base", "llama")
    tokens = sample(base)
    stop = next(token for token in tokens[2:] if token not in tokens[:2])
    (base / "generation_config.json").unlink()
    write(base, file, (read(base) if file == "config" else {}) | {"eos_token_id": [256, stop]})
    still = tuned(base, shards, "--lr 1e-30")
    expected = tokens[: tokens.index(stop) + 1]
    assert sample(base) == sample(still) == sample(export(still)) == expected != tokens


def test_the_ids_follow_a_move_to_another_vocabulary(tmp_path):
    specials = {"<|pad|>": 259, "<|endoftext|>": 260, "<|turn|>": 261}
    shards = make_shards(tmp_path / "shards", vocabulary(specials, [b"e ", b"e d", b"th"]))
    out = export(tuned(make_base(tmp_path / "base", "mixtral"), shards, "--new-vocabulary"))
    moved = {"bos_token_id": 260, "eos_token_id": [260, 261], "pad_token_id": 259}
    assert read(out, "generation_config") == moved | {"do_sample": True, "temperature": 0.6}
    batch, _, longest, template = behaviour(out)
    assert batch["input_ids"] == [[259] * 4 + [260, 97], [260, 258, 257, *b"oor"]]
    assert (longest, template) == (48, TEMPLATE)
    assert len(transformers.AutoTokenizer.from_pretrained(out)) == read(out)["vocab_size"] == 262


def test_special_tokens_are_found_by_id_where_the_shards_name_them_otherwise(tmp_path):
    renamed = {name.replace("pad", "spare"): token for name, token in SPECIALS.items()}
    shards = make_shards(tmp_path / "shards", vocabulary(renamed))
    out = export(tuned(make_base(tmp_path / "base", "llama"), shards))
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    assert (tokenizer.pad_token_id, len(tokenizer)) == (258, 260)


@pytest.mark.parametrize(
    ("kind", "loader"), [("llama", "AutoTokenizer"), ("qwen2", "PreTrainedTokenizerFast")]
)
def test_a_tokenizer_class_with_rules_of_its_own_is_replaced_or_named(tmp_path, kind, loader):
    base = make_base(tmp_path / "base", kind)
    vocabulary({"<|endoftext|>": 258}, [b"e ", b"e d"]).save(str(base / "tokenizer.json"))
    write(base, "tokenizer_config", {"tokenizer_class": "GPT2Tokenizer"})
    text = write_jsonl(tmp_path / "text.jsonl", prose(20, seed=1))
    train(tmp_path / "run", f"--text {text} --init {base} --steps 1", ROWS)
    said = run("export", tmp_path / "run", tmp_path / "out").err
    assert ("PreTrainedTokenizerFast.from_pretrained" in said) == (loader != "AutoTokenizer")
    tokenizer = getattr(transformers, loader).from_pretrained(tmp_path / "out")
    assert tokenizer.encode("the door") == [*b"th", 257, *b"oor"]
    assert tokenizer.eos_token_id == 258 or loader != "AutoTokenizer"


def test_a_model_that_began_as_an_export_is_not_overwritten(tmp_path):
    base, out = shardmill.Run(make_base(tmp_path / "base", "llama")), tmp_path / "out"
    base.export(out)
    (out / "chat_template.jinja").write_text("left behind")
    base.export(out)
    assert not (out / "chat_template.jinja").exists()
    mine = from_transformers(out)
    mine.lm_head.weight.data += 1
    mine.save_pretrained(tmp_path / "mine")
    shutil.copytree(tmp_path / "mine", out, dirs_exist_ok=True)
    for folder in (tmp_path / "mine", out):
        with pytest.raises(shardmill.ShardmillError, match="not from an export"):
            base.export(folder)


def test_a_fine_tune_is_given_its_bases_bos_in_tasks(tmp_path, shards):
    base, task = make_base(tmp_path / "base", "llama"), write_jsonl(tmp_path / "a.jsonl", ["a b c"])
    train(tmp_path / "run", f"--shards {shards} --init {base} --steps 1 --lr 1e-12", ROWS)
    before, after = (shardmill.Run(at).evaluate(lambada=task) for at in (base, tmp_path / "run"))
    assert after["lambada"]["bpb"] == pytest.approx(before["lambada"]["bpb"], rel=1e-5)


def test_plain_text_after_conversations_keeps_their_template_and_stop(tmp_path, shards):
    base, own = make_base(tmp_path / "base", "llama"), TEMPLATE.replace("turn", "pad")
    (tmp_path / "own.jinja").write_text(own)
    rows = [json.dumps({"prompt": f"{n}?", "completion": "!"}) for n in range(9)]
    (tmp_path / "chat.jsonl").write_text("\n".join(rows))
    more = {"tokenizer": base, "chat_template": tmp_path / "own.jinja", "workers": 1}
    chat = shardmill.prepare(tmp_path / "chat.jsonl", tmp_path / "chat", chat=True, **more)
    train(tmp_path / "a", f"--shards {chat.path} --init {base} --steps 1 --seq-len 32", ROWS)
    train(tmp_path / "b", f"--shards {shards} --init {tmp_path}/a --steps 1", ROWS)
    out = shardmill.Run(tmp_path / "b").export(tmp_path / "out")
    assert read(out, "tokenizer_config")["chat_template"].endswith(own)
    assert set(read(out, "generation_config")["eos_token_id"]) >= {256, 257, 258}


def test_an_export_names_no_remote_code(tmp_path):
    base = make_base(tmp_path / "base", "qwen2")
    write(base, "config", read(base) | {"auto_map": {"AutoConfig": "mine.Config"}})
    remote = {"tokenizer_class": "Mine", "auto_map": {"AutoTokenizer": ["mine.Mine", None]}}
    write(base, "tokenizer_config", read(base, "tokenizer_config") | remote)
    out = shardmill.Run(base).export(tmp_path / "out")
    assert "mine" not in json.dumps([read(out), read(out, "tokenizer_config")]).lower()


IN_TRANSFORMERS_4 = """
import json, sys, torch, transformers
assert transformers.__version__.startswith("4.57")
model, report = transformers.AutoModelForCausalLM.from_pretrained(
    sys.argv[1], output_loading_info=True
)
inputs = transformers.AutoTokenizer.from_pretrained(sys.argv[1])("Hi", return_tensors="pt")
model.generate(**inputs, max_new_tokens=1)
logits = model(torch.tensor([json.loads(sys.argv[2])])).logits[0].tolist()
stops, ids = model.generation_config.eos_token_id, inputs.input_ids[0].tolist()
print(json.dumps([logits, report["missing_keys"], stops, ids]))
"""


@pytest.mark.soak
@pytest.mark.parametrize("kind", KINDS)
def test_transformers_4_gives_the_same_logits_and_stops(tmp_path, shards, kind):
    if not (python := os.environ.get("SHARDMILL_TRANSFORMERS4_PYTHON")):
        pytest.skip("SHARDMILL_TRANSFORMERS4_PYTHON names no Python with transformers 4.57")
    source = tuned(make_base(tmp_path / "base", kind), shards)
    command = [python, "-c", IN_TRANSFORMERS_4, export(source), json.dumps(list(TOKENS))]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    logits, *facts = json.loads(done.stdout)
    expected = logits_of(shardmill.Run(source).model, TOKENS)
    torch.testing.assert_close(torch.tensor(logits), expected, atol=1e-4, rtol=1e-4)
    assert facts == [[], [256, 257], [259, *b"Hi"]]
