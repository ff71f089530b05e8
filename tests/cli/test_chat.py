"""prep --chat and show, as a user meets them."""

import json
import re
import shutil
from pathlib import Path

import pytest

import shardmill
from shardmill.readers import are_validation
from shardmill.tokenizer.chat import ChatEncoder
from tests.commands import refused, run
from tests.references import SMOL
from tests.tokenizer.chat_templates import FULL, PLAIN, small_tokenizer, template

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("inline_workers")]

CHAT = [{"role": "user", "content": "Sky?"}, {"role": "assistant", "content": "Blue."}]


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(rows, source=PLAIN, out="out", tokenizer="tok", **roles):
    Path("in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    small_tokenizer(chat_template=source, **roles).save_pretrained("tok")
    return ["prep", "in.jsonl", "--tokenizer", tokenizer, "--out", out, "--workers", 1]


def prep(rows, *flags, **settings):
    return run(*command(rows, **settings), "--val-fraction", 0, *flags)


def show(*flags):
    return run("shardmill", "show", "out", *flags).out.split("\n\n", 1)[1].rstrip("\n")


def test_the_summary_names_the_template_and_counts_what_trains_nothing():
    Path("own.jinja").write_text(FULL)
    masked = [CHAT[0], CHAT[1] | {"weight": 0}]
    rows = [{"messages": messages} for messages in (CHAT[:1], masked, CHAT)]
    summary = prep(rows, "--chat", "--chat-template", "own.jinja").out
    assert "rendered with the chat template in own.jinja" in summary
    assert "delimiter <|endoftext|> (256)\n" in summary
    assert "nothing to train on in 2 of the rows" in summary
    assert show("--doc", -1) == "<|endoftext|><|u|>Sky?<|a|>[[Blue.<|/r|><|end|>]]"
    assert show("--doc", 2, "--tokens").endswith("<|a|>│[[B│l│u│e│.│<|/r|>│<|end|>│]]")
    assert "[[" not in show("--doc", 1)


@pytest.mark.parametrize("roles", [{"bos_token": "<s>"}, {}])
def test_a_templates_own_bos_is_the_delimiter(roles):
    source = "<s>" + template("{{ m.content + eos_token }}")
    assert "delimiter <s> (257)" in prep([{"messages": CHAT}], "--chat", source=source, **roles).out
    assert show("--doc", 0) == "<s><|u|>Sky?<|a|>[[Blue.<|endoftext|>]]"
    assert "is sound" in run("shardmill", "verify", "out").out
    other = [*command([{"messages": CHAT}], source, "other", **roles), "--chat", "--delimiter"]
    assert "leave out --delimiter" in refused(*other, "<|endoftext|>")


@pytest.mark.parametrize("as_files", [True, False])
def test_rows_with_tools_get_the_template_named_tool_use(as_files):
    tools = [{"type": "function", "function": {"name": "look"}}]
    rows = [{"messages": CHAT}, {"messages": CHAT, "tools": tools}]
    arguments = [*command(rows), "--chat", "--val-fraction", 0]

    def save(tool_use):
        shutil.rmtree("tok")
        theirs = small_tokenizer(chat_template={"default": PLAIN, "tool_use": tool_use})
        theirs.save_pretrained("tok", save_jinja_files=as_files)
        return theirs

    theirs = save(FULL)
    run(*arguments)
    for number, row in enumerate(rows):
        text = theirs.apply_chat_template(CHAT, tools=row.get("tools"), tokenize=False)
        assert ("<|/r|>" in text) == ("tools" in row)
        assert re.sub(r"\[\[|\]\]", "", show("--doc", number)) == "<|endoftext|>" + text
    saved = type(theirs).from_pretrained("out/tokenizer")
    assert saved.chat_template == theirs.chat_template
    save("Tools: " + FULL)
    assert "--tokenizer has changed" in refused(*arguments)


def test_a_template_with_no_stop_token_is_refused_unless_allowed():
    arguments = [*command([{"messages": CHAT}], template("{{ m.content }}")), "--chat"]
    assert "trains no stop token" in refused(*arguments) and not Path("out").exists()
    run(*arguments, "--allow-lossy", "--val-fraction", 0)
    assert show() == "<|endoftext|><|u|>Sky?<|a|>[[Blue.]]"


def test_a_tool_call_that_smollm2s_template_drops_makes_a_bad_row():
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "look"}}]}
    rows = [{"messages": CHAT}, {"messages": [CHAT[0], call]}]
    arguments = [*command(rows, tokenizer=f"{SMOL}-Instruct"), "--chat", "--val-fraction", 0]
    assert "line 2: the chat template leaves out a tool call" in refused(*arguments)
    run(*arguments, "--on-error", "skip")
    assert len(shardmill.open("out")) == 1


def test_plain_text_says_when_the_tokenizer_declares_another_delimiter():
    rows, roles = [{"text": "Hi"}], {"eos_token": "<|end|>"}
    line = "delimiter <|endoftext|> (256); tok declares <|end|> as its EOS. To use another, give"
    assert line in prep(rows, **roles).out
    assert "declares" not in prep(rows, "--delimiter", "<|end|>", out="other", **roles).out
    assert shardmill.open("other").delimiter == 263


def test_only_roles_and_contents_decide_the_split():
    plain = [[CHAT[0] | {"content": f"Sky {n}?"}, CHAT[1]] for n in range(40)]
    rich = [{"messages": [a | {"id": 7}, b], "tools": [{"name": "f"}]} for a, b in plain]
    run(*command([{"messages": it} for it in plain] + rich), "--chat", "--val-fraction", 0.5)
    # Stored datasets were split by these bytes.
    texts = [json.dumps(it, separators=(",", ":")).encode() for it in plain]
    expected = [f"line {n + 1}" for n, held in enumerate(are_validation(texts * 2, 0.5)) if held]
    val = shardmill.open("out", "val")
    assert [val.origin(n).rpartition(", ")[2] for n in range(len(val))] == expected


def test_running_out_of_memory_in_the_encoder_names_the_file(monkeypatch):
    def fail(*_):
        raise MemoryError

    monkeypatch.setattr(ChatEncoder, "encode", fail)
    assert "in.jsonl" in refused(*command([{"messages": CHAT}]), "--chat")


def test_pairs_without_the_flag_are_pointed_to_it():
    assert "add --chat" in refused(*command([{"prompt": "Sky?", "completion": "Blue."}]))
