"""Python calls on Ray and S3, each a real server on loopback."""

import subprocess
import sys

import pytest

from tests.commands import ROOT, write_jsonl
from tests.jobs.test_cluster import cluster, s3  # noqa: F401
from tests.references import prose

SCRIPT = """
import sys, shardmill
from tests.references import prose
text, tokenizer, address = sys.argv[1:]
word = "river"
for number, source in enumerate([text, iter(prose(500))]):
    out, keep = f"s3://bucket/{number}", lambda row: word in row["text"]
    data = shardmill.prepare(source, out, tokenizer, filter=keep, ray=address, val_fraction=0)
    assert data.text(-1) == [t for t in prose(500) if word in t][-1]
    assert data.path == out
    print(len(data))
print(len(shardmill.retokenize(data, "s3://bucket/again", tokenizer)))
"""


@pytest.mark.slow
def test_a_lambda_and_an_iterable_reach_ray_and_come_back_from_s3(cluster, tmp_path, fitted):  # noqa: F811
    text = write_jsonl(tmp_path / "a.jsonl", prose(500))
    argv = [sys.executable, "-c", SCRIPT, text, fitted, cluster.address]
    ended = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert ended.stdout.split() == [str(sum("river" in text for text in prose(500)))] * 3
