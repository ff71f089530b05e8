"""skipped.jsonl is the same from a command and from Python, but an error suits its reader."""

import contextlib
import json
import pickle

import pytest

import shardmill
from shardmill.errors import (
    SettingName,
    ShardmillError,
    StoredMessage,
    command_spelling,
    for_reader,
)
from tests.readers.reading import lines, write

QUESTION = {"role": "user", "content": "Hi"}
REPLY = {"role": "assistant", "content": "Hello"}
GOOD_CHAT = {"messages": [QUESTION, REPLY]}
NO_SYSTEM_TEMPLATE = (
    "{% for m in messages if m.role != 'system' %}{{ m.role }}: {{ m.content }}{{ eos_token }}"
    "{% endfor %}"
)
WITH_SYSTEM = {"messages": [{"role": "system", "content": "Be brief"}, QUESTION, REPLY]}
CHAT = {"chat": True, "chat_template": "template.jinja"}


@pytest.mark.parametrize(
    ("name", "data", "options", "as_flag", "as_keyword"),
    [
        ("a.json", b'["good", "caf\xe9"]', {}, "with --encoding, in", "with encoding, in"),
        ("a.txt", b"good|caf\xe9", {"separator": "|"}, "with --encoding", "with encoding"),
        ("a.csv", 'id,text\n1,good\n2,"cut', {}, "give --quoting none", 'give quoting="none"'),
        (
            "a.jsonl",
            lines([GOOD_CHAT, GOOD_CHAT | {"chosen": "Bye"}]),
            CHAT,
            "with --text-field",
            "with text_field",
        ),
        ("a.jsonl", lines([GOOD_CHAT, WITH_SYSTEM]), CHAT, "--chat-template", "chat_template"),
    ],
    ids=["json", "text", "csv", "conversation", "template"],
)
def test_only_the_error_is_spelled_for_its_reader(
    tmp_path, monkeypatch, fitted, name, data, options, as_flag, as_keyword
):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / name, data)
    write(tmp_path / "template.jinja", NO_SYSTEM_TEMPLATE)
    options = options | {"tokenizer": fitted, "workers": 1, "val_fraction": 0}
    callers = {
        "command": (command_spelling({}), as_flag),
        "python": (contextlib.nullcontext(), as_keyword),
    }
    for caller, (spelling, advice) in callers.items():
        with spelling:
            with pytest.raises(ShardmillError, match=advice):
                shardmill.prepare(name, f"{caller}-stopped", **options)
            shardmill.prepare(name, caller, on_error="skip", **options)
    stored = (tmp_path / "python/skipped.jsonl").read_bytes()
    assert stored == (tmp_path / "command/skipped.jsonl").read_bytes()
    assert as_flag in json.loads(stored)["problem"]


def test_a_problem_keeps_its_settings_between_processes():
    problem = StoredMessage("line 2: ", StoredMessage("give ", SettingName("on_error", "skip")))
    copy = pickle.loads(pickle.dumps(problem))
    assert copy == "line 2: give --on-error skip"
    assert for_reader(copy) == 'line 2: give on_error="skip"'
