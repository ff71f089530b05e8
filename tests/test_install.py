"""The package works as installed, away from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.commands import ROOT, write_jsonl
from tests.references import prose

COMMANDS = ("prep", "retokenize", "train")


def python(*arguments, **options):
    ended = subprocess.run([sys.executable, *arguments], capture_output=True, **options)
    assert ended.returncode == 0, ended.stderr.decode()
    return ended.stdout.decode()


def install(folder, kind):
    """Build a copy of the checkout, and unpack that. Return the copy, and where it is installed."""
    source, site = folder / "source", folder / "site"
    for name in ("shardmill", *COMMANDS):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    if kind == "wheel":
        python("-m", "build", "--wheel", "--no-isolation", source)
    else:
        python("-c", "from setuptools.build_meta import *; build_editable('dist')", cwd=source)
    shutil.unpack_archive(next(source.glob("dist/*.whl")), site, "zip")
    return source, site


def assert_that_own_folders_work_too(folder, site):
    """As `python -m` in `folder` does, with `site` and no other install of shardmill."""
    for name in COMMANDS:
        (folder / name).mkdir()
        (folder / name / "mine.py").write_text(f"print('my own {name}')")
    program = f"""
import contextlib, runpy, site, sys
site.addsitedir({str(site)!r})
sys.path.append({sysconfig.get_path("purelib")!r})
sys.argv[1:] = ["--help"]
for name in {COMMANDS}:
    runpy.run_module(name + ".mine", run_name="__main__")
    with contextlib.suppress(SystemExit):
        runpy.run_module(name, run_name="__main__")
"""
    printed = python("-S", "-c", program, cwd=folder, env=os.environ | {"PYTHONPATH": ""})
    for name in COMMANDS:
        assert f"my own {name}\nusage: python -m {name} " in printed


@pytest.mark.slow
def test_an_editable_install_hides_no_folder_of_the_users(tmp_path):
    assert_that_own_folders_work_too(tmp_path, install(tmp_path, "editable")[1])


@pytest.mark.slow
def test_a_wheel_prepares_retokenizes_trains_and_generates(tmp_path, fitted):
    source, site = install(tmp_path, "wheel")
    assert_that_own_folders_work_too(tmp_path, site)

    # Ahead of the checkout, which the test environment has installed.
    env = os.environ | {"PYTHONPATH": str(site), "PYTHONDONTWRITEBYTECODE": ""}
    installed = {"cwd": tmp_path, "env": env}
    modules = {
        path.relative_to(source) for path in source.glob("*/**/*.py") if "build" not in path.parts
    }
    assert modules == {path.relative_to(site) for path in site.rglob("*.py")}
    assert str(site) in python("-c", "import prep; print(prep.__path__)", **installed)
    write_jsonl(tmp_path / "text.jsonl", prose(300))
    for command in (
        "prep text.jsonl --out gpt2",
        f"retokenize gpt2 small {fitted}",
        "train --shards small --out run --steps 2 --seq-len 32 --batch-size 2 --val-tokens 64",
    ):
        python("-m", *command.split(), **installed)
    python("-m", "shardmill", "report", "small", "--out", "report.html", **installed)
    text = python(
        "-m", "shardmill", "generate", "run", "--prompt", "mill", "--max-tokens=3", **installed
    )
    assert text.startswith("mill")
