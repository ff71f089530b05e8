"""Jobs that the first release began, and that were killed midway, resume to its bytes.

The archive holds what that release left of each of `JOBS`, with ROOT for the folder's path, and in
expected.json the checksums of what it wrote when it was left to finish.
"""

import hashlib
import json
import os
import re
import tarfile
from pathlib import Path

import pytest

from tests.commands import contents, refused, run, stop_after, write_jsonl
from tests.tokenizer.chat_templates import PLAIN, small_tokenizer

FIXTURES = Path(__file__).parents[1] / "fixtures/v1"
TOKENIZER = FIXTURES / "dataset/text/tokenizer"
JOBS = {
    "prep": [
        *("prep", "text.jsonl", "--out", "prep", "--tokenizer", TOKENIZER),
        *("--shard-size", "90k", "--val-fraction", 0.1, "--on-error", "skip"),
    ],
    "retokenize": ["retokenize", "prep", "retokenize", TOKENIZER, "--shard-size", "70k"],
    "convert": ["shardmill", "convert", "prep", "convert", "--to", "megatron"],
}


def write_input(root):
    texts = [f"No. {number}: " + "the mill turns " * (number % 90) for number in range(500)]
    path = write_jsonl(root / "text.jsonl", texts)
    path.write_text("{broken\n" + path.read_text())
    os.utime(path, (1e9, 1e9))


def checksums(root, name):
    """Without what depends on the folder's path: the path, and a checksum of a file that has it."""
    anywhere = re.compile(re.escape(bytes(root)) + rb'|"skipped.jsonl": "\w+"')
    files = contents(root / name).items()
    return {file: hashlib.sha256(anywhere.sub(b"", data)).hexdigest() for file, data in files}


def test_they_resume_to_the_same_bytes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_input(tmp_path)
    with tarfile.open(FIXTURES / "unfinished-jobs.tar.xz") as archive:
        archive.extractall(filter="data")
    expected = json.loads(Path("expected.json").read_text())
    for name, command in JOBS.items():
        job = tmp_path / name / ".shardmill/job.json"
        job.write_text(job.read_text().replace("ROOT", str(tmp_path)))
        first_shard = min(Path(name).glob("*.bin"))
        inode = first_shard.stat().st_ino
        assert "resuming" in run(*command, "--workers", 1).err
        assert checksums(tmp_path, name) == expected[name]
        assert first_shard.stat().st_ino == inode


def write_table(root):
    rows = "".join(f"{number},{'the mill turns ' * (number % 90)}.\n" for number in range(500))
    (root / "in.csv").write_text("id,text\n" + rows)
    return ["prep", "in.csv", "--tokenizer", TOKENIZER]


def write_chat(root):
    turns = [("user", "Sky?"), ("assistant", "Blue. " * 50)]
    row = {"messages": [{"role": role, "content": words} for role, words in turns]}
    (root / "in.jsonl").write_text((json.dumps(row) + "\n") * 500)
    small_tokenizer(chat_template="<s>" + PLAIN).save_pretrained(root / "tok")
    return ["prep", "in.jsonl", "--chat", "--tokenizer", "tok"]


def as_the_first_release_wrote(path):
    record = json.loads(path.read_text())
    del record["settings"]["reading"]
    if record["settings"]["chat"]:
        record["settings"]["delimiter"] = 256  # it went before the template's BOS
    record.pop("hashed", None)
    for entry in record["inputs"]:
        entry.pop("checksum", None)
    path.write_text(json.dumps(record | {"version": 1}))


@pytest.mark.parametrize("write", [write_table, write_chat])
def test_no_dataset_mixes_two_readings(tmp_path, monkeypatch, write):
    monkeypatch.chdir(tmp_path)
    command = [*write(tmp_path), "--workers", 1, "--val-fraction", 0, "--out"]
    run(*command, "finished")
    stop_after(1, *command, "unfinished")
    as_the_first_release_wrote(Path("unfinished/.shardmill/job.json"))
    said = run(*command, "unfinished").err
    assert "encoding again" in said
    assert "resuming" not in said
    assert contents(Path("unfinished")) == contents(Path("finished"))

    assert "first release" not in run(*command, "finished").err
    as_the_first_release_wrote(Path("finished/manifest.json"))
    before = contents(Path("finished"))
    assert "made by the first release" in run(*command, "finished").err
    assert contents(Path("finished")) == before
    assert "--shard-size was" in refused(*command, "finished", "--shard-size", "1M")


def test_a_dataset_of_the_labels_beside_token_ids_gets_the_note(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.jsonl").write_text('{"input_ids": [1, 2, 3], "source": "web"}')
    command = ["prep", "in.jsonl", "--tokenizer", TOKENIZER, "--val-fraction", 0, "--out", "out"]
    run(*command, "--text-field", "source")  # which that release chose by itself
    path = Path("out/manifest.json")
    as_the_first_release_wrote(path)
    assert "first release" not in run(*command, "--text-field", "source").err
    path.write_text(path.read_text().replace('"text_field": "source"', '"text_field": null'))
    assert "made by the first release" in run(*command).err
