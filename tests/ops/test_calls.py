"""The operations as Python calls: their keywords, errors and manners."""

import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tokenizers

import shardmill
from shardmill import ShardmillError
from shardmill.shards.formats import FORMATS
from shardmill.shards.formats.base import Format
from shardmill.sources import parse_sources
from tests.commands import contents, refused, run, stream, write_bare, write_jsonl, write_llmc
from tests.references import expected, prose
from tests.servers import http_server


@pytest.fixture(autouse=True)
def text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_jsonl(Path("a.jsonl"), prose(30))


def test_a_call_writes_what_the_command_writes(inline_workers, text, fitted, styles):
    flags = ["--shard-size", "1k", "--val-tokens", 100]
    run("prep", text, "--out", "a", "--tokenizer", fitted, *flags)
    run("retokenize", "a", "b", styles["superbpe"], "--to", "raw")
    data = shardmill.prepare(text, Path("c"), Path(fitted), shard_size=1e3, val_tokens="100")
    other = shardmill.retokenize(Path("a"), "d", styles["superbpe"], to="raw")
    assert contents(Path("c")) == contents(Path("a"))
    assert contents(Path("d")) == contents(Path("b"))
    assert (data.split, other.split, other.text(-1)) == ("train", "train", prose(30)[-1])
    shardmill.retokenize(data, "e", tokenizers.Tokenizer.from_file(fitted), delimiter=np.int64(399))
    assert stream(Path("e")) == expected(fitted, prose(30))


def test_convert_and_fit_tokenizer_return_facts_that_work_as_paths(inline_workers, text):
    run("shardmill", "fit-tokenizer", text, "--vocab-size", 300, "--out", "typed.json")
    fitted = shardmill.fit_tokenizer(text, vocab_size=300, out=Path("tok.json"))
    size = sum(len(each.encode()) for each in prose(30))
    sample = {"documents": 30, "text_bytes": size, "skipped_rows": 0}
    assert fitted == {"path": "tok.json", "vocab_size": 300, **sample}
    assert Path(fitted).read_bytes() == Path("typed.json").read_bytes()

    data = shardmill.prepare(text, "a", fitted, val_fraction=0)
    run("shardmill", "convert", "a", "typed", "--to", "npy")
    written = shardmill.convert(data, Path("b"), to="npy")
    counts = {"documents": 30, "tokens": data.num_tokens, "shards": 1, "vocab_size": 300}
    assert written == {"path": "b", "format": "npy", **counts}
    assert contents(Path(written)) == contents(Path("typed"))
    assert shardmill.open(written).text(3) == prose(30)[3]
    assert parse_sources("data", written) == parse_sources("data", "b")

    lines = shardmill.convert(written, "text", to="jsonl")
    assert lines == {"path": "text", "format": "jsonl", "documents": 30}
    for source in (data, lines):  # the same text gives the same file, so that needs no overwrite
        assert shardmill.fit_tokenizer([source], vocab_size=300, out=fitted) == fitted


@pytest.mark.parametrize(
    ("call", "keywords", "message"),
    [
        ("convert", {"src": 3, "dst": "b", "to": "npy"}, "src: 3 is not a path"),
        ("convert", {"src": "a", "dst": "b", "to": "csv"}, "to: 'csv' is not one of llmc"),
        ("fit_tokenizer", {"sources": [], "vocab_size": 300, "out": "b"}, "sources is empty"),
        ("fit_tokenizer", {"sources": "a", "vocab_size": 9, "out": "b"}, "vocab_size must be"),
    ],
)
def test_a_bad_setting_of_the_other_calls_is_named_by_its_keyword(call, keywords, message):
    with pytest.raises(ShardmillError, match=f"^{message}"):
        getattr(shardmill, call)(**keywords)


def test_retokenize_returns_a_single_file_or_the_only_split(inline_workers, fitted):
    file = write_bare(Path("in/a_val.bin"), expected(fitted, prose(30)))
    for src, dst in ((file, "b_val.bin"), ("in", "out")):
        assert shardmill.retokenize(src, dst, fitted, src_tokenizer=fitted).text(3) == prose(30)[3]
    with pytest.raises(ShardmillError, match="src_tokenizer"):
        shardmill.retokenize(file, "c.bin", fitted)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"shard_size": 0}, "shard_size: 0 is not a count"),
        ({"max_tokens": True}, "max_tokens: True is not a count"),
        ({"workers": 1.5}, "workers: 1.5 is not a count"),
        ({"val_fraction": 1}, "val_fraction: 1 is not a number"),
        ({"val_fraction": 0, "val_tokens": 0}, "val_tokens is not allowed with val_fraction"),
        ({"on_error": "ignore"}, "on_error: 'ignore' is not one of"),
        ({"engine": "fast"}, "engine: 'fast' is not one of"),
        ({"overwrite": "no"}, "overwrite: 'no' is not True or False"),
        ({"chat": "no"}, "chat: 'no' is not True or False"),
        ({"ray": True}, "ray: True is not a string"),
        ({"on_error": None}, "on_error: None is not one of"),
        ({"out": 3}, "out: 3 is not a path"),
        ({"text_field": ["a"]}, "text_field: ['a'] is not a string"),
        ({"delimiter": 1.0}, "delimiter: 1.0 is not a token's"),
        ({"filter": "score > 3"}, "filter: 'score > 3' is not a function"),
        ({"template": "{a}", "chat": True}, "template and chat=True both"),
        ({"chat": True, "chat_template": "{{ messages }}"}, "chat_template names a file"),
        ({"version": "10B"}, "version is for the recipes"),
        ({"source": ["a b"], "separator": " "}, "separator is for files"),
    ],
)
def test_a_bad_setting_of_prepare_is_named_by_its_keyword(fitted, keywords, message):
    with pytest.raises(ShardmillError, match=f"^{re.escape(message)}"):
        shardmill.prepare(**{"source": "a.jsonl", "tokenizer": fitted} | keywords)
    assert os.listdir() == ["a.jsonl"]


@pytest.mark.parametrize(
    "keyword",
    ["src_dtype", "src_delimiter", "src_delimiter_side", "src_whole", "no_source_check", "to",
     "shard_size", "special_tokens", "invalid_utf8"],
)  # fmt: skip
def test_a_bad_setting_of_retokenize_is_named_by_its_keyword(keyword):
    with pytest.raises(ShardmillError, match=f"^{keyword}: 0.5 is not"):
        shardmill.retokenize("a", "b", "gpt2", **{keyword: 0.5})


def test_a_calls_summary_names_keywords(inline_workers, text, fitted, capsys):
    shardmill.prepare(text, "a", fitted, max_tokens=1000, val_fraction=0)
    summary = capsys.readouterr().err
    assert "past max_tokens" in summary and "--" not in summary


@pytest.mark.usefixtures("inline_workers")
def test_an_unknown_id_blames_the_setting_that_the_operation_has(fitted):
    tokens = np.tile(expected(fitted, prose(30)), 300)
    tokens[300_000] = 400  # where the sample that is checked on opening misses it
    file = write_bare(Path("a.bin"), tokens)
    message = refused("shardmill", "convert", file, "b.jsonl", "--to=jsonl", "--tokenizer", fitted)
    assert message.endswith("or --tokenizer is wrong")
    with pytest.raises(ShardmillError, match="or src_tokenizer is wrong"):
        shardmill.fit_tokenizer(file, 300, "tok.json", src_tokenizer=fitted)


def test_a_workers_download_thread_names_flags_for_a_command(text, fitted):
    text.write_text(text.read_text() + "{broken\n")
    with http_server(".") as server:
        message = refused("prep", f"{server.url}/a.jsonl", "--tokenizer", fitted)
    assert message.endswith("use --on-error skip")


def test_a_call_works_in_a_thread_and_leaves_the_process_as_it_was(text, fitted, capfd):
    def state():
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
        handler, descriptors = signal.getsignal(signal.SIGINT), os.listdir("/dev/fd")
        return dict(os.environ), blocked, handler, set(threading.enumerate()), len(descriptors)

    def call():
        before = state()
        shardmill.retokenize(shardmill.prepare(prose(30), "a", fitted), "b", fitted)
        return before, state()

    with ThreadPoolExecutor() as pool:
        before, after = pool.submit(call).result()
    assert after == before
    printed = capfd.readouterr()
    assert printed.out == ""
    assert "b: 30 documents" in printed.err


@pytest.mark.usefixtures("inline_workers")
def test_convert_writes_any_format_in_the_table(monkeypatch):
    toy = Format("toy", ".toy", lambda file: None, header=lambda *_: b"TOY!")
    monkeypatch.setitem(FORMATS, "toy", toy)
    source = write_llmc(Path("a.bin"), [50256, 97, 98])
    run("shardmill", "convert", source, "a.toy", "--to", "toy")
    assert Path("a.toy").read_bytes() == b"TOY!" + np.array([97, 98, 50256], "<u2").tobytes()


def test_an_unset_tokenizer_is_not_taken_for_the_default():
    with pytest.raises(ShardmillError, match="tokenizer"):
        shardmill.prepare("a.jsonl", "out", tokenizer=None)


def test_a_missing_argument_and_texts_in_place_of_paths():
    with pytest.raises(TypeError, match=r"^convert\(\): missing .*'to'"):
        shardmill.convert("a", "b")
    with pytest.raises(ShardmillError, match="takes paths, not texts"):
        shardmill.fit_tokenizer(["One.\nTwo."], 300, "tok.json")


def test_advice_names_a_setting_that_the_reader_can_give(fitted):
    file = write_bare(Path("a.bin"), expected(fitted, prose(30)))
    flags = ["--from", fitted, "--src-delimiter", "zzz"]
    assert "Give --src-delimiter" in refused("retokenize", file, "b.bin", fitted, *flags)
    Path("chat.jsonl").write_text('{"messages": [{"role": "user", "content": "Hi"}]}')
    flags = ["--vocab-size", 300, "--out", "tok.json"]
    assert "prep's --chat" in refused("shardmill", "fit-tokenizer", "chat.jsonl", *flags)


def test_a_stream_of_rows_can_be_closed():
    rows = shardmill.stream.read("a.jsonl", epochs=None)
    next(rows)
    rows.close()
    assert next(rows, None) is None
