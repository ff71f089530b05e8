"""Which part of a record becomes the document."""

import json

import pyarrow as pa
import pytest

from shardmill.errors import ShardmillError
from shardmill.readers import ReadOptions, find_inputs, plan_ranges, read_records
from shardmill.tokenizer.conversation import Conversation
from tests.readers.reading import lines, parquet, read, write

CODE = [
    {"file": "a.py", "code": "pass", "meta": {"stars": 3, "notes": ["x", "y"], "by": {"n": "A"}}},
    {"file": "b.py", "code": "{}", "meta": {"stars": 0, "notes": ["z"], "by": {"n": "B"}}},
]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]
MASKED = [CHAT[0], CHAT[1] | {"weight": 0}]
TOOL = {"type": "function", "function": {"name": "clock"}}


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


@pytest.mark.parametrize("other", ["content", "Body", "full_text"])
def test_a_teaser_beside_a_body_is_in_doubt(save, other):
    path = save([{"Text": "A teaser", "url": "no", other: "The whole page"}])
    with pytest.raises(ShardmillError, match=f"'Text' or in '{other}'.*--text-field"):
        read(path, on_error="skip")
    assert read(path, text_field=other).texts == ["The whole page"]


@pytest.mark.parametrize("before", [1, 1500])
@pytest.mark.parametrize("range_bytes", [5000, 1 << 20])
@pytest.mark.parametrize(
    "later",
    [{"content": "b"}, {"review": "b"}, {"text": None, "review": "b"}, {"text": "", "body": "b"}],
)
def test_rows_that_move_their_text_stop_the_job(tmp_path, before, range_bytes, later):
    path = write(tmp_path / "a.jsonl", lines([{"text": "a"}] * before + [later] * 5))
    with pytest.raises(ShardmillError, match="--text-field") as refusal:
        read(path, on_error="skip", range_bytes=range_bytes)
    advice = str(refusal.value).split()[-1]
    assert (
        read(path, text_field=advice, range_bytes=range_bytes).texts == ["a"] * before + ["b"] * 5
    )
    assert read(path, text_field="text").texts == ["a"] * before


def test_rows_with_no_text_anywhere_are_only_counted(tmp_path):
    rows = [{"text": "a", "content": "a", "source": "web"}, {"source": "web"}, {"url": "x"}, {}]
    result = read(write(tmp_path / "a.jsonl", lines(rows[:1] * 1000 + rows[1:])))
    assert result.skipped == {"missing field": 3}


def test_conversations_that_move_stop_the_job(tmp_path):
    path = write(tmp_path / "a.jsonl", lines([{"messages": CHAT}, {"conversations": CHAT}]))
    with pytest.raises(ShardmillError, match="no 'messages', but it has 'conversations'"):
        read(path, chat=True)


def test_a_field_inside_a_json_string(save):
    assert read(save([{"meta": '{"body": "a"}'}]), text_field="meta.body").texts == ["a"]


def test_records_in_a_text_file_are_in_doubt(tmp_path):
    path = write(tmp_path / "a.txt", lines([{"text": "a"}, {"text": "b"}]))
    with pytest.raises(ShardmillError, match=r"--text-field.*--separator"):
        read(path)
    assert read(path, text_field="text").texts == ["a", "b"]
    assert read(path, separator="\n").texts == path.read_text().splitlines()


@pytest.mark.parametrize(
    ("records", "options", "problem"),
    [
        (CODE, {}, "--text-field or --template from: file, code, meta.stars, meta.notes, meta.by"),
        (CODE, {"text_field": "body"}, "no field 'body'. Its fields: file, code"),
        (CODE, {"template": "{meta.__class__}"}, "no field 'meta.__class__'"),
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
        ({"role": "assistant", "content": "", "tool_calls": "now()"}, "has 'tool_calls' that"),
        ({"role": "assistant", "content": "Yo", "weight": 0.5}, "has a weight of 0.5"),
        ({"role": "user", "content": [{"type": "image", "value": "a.png"}]}, "has a part that"),
    ],
)
def test_a_broken_message_is_named(save, message, problem):
    with pytest.raises(ShardmillError, match=f"1: message 1 {problem}"):
        read(save([{"messages": [message]}]), chat=True)


def conversations(path, **options):
    return [Conversation.from_text(text) for text in read(path, chat=True, **options).texts]


@pytest.mark.parametrize(
    ("record", "options", "expected"),
    [
        ({"prompt": "Hi", "completion": "Yo"}, {}, CHAT),
        ({"Instruction": "Hi", "input": "", "Output": "Yo", "text": "### Hi"}, {}, CHAT),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, {}, CHAT),
        ({"prompt": "Hi", "messages": CHAT}, {}, CHAT),
        ({"prompt": "Hi", "chosen": CHAT, "rejected": CHAT}, {"text_field": "chosen"}, CHAT),
        ({"prompt": CHAT[:1], "chosen": CHAT[1:]}, {"text_field": "chosen"}, CHAT),
        ({"prompt": "Hi", "chosen": "Yo", "rejected": "No"}, {}, CHAT),
        ({"conversations": CHAT[:1], "chosen": {"from": "gpt", "value": "Yo"}}, {}, CHAT),
        ({"conversations": CHAT[:1], "chosen": json.dumps(CHAT[1]), "rejected": "No"}, {}, CHAT),
        ({"conversations": CHAT[:1], "chosen": CHAT[1:]}, {"text_field": "chosen"}, CHAT),
        ({"messages": CHAT[:1], "chosen": CHAT}, {}, CHAT),
        ({"messages": CHAT[:1], "response": "Yo"}, {}, CHAT),
        ({"messages": CHAT, "chosen": CHAT}, {}, CHAT),
        ({"messages": CHAT, "chosen": "Hello"}, {"text_field": "messages"}, CHAT),
        ({"prompt": "Hi", "answer": "Yo"}, {"text_field": "answer"}, CHAT),
        ({"instruction": "Hi", "output": "Yo", "history": [["Hi", "Yo"]]}, {}, CHAT * 2),
        ({"prompt": "Hi", "completion": "Yo", "label": False}, {}, MASKED),
        ({"prompt": CHAT + CHAT[:1], "completion": CHAT[1:]}, {}, MASKED + CHAT),
        (
            {"instruction": "Add.", "input": "1 1", "output": 2},
            {},
            [{"role": "user", "content": "Add.\n\n1 1"}, {"role": "assistant", "content": "2"}],
        ),
        (
            {"messages": [CHAT[0], CHAT[1] | {"train": False}]},
            {},
            [CHAT[0], MASKED[1] | {"train": False}],
        ),
    ],
)
def test_pairs_and_weights(save, record, options, expected):
    assert conversations(save([record]), **options) == [Conversation(expected)]


def test_pairs_in_a_table(tmp_path):
    path = write(tmp_path / "a.csv", "prompt,completion\nHi,Yo\nHi,\n")
    assert conversations(path) == [Conversation(CHAT)]
    assert read(path, chat=True).skipped == {"empty": 1}


@pytest.mark.parametrize("stored", [[TOOL], json.dumps([TOOL]), [json.dumps(TOOL)]])
def test_whole_messages_and_tools_are_kept(save, stored):
    messages = [
        {"role": "user", "content": "Time?", "name": "Ann"},
        {"role": "assistant", "content": None, "thinking": "Look.", "tool_calls": [TOOL]},
    ]
    plain, rich = conversations(
        save([{"messages": CHAT, "tools": None}, {"messages": messages, "tools": stored}])
    )
    del messages[1]["content"]
    assert (plain, rich) == (Conversation(CHAT), Conversation(messages, {"tools": [TOOL]}))


def test_tools_count_though_no_early_row_has_them(tmp_path):
    rows = [{"messages": CHAT}] * 5000 + [{"messages": CHAT, "tools": [TOOL]}]
    assert conversations(write(tmp_path / "a.jsonl", lines(rows)))[-1].variables["tools"] == [TOOL]


def test_parts_of_reasoning_are_no_part_of_the_content(tmp_path):
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "value": "Yo"}]
    path = write(tmp_path / "a.jsonl", lines([{"messages": [CHAT[1] | {"content": parts}]}]))
    assert conversations(path) == [Conversation([CHAT[1] | {"reasoning_content": "Hm."}])]


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        ({"messages": CHAT, "tools": "a clock"}, "'tools' is not a list of JSON schemas"),
        ({"messages": [{"role": "system", "content": "A"}], "system": "B"}, "'system' differs"),
        ({"prompt": "Hi", "output": "A", "response": "B"}, "name the reply with --text-field"),
        ({"messages": CHAT, "chosen": "Hello"}, "another reply than 'chosen'"),
        ({"prompt": "Hi", "output": "A", "history": "long"}, "'history' is not a list"),
    ],
)
def test_a_field_that_cannot_be_used_is_refused(save, record, problem):
    with pytest.raises(ShardmillError, match=problem):
        read(save([record]), chat=True)


@pytest.mark.parametrize("name", ["input_ids", "tokens", "prompt_token_ids"])
def test_token_ids_are_refused_by_name(save, tmp_path, name):
    row = {name: [464, 3290], "source": "web"}
    table = write(tmp_path / "a.csv", f'{name},source\n"[464, 3290]",web\n')
    for path, chat in [(save([row]), False), (save([row]), True), (table, False)]:
        with pytest.raises(ShardmillError, match=f"holds token ids in '{name}'"):
            read(path, chat=chat)
    assert read(save([row]), text_field="source").texts == ["web"]
    assert read(save([row | {"text": "The dog"}])).texts == ["The dog"]
    assert read(save([{name: [464], "sentence": "The"}])).texts == ["The"]
    assert read(save([{"tokens": 2, "review": "The dog"}])).texts == ["The dog"]


def test_nan_is_null(tmp_path):
    path = write(tmp_path / "a.jsonl", '{"text": NaN}\n{"text": "a", "score": NaN}\n')
    assert (read(path).texts, read(path).skipped) == (["a"], {"null": 1})
    assert read(write(path, '{"text": NaN}\n')).skipped == {"null": 1}


def test_whole_records(save, tmp_path):
    files = find_inputs([save(CODE), write(tmp_path / "b.txt", "words")])
    ranges = plan_ranges(files, ReadOptions(), range_bytes=50)
    batches = [batch for file_range in ranges for batch in read_records(file_range, ReadOptions())]
    assert [record for batch in batches for record in batch.values] == [*CODE, {"text": "words"}]


def test_files_that_differ_take_the_first_listed_field_that_they_have(tmp_path):
    (tmp_path / "a.csv").write_text("title,body\nOne,first\n")
    (tmp_path / "b.jsonl").write_text('{"content": "second", "text": "no"}\n')
    assert read(tmp_path, text_field="body,content,text").texts == ["first", "second"]
