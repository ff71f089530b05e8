import random
import unicodedata
from pathlib import Path

import pytest

import shardmill
from shardmill.jobs.passes import exchange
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
    rng, count = random.Random(1), 200 if threshold is None else 100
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


@pytest.mark.parametrize("family", [10, 400])
def test_a_template_hides_no_copy_near_the_threshold(family):
    rng, templates = random.Random(3), sentences(40, lengths=(300, 300))
    pages = [f"{templates[n // family]} {own}" for n, own in enumerate(sentences(400, 4, (50, 50)))]
    # Most of what a page has of its own is replaced, or more is added.
    copies = [" ".join(page.split()[:-36] + words(rng, 36)) for page in pages[::4]]
    copies += [" ".join([page, *words(rng, 80)]) for page in pages[1::4]]
    assert 0.8 < jaccard(pages[0], copies[0]) <= jaccard(pages[1], copies[100]) < 0.83
    dataset("in", pages + copies)
    shardmill.curate("in", "out", dedup="near")
    assert texts("out")[:400] == pages and len(removed("out")) >= 0.95 * len(copies)


@pytest.mark.parametrize("spill_bytes", [exchange.SPILL_BYTES, 3000])
def test_a_shared_prompt_makes_no_copies_but_a_changed_date_or_footer_does(
    monkeypatch, spill_bytes
):
    monkeypatch.setattr(exchange, "SPILL_BYTES", spill_bytes)
    prompt, article, notice = sentences(3, lengths=(325, 325))
    pages = [f"{prompt} {own}" for own in sentences(40, 1, (15, 30))]
    assert jaccard(*pages[:2]) > 0.8
    footed = [f"{article}\n{footer}" for footer in sentences(9, 2, (20, 20))]
    dated = [f"Updated on {day} May {1990 + day}. {notice}" for day in range(1, 30)]
    dataset("in", [*pages, *footed, *dated, pages[30].upper()], [f"{pages[35]} too"])
    shardmill.curate("in", "out", dedup="near")
    assert texts("out") == [*pages[:35], *pages[36:], footed[0], dated[0]]


def test_a_much_copied_article_goes_whatever_its_footers():
    [article] = sentences(1, lengths=(1000, 1000))
    pages = [f"{article}\n{footer}" for footer in sentences(40, 2, (20, 20))]
    dataset("in", pages)
    shardmill.curate("in", "out", dedup="near")
    assert texts("out") == pages[:1]


def test_symbols_and_tone_marks_count():
    documents = [
        *(f"12 {sign} 4" for sign in "+-*/<>:"),
        *(f"I write {name} at work" for name in ("C", "C++", "C#")),
        *(f"{word} tôi ở đây" for word in ("ma", "má", "mà", "mả", "mã", "mạ")),
        *(f"if a {sign} b" for sign in ("=", "==", "!=", "≠")),
        *("x is 5", "x is -5", "x is $5", "x is 5%", "(1 + 2) * 3", "1 + (2 * 3)"),
        *("close { [ <", "close [ { <", "かき", "かぎ", "ไม่", "ไม้", "so 😀", "so 😡"),
    ]
    dataset("in", documents)
    shardmill.curate("in", "out", dedup="near")
    assert texts("out") == documents


def test_wrapping_case_and_typography_do_not_count():
    text = '"It\'s 3 - 1, so x = -2," she said -- and left (at last)... for good.'
    copies = [
        text.replace(" ", "\r\n"),
        text.upper().replace(".", "!"),
        "\u201cIt\u2019s 3 \u2013 1, so x = \u22122,\u201d she said\u2014"
        "and left, at last\u2026 for good",
    ]
    dataset("in", [text, *copies])
    shardmill.curate("in", "out", dedup="near", similarity=1)
    assert texts("out") == [text]


@pytest.mark.parametrize(
    ("alphabet", "gap"),
    [("01", " "), ("01", " | "), ("0" * 19 + "1", ","), ("#.", ""), ("# ", " "), (".-", " "),
     ("ACGT", " "), ("ACGT", ""), ("0123456789", " "), ("黑白", "")],
)  # fmt: skip
def test_a_small_alphabet_makes_no_copies_and_hides_none(alphabet, gap):
    rng, (prompt,) = random.Random(0), sentences(1, lengths=(300, 300))

    def table(rows):
        return "\n".join(gap.join(rng.choices(alphabet, k=20)) for _ in range(rows))

    documents = [table(40) for _ in range(40)] + [f"{prompt}\n{table(15)}" for _ in range(30)]
    dataset("in", [*documents, f"Table 2\n{documents[7]}"])
    shardmill.curate("in", "out", dedup="near")
    assert texts("out") == documents


def conversations(pairs, val=()):
    """Only the second text of each pair is trained on."""
    masks = [[0] * (len(prompt) + 1) + [1] * len(reply) for prompt, reply in pairs]
    dataset("in", [" ".join(pair) for pair in pairs], val, masks=masks)
    shardmill.curate("in", "out", dedup="near")
    return [line["document"] for line in removed("out")]


@pytest.mark.parametrize("count", [3, 60])
def test_conversations_are_copies_only_if_what_is_trained_on_is_alike_too(count):
    (system,), questions = sentences(1, lengths=(325, 325)), sentences(count, 1, (5, 9))
    replies = sentences(count, 2, (25, 30))
    pairs = [(f"{system} {a}", b) for a, b in zip(questions, replies, strict=True)]
    pairs += [(f"{system} Is {number} prime?", "No, it is not.") for number in range(count)]
    pairs += [(f"{system} Is 1 prime?", "Yes, it is."), (sentences(1, 3)[0], replies[0])]
    copies = [
        (pairs[2][0].upper(), f"{pairs[2][1]} Thanks"),
        (f"Monday {pairs[1][0]}", pairs[1][1]),
        (f"{system} is 2 prime", "no it is not"),
    ]
    assert conversations(pairs + copies) == [len(pairs) + n for n in range(3)]


def test_the_same_text_with_another_mask_is_no_copy_unless_val_has_it():
    a, b, c, held = sentences(4)
    pairs = [(f"{a} {b}", c), (a, f"{b} {c}"), (a, f"{b} {c}"), (a, held)]
    assert conversations(pairs, [f"{a} {held}"]) == [2, 3]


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
    forms += [text.upper(), text.lower(), f"\ufeff«{text[:2]}\u00ad{text[2:]}»…\ufe0f"]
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


@pytest.mark.parametrize("spill_bytes", [exchange.SPILL_BYTES, 3000])
def test_a_large_group_keeps_its_first_and_all_name_it(monkeypatch, spill_bytes):
    monkeypatch.setattr(exchange, "SPILL_BYTES", spill_bytes)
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
    documents, items = messy(600)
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


def test_the_same_conversations_go_in_every_vocabulary(styles, fitted):
    (system,), questions, replies = (sentences(n, n, (99, 99)) for n in (1, 9, 10))
    pairs = [*zip(questions, replies, strict=False), (f"{questions[0]} now", replies[0].upper())]
    pairs += [(questions[1], "Yes"), (f"{questions[1]} now", "Yes")]
    roles = ("system", "user", "assistant")
    rows = [
        {
            "messages": [
                {"role": a, "content": b} for a, b in zip(roles, (system, *pair), strict=True)
            ]
        }
        for pair in pairs
    ]
    for spec in (fitted, styles["sentencepiece"]):
        shardmill.prepare(rows, "in", spec, chat=True, val_fraction=0, overwrite=True)
        shardmill.curate("in", "out", dedup="near", overwrite=True)
        assert [line["document"] for line in removed("out")] == [9]


def test_many_rounds_of_small_spill_files_give_the_same_bytes(monkeypatch):
    documents, items = messy(700)
    dataset("in", documents), write_jsonl(Path("test.jsonl"), items)
    flags = ["--dedup", "near", "--decontaminate", "test.jsonl", "--shuffle"]
    run("shardmill", "curate", "in", "--out", "a", *flags)
    monkeypatch.setattr(exchange, "SPILL_BYTES", 20_000)
    monkeypatch.setattr(exchange, "FAN_OUT", 3)
    run("shardmill", "curate", "in", "--out", "b", *flags)
    assert contents(Path("a")) == contents(Path("b"))
