"""`prep --columns` keeps fields beside the shards."""

import csv
import datetime
import shutil
from pathlib import Path

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import shardmill
from shardmill.errors import ShardmillError
from shardmill.jobs import tasks
from shardmill.ops.prepare import python_source
from shardmill.shards import columns as column_files
from tests.commands import contents, manifest, refused, run, states_during
from tests.crawls import write_wet
from tests.curating import lines, texts, write_rows
from tests.datasets import byte_tokenizer
from tests.marks import soak
from tests.servers import http_server, s3_server

ROWS = [
    {
        "text": f"Page {n}." + " Flour." * (n % 9),
        "URL": f"https://example.org/{n}",
        "n": n - 5,
        "score": None if n % 7 == 0 else n / 4,
        "zip": f"{n * 500:05}",
        "ok": n % 2 == 0,
    }
    for n in range(60)
]
NAMES = ["url", "n", "score", "zip", "ok"]
BY_TEXT = {row["text"]: dict(zip(NAMES, list(row.values())[1:], strict=True)) for row in ROWS}


@pytest.fixture(autouse=True)
def small_tasks(inline_workers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tasks, "_SMALLEST_TASK", 1500)
    monkeypatch.setattr(python_source, "CHUNK_BYTES", 1500)


def prepare(source, columns, out="out", **options):
    options = {"tokenizer": byte_tokenizer(), "shard_size": 700, "val_fraction": 0} | options
    return shardmill.prepare(source, out, columns=columns, **options)


def by_text(folder):
    found = {}
    for split in shardmill.info(folder).splits:
        rows = shardmill.open(folder, split).columns().to_pylist()
        found |= zip(texts(folder, split), rows, strict=True)
    return found


def write_csv(path, rows):
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def source_in(form, rows):
    table = pa.Table.from_pylist(rows)
    match form:
        case "jsonl":
            return write_rows("rows.jsonl", rows)
        case "csv":
            return write_csv("rows.csv", rows)
        case "parquet":
            pq.write_table(table.set_column(1, "URL", table["URL"].dictionary_encode()), "rows.pq")
            return "rows.pq"
        case "arrow":
            large = table.set_column(1, "URL", table["URL"].cast(pa.large_string()))
            pyarrow.feather.write_feather(large, "rows.arrow")
            return "rows.arrow"
        case "dataset":
            import datasets

            return datasets.Dataset(table)
    return iter(rows)


def assert_one_table(folder, count):
    """Return the one schema of all files, which pandas and DuckDB read as a table."""
    files = sorted(Path(folder, "columns").iterdir())
    assert len(files) == len(manifest(Path(folder))["shards"])
    (schema,) = {pq.read_schema(file) for file in files}
    assert len(pd.read_parquet(f"{folder}/columns")) == count
    assert duckdb.sql(f"select count(*) from '{folder}/columns/*.parquet'").fetchall() == [(count,)]
    return schema


@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet", "arrow", "dataset", "iterator"])
def test_every_form_gives_the_same_columns(form):
    prepare(source_in(form, ROWS), NAMES, val_fraction=0.2)
    assert by_text("out") == BY_TEXT
    types = list(map(str, assert_one_table("out", len(ROWS)).types))
    assert types == ["string", "int64", "double", "string", "bool"]
    assert shardmill.info("out").columns == dict(zip(NAMES, types, strict=True))


@pytest.mark.parametrize("form", ["jsonl", "iterator"])
def test_rows_stay_with_their_documents_when_others_are_left_out(form):
    odd = {3: {"text": ""}, 11: {"text": None}, 20: {"split": "test"}}
    rows = [row | odd.get(n, {}) for n, row in enumerate(ROWS)]
    source = write_rows("rows.jsonl", rows) if form == "jsonl" else rows
    limits = {"val_fraction": None, "val_tokens": 130, "max_tokens": 1200, "shard_size": 50}
    data = prepare(source, ["n"], where="n != 9", filter=lambda row: row["n"] % 10 > 0, **limits)
    val = shardmill.open("out", "val")
    numbers = [*val.columns()["n"].to_pylist(), *data.columns()["n"].to_pylist()]
    kept = [n - 5 for n in range(60) if n not in (3, 11, 14, 20) and n % 10 != 5]
    assert numbers == kept[: len(numbers)] and 20 < len(numbers) < len(kept)
    assert texts("out") == [ROWS[n + 5]["text"] for n in numbers[len(val) :]]


def test_a_refused_conversation_takes_its_row_along():
    refuses = "{% if messages[0].content == '2' %}{{ raise_exception('no') }}{% endif %}"
    turns = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}"
    prompt = "{% if add_generation_prompt %}assistant: {% endif %}"
    Path("chat.jinja").write_text(refuses + turns + prompt)
    reply = {"role": "assistant", "content": "Yes."}
    talks = [[{"role": "user", "content": str(n)}, reply] for n in range(4)]
    rows = [*({"messages": talks[n], "n": n} for n in range(3)), talks[3]]
    chat = {"chat": True, "chat_template": "chat.jinja", "on_error": "skip"}
    data = prepare(write_rows("chat.jsonl", rows), ["n"], **chat)
    assert data.columns()["n"].to_pylist() == [0, 1, None]


def test_nested_fields_and_partition_folders():
    row = {"text": "a", "Meta": {"Tags": ["x", "y"], "a b": 1}, "raw": '{"id": "7"}', "a-b": 2}
    Path("in/year=2020").mkdir(parents=True)
    pq.write_table(pa.Table.from_pylist([row]), "in/year=2020/0.parquet")
    names = ["meta.tags[-1]", "meta.`a b`", "raw.id", "a-b", "year"]
    assert prepare("in", names).columns().to_pylist() == [
        {"meta.tags.-1": "y", "meta.a b": 1, "raw.id": "7", "a-b": 2, "year": 2020}
    ]


# For each column: its first values, its last one, and the two as they are stored.
LATE = {
    "null": (None, "a", None, "a"),
    "fraction": (1, 0.5, 1.0, 0.5),
    "word": (1, "a", "1", "a"),
    "truth": (True, 2, "true", "2"),
    "wide": (1, 2**60 + 1, 1, 2**60 + 1),
    "wide_fraction": (2**60 + 1, 0.5, str(2**60 + 1), "0.5"),
    "huge": (1, 10**30 + 1, "1", str(10**30 + 1)),
    "surrogate": (float("nan"), "a\ud800", None, "a\ufffd"),
    "struct": ({"a": 1, "b": None}, {"b": [], "a": 0.5}, {"a": 1, "b": None}, {"a": 0.5, "b": []}),
    "keys": ({"a": 1}, {"b": "é"}, '{"a": 1}', '{"b": "é"}'),
    "empty": ({"a": 1}, {}, '{"a": 1}', "{}"),
    "items": ([], ["a"], [], ["a"]),
    "wide_items": ([2**60 + 1], [0.5], f"[{2**60 + 1}]", "[0.5]"),
    "nothing": (None, None, None, None),
}


def late_rows():
    return [
        {"text": row["text"], **{name: values[row is ROWS[-1]] for name, values in LATE.items()}}
        for row in ROWS
    ]


@pytest.mark.parametrize("form", ["jsonl", "list"])
def test_a_type_may_change_in_the_last_row(form):
    source = write_rows("rows.jsonl", late_rows()) if form == "jsonl" else late_rows()
    found = prepare(source, list(LATE)).columns().to_pydict()
    assert found == {name: [*[first] * 59, last] for name, (_, _, first, last) in LATE.items()}
    assert_one_table("out", 60)


def test_cells_become_numbers_only_if_all_of_them_are():
    first = {"version": "1.10", "price": "1.10", "country": "NA", "count": "NA", "phone": "+44"}
    last = {"version": "beta", "price": "", "country": "NA", "count": "3", "phone": "+1"}
    rows = [{"text": row["text"], **(last if row is ROWS[-1] else first)} for row in ROWS]
    found = prepare(write_csv("rows.csv", rows), list(first)).columns().to_pylist()
    assert found[0] == first | {"price": 1.1, "count": None}
    assert found[-1] == last | {"price": None, "count": 3}


@pytest.mark.parametrize("delimiter", [";", "\t"])
def test_a_point_that_may_mark_thousands_is_refused(delimiter):
    table = "text;views;price;ratio\nOne page.;950;1,5;0.25\nAnother page.;1.200;2;1.125\n"
    Path("rows.csv").write_text(table.replace(";", delimiter))
    for flags in (["--columns", "views"], ["--where", "views > 1000"]):
        assert "line 3: the point in views = 1.200" in refused("prep", "rows.csv", *flags)
    found = prepare("rows.csv", ["price", "ratio"]).columns().to_pydict()
    assert found == {"price": ["1,5", "2"], "ratio": [0.25, 1.125]}


def test_a_mix_rounds_no_number():
    prepare([{"text": "a", "id": 2**60 + 1}], ["id"], "a")
    prepare([{"text": "b", "id": 0.5}], ["id"], "b")
    shardmill.curate(["a", "b"], "mix")
    assert by_text("mix") == {"a": {"id": str(2**60 + 1)}, "b": {"id": "0.5"}}


def test_large_values_make_small_row_groups_that_score_can_join(monkeypatch):
    monkeypatch.setattr(column_files, "_GROUP_BYTES", 200)
    data = prepare(ROWS, ["url"], shard_size=None)
    assert pq.ParquetFile(*Path("out/columns").iterdir()).num_row_groups > 5
    shardmill.score(data, {"size": lambda batch: list(map(len, batch))})
    expected = [{"url": row["URL"], "size": len(row["text"])} for row in ROWS]
    assert data[13:41].columns().to_pylist() == expected[13:41]


@pytest.mark.parametrize("step", [5, soak(1)])
def test_a_kill_at_any_moment_gives_the_same_files(step):
    rows = late_rows()[-25:]
    source, names = write_rows("rows.jsonl", rows), ["null", "fraction", "keys"]
    Path("out").mkdir()
    states = states_during(lambda: prepare(source, names, workers=2), Path("out").resolve())
    for state in states[::-step]:
        prepare(source, names, state, workers=1)
        assert contents(state) == contents(Path("out"))


@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet", "dataset"])
def test_a_field_that_no_row_has_is_refused(form, monkeypatch):
    if form != "jsonl":  # a schema tells, so no job starts
        monkeypatch.setattr("shardmill.jobs.run._resume", None)
    with pytest.raises(ShardmillError, match=r"field 'link', which columns .* text, URL, n, score"):
        prepare(source_in(form, ROWS), ["url", "link"])
    assert not Path("out").exists()


def test_fields_joined_by_a_comma_are_told_the_way_out():
    assert "with no comma" in refused("prep", write_csv("a.csv", ROWS), "--columns", "url,n")


def test_a_field_of_only_a_later_file_is_null_before_it():
    sources = [write_csv("a.csv", [{"text": "a b", "n": 1}]), write_csv("b.csv", ROWS[:1])]
    assert prepare(sources, ["url"]).columns()["url"].to_pylist() == [None, ROWS[0]["URL"]]


def test_a_value_that_no_column_can_store_is_a_bad_row():
    with pytest.raises(ShardmillError, match="row 2: 'image' holds a complex"):
        prepare([{"text": "a"}, {"text": "b", "image": 1j}], ["image"])
    table = pa.table({"text": ["a", "b"], "day": pa.array([0, 10**8], pa.date32())})
    pq.write_table(table, "rows.parquet")
    assert "row 2: a date lies outside" in refused("prep", "rows.parquet", "--columns", "day")


@pytest.mark.parametrize("name", ["a.wet", "download"])
def test_a_web_archive_keeps_its_urls(name):
    sources = [write_wet(Path(name), {"https://a.org/": "A page."}), write_rows("b.jsonl", ["b"])]
    assert prepare(sources, ()).columns().to_pydict() == {"url": ["https://a.org/", None]}
    assert "columns" not in manifest(Path("out"))["settings"]


def test_columns_are_a_setting_and_overwriting_leaves_no_file(fitted):
    command = ["prep", write_rows("rows.jsonl", ROWS), "--tokenizer", fitted]
    run(*command)
    assert "columns: url, n" in run(*command, "--columns", "url", "n").out
    (plain,) = (path for path in Path("shards").iterdir() if not (path / "columns").exists())
    (kept,) = set(Path("shards").iterdir()) - {plain}
    assert "url (string), n (int64)" in run("shardmill", "info", kept).out
    assert "--columns was ['url', 'n'], not unset" in refused(*command, "--out", kept)
    run(*command, "--out", kept, "--overwrite", "--columns", "zip")
    assert_one_table(kept, 60)
    run(*command, "--out", kept, "--overwrite")
    assert contents(kept) == contents(plain) and not (kept / "columns").exists()


def test_jsonl_has_the_columns_as_fields():
    day = datetime.date(2024, 2, 1)
    rows = [{"text": row["text"], "n": row["n"], "split": "news", "day": day} for row in ROWS]
    prepare(rows, ["n", "split", "day"], shard_size=333)
    shardmill.convert("out", "back.jsonl", to="jsonl")
    more = {"split": "train", "column_split": "news", "day": "2024-02-01"}
    assert lines("back.jsonl") == [row | more for row in rows]
    shardmill.convert("out/data_train_000002.bin", "part.jsonl", to="jsonl")
    fragment, *whole, _ = lines("part.jsonl")
    assert "n" not in fragment
    assert whole and all(row["text"] == ROWS[row["n"] + 5]["text"] for row in whole)


def test_columns_are_never_taken_for_text():
    Path("work").mkdir()
    pq.write_table(pa.table({"text": ["Real."]}), "work/real.parquet")
    prepare(ROWS, ["text"], "work/x")
    shardmill.convert("work/x", "work/npy", to="npy")
    shardmill.convert("work/x/data_train_000001.bin", "work/one.npy", to="npy")
    for source in ("work", "work/**/*.parquet"):
        assert len(prepare(source, (), overwrite=True)) == 1
    for source in ("work/x/columns", "work/x/*/*.parquet", "work/one.npy.shardmill/columns"):
        assert "has no files to read" in refused("prep", source)


@pytest.mark.soak
def test_a_bucket_gets_the_same_files(monkeypatch):
    source = write_rows("rows.jsonl", late_rows())
    prepare(source, list(LATE))
    with s3_server() as server:
        server.fs.mkdir("bucket")
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        prepare(source, ["word"], "s3://bucket/out")
        prepare(source, list(LATE), "s3://bucket/out", overwrite=True)
        assert by_text("s3://bucket/out") == by_text("out")
        server.fs.get("bucket/out", "copy", recursive=True)
    assert contents(Path("copy")) == contents(Path("out"))


def test_columns_are_read_over_http_and_only_when_asked_for(tmp_path):
    prepare(ROWS, NAMES)
    with http_server(tmp_path) as web:
        assert by_text(f"{web.url}/out") == BY_TEXT
    shutil.rmtree("out/columns")
    with shardmill.Loader("out", seq_len=64, batch_size=2, epochs=1, prefetch=0) as loader:
        assert len(list(loader)) > 10
    assert "columns/data_train_000001.bin" in refused("shardmill", "info", "out")
