"""A manifest is input: whatever it holds, a command works or names the file and the key."""

import copy
import json
import os
import random
import shutil
from pathlib import Path

import pytest

import shardmill
from tests.commands import attempt, manifest, refused, run, write_jsonl
from tests.datasets import FIXTURES, byte_tokenizer, make_dataset
from tests.marks import soak

pytestmark = pytest.mark.usefixtures("inline_workers")
TOKENIZER = FIXTURES / "v1/dataset/text/tokenizer"
ESCAPE, GONE = "a\x1b[2Jb", object()
WRONG = [GONE, None, -5, 0, 10**40, 1.5, True, "", ESCAPE, "../x", "a\0", "\ud800", [], [[]], {}]
JOBS = {
    "prep": [
        *("prep", "text.jsonl", "--out", "prep", "--tokenizer", TOKENIZER, "--shard-size", 200),
        *("--val-fraction", 0.3, "--max-tokens", 400),
    ],
    "retokenize": ["retokenize", "prep", "retokenize", TOKENIZER],
    "curate": [
        *("shardmill", "curate", "prep", "--out", "curate", "--min-doc-tokens", 25),
        *("--decontaminate", "test.jsonl"),
    ],
}


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(Path("text.jsonl"), [f"Sack {n}" + " of flour" * (n % 4) for n in range(30)])
    write_jsonl(Path("test.jsonl"), ["How many sacks of flour does the old mill grind in a day?"])


def edited(fields, keys, value):
    """The text of a manifest with one value changed, and with no checksum to give that away."""
    fields = parent = copy.deepcopy(fields)
    del fields["checksum"]
    for key in keys[:-1]:
        parent = parent[key]
    if value is GONE:
        del parent[keys[-1]]
    else:
        parent[keys[-1]] = value
    return json.dumps(fields)


def places(value, keys=()):
    inner = value.items() if isinstance(value, dict) else enumerate(value[:1])
    for key, each in inner:
        yield (*keys, key)
        if isinstance(each, dict | list):
            yield from places(each, (*keys, key))


def texts(folder):
    splits = [shardmill.open(folder, split) for split in ("val", "train")]
    return [(data.text(n), data.origin(n)) for data in splits for n in range(len(data))]


@pytest.mark.parametrize(
    ("keys", "value", "named"),
    [
        (("settings", "shard_size"), -5, "settings.shard_size is -5"),
        (("settings", "shard_size"), 1, "shards[0].tokens is above settings.shard_size"),
        (("settings", "val_fraction"), float("nan"), "settings.val_fraction is NaN"),
        (("format",), "shardmill datasets", "format is not"),
        (("version",), "3", 'version is "3"'),
        (("version",), 5, "newer shardmill"),
        (("shard_format",), "later", "newer shardmill, by its shard_format"),
        (("name",), ESCAPE, "name holds a control"),
        (("name",), "../up", "name is"),
        (("tokenizer", "name"), ESCAPE, "tokenizer.name holds a control"),
        (("tokenizer", "vocab_size"), 10**30, "tokenizer.vocab_size is"),
        (("dtype",), "O", "dtype is"),
        (("dtype",), "uint32", "shards[0].bytes contradicts"),
        (("delimiter",), 257, "delimiter is not below"),
        (("delimiter_side",), "none", "delimiter_side contradicts"),
        (("counts", "skipped"), [], "counts.skipped is a list"),
        (("counts", "stopped_in_input"), 2, "counts.stopped_in_input is past"),
        (("shards",), [], "shards is empty"),
        (("shards", 0), GONE, "counts.tokens is not the sum"),
        (("shards", 0, "file"), "/etc/hosts", "shards[0].file is"),
        (("shards", 0, "file"), ESCAPE, "shards[0].file holds a control"),
        (("shards", 1, "file"), "text_val_000000.bin", "shards[1].file repeats"),
        (("shards", 1, "documents"), 2**50, "counts.documents is not the sum"),
        (("shards", 1, "split"), "test", "shards[1].split is"),
        (("shards", 1, "sidecars", "starts"), GONE, "shards[1].sidecars.starts is missing"),
        (("shards", 1, "sidecars", "../../x"), "0" * 16, 'sidecars["../../x"] is an unknown key'),
        (("files", "../x"), "0" * 16, 'files["../x"] is'),
        (("inputs", 0, "size"), "9", "inputs[0].size is"),
    ],
)
def test_a_bad_key_is_named(keys, value, named):
    run(*JOBS["prep"])
    Path("prep/manifest.json").write_text(edited(manifest(Path("prep")), keys, value))
    for command in (["shardmill", "info", "prep"], JOBS["prep"], JOBS["retokenize"]):
        message = refused(*command)
        assert message.startswith("error: prep/manifest.json ") and message.isprintable()
        assert named in message


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        (b'"name"', b'"dtype": "uint32", "name"', "dtype is there twice"),
        (b'"text"', b'"t\xe9xt"', "not UTF-8"),
        (b'"text"', b"[" * 10**5 + b"]" * 10**5, "nested too deeply"),
        (b'"vocab_size": 257', b'"vocab_size": ' + b"9" * 10**5, "tokenizer.vocab_size is"),
        (b'"text_bytes": ', b'"text_bytes": 1', 'on purpose, delete its "checksum" key'),
    ],
    ids=["repeated", "latin-1", "deep", "long", "edited"],
)
def test_bad_text_is_named(old, new, named):
    run(*JOBS["prep"])
    path = Path("prep/manifest.json")
    path.write_bytes(path.read_bytes().replace(old, new, 1))
    assert named in refused("shardmill", "info", "prep")


@pytest.mark.parametrize(("job", "trials"), [("prep", 10), *(soak(job, None) for job in JOBS)])
def test_no_value_of_any_key_gives_a_traceback_or_raw_escapes(job, trials):
    run(*JOBS["prep"])
    run(*JOBS[job])
    fields = manifest(Path(job))
    cases = [(keys, value) for keys in places(fields) if keys != ("checksum",) for value in WRONG]
    commands = [
        *(["shardmill", command, job] for command in ("info", "verify", "show")),
        ["shardmill", "search", job, "flour"],
        ["shardmill", "convert", job, "copy", "--to", "npy", "--overwrite"],
        JOBS[job],
    ]
    for keys, value in random.Random(0).sample(cases, trials or len(cases)):
        Path(job, "manifest.json").write_text(edited(fields, keys, value))
        for command in commands:
            ended = attempt(*command)
            assert "\x1b" not in ended.out + ended.err, (keys, command)
            if "manifest.json is damaged" in ended.err:
                assert len(ended.err.splitlines()) == 1
                break


def test_a_flipped_byte_changes_nothing_or_is_named():
    make_dataset("data", [b"grain", b"flour"], [b"mill"])
    path, expected = Path("data/manifest.json"), texts("data")
    sound, bits = path.read_bytes(), random.Random(0)
    os.rename("data/tokenizer", "tokenizer")  # so that nothing else says whose manifest this is
    os.rename("data/index", "index")
    for at in range(len(sound)):
        damaged = bytearray(sound)
        damaged[at] ^= 1 << bits.randrange(8)
        path.write_bytes(damaged)
        try:
            shardmill.open("data")
        except shardmill.ShardmillError as error:
            assert "data/manifest.json" in str(error)
        else:
            assert json.loads(damaged) == json.loads(sound)
    os.rename("tokenizer", "data/tokenizer")
    os.rename("index", "data/index")
    path.write_text(json.dumps(json.loads(sound), indent=4, sort_keys=True), newline="\r\n")
    assert texts("data") == expected


def test_a_zeroed_manifest_is_not_taken_for_another_tools():
    make_dataset("data", [b"grain"])
    shutil.rmtree("data/tokenizer")
    Path("data/manifest.json").write_bytes(bytes(900))
    assert "manifest.json is damaged" in refused("shardmill", "info", "data")
    shutil.rmtree("data/index")
    Path("data/manifest.json").write_text('{"format": "theirs", "shards": 1}')
    assert shardmill.open("data", tokenizer=byte_tokenizer()).text(0) == "grain"


def test_origins_that_the_manifest_lacks_are_an_error():
    os.rename("test.jsonl", "more.jsonl")
    run("prep", "text.jsonl", "more.jsonl", "--out", "prep", "--tokenizer", TOKENIZER)
    Path("prep/manifest.json").write_text(edited(manifest(Path("prep")), ("inputs", 1), GONE))
    assert "origin_files of manifest.json" in refused("shardmill", "search", "prep", "old mill")


@pytest.mark.parametrize("name", [ESCAPE, "two\nlines", os.fsdecode(b"caf\xe9"), "a\\b ..c"])
def test_odd_but_legal_names_open(name):
    shutil.copytree(TOKENIZER, name)
    os.rename("text.jsonl", f"{name}.jsonl")
    run("prep", f"{name}.jsonl", "--out", "prep", "--tokenizer", name, "--val-fraction", 0)
    assert "\x1b" not in run("shardmill", "info", "prep").out
    (shard,) = Path("prep").glob("*.bin")
    run("shardmill", "convert", shard, f"{name}.bin", "--to", "megatron")
    run("shardmill", "verify", f"{name}.bin")
    assert shardmill.open(f"{name}.bin").origin(0).endswith(f"{name}.jsonl, line 1")
