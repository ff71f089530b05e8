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

from tests.commands import contents, run, write_jsonl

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
