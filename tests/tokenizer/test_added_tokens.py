"""Tokens that only a model's config files list, against transformers."""

import json
import shutil

import pytest

from shardmill import ShardmillError, load_tokenizer

TEXT = "<stanza>the  <b> mill</stanza> <pad><tool>"


def token(content, **flags):
    plain = dict.fromkeys(("lstrip", "rstrip", "normalized", "single_word", "special"), False)
    return {"content": content, **plain, **flags}


def folder_with(tmp_path, fitted, files):
    shutil.copy(fitted, tmp_path / "tokenizer.json")
    for name, content in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    return tmp_path


LISTED = {
    "401": token("</stanza>"),
    "399": token("<|endoftext|>", special=True),
    "400": token("<stanza>"),
    "402": token("<b>", lstrip=True),
    "403": token("<tool>", special=True),
}
CASES = {
    "by id": {"tokenizer_config": {"added_tokens_decoder": LISTED, "pad_token": "<pad>"}},
    "by role": {
        "tokenizer_config": {
            "additional_special_tokens": ["<tool>"],
            "pad_token": {"__type": "AddedToken", "content": "<pad>"},
            "bos_token": "<bos>",
            "add_bos_token": False,
        }
    },
    "in files of their own": {
        "added_tokens": {"<pad>": 402, "<stanza>": 400, "</stanza>": 401},
        "special_tokens_map": {"pad_token": "<pad>", "sep_token": "<tool>"},
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_ids_are_those_of_transformers_and_are_saved(tmp_path, fitted, case):
    from transformers import PreTrainedTokenizerFast

    folder = folder_with(tmp_path, fitted, CASES[case])
    theirs, ours = PreTrainedTokenizerFast.from_pretrained(folder), load_tokenizer(folder)
    ours.save(tmp_path / "saved")
    specials = {t.content: n for n, t in theirs.added_tokens_decoder.items() if t.special}
    for each in (ours, load_tokenizer(tmp_path / "saved")):
        assert each.vocab_size == len(theirs) > 400 and each.special_tokens == specials
        assert each.encode(TEXT).tolist() == theirs.encode(TEXT, split_special_tokens=True)


def test_a_config_that_adds_nothing_leaves_the_file_as_it_is(tmp_path, fitted):
    config = {"added_tokens_decoder": {"399": LISTED["399"]}, "eos_token": "<|endoftext|>"}
    folder = folder_with(tmp_path, fitted, {"tokenizer_config": config})
    load_tokenizer(folder).save(folder / "saved")
    assert (folder / "saved/tokenizer.json").read_bytes() == (
        folder / "tokenizer.json"
    ).read_bytes()


def test_the_tokenizer_beside_stored_shards_gains_no_token(tmp_path, fitted):
    load_tokenizer(fitted).save(tmp_path)
    folder_with(tmp_path, fitted, {"tokenizer_config": {"pad_token": "<pad>"}})
    assert load_tokenizer(tmp_path).fingerprint == load_tokenizer(fitted).fingerprint


@pytest.mark.parametrize("listed", [{"x": token("a")}, {"400": {}}, {"400": token(7)}, ["a"]])
def test_a_malformed_token_is_an_error(tmp_path, fitted, listed):
    with pytest.raises(ShardmillError, match="malformed token"):
        load_tokenizer(
            folder_with(tmp_path, fitted, {"tokenizer_config": {"added_tokens_decoder": listed}})
        )
