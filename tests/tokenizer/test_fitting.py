"""`fit-tokenizer`, against `tokenizers`' trainer and SuperBPE as its authors state it."""

import itertools
import json
import random
from collections import Counter

import pytest
import tokenizers

import shardmill
from tests.commands import refused, run, write_jsonl
from tests.references import AWKWARD, prose

SPLIT = r"\p{N}{1,3}"


def repetitive(seed):
    """Runs of one token, phrases of over four words, colons, and much that the split parts."""
    rng = random.Random(seed)
    parts = ["a", "aa", " a", " a a a", "b", " b", "ab", ": ", " so: a", " a b a b a b", "..", "\n"]
    parts += [*AWKWARD, "\xa0", "\x1c", "\u2028 ", "/", "\u0663", "\x00", "\u180e"]
    return ["x" + "".join(rng.choices(parts, k=rng.randint(0, 40))) for _ in range(25)]


def fit(folder, texts, *flags):
    source, out = write_jsonl(folder / "text.jsonl", texts), folder / "tok.json"
    ended = run("shardmill", "fit-tokenizer", source, "--out", out, "--overwrite", *flags)
    return json.loads(out.read_text())["model"], ended


def naive(texts, first_stage, vocab_size):
    """Replay the first stage's merges on the new pieces. Then count all pairs for each merge."""
    split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(SPLIT), "isolated").pre_tokenize_str
    as_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pieces = [list(as_bytes.pre_tokenize_str(p)[0][0]) for text in texts for p, _ in split(text)]
    ids = {name: token for name, token in first_stage["vocab"].items() if token < 256}
    merges, refusals = [], Counter()

    def merge(left, right):
        merges.append([left, right])
        ids.setdefault(left + right, len(ids))
        for piece in pieces:
            for at in range(len(piece)):
                if piece[at : at + 2] == [left, right]:
                    piece[at : at + 2] = [left + right]

    for pair in first_stage["merges"]:
        merge(*pair)
    while len(ids) < vocab_size - 1:
        counts = Counter(pair for piece in pieces for pair in itertools.pairwise(piece))
        for pair in sorted(counts, key=lambda p: (-counts[p], ids[p[0]], ids[p[1]])):
            name = "".join(pair)
            broken = {"colon": ":Ġ" in name, "words": len(name.replace("Ġ", " ").split()) > 4}
            broken["delimiter"] = name == "<|endoftext|>"
            refusals.update(rule for rule in broken if broken[rule])
            if not any(broken.values()):
                merge(*pair)
                break
        else:
            break
    return merges, ids, refusals


@pytest.mark.parametrize(("texts", "size"), [(repetitive(3), 2000), (prose(300), 500)])
def test_a_bpe_is_the_file_that_the_trainer_of_tokenizers_gives(tmp_path, monkeypatch, texts, size):
    monkeypatch.setattr("shardmill.tokenizer.fitting.bpe._BATCH_CHARACTERS", 300)
    fit(tmp_path, texts, "--vocab-size", size)
    spec = json.loads(found := (tmp_path / "tok.json").read_text())
    blank = spec | {"added_tokens": [], "model": {"type": "BPE", "vocab": {}, "merges": []}}
    theirs = tokenizers.Tokenizer.from_str(json.dumps(blank))
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=size - 1, initial_alphabet=alphabet)
    theirs.train_from_iterator(texts, trainer)
    theirs.add_special_tokens(["<|endoftext|>"])
    assert found == theirs.to_str()


@pytest.mark.parametrize(("seed", "first", "size"), [(0, 256, 400), (1, 280, 420), (2, 300, 3000)])
def test_merges_are_those_of_the_naive_algorithm(tmp_path, seed, first, size):
    texts = repetitive(seed)
    bpe, _ = fit(tmp_path, texts, "--vocab-size", first + 1)
    found, ended = fit(tmp_path, texts, "--vocab-size", size, "--superword-from", first)
    merges, ids, refusals = naive(texts, bpe, size)
    assert (found["merges"], found["vocab"]) == (merges, ids)
    assert refusals.keys() >= {"colon", "words"}
    assert ("no more pairs" in ended.err) == (len(ids) + 1 < size) == (size == 3000)


def test_both_engines_load_it_and_it_needs_fewer_tokens_on_other_text(tmp_path):
    counts, held_out = [], [*prose(50, seed=1), *AWKWARD]
    for flags in ([], ["--superword-from", 400]):
        fit(tmp_path, prose(200), "--vocab-size", 600, *flags)
        ours = shardmill.load_tokenizer(tmp_path / "tok.json")
        theirs = tokenizers.Tokenizer.from_file(str(tmp_path / "tok.json"))
        theirs.encode_special_tokens = True
        assert (ours.vocab_size, ours.delimiter, ours.start_engine().note) == (600, 599, None)
        for text in held_out:
            assert ours.encode(text).tolist() == theirs.encode(text).ids
            assert ours.decode(ours.encode(text)) == text
        counts.append(sum(len(ours.encode(text)) for text in held_out))
    spans = [token for token in range(599) if len(ours.token_bytes(token).split()) > 1]
    assert min(spans) >= 400 and counts[1] < 0.85 * counts[0]


@pytest.mark.parametrize("flags", [[], ["--superword-from", 380]])
def test_marks_stay_with_their_letters(tmp_path, flags):
    words = ["नदी", "चक्की", "गेहूँ", "పిండి", "แม่น้ำ", "ble\u0301"]
    rng = random.Random(0)
    filler = ["".join(rng.choices("pqrstuvw", k=6)) for _ in range(100)]
    texts = [" ".join([*rng.choices(words, k=12), word]) for word in filler]
    fit(tmp_path, texts, "--vocab-size", 400, *flags)
    tokenizer = shardmill.load_tokenizer(tmp_path / "tok.json")
    assert [len(tokenizer.encode(f" {word}")) for word in words] == [1] * len(words)
    assert tokenizer.start_engine().note is None


def test_text_that_spells_the_delimiter_never_becomes_it(tmp_path):
    fit(tmp_path, ["<|endoftext|>"] * 3, "--vocab-size", 300, "--superword-from", 256)
    tokenizer = shardmill.load_tokenizer(tmp_path / "tok.json")
    assert tokenizer.delimiter == tokenizer.vocab_size - 1
    assert len(tokenizer.encode("<|endoftext|>")) == 2


@pytest.mark.parametrize("flags", [[], ["--superword-from", 260]])
def test_a_long_run_of_one_character_gives_no_huge_token(tmp_path, flags):
    model, _ = fit(tmp_path, [" " * 25_000, "a" * 100_000], "--vocab-size", 600, *flags)
    assert max(map(len, model["vocab"])) == 1024


def test_a_vocabulary_with_a_huge_token_is_left_to_the_reference_engine():
    merges = [("a" * 2**n,) * 2 for n in range(17)]
    model = tokenizers.models.BPE({"a" * 2**n: n for n in range(18)}, merges)
    tokenizer = shardmill.load_tokenizer(tokenizers.Tokenizer(model), delimiter=0)
    assert "a token has" in tokenizer.start_engine().note
    assert tokenizer.encode("aaaaaa").tolist() == [2, 1]


@pytest.mark.parametrize("first", [255, 299, 300, "many"])
def test_a_start_outside_the_merges_is_refused(tmp_path, first):
    flags = ["--vocab-size", 300, "--superword-from", first, "--out", tmp_path / "tok.json"]
    assert "--superword-from" in refused("shardmill", "fit-tokenizer", "stdlib", *flags)


def test_no_text_is_refused(tmp_path):
    source = write_jsonl(tmp_path / "text.jsonl", [""])
    flags = ["--vocab-size", 300, "--superword-from", 280, "--out", tmp_path / "tok.json"]
    assert "no documents" in refused("shardmill", "fit-tokenizer", source, *flags)
