"""Tokenizer files that are no tokenizer.json load exactly, or name a conversion that works."""

import base64
import itertools
import json
import re
import shutil
import string
from pathlib import Path

import llama_models
import pytest
import tiktoken
import tokenizers
from huggingface_hub import hf_hub_download

import shardmill
from tests.references import prose, reference

pytestmark = pytest.mark.usefixtures("warm_tokenizers")

TEXTS = [*prose(40), "  two  spaces\n\nand 12345 <s> <|endoftext|> "]


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def message_for(spec):
    with pytest.raises(shardmill.ShardmillError) as error:
        shardmill.load_tokenizer(spec)
    return str(error.value)


def follow(message, **names):
    exec(re.search("\n`(.*)`$", message)[1], names)


def assert_encodes_as(spec, encode):
    tokenizer = shardmill.load_tokenizer(spec)
    assert [tokenizer.encode(text).tolist() for text in TEXTS] == list(map(encode, TEXTS))
    return tokenizer


@pytest.mark.slow
def test_gpt2s_own_vocab_and_merges_are_gpt2():
    for name, theirs in (("vocab.json", "encoder.json"), ("merges.txt", "vocab.bpe")):
        shutil.copy(hf_hub_download("openai-community/gpt2", name), theirs)
    tokenizer = assert_encodes_as(".", reference("gpt2")[0])
    assert tokenizer.fingerprint == shardmill.load_tokenizer("gpt2").fingerprint
    assert tokenizer.delimiter == 50256


@pytest.mark.parametrize("spec", [".", "my-vocab.json", "my-merges.txt"])
def test_a_pair_that_tokenizers_saved(spec):
    theirs = tokenizers.ByteLevelBPETokenizer()
    theirs.train_from_iterator(TEXTS[:-1], 500, special_tokens=["<eod>"], show_progress=False)
    theirs.save_model(".", "my")
    assert assert_encodes_as(spec, lambda text: theirs.encode(text).ids).delimiter == 0
    Path("my-merges.txt").unlink()
    assert "half of a BPE" in message_for(spec.replace("merges.txt", "vocab.json"))


@pytest.mark.slow
def test_a_pair_that_splits_text_otherwise_needs_its_config():
    from transformers import Qwen2Tokenizer

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    merges = [(".", "Ċ"), ("(", "t"), ("t", "h")]
    vocab = {
        token: n for n, token in enumerate([*alphabet, *map("".join, merges), "<|endoftext|>"])
    }
    tokenizers.models.BPE(vocab, merges).save(".")
    assert "Put the model's tokenizer_config.json beside it" in message_for(".")
    Path("tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "Qwen2Tokenizer"}))
    text = "So.\n(the mill)"
    theirs = Qwen2Tokenizer(vocab=vocab, merges=merges).encode(text)
    assert shardmill.load_tokenizer(".").encode(text).tolist() == theirs and vocab["(t"] in theirs


def test_a_pair_that_never_joins_digits_needs_its_config():
    """StarCoder's splits digits off first, which its vocab.json does not say."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    pairs = list(itertools.product(string.ascii_lowercase, repeat=2))
    merges = [*pairs, *itertools.product(map("".join, pairs), string.ascii_lowercase[:15])]
    vocab = {token: n for n, token in enumerate([*alphabet, *map("".join, merges)])}
    tokenizers.models.BPE(vocab, merges).save(".")
    assert "no number of two digits" in message_for(".")


def test_ranks_are_converted_as_the_error_says():
    tokens = [*(bytes([byte]) for byte in range(256)), b"th", b"the", b" the", b"12", b"123"]
    ranks = {token: rank for rank, token in enumerate(tokens)}
    Path("a.tiktoken").write_bytes(
        b"".join(b"%s %d\n" % (base64.b64encode(t), ranks[t]) for t in ranks)
    )
    pattern, specials = r" ?\p{L}+|\p{N}{1,2}|\s|[^\s\p{L}\p{N}]+", {"<|endoftext|>": 270}
    assert "tiktoken ranks" in message_for(".")
    follow(message_for("a.tiktoken"), PATTERN=pattern, SPECIAL_TOKENS=specials)
    theirs = tiktoken.Encoding("a", pat_str=pattern, mergeable_ranks=ranks, special_tokens=specials)
    assert assert_encodes_as("tok", theirs.encode_ordinary).delimiter == 270


def test_metas_rank_file_is_llama3():
    shutil.copy(Path(llama_models.__file__).parent / "llama3/tokenizer.model", ".")
    assert (
        shardmill.load_tokenizer(".").fingerprint == shardmill.load_tokenizer("llama").fingerprint
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_sentencepiece_is_converted_as_the_error_says(kind):
    import sentencepiece

    options = {"model_type": kind, "vocab_size": 400, "hard_vocab_limit": False, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS[:-1]), model_prefix="sp", byte_fallback=True, **options
    )
    assert "SentencePiece" in message_for(".")
    follow(message_for("sp.model"))
    assert_encodes_as("tok", sentencepiece.SentencePieceProcessor(model_file="sp.model").encode)


def test_wordpiece_is_converted_as_the_error_says():
    Path("vocab.txt").write_text("[UNK]\n[CLS]\n[SEP]\nthe\nmill\n##s\n")
    follow(message_for("."))
    tokenizer = shardmill.load_tokenizer("tok.json", delimiter="[SEP]")
    assert tokenizer.encode("The mills").tolist() == [3, 4, 5]


def test_a_tokenizer_json_loads_under_any_name(fitted):
    shutil.copy(fitted, "vocab.json")
    Path("merges.txt").write_text("#version: 0.2\n")
    assert_encodes_as("vocab.json", reference(fitted)[0])
