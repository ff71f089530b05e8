"""Datasets are mixed only if their tokenizers give the same text the same tokens."""

import json

import pytest
import tiktoken
import tokenizers
from tiktoken_ext.openai_public import r50k_pat_str

import shardmill
from shardmill import ShardmillError, load_tokenizer
from tests.commands import refused, run, write_llmc
from tests.curating import dataset
from tests.references import SMOL, expected, prose
from tests.training.runs import train

pytestmark = pytest.mark.usefixtures("inline_workers")

TEXTS = prose(12)


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def mix(*sources):
    shardmill.Loader(dict.fromkeys(sources, 1), seq_len=8, batch_size=1, prefetch=0).close()


CHANGES = {
    "a space before text": lambda spec: spec.update(normalizer={"type": "Prepend", "prepend": " "}),
    "no split into words": lambda spec: spec["pre_tokenizer"]["pretokenizers"].pop(0),
    "a normalizer": lambda spec: spec.update(normalizer={"type": "NFC"}),
    "the order of merges": lambda spec: spec["model"]["merges"].reverse(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_one_vocabulary_with_other_rules_is_refused_until_it_is_retokenized(fitted, change):
    spec = json.loads(tokenizers.Tokenizer.from_file(fitted).to_str())
    CHANGES[change](spec)
    other = load_tokenizer(tokenizers.Tokenizer.from_str(json.dumps(spec)))
    assert other.fingerprint == load_tokenizer(fitted).fingerprint
    dataset("a", TEXTS, tokenizer=fitted), dataset("b", TEXTS, tokenizer=other)
    for second in ("b", shardmill.open("b", tokenizer=fitted)):
        with pytest.raises(ShardmillError, match=r"split text such as .* differently"):
            mix("a", second)
    assert "shardmill retokenize b" in refused("shardmill", "curate", "a", "b", "--out", "c")
    run("retokenize", "b", "c", "a")
    mix("a", "c")


@pytest.mark.slow
def test_smollm2_by_name_is_not_its_autotokenizer(tmp_path):
    from transformers import AutoTokenizer

    dataset("a", TEXTS, tokenizer=SMOL)
    dataset("b", TEXTS, tokenizer=AutoTokenizer.from_pretrained(SMOL))
    with pytest.raises(ShardmillError, match="differently"):
        train(tmp_path / "run", "--shards a b --steps 1")


@pytest.mark.slow
def test_gpt2_mixes_in_all_its_spellings(tmp_path):
    from transformers import AutoTokenizer

    gpt2 = load_tokenizer("gpt2")
    ranks = {gpt2.token_bytes(token): token for token in range(50256)}
    specials = gpt2.special_tokens
    spellings = {
        "name": gpt2,
        "auto": AutoTokenizer.from_pretrained("openai-community/gpt2"),
        "tiktoken": tiktoken.Encoding(
            "r", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens=specials
        ),
    }
    for folder, tokenizer in spellings.items():
        dataset(folder, TEXTS, tokenizer=tokenizer)
    mix(write_llmc(tmp_path / "llmc.bin", expected("gpt2", TEXTS)), *spellings)
