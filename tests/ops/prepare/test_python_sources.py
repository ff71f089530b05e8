"""`prepare` on lists, generators and `datasets` objects."""

import itertools
import json
import os
import re
import shutil
import tracemalloc
from pathlib import Path
from types import MappingProxyType

import datasets
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, strategies

import shardmill
from shardmill import ShardmillError
from tests.commands import contents, manifest, stream, write_jsonl
from tests.references import expected, prose, texts

pytestmark = pytest.mark.usefixtures("inline_workers")
DOCUMENTS = prose(40)


@pytest.fixture
def prepare(fitted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("shardmill.ops.prepare.python_source.CHUNK_BYTES", 1000)  # several tasks
    defaults = {"tokenizer": shardmill.load_tokenizer(fitted), "val_fraction": 0}
    return lambda source, out="out", **more: shardmill.prepare(source, out, **defaults | more)


def test_a_bad_setting_takes_no_row_from_an_iterator(prepare):
    rows = iter(DOCUMENTS)
    with pytest.raises(ShardmillError):
        prepare(rows, delimiter="<|no such token|>")
    assert len(prepare(rows)) == len(DOCUMENTS)


def texts_of(data):
    return [data.text(number) for number in range(len(data))]


def one_dict_reused(documents):
    row = {"meta": {}}
    for row["meta"]["body"] in documents:
        yield row


@given(documents=strategies.lists(texts | strategies.just("\ud800 a"), min_size=1, max_size=30))
def test_the_same_documents_give_the_same_shards_in_any_form(prepare, documents):
    documents = [*documents, "", "a\nline"]
    rows = [{"id": str(number), "text": text} for number, text in enumerate(documents)]
    forms = [write_jsonl(Path("data.jsonl"), documents), documents, iter(rows)]
    forms += [tuple(map(MappingProxyType, rows)), np.array(documents, object)]
    forms += [one_dict_reused(documents)]
    results = []
    for form in forms:
        prepare(form, shard_size=200, val_tokens=1, val_fraction=None, overwrite=True)
        counts = manifest(Path("out"))["counts"] | {"source_checksum": None}
        results.append((contents(Path("out"), "*.bin"), counts))
    assert results == results[:1] * len(forms)


VIEWS = {
    "whole": lambda d: d,
    "slice": lambda d: d.select(range(5, 20)),
    "shuffled": lambda d: d.shuffle(seed=1).select([3, 3, 1, 30]),
    "filtered": lambda d: d.filter(lambda row: row["n"] % 3 == 0),
    "renamed": lambda d: d.remove_columns("text").rename_column("title", "text"),
    "joined": lambda d: datasets.concatenate_datasets([d.take(3), d.sort("title"), d]),
    "numpy": lambda d: d.with_format("numpy"),
    "hidden": lambda d: d.with_format(columns=["title"]),
    "transform": lambda d: d.with_transform(lambda b: {"text": [t.upper() for t in b["text"]]}),
    "iterable": lambda d: d.to_iterable_dataset().skip(4),
}


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("view", VIEWS)
def test_a_dataset_gives_the_rows_that_it_shows(prepare, view, on_disk):
    columns = {"text": DOCUMENTS, "title": [f"title {n}" for n in range(40)], "n": range(40)}
    dataset = datasets.Dataset.from_dict(columns)
    if on_disk:
        dataset.save_to_disk("saved", num_shards=3)
        dataset = datasets.load_from_disk("saved")
    dataset = VIEWS[view](dataset)
    shown, before = [row.get("text", row.get("title")) for row in dataset], contents(Path())
    assert texts_of(prepare(dataset)) == shown
    shutil.rmtree("out")
    assert contents(Path()) == before


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (datasets.DatasetDict(test=datasets.Dataset.from_dict({})), r"source\['test'\]"),
        ({"text": ["a b"]}, "iterates over columns"),
        (pa.table({"text": ["a b"]}), "iterates over columns"),
        (pa.table({"text": ["a b"]}).to_pandas(), "iterates over columns"),
        ({"a b", "c d"}, "order varies"),
        (b"a.jsonl", "is not a path"),
        (None, "is not a path"),
        ([], "has no rows"),
        ("A text, which is no file.", "no such file"),
        (["a.jsonl", "typo"], "'a.jsonl' is a path, and 'typo' is not"),
        (["my b.jsonl", "my c"], "there is no file 'my b.jsonl'"),
        (["corpus", "more"], "there is no file or folder 'corpus'"),
        (["/data/my corpus"], "there is no file or folder"),
        ([Path("a.jsonl"), "a b"], "a b: no such file"),
        (iter(["a.jsonl"]), "yields paths"),
        (iter([Path("a.jsonl")]), "yields paths"),
        (["a b", ["c d"]], "<source>, row 2: expected an object"),
        ([{"a": "b c", "d": "e f"}], "Choose with text_field or template"),
    ],
)
def test_a_source_that_could_be_misread_is_refused(prepare, source, message):
    write_jsonl(Path("a.jsonl"), ["a b"])
    with pytest.raises(ShardmillError, match=message):
        prepare(source)


def test_a_list_is_of_paths_if_they_all_exist_and_of_texts_if_none_could(prepare):
    write_jsonl(Path("a.jsonl"), ["first"])
    write_jsonl(Path("my folder/b.jsonl"), ["second"])
    write_jsonl(Path("stdlib/c.jsonl"), ["third"])
    for source, documents in [
        (["*.jsonl", "my folder"], ["first", "second"]),
        (Path("stdlib"), ["third"]),
        (["One text.", "What?"], None),
        (["a.jsonl", "two\nlines"], None),
        (["日本語", "中文"], None),
    ]:
        assert texts_of(prepare(source, overwrite=True)) == (documents or source)


def test_an_endless_source_stops_at_max_tokens_in_flat_memory(prepare, fitted, monkeypatch):
    monkeypatch.setattr("shardmill.ops.prepare.python_source.CHUNK_BYTES", 30_000)

    def peak(limit):
        endless = (f"{n} {DOCUMENTS[n % 40]}" for n in itertools.count())
        tracemalloc.start()
        try:
            data = prepare(endless, max_tokens=limit, shard_size="50k")
            assert limit - 1000 < data.num_tokens <= limit
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
            assert stream(Path("out"))[:500] == expected(fitted, first)[:500]
            shutil.rmtree("out")

    first = [f"{n} {text}" for n, text in enumerate(DOCUMENTS)]
    peak(1000)  # which loads the engine
    small = peak(200_000)
    # The text is over 1.5 MB more. Twice, since Python's table of interned names may grow in one.
    assert min(peak(800_000), peak(800_000)) < small + 500_000


def failing_after(documents):
    yield from documents
    raise ConnectionError


@pytest.mark.parametrize("workers", [1, 3])
def test_an_iterable_resumes_only_with_the_same_rows(prepare, capsys, workers):
    documents, flags = prose(1300, words=5), {"shard_size": 2000, "workers": workers}
    prepare(documents, "unbroken", **flags)
    with pytest.raises(ConnectionError):
        prepare(failing_after(documents[:1200]), **flags)
    for other in ([*documents[:300], "a b", *documents[301:]], documents[:300], documents[1:]):
        with pytest.raises(ShardmillError, match="unfinished job: <source> has changed"):
            prepare(iter(other), **flags)
    prepare(iter(documents), **flags)
    assert "resuming out" in capsys.readouterr().err
    assert contents(Path("out")) == contents(Path("unbroken"))


def test_work_that_was_done_out_of_turn_is_checked_before_any_is_added(prepare):
    documents = [f"{number:4} " + "a " * 20 for number in range(1300)]  # 23 to a task
    with pytest.raises(ConnectionError):
        prepare(failing_after(documents[:1200]))
    (journal,) = Path("out/.shardmill/journal").iterdir()
    lines = journal.read_text().splitlines(keepends=True)
    journal.write_text("".join(line for line in lines if json.loads(line)["step"]["id"][0] != 2))
    with pytest.raises(ShardmillError, match="has changed"):
        prepare([text.replace("  50 a", "  50 b") for text in documents])
    assert texts_of(prepare(documents)) == documents


def test_a_lost_scratch_file_is_made_again_unless_the_rows_are_gone(prepare):
    documents = prose(1300, words=5)
    with pytest.raises(ConnectionError):
        prepare(failing_after(documents[:1200]))
    os.remove("out/.shardmill/parts/3-0-train")
    with pytest.raises(ShardmillError, match="Start afresh with overwrite=True"):
        prepare(iter(documents))
    assert texts_of(prepare(documents)) == documents


def test_overwrite_starts_an_unfinished_job_afresh(prepare):
    documents = prose(1300, words=5)
    with pytest.raises(ConnectionError):
        prepare(failing_after(documents[:1200]))
    documents[300] = "another text"
    assert texts_of(prepare(iter(documents), overwrite=True)) == documents


def test_a_finished_dataset_is_reused_only_for_the_same_rows_and_choices(prepare, capsys):
    documents = [f"{number:2} " + "a" * 97 for number in range(40)]  # tasks end with the last row
    prepare(documents)
    before, used_up = contents(Path("out")), iter(documents)
    prepare(used_up)
    assert "nothing to do" in capsys.readouterr().err
    for other in (documents[:30], [*documents, "a b"], [*documents[:-1], "a b"]):
        with pytest.raises(ShardmillError, match=r"another dataset.*overwrite=True"):
            prepare(other)
    with pytest.raises(ShardmillError, match="another dataset"):
        prepare(documents, filter=lambda row: not row["text"].startswith("35"))
    with pytest.raises(ShardmillError, match="only once"):
        prepare(used_up, overwrite=True)
    assert contents(Path("out")) == before


def test_an_endless_source_is_known_again_and_gets_a_default_folder(prepare, capsys):
    for documents in (DOCUMENTS, DOCUMENTS, DOCUMENTS[::-1]):
        data = prepare(itertools.cycle(documents), None, max_tokens="20k")
    assert capsys.readouterr().err.count("nothing to do") == 1
    assert len(os.listdir("shards")) == 2
    assert re.fullmatch("data-fitted-[0-9a-f]{6}", data.path.name)


def test_bad_rows_are_named_and_counted(prepare):
    rows = [*({"text": text} for text in DOCUMENTS), {"text": 7}, None, {"text": "the last"}]
    with pytest.raises(ShardmillError, match=r'<source>, row 41: .*on_error="skip"'):
        prepare(rows)
    assert prepare(rows, on_error="skip").origin(-1) == "<source>, row 43"
    assert manifest(Path("out"))["counts"]["skipped"] == {"malformed": 1, "null": 1}
    assert json.loads(Path("out/skipped.jsonl").read_text())["row"] == 41


def test_the_nulls_that_arrow_adds_reach_no_template(prepare):
    def row(arguments):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        messages = [{"role": "user", "content": "Go"}, {"role": "assistant", "tool_calls": [call]}]
        return {"messages": messages, "tools": [{"name": "f", "parameters": arguments}]}

    rows = [row({"a": "1"}), row({"b": "2"})]
    table = datasets.Dataset(pa.Table.from_pylist(rows))
    assert table[0] != rows[0]
    for out, source in {"table": table, "rows": rows}.items():
        data = prepare(source, out, chat=True)
        assert '"arguments": {"b": "2"}}' in data.text(1) and "null" not in data.text(0)
    assert '{"a": null}' in prepare([row({"a": None})], "meant", chat=True).text(0)


def test_conversations_give_what_their_file_gives(prepare):
    turns = [
        [{"role": "user", "content": a}, {"role": "assistant", "content": b}]
        for a, b in itertools.pairwise(DOCUMENTS)
    ]
    Path("data.jsonl").write_text("\n".join(json.dumps({"messages": t}) for t in turns))
    for out, source in {"a": "data.jsonl", "b": turns}.items():
        prepare(source, out, chat=True)
    for pattern in ("*.bin", "index/*.mask"):
        assert contents(Path("a"), pattern) == contents(Path("b"), pattern) != {}
