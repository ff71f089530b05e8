"""A tokenizer that loses some of the user's text stops whatever makes training data of it."""

import json

import pytest
import tokenizers
from tokenizers import AddedToken, normalizers

import shardmill
from shardmill import ShardmillError, load_tokenizer, stream
from tests.commands import refused, run, write_jsonl, write_llmc
from tests.commands import stream as tokens_of
from tests.references import AWKWARD, SMOL, expected, library_tokenizer, prose
from tests.training.runs import train

pytestmark = pytest.mark.usefixtures("inline_workers")

T5, BERT = "google-t5/t5-small", "google-bert/bert-base-uncased"
KEPT = [f"the mill {'turns ' * number}on" for number in range(300)]


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def letters():
    """It has a token for each small letter and the space, and drops any other character."""
    vocab = {name: token for token, name in enumerate(" abcdefghijklmnopqrstuvwxyz<|>_\n")}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
    tokenizer.add_special_tokens(["<|endoftext|>"])
    tokenizer.save("letters.json")
    return "letters.json"


def loss_of(tokenizer, text):
    try:
        list(stream.tokenize([text], tokenizer))
    except ShardmillError as error:
        assert "allow_lossy=True" in str(error)
        return str(error)
    return None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "kept", "lost"),
    [
        (T5, ["The mill turns.", "A ﬁne café"], ["a 水車", "f() {}", "a\nb", "a  b", "a\n"]),
        (BERT, ["the mill turns."], ["The mill", "café", "a\tb", "a+b"]),
        (SMOL, [*AWKWARD, "\x00\x1b"], ["a\x04b", "\U00040000"]),
        ("EleutherAI/pythia-70m", [*AWKWARD, "cafe\u0301", "a" + " " * 30], []),
    ],
)
def test_published_tokenizers_are_judged_on_the_text(spec, kept, lost):
    tokenizer = load_tokenizer(spec, delimiter=0, engine="reference")
    assert [loss_of(tokenizer, text) for text in kept] == [None] * len(kept)
    for text in lost:
        assert f"{text!r} comes back as" in loss_of(tokenizer, text)
        theirs = library_tokenizer(spec).encode(text, add_special_tokens=False).ids
        assert tokenizer.encode(text).tolist() == theirs  # a prompt is no training data


def test_sentencepiece_with_byte_fallback_loses_only_its_own_mark(styles):
    tokenizer = load_tokenizer(styles["sentencepiece"])
    assert not any(loss_of(tokenizer, text) for text in [*AWKWARD, "a\ud800"])
    assert "'a▁▂▃' comes back as 'a ▂▃'" in loss_of(tokenizer, "a▁▂▃")


@pytest.mark.parametrize(
    ("change", "lost"),
    [
        (lambda it: setattr(it, "normalizer", normalizers.NFD()), None),
        (lambda it: setattr(it, "normalizer", normalizers.Strip()), "mill\n"),
        (lambda it: setattr(it, "normalizer", normalizers.Replace("weir", "")), "the weir"),
        (lambda it: it.add_tokens([AddedToken("<b>", lstrip=True)]), "a\n<b>"),
    ],
    ids=["NFD", "strips", "replaces a word", "an added token strips"],
)
def test_a_token_for_every_byte_is_no_proof(fitted, change, lost):
    change(theirs := tokenizers.Tokenizer.from_file(fitted))
    tokenizer = load_tokenizer(theirs, engine="reference")
    assert loss_of(tokenizer, "the café<b>") is None
    assert lost is None or repr(lost) in loss_of(tokenizer, lost)


def test_the_spaces_that_a_missing_decoder_adds_are_no_loss():
    model = tokenizers.models.BPE({"A": 0, "C": 1, "AC": 2}, [("A", "C")])
    tokenizer = load_tokenizer(tokenizers.Tokenizer(model), engine="reference")
    assert [bool(loss_of(tokenizer, text)) for text in ("ACCA", "ACGA")] == [False, True]


@pytest.mark.parametrize("spec", ["gpt2", "llama", "fitted", "superbpe", "sentencepiece", SMOL])
def test_a_tokenizer_that_keeps_text_decodes_none_of_it(spec, fitted, styles, monkeypatch):
    monkeypatch.setattr("shardmill.tokenizer.tokenizer.first_loss", pytest.fail)
    tokenizer = load_tokenizer(({"fitted": fitted} | styles).get(spec, spec), engine="reference")
    assert len(list(stream.tokenize(prose(20), tokenizer))) == 20


def test_prep_stops_at_one_lost_character_and_carries_on_when_allowed(tmp_path, letters):
    write_jsonl(tmp_path / "in.jsonl", [*KEPT, "the mill 水 turns"])
    arguments = ["prep", "in.jsonl", "--tokenizer", letters, "--out", "out", "--val-fraction", 0]
    message = refused(*arguments)
    assert "in.jsonl: " in message and "'the mill 水 turns' comes back as" in message
    assert "--allow-lossy" in message and not (tmp_path / "out/manifest.json").exists()
    assert "resuming" in run(*arguments, "--allow-lossy").err
    assert tokens_of(tmp_path / "out") == expected(
        str(tmp_path / letters), [*KEPT, "the mill  turns"]
    )
    assert shardmill.open("out").text(1) == KEPT[1]


def test_chat_gives_an_example_from_a_message(tmp_path, letters):
    messages = [{"role": "user", "content": "sky"}, {"role": "assistant", "content": "Blue"}]
    (tmp_path / "in.jsonl").write_text(json.dumps({"messages": messages}))
    arguments = ["prep", "in.jsonl", "--chat", "--tokenizer", letters, "--val-fraction", 0]
    assert "'Blue' comes back as 'lue'" in refused(*arguments)
    run(*arguments, "--allow-lossy")


@pytest.mark.parametrize("more", [[], [50256, 50256, 172]], ids=["plain", "half a character"])
def test_retokenize_names_the_document(tmp_path, letters, more):
    tokens = expected("gpt2", ["the mill", "the Mill"])
    write_llmc(tmp_path / "a.bin", tokens + more)
    arguments = ["retokenize", "a.bin", "b.bin", letters, "--invalid-utf8", "keep"]
    assert "a.bin, token 5: the tokenizer letters loses text: 'the Mill'" in refused(*arguments)
    run(*arguments, "--allow-lossy")
    assert shardmill.open("b.bin").text(1) == "the ill"


@pytest.mark.slow
def test_training_from_text_stops_too_but_generating_does_not(tmp_path, letters):
    write_jsonl(tmp_path / "in.jsonl", [f"The {text}" for text in KEPT[:60]])
    flags = f"--text in.jsonl --tokenizer {letters} --steps 1 --val-fraction 0.2"
    with pytest.raises(ShardmillError, match="loses text"):
        train(tmp_path / "refused", flags)
    train(tmp_path / "run", f"{flags} --allow-lossy")
    run("shardmill", "generate", "run", "--prompt", "水", "--max-tokens", 2)
