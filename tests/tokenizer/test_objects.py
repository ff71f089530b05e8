"""Tokenizers that come as objects of transformers and `tokenizers`."""

import pickle

import pytest
import tokenizers

import shardmill
from shardmill import ShardmillError, load_tokenizer
from tests.commands import write_bare
from tests.references import AWKWARD, SMOL, expected, prose

pytestmark = pytest.mark.usefixtures("warm_tokenizers")

TEXTS = [*prose(5), *AWKWARD]


def described(tokenizer):
    tokens = [tokenizer.encode(text).tolist() for text in TEXTS]
    return tokens, tokenizer.delimiter, tokenizer.chat_template, tokenizer.fingerprint


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", f"{SMOL}-Instruct"])
def test_one_of_transformers_equals_its_name(name):
    from transformers import AutoTokenizer

    theirs = AutoTokenizer.from_pretrained(name)
    ours = load_tokenizer(theirs)
    # AutoTokenizer drops SmolLM2's rule for digits. The object's rule counts, not the file's.
    assert ours.encode("a  1").tolist() == theirs.encode("a  1")
    assert (ours.name, described(ours)) == (name, described(load_tokenizer(name)))


@pytest.mark.parametrize("style", ["superbpe", "sentencepiece"])
def test_one_of_tokenizers_equals_its_file_and_is_left_alone(styles, style):
    theirs = tokenizers.Tokenizer.from_file(styles[style])
    theirs.enable_truncation(4)
    before = theirs.to_str()
    ours = pickle.loads(pickle.dumps(load_tokenizer(theirs)))
    assert described(ours) == described(load_tokenizer(styles[style]))
    assert (theirs.to_str(), theirs.encode_special_tokens) == (before, False)


@pytest.mark.slow
def test_what_was_changed_in_memory_counts_and_mere_use_does_not(fitted):
    from transformers import PreTrainedTokenizerFast

    theirs = PreTrainedTokenizerFast(tokenizer_file=fitted, eos_token="<|endoftext|>")
    plain = load_tokenizer(theirs)
    theirs.add_tokens(["millrace"])
    theirs.add_special_tokens({"pad_token": "<pad>"})
    theirs.chat_template = {"default": "{{ messages }}", "tools": "no"}
    ours = load_tokenizer(theirs)
    assert (plain.vocab_size, ours.vocab_size, ours.special_tokens["<pad>"]) == (400, 402, 401)
    assert ours.encode("a millrace").tolist() == theirs.encode("a millrace")
    assert ours.chat_template == "{{ messages }}"
    theirs(TEXTS, truncation=True, padding=True, max_length=3)
    assert load_tokenizer(theirs).digest == ours.digest != plain.digest


def test_one_of_ours_may_get_another_delimiter(fitted):
    ours = load_tokenizer(fitted)
    assert load_tokenizer(ours) is ours
    assert (load_tokenizer(ours, delimiter=7).delimiter, ours.delimiter) == (7, 399)


def test_shards_open_with_an_object(fitted, tmp_path):
    path = write_bare(tmp_path / "train.bin", expected(fitted, prose(5), "after"))
    data = shardmill.open(path, tokenizer=tokenizers.Tokenizer.from_file(fitted))
    assert [data.text(number) for number in range(len(data))] == prose(5)


@pytest.mark.slow
def test_what_cannot_be_copied_is_refused(fitted):
    from transformers import ByT5Tokenizer

    custom = tokenizers.Tokenizer.from_file(fitted)
    custom.pre_tokenizer = tokenizers.pre_tokenizers.PreTokenizer.custom(object())
    faults = {"slow tokenizer": ByT5Tokenizer(), "in Python": custom, "type dict is not": {}}
    for fault, theirs in faults.items():
        with pytest.raises(ShardmillError, match=fault):
            load_tokenizer(theirs)
