import functools
import json
import pickle

import numpy as np
import pytest
import tiktoken
import tokenizers
from hypothesis import given, settings
from tiktoken_ext import openai_public

from benchmarks import vocabularies
from shardmill import ShardmillError, load_tokenizer
from shardmill.tokenizer import cache, engines
from tests.commands import finish, start, write_jsonl
from tests.references import AWKWARD, SMOL, library_tokenizer, prose, reference, texts

pytestmark = pytest.mark.usefixtures("warm_tokenizers")

loaded = functools.cache(load_tokenizer)


def edited(path, folder, change):
    with open(path) as file:
        spec = json.load(file)
    change(spec)
    (folder / "edited.json").write_text(json.dumps(spec))
    return folder / "edited.json"


@pytest.mark.parametrize("spec", ["gpt2", "llama", SMOL, "fitted", "superbpe", "sentencepiece"])
@settings(max_examples=75)
@given(text=texts)
def test_both_engines_give_the_references_tokens(spec, fitted, styles, text):
    spec = ({"fitted": fitted} | styles).get(spec, spec)
    encode, delimiter = reference(spec)
    assert loaded(spec).start_engine().note is None  # which would tell of a fallback
    for tokenizer in (loaded(spec), loaded(spec, engine="reference")):
        assert tokenizer.encode(text).tolist() == encode(text)
        assert tokenizer.delimiter == delimiter
        assert delimiter not in tokenizer.encode(text)


@pytest.mark.parametrize("spec", ["gpt2", "llama"])
@given(text=texts)
def test_text_comes_back(spec, text):
    assert loaded(spec).decode(loaded(spec).encode(text)) == text


@pytest.mark.parametrize(
    ("spec", "size", "dtype"), [("gpt-2", 50257, np.uint16), ("llama-3", 128256, np.uint32)]
)
def test_the_width_follows_the_largest_id(spec, size, dtype):
    assert (loaded(spec).vocab_size, loaded(spec).encode("a").dtype) == (size, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["p50k_base", "cl100k_base", "o200k_base"])
def test_tiktokens_encodings_with_ranks_that_are_at_hand(name, monkeypatch, tmp_path):
    ranks = {loaded("llama").token_bytes(token): token for token in range(5_000)}
    monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda *_, **__: ranks)
    monkeypatch.setenv("SHARDMILL_CACHE", str(tmp_path))
    parts = getattr(openai_public, name)() | {"explicit_n_vocab": None}
    tokenizer, encoding = load_tokenizer(name.removesuffix("_base")), tiktoken.Encoding(**parts)
    assert tokenizer.delimiter == encoding.eot_token
    assert tokenizer.start_engine().note is None  # the fast engine, for all the unused ids
    for text in [
        *prose(50),
        *AWKWARD,
        "a  \n  ",
        "12345 CamelCase'S a/b\n/c",
        "a\u180e's \u180e\u180e1",
    ]:
        assert tokenizer.encode(text).tolist() == encoding.encode_ordinary(text)


def test_a_tokenizer_that_the_fast_engine_refuses_falls_back_and_says_so(capsys):
    spec, text = "google-t5/t5-small", "The miller grinds the grain."
    tokens = load_tokenizer(spec).encode(text).tolist()
    assert tokens == library_tokenizer(spec).encode(text, add_special_tokens=False).ids
    assert capsys.readouterr().err.count("reference engine") == 1


def test_one_on_which_it_would_silently_differ_does_not_reach_the_output(styles, tmp_path):
    def drop_stages(spec):
        spec.update(normalizer=None, pre_tokenizer=None)

    path = edited(styles["superbpe"], tmp_path, drop_stages)
    for text in prose(20):
        assert load_tokenizer(path).encode(text).tolist() == reference(str(path))[0](text)


@pytest.mark.parametrize("name", ["<unk>", "<s>", "<0x0A>", "<0xFF>"])
def test_text_that_spells_a_token_that_no_merge_leads_to_stays_text(styles, name):
    spec, documents = styles["sentencepiece"], [f"C{name}.", "plain", f"\n{name}\n"]
    batch = load_tokenizer(spec).encode_batch(documents)
    assert [batch[n].tolist() for n in range(3)] == list(map(reference(spec)[0], documents))


def test_sentencepieces_mark_and_its_like_are_text_as_in_the_reference(tmp_path):
    rng, parts = np.random.default_rng(0), ["a", "be", " ", "  ", "▁", "—", "\u2019s", "\n", "▂"]
    documents = ["".join(rng.choice(parts, 30)) for _ in range(200)]
    vocabularies.sentencepiece(documents[:100], 400).save(spec := str(tmp_path / "marks.json"))
    tokenizer = load_tokenizer(spec)
    assert tokenizer.start_engine().note is None
    batch = tokenizer.encode_batch(documents)
    assert [batch[n].tolist() for n in range(200)] == list(map(reference(spec)[0], documents))


def test_a_fast_engine_that_goes_wrong_after_the_probe_is_caught(fitted, monkeypatch):
    honest = engines.fast_engine

    def faulty(entry):
        engine, avoided = honest(entry)
        return lambda texts: engine([text.replace("miller", "killer") for text in texts]), avoided

    monkeypatch.setattr(engines, "fast_engine", faulty)
    with pytest.raises(ShardmillError, match='engine="reference"'):
        load_tokenizer(fitted).encode("the miller")


def test_saved_truncation_padding_and_dropout_are_ignored(fitted, tmp_path):
    tokenizer = tokenizers.Tokenizer.from_file(fitted)
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=999)
    tokenizer.model.dropout = 0.5
    tokenizer.save(str(tmp_path / "tok.json"))
    for engine in ("auto", "reference"):
        ours = load_tokenizer(tmp_path / "tok.json", engine=engine)
        assert ours.encode(prose(1)[0]).tolist() == reference(fitted)[0](prose(1)[0])


@pytest.mark.slow
@pytest.mark.parametrize("spec", ["gpt2", "llama", "sentencepiece"])
def test_huge_runs_of_white_space_are_cut_alike_on_both_engines(spec, styles):
    spec, text = styles.get(spec, spec), "a" + " " * 999_999 + "b"
    tokens = loaded(spec).encode(text)
    assert np.array_equal(tokens, loaded(spec, engine="reference").encode(text))
    assert loaded(spec).decode(tokens) == text


def test_a_lone_surrogate_is_encoded_as_tiktoken_does():
    assert loaded("gpt2").encode("a\ud800b").tolist() == reference("gpt2")[0]("a\ud800b")


def test_special_token_text_stays_text_after_pickling(fitted):
    copy = pickle.loads(pickle.dumps(load_tokenizer(fitted, engine="reference")))
    assert copy.delimiter not in copy.encode("<|endoftext|>")


def test_a_tokenizer_with_no_special_token_gets_one(fitted, tmp_path, capsys):
    path = edited(fitted, tmp_path, lambda spec: spec.update(added_tokens=[]))
    tokenizer = load_tokenizer(path)
    assert tokenizer.special_tokens == {"<|endoftext|>": 399}
    assert "added to it as id 399" in capsys.readouterr().err


def test_an_unclear_delimiter_lists_the_candidates():
    with pytest.raises(ShardmillError, match=r"Give delimiter .*\[CLS\] \(101\), \[SEP\] \(102\)"):
        load_tokenizer("google-bert/bert-base-uncased")
    assert load_tokenizer("google-bert/bert-base-uncased", delimiter="[SEP]").delimiter == 102


@pytest.mark.parametrize("data", [b"", b"[]", b'{"model": 1}', b'{"model": {"type": "X"}}'])
def test_a_broken_file_is_named(tmp_path, data):
    (tmp_path / "tok.json").write_bytes(data)
    with pytest.raises(ShardmillError, match=r"tok\.json"):
        load_tokenizer(tmp_path / "tok.json")


@pytest.mark.slow
def test_a_cached_name_works_offline(tmp_path):
    loaded("gpt2")
    source = write_jsonl(tmp_path / "text.jsonl", prose(9))
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    assert finish(start("prep", source, "--out", tmp_path / "out", env=offline)).status == 0


@pytest.mark.slow
def test_llamas_saved_merges_give_tiktokens_tokens_for_runs_of_its_own_tokens(tmp_path):
    """Words made of several tokens are where merges compete."""
    loaded("llama").save(tmp_path)
    saved, rng = library_tokenizer(tmp_path / "tokenizer.json"), np.random.default_rng(0)
    words = [loaded("llama").decode(ids) for ids in rng.integers(128_000, size=(20_000, 4))]
    batch = loaded("llama").encode_batch(words)
    for number, encoding in enumerate(saved.encode_batch_fast(words)):
        assert batch[number].tolist() == encoding.ids == reference("llama")[0](words[number])


@pytest.mark.parametrize("style", ["superbpe", "sentencepiece"])
def test_byte_lengths_add_up_to_the_text(styles, style):
    tokenizer = loaded(styles[style])
    for text in ("the mill", "No. 1 of the river"):
        first, *rest = tokenizer.encode(text)
        assert tokenizer.first_byte_lengths[first] + tokenizer.byte_lengths[rest].sum() == len(text)
    assert tokenizer.first_byte_lengths[tokenizer.delimiter] == 0


def test_a_slower_process_leaves_a_cache_entry_as_it_is(fitted, tmp_path, monkeypatch):
    def files():
        return {path: path.stat().st_ino for path in tmp_path.rglob("*")}

    def overtaken(*arguments):
        monkeypatch.setattr(cache, "analyze", analyze)
        load_tokenizer(fitted)
        of_the_faster.update(files())
        return analyze(*arguments)

    analyze, of_the_faster = cache.analyze, {}
    monkeypatch.setenv("SHARDMILL_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "analyze", overtaken)
    assert load_tokenizer(fitted).vocab_size == 400
    assert files() == of_the_faster


@pytest.mark.parametrize(
    ("keyword", "value"), [("delimiter", 400), ("delimiter", 1.5), ("engine", "fast")]
)
def test_a_wrong_argument_is_named_by_its_keyword(fitted, keyword, value):
    with pytest.raises(ShardmillError, match=f"^{keyword}"):
        load_tokenizer(fitted, **{keyword: value})
