"""--where and --top choose documents by their columns."""

import math
import random
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardmill
from shardmill.ops.curate import cutoff
from tests.commands import contents, refused, run
from tests.curating import dataset, removed, sentences, texts, write_rows

CURATE = ["shardmill", "curate", "in", "--out", "out"]
TEXTS = sentences(600, lengths=(1, 90))


def tokens(documents):
    return sum(len(text) + 1 for text in documents)


@pytest.fixture
def pages():
    columns = {
        "lang": ["en", "de", None, "en", "fr"],
        "quality": [0.9, 0.8, 0.7, 0.1, 0.0],
        "meta": [{"year": year} for year in (2020, 2021, 2022, 2023, 2024)],
    }
    return dataset("in", ["one", "two", "six", "ten"], ["val"], columns=columns)


@pytest.mark.parametrize(
    ("condition", "kept"),
    [
        ('lang == "en"', ["one", "ten"]),
        ('LANG in ["en", "de"] and quality >= 0.8', ["one", "two"]),
        ("lang == null or meta.year > 2022", ["six", "ten"]),
    ],
)
def test_where_keeps_the_train_documents_that_meet_it(pages, condition, kept):
    shardmill.curate(pages, "out", where=condition)
    assert (texts("out"), texts("out", "val")) == (kept, ["val"])


def test_where_says_why_each_document_went(pages):
    assert "removed 1 not meeting the condition" in run(*CURATE, "--where", 'lang == "en"').out
    assert [(line["document"], line["reason"], line["value"]) for line in removed("out")] == [
        (1, "not meeting the condition", "lang = 'de'"),
        (2, "with no value to filter by", "lang = null"),
    ]
    assert "--where was" in refused(*CURATE, "--where", 'lang == "de"')


@pytest.mark.parametrize("condition", ['"a" in tags', '"k" in meta', "meta.k > 1", "size >= 2"])
def test_where_chooses_as_prep_does_in_columns_of_mixed_types(condition, fitted):
    rows = [
        {"text": "one", "tags": ["ab"], "meta": {"j": "k"}, "size": 1},
        {"text": "two", "tags": ["a", 1], "meta": {"k": 2}, "size": "10"},
    ]
    source = write_rows("rows.jsonl", rows)
    shardmill.prepare(source, "in", fitted, columns=["tags", "meta", "size"], val_fraction=0)
    shardmill.prepare(source, "chosen", fitted, where=condition, val_fraction=0)
    shardmill.curate("in", "out", where=condition)
    assert texts("out") == texts("chosen") == ["two"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--where", "lang == en"], "has no column 'en'. It has 'lang', 'quality', 'meta'"),
        (["--where", "lang > 3"], "in, document 0: --where 'lang > 3' cannot compare 'en'"),
        (["--where", "quality > 0 or meta.yaer > 1"], "no document has the field 'meta.yaer'"),
        (["--top", "qualty:0.1"], "has no column 'qualty'"),
        (["--top", "lang:0.1"], "--top needs numbers, and the column 'lang' holds string"),
        (["--top", "quality"], "'quality' is not a column with a share"),
        (["--top", "quality:10"], "'quality:10' is not a column with a share above 0, up to 1"),
        (
            ["--where", "quality > 1"],
            "no train document would be left (4 not meeting the condition)",
        ),
        (["plain", "--top", "quality:0.5"], "plain has no column 'quality'"),
        (["plain", "--where", "quality > 0"], "plain has no column 'quality'"),
    ],
)
def test_a_choice_that_cannot_be_made_is_refused(pages, flags, message):
    dataset("plain", ["no columns"])
    assert message in refused(*CURATE, *flags)
    run(*CURATE, "--where", "quality > 0")  # the corrected command needs no --overwrite


@pytest.mark.parametrize("share", [0.1, 0.5, 1])
def test_top_is_the_best_documents_that_fit_in_the_share(share):
    rng = random.Random(0)
    scores = [rng.gauss(0, 1) * 10 ** rng.randint(-9, 9) for _ in TEXTS]
    scores[:5] = [math.inf, -math.inf, 0.0, None, math.nan]
    dataset("in", TEXTS, columns={"q": scores}, shard_size=40_000)
    shardmill.curate("in", "out", top={"q": share})

    ranked = sorted((n for n in range(600) if n not in (3, 4)), key=lambda n: -scores[n])
    totals = np.cumsum([len(TEXTS[n]) + 1 for n in ranked])
    best = sorted(np.array(ranked)[totals <= share * tokens(TEXTS)])
    assert texts("out") == [TEXTS[n] for n in best]
    lines = {line["document"]: line for line in removed("out")}
    assert [lines[n]["reason"] for n in (3, 4)] == ["with no value to rank by"] * 2
    assert all(lines[n]["value"] == scores[n] for n in lines if n > 4)


def test_the_best_document_is_kept_even_if_it_is_larger_than_the_share(pages):
    assert "the top 25.0% of the tokens" in run(*CURATE, "--top", "quality:0.1").out
    assert texts("out") == ["one"]


def test_the_summary_says_why_the_top_is_far_short_of_its_share():
    dataset("in", ["best", "long" * 20, "last"], columns={"q": [3, 2, 1], "few": [1, None, None]})
    why = "The next best document is too long to fit in 50%"
    assert f"the top 5.5% of the tokens have q >= 3. {why}" in run(*CURATE, "--top", "q:0.5").out
    for top in ("q:0.95", "few:0.5"):
        assert "too long" not in run(*CURATE, "--top", top, "--overwrite").out


def test_ties_at_the_cutoff_are_taken_from_everywhere():
    grades = [n % 3 for n in range(600)]
    dataset("in", TEXTS, columns={"grade": grades})
    assert "of the tokens have grade >= 1" in run(*CURATE, "--top", "grade:0.5").out
    kept = set(texts("out"))
    assert set(TEXTS[2::3]) <= kept and not set(TEXTS[::3]) & kept
    assert 0 <= tokens(TEXTS) // 2 - tokens(kept) <= max(map(len, TEXTS))
    assert 35 < len(kept & set(TEXTS[1:300:3])) < 65
    shardmill.curate("in", "again", top="grade:0.5", workers=1)
    assert contents(Path("again")) == contents(Path("out"))


def test_top_ranks_whole_numbers_exactly_over_all_sources():
    ids = {"a": [2**62 + n for n in range(9)], "b": [-(2**63), -1, 0, None, 2**62 + 9, 2**53 + 1]}
    for name, own in ids.items():
        dataset(name, [f"{name}{n}" for n in range(len(own))], columns={"id": own})
    shardmill.curate(["a", "b"], "out", top={"id": 0.2})
    assert texts("out") == ["a7", "a8", "b4"]
    shardmill.curate("b", "low", top={"id": 0.7})
    assert texts("low") == ["b1", "b2", "b4", "b5"]


def test_top_is_a_share_of_what_the_filters_leave_in_each_column():
    columns = {"a": [9, 4, 3, 2, 1], "b": [9, 1, 4, 3, 2]}
    dataset("in", ["out", "one", "two", "six", "ten"], columns=columns)
    shardmill.curate("in", "out", where="a < 9", top={"a": 0.75, "b": 0.5})
    assert texts("out") == ["two", "six"]
    assert [line.get("column") for line in removed("out")] == [None, "b", "a"]


KEYS = st.sampled_from([0, 1, 1 << 16, 1 << 48, cutoff.LAST_KEY]) | st.integers(0, cutoff.LAST_KEY)


@given(st.lists(st.tuples(KEYS, st.integers(1, 1 << 23)), min_size=1), st.floats(0, 1.1))
def test_the_cutoff_is_where_sorting_would_put_it(documents, share):
    keys, lengths = zip(*documents, strict=True)
    room = int(share * sum(lengths))
    found = cutoff.fill(lambda: iter([(np.array(keys, np.uint64), np.array(lengths))]), room)
    too_many = [key for key in keys if sum(n for k, n in documents if k <= key) > room]
    key = min(too_many, default=cutoff.LAST_KEY + 1)
    assert found == (key, room - sum(n for k, n in documents if k < key))
