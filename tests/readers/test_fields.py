"""Which part of a record becomes the document."""

import json

import pyarrow as pa
import pytest

from shardmill.errors import ShardmillError
from shardmill.readers import ReadOptions, find_inputs, plan_ranges, read_records
from tests.readers.reading import lines, parquet, read, write

CODE = [
    {"file": "a.py", "code": "pass", "meta": {"stars": 3, "notes": ["x", "y"], "by": {"n": "A"}}},
    {"file": "b.py", "code": "{}", "meta": {"stars": 0, "notes": ["z"], "by": {"n": "B"}}},
]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]


@pytest.fixture(params=["jsonl", "json", "parquet"])
def save(request, tmp_path):
    writers = {
        "jsonl": lines,
        "json": json.dumps,
        "parquet": lambda records: parquet(pa.Table.from_pylist(records)),
    }
    return lambda records: write(tmp_path / f"a.{request.param}", writers[request.param](records))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"text_field": "code"}, ["pass", "{}"]),
        ({"text_field": "CODE"}, ["pass", "{}"]),
        ({"text_field": "meta.by.n"}, ["A", "B"]),
        ({"text_field": "meta.notes[-1]"}, ["y", "z"]),
        ({"text_field": "meta.notes.1"}, ["y"]),
        ({"template": r"// File: {file}\n{code}"}, ["// File: a.py\npass", "// File: b.py\n{}"]),
        ({"template": "{{{meta.stars}}} {meta.notes}"}, ['{3} ["x", "y"]', '{0} ["z"]']),
    ],
)
def test_named_fields(save, options, expected):
    assert read(save(CODE), **options).texts == expected


def test_a_template_over_csv(tmp_path):
    path = write(tmp_path / "a.csv", "Question;Answer\nWhy?;007\n")
    assert read(path, template="{question} {answer}").texts == ["Why? 007"]


def test_the_only_string_of_a_wrapper_is_not_the_text(tmp_path):
    path = write(tmp_path / "a.json", json.dumps({"version": "1.1", "data": CODE}, indent=1))
    with pytest.raises(ShardmillError, match="records inside 'data'"):
        read(path)


def test_text_comes_before_content(save):
    assert read(save([{"content": "no", "url": "no", "Text": "yes"}])).texts == ["yes"]


@pytest.mark.parametrize(
    ("records", "options", "problem"),
    [
        (CODE, {}, "--text-field or --template from: file, code, meta.stars, meta.notes, meta.by"),
        (CODE, {"text_field": "body"}, "no field 'body'. Its fields: file, code"),
        (CODE, {"template": "{code.__class__}"}, "no field 'code.__class__'"),
        (CODE, {"template": "{code"}, "a brace as {{"),
        (CODE, {"template": "{code!r}"}, "more than names"),
        (CODE, {"template": "code"}, "names no field"),
        (CODE, {"text_field": "meta.stars"}, "1: 'meta.stars' holds a number"),
        (CODE, {"chat": True}, "--chat needs a field 'messages'"),
        ([{"url": "http://a", "n": 1}], {}, "cannot tell which field"),
        ([{"version": "1.1", "data": CODE}] * 2, {"text_field": "data"}, "'data' holds a list"),
        ([{"id": "a", "messages": CHAT}], {}, "add --chat"),
    ],
)
def test_doubt_is_an_error(save, records, options, problem):
    with pytest.raises(ShardmillError, match=problem):
        read(save(records), **options)


@pytest.mark.parametrize(
    "options",
    [{"template": "{a}", "text_field": "a"}, {"separator": ""}, {"on_error": "ignore"}],
)
def test_options_that_make_no_sense(options):
    with pytest.raises(ShardmillError):
        ReadOptions(**options)


@pytest.mark.parametrize(
    "record",
    [
        {"messages": CHAT},
        {"messages": json.dumps(CHAT)},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]},
        {"messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in CHAT]},
    ],
)
def test_conversations_come_in_one_form(save, record):
    [text] = read(save([record]), chat=True).texts
    assert json.loads(text) == CHAT


def test_a_system_column_opens_the_conversation(save):
    [text] = read(save([{"system": "Be brief", "messages": CHAT}]), chat=True).texts
    assert json.loads(text) == [{"role": "system", "content": "Be brief"}, *CHAT]


@pytest.mark.parametrize(
    ("message", "problem"),
    [
        ({"role": "user"}, "has no text"),
        ({"content": "Hi"}, "has no 'role'"),
        ({"role": "user", "content": [{"type": "image"}]}, "has a part that is not text"),
        ({"role": "assistant", "content": "", "tool_calls": [{"id": "1"}]}, "has tool calls"),
    ],
)
def test_a_broken_message_is_named(save, message, problem):
    with pytest.raises(ShardmillError, match=f"1: message 1 {problem}"):
        read(save([{"messages": [message]}]), chat=True)


def test_whole_records(save, tmp_path):
    files = find_inputs([save(CODE), write(tmp_path / "b.txt", "words")])
    ranges = plan_ranges(files, ReadOptions(), range_bytes=50)
    batches = [batch for file_range in ranges for batch in read_records(file_range, ReadOptions())]
    assert [record for batch in batches for record in batch] == [*CODE, {"text": "words"}]


def test_files_that_differ_take_the_first_listed_field_that_they_have(tmp_path):
    (tmp_path / "a.csv").write_text("title,body\nOne,first\n")
    (tmp_path / "b.jsonl").write_text('{"content": "second", "text": "no"}\n')
    assert read(tmp_path, text_field="body,content,text").texts == ["first", "second"]
