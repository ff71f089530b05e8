import random
import unicodedata
from pathlib import Path

import pytest

import shardmill
from shardmill.jobs import exchange
from tests.commands import contents, manifest, run, write_jsonl
from tests.curating import (
    dataset,
    jaccard,
    messy,
    removed,
    restyled,
    sentences,
    texts,
    variant,
    words,
)


def test_exact_copies_go_and_the_first_stays():
    a, b, c = sentences(3)
    dataset("in", [a, b, a, a.upper(), c, b, a, "", ""], shard_size=100)
    shardmill.curate("in", "out", dedup="exact")
    assert texts("out") == [a, b, a.upper(), c, ""]
    pairs = [(line["document"], line["match"]["document"]) for line in removed("out")]
    assert pairs == [(2, 0), (5, 1), (6, 0), (8, 7)]
    assert removed("out")[0] == {
        "source": str(Path("in").resolve()), "split": "train", "document": 2,
        "file": "input.jsonl", "row": 3, "tokens": len(a) + 1,
        "reason": "exact duplicate", "similarity": 1.0,
        "match": {
            "source": str(Path("in").resolve()), "split": "train", "document": 0,
            "file": "input.jsonl", "row": 1, "tokens": len(a) + 1,
        },
    }  # fmt: skip


@pytest.mark.parametrize("dedup", ["exact", "near"])
def test_a_copy_of_any_sources_val_goes_and_val_stays_whole(dedup):
    a, b, c, d = sentences(4)
    copy = a if dedup == "exact" else f"{a} more"
    dataset("one", [copy, b], [c, c])
    dataset("two", [c, d, b], [a])
    shardmill.curate(["one", "two"], "out", dedup=dedup)
    assert (texts("out"), texts("out", "val")) == ([b, d], [c, c, a])
    matches = [
        (Path(line["match"]["source"]).name, line["match"]["split"]) for line in removed("out")
    ]
    assert matches == [("two", "val"), ("one", "val"), ("one", "train")]


@pytest.mark.parametrize(
    ("threshold", "above", "below"), [(None, 0.9, 0.6), (0.5, 0.6, 0.45), (0.95, 0.97, 0.91)]
)
def test_planted_pairs_against_exact_jaccard(threshold, above, below):
    rng, count = random.Random(1), 400 if threshold is None else 100
    originals = sentences(2 * count, lengths=(40, 200))
    copies = [variant(rng, text, (above, below)[n % 2]) for n, text in enumerate(originals)]
    truth = list(map(jaccard, originals, copies))
    assert all(0 <= j - (above, below)[n % 2] < 0.03 for n, j in enumerate(truth))
    dataset("in", originals + [restyled(rng, text) for text in copies])
    shardmill.curate("in", "out", dedup="near", similarity=threshold)
    found = {line["document"] - 2 * count: line for line in removed("out")}
    assert len(found) >= 0.99 * count
    for number, line in found.items():
        assert number % 2 == 0 and line["match"]["document"] == number
        assert line["similarity"] == round(truth[number], 4)


def test_the_threshold_is_exact_and_pairs_at_it_are_nearly_all_found():
    rng = random.Random(2)
    # 80 shingles of 100 are shared, or of 101.
    bases = [words(rng, 105) for _ in range(300)]
    longer = [" ".join(base[: 104 + n % 2]) for n, base in enumerate(bases)]
    dataset("in", longer + [" ".join(base[:84]) for base in bases])
    shardmill.curate("in", "out", dedup="near")
    numbers = [line["document"] for line in removed("out")]
    assert len(numbers) >= 0.95 * 150 and all(number % 2 == 0 for number in numbers)


def test_pairs_are_found_among_many_pages_of_one_template():
    rng, template = random.Random(3), sentences(1, lengths=(150, 150))[0]
    pages = [f"{template} {own}" for own in sentences(1500, 4, (35, 45))]
    copies = [variant(rng, page, 0.9) for page in pages[::10]]
    assert 0.6 < jaccard(*pages[:2]) < 0.7
    dataset("in", pages + copies)
    shardmill.curate("in", "out", dedup="near")
    assert set(texts("out")) >= set(pages) and len(removed("out")) >= 0.99 * len(copies)


@pytest.mark.parametrize(
    "text",
    [
        "Die Straße führt zum Fluß, über die Brücke",
        "ΟΔΥΣΣΕΎΣ καὶ ἡ Πηνελόπη στὴν Ἰθάκη μαζί",
        "Işık ılık İstanbul'da kırmızı bir kapı",
        "Съешь же ещё этих мягких французских булок",
        "한국어 텍스트 는 띄어쓰기 가 있습니다",
        "がぎぐげごの日本語テキストです",
        "ｆｕｌｌ ｗｉｄｔｈ and ﬁne ligatures ２０２４",
        "two words",
    ],
)
def test_case_and_unicode_forms_make_no_difference(text):
    forms = [unicodedata.normalize(form, text) for form in ("NFC", "NFD", "NFKC")]
    forms += [text.upper(), text.lower(), f"\ufeff«{text[:2]}\u00ad{text[2:]}»… 😀\ufe0f"]
    dataset("in", [text, *forms, text[::-1]])
    shardmill.curate("in", "out", dedup="near", similarity=1)
    assert texts("out") == [text, text[::-1]]


@pytest.mark.parametrize("first", [0x4E00, 0x3041, 0x0E01, 0x20000])
def test_characters_are_the_words_of_a_script_with_no_spaces(first):
    rng = random.Random(first)
    alphabet = [chr(first + n) for n in range(46 if first != 0x3041 else 10)]
    text, other = ("".join(rng.choices(alphabet, k=300)) for _ in range(2))
    edited = f"{text[:100]}，{text[100:200]} {text[201:]}"
    dataset("in", [text, other, edited])
    shardmill.curate("in", "out", dedup="near")
    assert texts("out") == [text, other]
    assert 0.95 < removed("out")[0]["similarity"] < 1


def test_texts_with_no_words_or_other_vowel_signs_are_not_near_each_other():
    documents = ["...", "!!!", "😀", "", "किताब", "कातिब"]
    dataset("in", [*documents, "..."])
    shardmill.curate("in", "out", dedup="near")
    assert texts("out") == documents


def test_bytes_that_are_no_utf8_part_words():
    from tests.datasets import make_dataset

    tails = [
        b"",
        b"\xff",
        b" \xe2\x82",
        b"\xf4\x90\x80\x80",
        b"\xc0\x80\xe0\x81\x81",
        b"\xed\xa0\x80",
    ]
    make_dataset("in", [list(b"one two" + tail) for tail in tails] + [list(b"one\xe2two")])
    assert len(shardmill.curate("in", "out", dedup="near")) == 1


@pytest.mark.parametrize("run_bytes", [exchange.RUN_BYTES, 3000])
def test_a_large_group_keeps_its_first_and_all_name_it(monkeypatch, run_bytes):
    monkeypatch.setattr(exchange, "RUN_BYTES", run_bytes)
    (text,) = sentences(1, lengths=(60, 60))
    dataset("in", [f"{text} {number // 2}" for number in range(1000)])
    shardmill.curate("in", "out", dedup="near")
    assert texts("out") == [f"{text} 0"]
    assert manifest(Path("out"))["counts"]["removed"] == {
        "exact duplicate": 500,
        "near duplicate": 499,
    }
    near = [line for line in removed("out") if line["reason"] == "near duplicate"]
    assert {line["match"]["document"] for line in near} == {0}


def test_a_document_that_a_filter_removed_takes_no_copy_with_it():
    (text,) = sentences(1, lengths=(60, 60))
    dataset("in", [f"{text} and so on", text])
    shardmill.curate("in", "out", dedup="near", max_doc_tokens=len(text) + 1)
    assert texts("out") == [text]


@pytest.mark.slow
def test_the_same_documents_go_in_every_vocabulary_and_shard_size(styles, fitted):
    documents, items = messy(1200)
    write_jsonl(Path("text.jsonl"), documents), write_jsonl(Path("test.jsonl"), items)
    results = []
    for number, spec in enumerate(["gpt2", "llama", fitted, styles["sentencepiece"]]):
        size = 10 ** (4 + number)
        shardmill.prepare("text.jsonl", f"in{number}", spec, shard_size=size, val_fraction=0.1)
        options = {"dedup": "near", "decontaminate": "test.jsonl", "shuffle": True}
        shardmill.curate(f"in{number}", out := f"out{number}", **options)
        gone = [
            (r["line"], r["reason"], r["match"]["line"], r.get("similarity")) for r in removed(out)
        ]
        results.append((gone, texts(out), manifest(Path(out))["counts"]["text_bytes"]))
    assert len({reason for _, reason, _, _ in results[0][0]}) == 3
    assert results[1:] == results[:-1]
    assert results[0][2] == sum(len(text.encode()) for text in texts(out) + texts(out, "val"))


def test_many_rounds_of_small_runs_give_the_same_bytes(monkeypatch):
    documents, items = messy(1500)
    dataset("in", documents), write_jsonl(Path("test.jsonl"), items)
    flags = ["--dedup", "near", "--decontaminate", "test.jsonl", "--shuffle"]
    run("shardmill", "curate", "in", "--out", "a", *flags)
    monkeypatch.setattr(exchange, "RUN_BYTES", 20_000)
    monkeypatch.setattr(exchange, "FAN_OUT", 3)
    run("shardmill", "curate", "in", "--out", "b", *flags)
    assert contents(Path("a")) == contents(Path("b"))
