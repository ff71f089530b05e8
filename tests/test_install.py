"""The package works as installed, away from the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.commands import ROOT, write_jsonl
from tests.references import prose


@pytest.mark.slow
def test_a_wheel_prepares_retokenizes_trains_and_generates(tmp_path, fitted):
    def python(*arguments, **options):
        ended = subprocess.run([sys.executable, *arguments], capture_output=True, **options)
        assert ended.returncode == 0, ended.stderr.decode()
        return ended.stdout.decode()

    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("shardmill", "prep", "retokenize", "train"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    python("-m", "build", "--wheel", "--no-isolation", source)
    shutil.unpack_archive(next(source.glob("dist/*.whl")), site, "zip")

    # Ahead of the checkout, which the test environment has installed.
    env = os.environ | {"PYTHONPATH": str(site), "PYTHONDONTWRITEBYTECODE": ""}
    installed = {"cwd": tmp_path, "env": env}
    modules = {
        path.relative_to(source) for path in source.glob("*/**/*.py") if "build" not in path.parts
    }
    assert modules == {path.relative_to(site) for path in site.rglob("*.py")}
    assert str(site) in python("-c", "import prep; print(prep.__file__)", **installed)
    write_jsonl(tmp_path / "text.jsonl", prose(300))
    for command in (
        "prep text.jsonl --out gpt2",
        f"retokenize gpt2 small {fitted}",
        "train --shards small --out run --steps 2 --seq-len 32 --batch-size 2 --val-tokens 64",
    ):
        python("-m", *command.split(), **installed)
    text = python(
        "-m", "shardmill", "generate", "run", "--prompt", "mill", "--max-tokens=3", **installed
    )
    assert text.startswith("mill")
