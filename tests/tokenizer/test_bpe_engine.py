"""Our own engine, on the vocabularies that do not split text at spaces, beside `tokenizers`."""

import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

from shardmill import load_tokenizer
from tests.marks import soak
from tests.references import AWKWARD, library_tokenizer

BYTES = pre.ByteLevel(add_prefix_space=False, use_regex=False)
MARK_SPACES = norm.Replace(" ", "▁")
# Each layout's normalizer and pre-tokenizer, as its makers or its converters write them.
BYTE_LEVEL = {
    "fitted SuperBPE": (None, pre.Sequence([pre.Split(Regex(r"\p{N}{1,3}"), "isolated"), BYTES])),
    "published SuperBPE": (
        None,
        pre.Sequence([pre.Digits(), pre.Split(Regex(r"(?=(\d{3})+(?!\d))"), "isolated"), BYTES]),
    ),
    "no splitting": (None, BYTES),
}
LAYOUTS = BYTE_LEVEL | {
    "Llama-2": (norm.Sequence([norm.Prepend("▁"), MARK_SPACES]), None),
    "Metaspace": (None, pre.Metaspace(prepend_scheme="first", split=False)),
    "no leading space": (MARK_SPACES, None),
    "converted model": (
        norm.Sequence([MARK_SPACES, norm.Replace(Regex(r"\A▁"), "▁▁")]),
        pre.Metaspace(split=False),
    ),
}
LETTERS = "aaabb  12é日"
UNMERGED = "\x00\n▁½٣😀"


@pytest.fixture(autouse=True)
def no_fastokens(monkeypatch):
    monkeypatch.setitem(sys.modules, "fastokens", None)


def random_bpe(layout, seed, merges=150):
    """A BPE that no trainer would write: merges out of order, twice over, and across any rule."""
    rng = random.Random(seed)
    if layout in BYTE_LEVEL:
        names, parts = sorted(BYTES.alphabet()), list(BYTES.pre_tokenize_str(LETTERS)[0][0])
    else:
        parts = list(LETTERS.replace(" ", "▁"))
        names = [f"<0x{byte:02X}>" for byte in range(256)] + parts
    pairs = []
    while len(pairs) < merges:
        pair = tuple(parts[int(len(parts) * rng.random() ** 3)] for _ in range(2))
        joins_words = pair[1][0] in "Ġ▁" and pair[0][-1] not in "Ġ▁"
        if len(pairs) > merges * (seed % 3) / 2 or not joins_words:
            pairs.insert(rng.randint(0, len(pairs)) if rng.random() < 0.2 else len(pairs), pair)
            parts.append("".join(pair))
    vocab = {name: token for token, name in enumerate(dict.fromkeys(names + parts))}
    tokenizer = Tokenizer(models.BPE(vocab, pairs, byte_fallback=layout not in BYTE_LEVEL))
    tokenizer.normalizer, tokenizer.pre_tokenizer = LAYOUTS[layout]
    if layout in BYTE_LEVEL:
        tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer


def random_texts(count, seed=0, longest=120):
    rng, characters = random.Random(seed), LETTERS * 4 + UNMERGED
    return ["".join(rng.choices(characters, k=rng.randint(0, longest))) for _ in range(count)]


def check(tokenizer, texts):
    ours = load_tokenizer(tokenizer)
    assert ours.start_engine().note is None
    batch = ours.encode_batch(texts)
    tokenizer.encode_special_tokens = True
    for number, encoding in enumerate(tokenizer.encode_batch_fast(texts)):
        assert batch[number].tolist() == encoding.ids, texts[number][:200]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seeds", [[1], soak(range(60))], ids=["one", "many"])
def test_any_merges_give_the_references_tokens(layout, seeds):
    for seed in seeds:
        check(random_bpe(layout, seed), [*random_texts(300, seed), *AWKWARD, "", " ", "▁a", ""])


@pytest.mark.parametrize("layout", ["fitted SuperBPE", "published SuperBPE"])
def test_every_character_is_a_number_or_not_as_in_the_reference(layout):
    codes = [*range(0xD800), *range(0xE000, 0x20000)]
    near_numbers = {code // 64 for code in codes if chr(code).isnumeric()}
    tokenizer = random_bpe(layout, 0, merges=0)
    spec = json.loads(tokenizer.to_str())
    vocab = spec["model"]["vocab"]
    spec["model"]["merges"] = [["1", name] for name in vocab]
    vocab |= {f"1{name}": len(vocab) + token for name, token in vocab.items()}
    spec["added_tokens"][0]["id"] = len(vocab)
    texts = [f"1{chr(code)}11 11{chr(code)}1" for code in codes if code // 64 in near_numbers]
    check(Tokenizer.from_str(json.dumps(spec)), texts)


def test_the_cache_tells_apart_all_the_pieces_that_share_a_row():
    letters = "abcdefghijklmnopqrstuvwxyz\x00"
    spell = BYTES.pre_tokenize_str(letters)[0][0]
    pairs = [(a, b) for a in spell for b in spell]
    pairs += [("a" * size, "a" * size) for size in (2, 4, 8, 16)]
    names = [*sorted(BYTES.alphabet()), *map("".join, pairs)]
    tokenizer = Tokenizer(models.BPE({name: n for n, name in enumerate(names)}, pairs))
    tokenizer.pre_tokenizer, tokenizer.decoder = BYTES, decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    rng = random.Random(0)
    # They differ only in their last bytes, which lie in each word of a key, and past it.
    words = [
        "a" * length + "".join(rng.choices(letters, k=min(rng.randint(0, 30), 4)))
        for length in (0, 8, 16, 24, 28, 31, 32)
        for _ in range(3000)
    ]
    check(tokenizer, [" ".join(words)] * 2)


@pytest.mark.parametrize("layout", ["fitted SuperBPE", "Llama-2"])
def test_one_huge_word_is_merged_as_a_whole(layout):
    word = "".join(random.Random(0).choices("ab", k=200_000))
    check(random_bpe(layout, 1), [word, "a" * 200_001, "1" * 1000])


@pytest.mark.parametrize("layout", ["published SuperBPE", "Llama-2"])
@pytest.mark.parametrize("normalized", [False, True])
def test_text_that_spells_an_added_token_gets_it(layout, normalized):
    tokenizer = random_bpe(layout, 1)
    tokenizer.add_tokens([AddedToken("|||IP|||", normalized=normalized)])
    check(tokenizer, ["ab |||IP||| ba", "ab", "|||IP|||", "|||IP||"])


def test_threads_share_a_tokenizer():
    tokenizer = random_bpe("fitted SuperBPE", 1)
    ours = load_tokenizer(tokenizer)
    texts = ["".join(random_texts(500, seed)) for seed in range(6)]
    with ThreadPoolExecutor(3) as threads:
        got = [tokens.tolist() for tokens in threads.map(ours.encode, texts)]
    assert got == [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]


@pytest.mark.parametrize(
    "change",
    [
        lambda spec: spec["model"].update(ignore_merges=True),
        lambda spec: spec["model"].update(byte_fallback=False),
        lambda spec: spec["model"]["vocab"].pop("<0x0B>"),
        lambda spec: spec.update(pre_tokenizer={"type": "Digits", "individual_digits": True}),
        lambda spec: spec["normalizer"]["normalizers"].append({"type": "NFC"}),
    ],
)
def test_a_vocabulary_with_any_other_rule_is_left_to_fastokens(styles, change):
    spec = json.loads(library_tokenizer(styles["sentencepiece"]).to_str())
    change(spec)
    note = load_tokenizer(Tokenizer.from_str(json.dumps(spec))).start_engine().note
    assert "fastokens is not installed" in note
