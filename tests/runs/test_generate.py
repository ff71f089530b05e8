import io
import json
import subprocess
import sys

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer

import shardmill
from shardmill.tokenizer import load_tokenizer
from tests import commands
from tests.commands import attempt, refused
from tests.datasets import byte_tokenizer
from tests.models import SMOLLM2, from_transformers, logits_of, make_run, small_model


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return make_run(tmp_path_factory.mktemp("run"), small_model("speedrun"), byte_tokenizer())


def samples(*arguments):
    printed = commands.run("generate", *arguments, "--json").out
    return [json.loads(line) for line in printed.splitlines()]


def reciting(tokens, vocab_size=257):
    """A model that says `tokens` in turn, whatever it reads: it goes by position alone."""
    model = small_model(vocab_size=vocab_size, tied=False).requires_grad_(False)
    for parameter in model.parameters():
        parameter.zero_()
    model.norm.weight.fill_(1)
    model.position_embedding.weight.copy_(torch.eye(32))
    model.head.weight[list(tokens), range(len(tokens))] = 10
    return model


@pytest.mark.parametrize("prompt", ["", "Hello"])
def test_greedy_text_follows_the_delimiter_and_the_prompt(run, prompt):
    model, tokens = small_model("speedrun"), [256, *prompt.encode()]
    for _ in range(20):
        tokens.append(logits_of(model, tokens)[-1].argmax().item())
    [sample] = samples(run, "--prompt", prompt, "--temperature", 0, "--max-tokens", 20)
    assert (sample["tokens"], sample["ended"]) == (tokens[-20:], "length")


@pytest.mark.parametrize("flag", ["--top-k=1", "--top-p=0.001", "--min-p=1"])
def test_each_filter_at_its_strictest_is_greedy(run, flag):
    common = [run, "--max-tokens", 20, "--seed", 0]
    assert samples(*common, flag) == samples(*common, "--temperature", 0) != samples(*common)


def test_a_seed_fixes_each_sample_whatever_else_is_in_the_batch(run):
    prompts = ["", "a", "a prompt that is longer than the model's whole context"]
    flags = ["--samples", 2, "--max-tokens", 50, "--stop", "e", "--seed"]
    alone = [s for p in prompts for s in samples(run, "--prompt", p, "--batch-size", 1, *flags, 1)]
    together = [run, *(f"--prompt={prompt}" for prompt in prompts), *flags]
    assert samples(*together, 1) == alone != samples(*together, 2)
    assert len({tuple(sample["tokens"]) for sample in alone}) == 6
    assert {sample["ended"] for sample in alone} == {"stop", "length"}


def test_the_seed_that_is_reported_gives_the_text_again(run):
    ended = commands.run("generate", run, "--max-tokens", 20, "--json")
    first, seed = [json.loads(ended.out)], ended.err.split("--seed ")[1].split(",")[0].strip("]\n")
    assert samples(run, "--max-tokens", 20, "--seed", seed) == first


def test_text_is_streamed_in_whole_characters_up_to_the_delimiter(tmp_path):
    class Terminal(io.StringIO):
        def flush(self):
            shown.append(self.getvalue())

    shown, model = [], reciting([0, *"é🙂!".encode(), 256, *b"more"])
    run = make_run(tmp_path, model, byte_tokenizer())
    attempt("generate", run, "--prompt=>", "--samples=2", out=Terminal())
    assert list(dict.fromkeys(shown))[:5] == [">", ">é", ">é🙂", ">é🙂!", ">é🙂!\n"]
    assert shown[-1] == ">é🙂!\n---\n>é🙂!\n"


def test_escape_codes_are_escaped_on_a_terminal_and_exact_elsewhere(tmp_path):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    text = "\x1b[2J\r\x9b\n\ta\xa0\u200d"
    run = make_run(tmp_path, reciting([*text.encode(), 256]), byte_tokenizer())
    for out, shown in [(Terminal(), "\\x1b[2J\\r\\x9b\n\ta\xa0\u200d"), (io.StringIO(), text)]:
        assert attempt("generate", run, "--temperature=0", out=out).out == shown + "\n"
    assert samples(run, "--temperature=0")[0]["text"] == text


def test_the_call_returns_what_the_command_prints(run):
    printed = samples(run, "--prompt=a", "--prompt=b", "--max-tokens=5", "--seed=1")
    returned = shardmill.generate(run, ["a", "b"], max_tokens=5, seed=1)
    assert shardmill.generate(shardmill.Run(run), ["a", "b"], max_tokens=5, seed=1) == returned
    assert returned == printed and returned[1].prompt == "b"
    texts = shardmill.Run(run).generate(["a", "b"], max_tokens=5, seed=1)
    assert texts == [sample.prompt + sample.text for sample in returned]


def test_only_the_command_expands_escapes_in_a_stop(tmp_path):
    run = make_run(tmp_path, reciting([*b"a\nb", 256]), byte_tokenizer())
    assert samples(run, "--stop", r"\n")[0]["text"] == "a"
    assert shardmill.generate(run, stop=r"\n")[0].text == "a\nb"


def test_a_system_message_needs_a_chat(run):
    assert "--system needs --chat" in attempt("generate", run, "--prompt=a", "--system=b").err


def test_ids_that_only_pad_the_embedding_are_never_chosen(tmp_path):
    run = make_run(tmp_path, reciting([300] * 32, vocab_size=320), byte_tokenizer())
    assert max(samples(run, "--max-tokens", 10, "--seed", 0)[0]["tokens"]) <= 256


def test_a_run_reads_no_further_back_than_it_was_trained_to(tmp_path):
    run = make_run(tmp_path, reciting(b"abcdefgh"), byte_tokenizer(), seq_len=4)
    assert samples(run, "--max-tokens", 8)[0]["text"] == "abcddddd"
    assert samples(run, "--max-tokens", 8, "--seq-len", 32)[0]["text"] == "abcdefgh"
    exported = shardmill.Run(run).export(tmp_path / "export")
    assert samples(exported, "--max-tokens", 8)[0]["text"] == "abcddddd"
    assert AutoTokenizer.from_pretrained(exported).model_max_length == 4
    assert "--seq-len 33 is beyond" in refused("generate", run, "--seq-len", 33)


def test_a_sentencepiece_space_shows_after_a_prompt_but_not_at_the_start(tmp_path):
    spec = Tokenizer(models.WordLevel({"▁one": 0, "▁two": 1, "<unk>": 2, "<s>": 3}, "<unk>"))
    spec.pre_tokenizer, spec.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    spec.add_special_tokens(["<unk>", "<s>"])
    spec.save(str(tmp_path / "tok.json"))
    run = make_run(tmp_path / "run", reciting([0, 1, 3], 4), load_tokenizer(tmp_path / "tok.json"))
    assert [s["text"] for s in samples(run, "--prompt=", "--prompt=one")] == ["one two", " two"]


def test_generation_runs_in_bf16(tmp_path):
    run = make_run(tmp_path, reciting([*b"abc", 256]), byte_tokenizer())
    texts = [s["text"] for s in samples(run, "--prompt=", "--prompt=x", "--precision=bf16")]
    assert texts == ["abc", "bc"]


def test_a_diverged_model_and_a_missing_tokenizer_are_reported(tmp_path):
    model = small_model()
    model.norm.weight.detach().fill_(torch.nan)
    diverged = make_run(tmp_path / "diverged", model, byte_tokenizer())
    assert "not finite" in refused("generate", diverged)
    assert "has no tokenizer" in refused("generate", make_run(tmp_path / "bare", model, None))


def test_a_lack_of_memory_names_the_flag_to_lower(run, monkeypatch):
    def forward(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("shardmill.model.gpt.GPT.hidden_states", forward)
    assert "lower --batch-size" in refused("generate", run)


@pytest.mark.parametrize(
    "flag",
    ["--temperature=-1", "--temperature=nan", "--top-p=0", "--top-k=0", "--min-p=2", "--seed=-1",
     "--stop=", "--system=x", "--chat"],
)  # fmt: skip
def test_a_bad_flag_is_named(flag):
    ended = attempt("generate", "anything", flag)
    assert ended.status == 2 and flag.partition("=")[0] in ended.err


@pytest.mark.parametrize("command", ["generate", "evaluate", "export"])
def test_help_does_not_import_torch(command):
    argv = [sys.executable, "-X", "importtime", "-m", "shardmill", command, "--help"]
    done = subprocess.run(argv, capture_output=True, text=True, check=True)
    assert "usage:" in done.stdout and " torch\n" not in done.stderr


@pytest.mark.slow
def test_an_instruct_model_answers_as_in_transformers():
    name, system, question = f"{SMOLLM2}-Instruct", "Be brief.", "What is the capital of France?"
    [ours] = samples(name, "--chat", "--system", system, "--prompt", question, "--temperature", 0)
    tokenizer = AutoTokenizer.from_pretrained(name)
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    tokens = from_transformers(name).generate(torch.tensor([inputs]), max_new_tokens=30)
    assert ours["tokens"] == tokens[0, len(inputs) :].tolist()
    assert "Paris" in ours["text"] and "<|" not in ours["text"] and ours["ended"] == "stop"
