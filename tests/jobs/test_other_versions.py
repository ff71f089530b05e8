"""An unfinished job of another version starts again, and a finished one stays as it is.

The archive holds what commit 3330931 left of each of `JOBS` when it was killed midway, with ROOT
for the folder's path.
"""

import json
import os
import tarfile
from pathlib import Path

import pytest

import shardmill
from tests.commands import contents, run, stop_after, write_jsonl

pytestmark = pytest.mark.usefixtures("inline_workers")
FIXTURES = Path(__file__).parents[1] / "fixtures/v1"
TOKENIZER = FIXTURES / "dataset/text/tokenizer"
JOBS = {
    "prep": [
        *("prep", "text.jsonl", "--tokenizer", TOKENIZER),
        *("--shard-size", "90k", "--val-fraction", 0.1, "--on-error", "skip", "--out", "OUT"),
    ],
    "retokenize": ["retokenize", "prep", "OUT", TOKENIZER, "--shard-size", "70k"],
    "convert": ["shardmill", "convert", "prep", "OUT", "--to", "megatron"],
}


def command(name, out):
    return [*(out if word == "OUT" else word for word in JOBS[name]), "--workers", 1]


def write_input(root):
    texts = [f"No. {number}: " + "the mill turns " * (number % 90) for number in range(500)]
    path = write_jsonl(root / "text.jsonl", texts)
    path.write_text("{broken\n" + path.read_text())
    os.utime(path, (1e9, 1e9))


def test_unfinished_jobs_of_the_first_release_start_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_input(tmp_path)
    with tarfile.open(FIXTURES / "unfinished-jobs.tar.xz") as archive:
        archive.extractall(filter="data")
    for name in JOBS:
        job = tmp_path / name / ".shardmill/job.json"
        job.write_text(job.read_text().replace("ROOT", str(tmp_path)))
        said = run(*command(name, name)).err
        assert said.count("another version of shardmill: starting again") == 1
        assert "resuming" not in said
        run(*command(name, f"fresh-{name}"))
        assert contents(Path(name)) == contents(Path(f"fresh-{name}"))


def test_only_the_same_version_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_input(tmp_path)
    for out, version in {"same": shardmill.__version__, "last": 2, "later": "99.0"}.items():
        stop_after(2, *command("prep", out))
        job = Path(out, ".shardmill/job.json")
        job.write_text(json.dumps(json.loads(job.read_text()) | {"version": version}))
        said = run(*command("prep", out)).err
        assert ("resuming" in said, "starting again" in said) == (out == "same", out != "same")
        assert contents(Path(out)) == contents(Path("same"))


def test_a_finished_job_of_the_last_release_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_input(tmp_path)
    run(*command("prep", "out"))
    path = Path("out/manifest.json")
    manifest = json.loads(path.read_text())
    manifest["version"], manifest["settings"]["reading"] = 1, 2
    del manifest["checksum"]
    path.write_text(json.dumps(manifest))
    before = contents(Path("out"))
    ended = run(*command("prep", "out"))
    assert "nothing to do" in ended.out
    assert not ended.err
    assert contents(Path("out")) == before
