import datetime
import decimal
import random
import sqlite3
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill
from shardmill.ops import where as where_module
from tests.commands import contents, manifest, refused, run
from tests.curating import texts, write_rows


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch, inline_workers):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def prep(fitted):
    def command(source, where, *more):
        flags = ["--tokenizer", fitted, "--val-fraction", 0, "--overwrite", "--where", where]
        return "prep", source, "--out", "out", *flags, *more

    return command


def condition(rng, depth=0):
    """One that reads the same in SQL."""
    if depth < 3 and rng.random() < 0.6:
        first, second = condition(rng, depth + 1), condition(rng, depth + 1)
        forms = [f"{first} and {second}", f"{first} or {second}", f"not {first}"]
        return rng.choice(["{}", "({})"]).format(rng.choice(forms))
    operator = rng.choice(["<", "<=", "==", "!=", ">=", ">"])
    return rng.choice(
        [
            f"meta.score {operator} {rng.choice([0.5, -0.25, 1, 0.75])}",
            f"meta.count {operator} {rng.choice([9, 10, 'meta.score'])}",
            f"meta.lang {rng.choice(['==', '!='])} 'en'",
            f"meta.lang {rng.choice(['in', 'not in'])} ('en', 'de')",
            f"meta.count {rng.choice(['in', 'not in'])} (2, 10)",
            f"meta.score is {rng.choice(['null', 'not null'])}",
        ]
    )


@pytest.mark.parametrize("form", ["jsonl", "parquet", "csv", "rows"])
def test_it_keeps_what_sqlite_keeps(form, fitted):
    rng = random.Random(form)
    fields = {
        "score": [-1.5, 0.5, 0.75, 1, None],
        "count": [0, 2, 9, 10, None],
        "lang": ["en", "fr"],
    }
    rows = [
        {"text": f"row {n}", "meta": {key: rng.choice(values) for key, values in fields.items()}}
        for n in range(200)
    ]
    source = {"rows": rows}.get(form, f"a.{form}")
    write_rows(
        "a.jsonl",
        [r | {"meta": {k: v for k, v in r["meta"].items() if v is not None}} for r in rows],
    )
    pq.write_table(pa.Table.from_pylist(rows), "a.parquet")
    pd.json_normalize(rows).to_csv("a.csv", index=False)
    database = sqlite3.connect(":memory:")
    database.execute("create table meta (text, score, count, lang)")
    values = [(row["text"], *row["meta"].values()) for row in rows]
    database.executemany("insert into meta values (?, ?, ?, ?)", values)
    for _ in range(40):
        where = f"text == 'row 0' or {condition(rng)}"
        shardmill.prepare(source, "out", fitted, where=where, val_fraction=0, overwrite=True)
        kept = [text for (text,) in database.execute(f"select text from meta where {where}")]
        assert texts("out") == kept, where
        assert sum(manifest(Path("out"))["counts"]["skipped"].values()) == 200 - len(kept)


@pytest.mark.parametrize(
    "where",
    [
        "0.8 <= score < 1 and ok",
        "score >= 0.9 AND score IS NOT NULL",
        "score == 0.9",
        "class == 'a b' and `word count` > 1e1",
        "meta['dotted.key'] == 1",
        "tags[0] == 'x' and tags.1 == 'y' and tags[-1] != 'x'",
        "'y' in tags",
        "'first' in text and 'fir st' not in text",
        "ok == true",
        "class in ('a b') and year in (2024) and year in ['x', 2024]",
        "tags == ['x', 'y']",
        "tags != []",
        "OK and Meta['Dotted.key'] == 1",
        "year == '2024' and year in [2023, 2024]",
        "price < 1.25",
        "day >= '2024-02-01'",
        "time > '2024-02-01T10:00' and time < '2024-02-02'",
        "größe>1\nor größe<-1",
    ],
)
def test_fields_of_any_name_and_type(prep, where):
    noon = datetime.datetime(2024, 2, 1, 12, tzinfo=datetime.UTC)
    table = {
        "text": ["the first", "the second"],
        "score": pa.array([0.9, 0.7], pa.float32()),
        "ok": [True, False],
        "class": ["a b", "a"],
        "word count": [11, 11],
        "meta": [{"dotted.key": 1}, {"dotted.key": 2}],
        "tags": [["x", "y"], []],
        "year": [2024, 2023],
        "price": [decimal.Decimal("1.20"), decimal.Decimal("1.25")],
        "day": [noon.date(), datetime.date(2024, 1, 31)],
        "time": [noon, noon + datetime.timedelta(1)],
        "größe": [2, 0],
    }
    pq.write_table(pa.table(table), "a.parquet")
    run(*prep("a.parquet", where))
    assert texts("out") == ["the first"]


@pytest.mark.parametrize(
    "where", ["scor > 1", "score > 0 or scor > 1", "not scor", "score == scor"]
)
def test_a_field_that_no_row_has_is_an_error(prep, fitted, where):
    rows = [{"text": "a", "score": 1, "meta": {"lang": "en"}}] * 3
    pq.write_table(pa.Table.from_pylist(rows), "a.parquet")
    wanted = "no row has the field 'scor'.* text, score, meta.lang"
    for source in (write_rows("a.jsonl", rows), "a.parquet", rows):
        with pytest.raises(shardmill.ShardmillError, match=wanted):
            shardmill.prepare(source, "out", fitted, where=where)
        assert not Path("out").exists()


def test_a_field_that_only_the_last_row_has_is_none(prep, monkeypatch):
    monkeypatch.setattr(where_module, "_ROWS_BEFORE_WARNING", 1000)
    write_rows("a.jsonl", [{"text": "filler " * 20}] * 5000 + [{"text": "last", "score": 1}])
    ended = run(*prep("a.jsonl", "score > 0"))
    assert texts("out") == ["last"] and "5,000 with no value to filter by" in ended.out
    assert "warning: no row so far has the field 'score'" in ended.err


def test_a_skipped_row_is_stored_alike_by_the_command_and_the_call(prep, fitted):
    write_rows("a.jsonl", [{"text": "a", "score": 1}, {"text": "b", "score": "high"}])
    keywords = {"where": "score > 0", "val_fraction": 0}
    with pytest.raises(shardmill.ShardmillError, match="line 2: where 'score > 0' cannot compare"):
        shardmill.prepare("a.jsonl", "called", fitted, **keywords)
    shardmill.prepare("a.jsonl", "called", fitted, on_error="skip", **keywords)
    run(*prep("a.jsonl", "score > 0", "--on-error", "skip"))
    assert contents(Path("called")) == contents(Path("out"))
    assert "--where 'score > 0' cannot" in Path("out/skipped.jsonl").read_text()


def test_values_that_cannot_be_compared_name_their_row(prep):
    write_rows("a.jsonl", [{"text": "a", "score": 1}, {"text": "b", "score": "high"}])
    assert "a.jsonl, line 2: --where 'score > 0' cannot compare 'high' (text) with 0" in refused(
        *prep("a.jsonl", "score > 0")
    )
    pq.write_table(
        pa.table({"text": ["a"], "day": [datetime.date(2024, 2, 2)], "tags": [["a"]]}), "b.parquet"
    )
    for where in ("day != '2024/02/02'", "text != 5", "text not in [5]", "tags in ['a']"):
        assert "cannot compare" in refused(*prep("b.parquet", where))
    assert "1 filter error" in run(*prep("a.jsonl", "score > 0", "--on-error", "skip")).out


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("__import__('os').mkdir('made') == 1", "is no condition|something other than"),
        ("open('made', 'w') == 1", "something other than"),
        ("len(text) > 3", "something other than"),
        ("score + 1 > 3", "something other than"),
        ("[x for x in text] == 1", "is no condition"),
        ("f'{text}' == 'a'", "is no condition"),
        ("score = 1", "has = for =="),
        ("score > 1 && score < 3", "is no condition"),
        ("text in [en, de]", "has en in a list"),
        ("1 < 2", "names no field"),
        ("", "is no condition"),
        ("(" * 9999, "is no condition"),
        ("not " * 9999 + "score", "is no condition"),
    ],
    ids=lambda value: value[:30],
)
def test_anything_else_is_refused_and_never_run(fitted, where, message):
    with pytest.raises(shardmill.ShardmillError, match=message):
        shardmill.prepare([{"text": "a", "score": 1}], "out", fitted, where=where)
    assert not list(Path().iterdir())


def test_it_comes_before_a_filter_and_counts_as_a_setting(fitted):
    write_rows("a.jsonl", [{"text": f"row {n}", "n": n, "m": n} for n in range(6)])
    options = {"tokenizer": fitted, "filter": lambda row: 6 % row["m"] == 0, "val_fraction": 0}
    shardmill.prepare("a.jsonl", "out", where="n > 1", **options)
    assert texts("out") == ["row 2", "row 3"]
    with pytest.raises(shardmill.ShardmillError, match="where was 'n > 1', not 'n > 2'"):
        shardmill.prepare("a.jsonl", "out", where="n > 2", **options)
    paths = {
        shardmill.prepare("a.jsonl", where=where, **options).path for where in ("n > 1", "n > 2")
    }
    assert len(paths) == 2


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_a_field_inside_a_json_string(prep, name):
    metas = ['{"language": "en"}', '{"language": "fi"}', "not JSON", '{"language": "en"}']
    frame = pd.DataFrame({"text": list("abcd"), "meta": metas})
    frame.to_json("a.jsonl", orient="records", lines=True)
    frame.to_csv("a.csv")
    frame.to_parquet("a.parquet")
    run(*prep(name, 'meta.language == "en"'))
    assert texts("out") == ["a", "d"]


def test_partition_folders_are_fields(prep):
    columns = {
        "text": list("abcd"),
        "lang": ["en/us", "fi", None, "en/us"],
        "year": [9, 10, 10, 10],
    }
    pq.write_to_dataset(pa.table(columns), "in", partition_cols=["lang", "year"])
    for where, kept in {'lang == "en/us"': "ad", "year > 9 and lang != null": "bd"}.items():
        run(*prep("in", where))
        assert sorted(texts("out")) == list(kept)
