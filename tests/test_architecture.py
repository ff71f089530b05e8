"""Follows the recipes of docs/architecture.md in a copy of the package, and checks its paths."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from tests.commands import ROOT, run, write_jsonl
from tests.references import prose

PAGE = (ROOT / "docs/architecture.md").read_text()
# Where the page says that each of its lines goes: just before the line that begins so.
BEFORE = {
    "shardmill/cli/table.py": '"verify": Command(',
    "shardmill/ops/curate/stages/__init__.py": 'StageSpec("exact:',
    "shardmill/training/config/sections.py": "final_lr: float",
    "shardmill/training/trainer.py": "norm = torch.nn.utils.get_total_norm(",
}


def test_the_files_that_it_names_exist():
    for name in re.findall(r"`((?:\w+/)+\w+\.py|(?:\w+/){2,})`", PAGE):
        assert (ROOT / name).exists() or (ROOT / "shardmill" / name).exists(), name


def follow_the_recipes(folder):
    shutil.copytree(ROOT / "shardmill", folder / "shardmill")
    for name, code in re.findall(r"```py\n# (\S+)\n(.*?)```", PAGE, re.DOTALL):
        (folder / name).write_text(code)
    for name, diff in re.findall(r"```diff\n# (\S+)\n(.*?)```", PAGE, re.DOTALL):
        old = (folder / name).read_text()
        line = re.search(rf"^( *){re.escape(BEFORE[name])}", old, re.MULTILINE)
        added = re.sub(r"^\+ ", line[1], diff, flags=re.MULTILINE)
        (folder / name).write_text(old[: line.start()] + added + old[line.start() :])


PROGRAM = """
import shardmill
from shardmill.cli.dispatch import run

run("count", "count", ["all", "--min-tokens", "1"])
run("curate", "curate", ["all", "--out", "clean", "--max-digit-share", "0.5", "--workers", "1"])
assert shardmill.count("clean", min_tokens=1) == {"documents": 30}

def losses(out, **more):
    tiny = dict(layers=1, width=8, heads=2, seq_len=8, batch_size=2, log_every=1, device="cpu")
    trained = shardmill.train("all", out=out, steps=3, **tiny, **more)
    return [line["loss"] for line in trained.metrics]

assert losses("noisy", grad_noise=1)[1:] != losses("plain")[1:]
try:
    losses("noisy", grad_noise=2)
except shardmill.ShardmillError as error:
    print(error)
"""


@pytest.mark.slow
def test_a_command_a_rule_and_a_training_option_each_take_one_file_and_a_line(tmp_path, fitted):
    text = write_jsonl(tmp_path / "a.jsonl", [*prose(30), "1234 5678"])
    run("prep", text, "--out", tmp_path / "all", "--tokenizer", fitted, "--val-fraction", 0)
    follow_the_recipes(tmp_path)
    ended = subprocess.run(
        [sys.executable, "-c", PROGRAM], cwd=tmp_path, capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr
    assert ended.stdout.startswith("31 documents\n")
    assert json.loads((tmp_path / "clean/removed.jsonl").read_text())["reason"] == "too many digits"
    assert "grad_noise was 1" in ended.stdout
