"""Runs the examples of the manual, and follows its links."""

import contextlib
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.commands import ROOT, run, write_jsonl
from tests.curating import write_rows
from tests.processes import run_python
from tests.references import prose

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(<!-- not run: [^\n]*-->\n)?```(\w+)\n(.*?)```", re.DOTALL)
# The commands that import torch run in the test's process. The others run as they are typed.
PASS_ON = r"""
shardmill() {
    case $1 in
        train | generate | evaluate | export | trace | compare)
            { printf '%s\0' "$PWD" "$@"; echo; } >&"$LINK"
            read -r <&"$LINK" && cat "$PRINTED" ;;
        *) command shardmill "$@" ;;
    esac
}
"""


def examples(page):
    blocks = BLOCK.findall(page.read_text())
    return [(kind, code) for skip, kind, code in blocks if not skip and kind in ("bash", "python")]


@pytest.fixture(scope="module")
def playground(tmp_path_factory):
    folder, texts = tmp_path_factory.mktemp("playground"), prose(1500)
    write_jsonl(folder / "corpus/stories.jsonl", texts)
    sources = sorted(ROOT.glob("shardmill/*/*.py"))
    code = {"file": [path.name for path in sources], "code": [path.read_text() for path in sources]}
    pq.write_table(pa.table(code), folder / "code.parquet")
    turns = [
        [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        for question, answer in zip(texts[:300], texts[300:600], strict=True)
    ]
    pq.write_table(pa.table({"messages": turns}), folder / "chat.parquet")
    pages = enumerate([*prose(4000), *texts[:50], *(f"{text}!" for text in texts[50:99])])
    rows = [{"text": text, "metadata": {"language_score": n % 10 / 9}} for n, text in pages]
    write_rows(folder / "crawl.jsonl", rows)
    write_jsonl(folder / "lambada.jsonl", texts[100:130])
    tokenizer = folder / "tok.json"
    run("shardmill", "fit-tokenizer", folder / "corpus", "--vocab-size", 512, "--out", tokenizer)
    for name, source, flags in (
        ("code", "code.parquet", ["--text-field", "code"]),
        ("chat", "chat.parquet", ["--chat"]),
        ("web", "corpus", []),
    ):
        flags += ["--tokenizer", tokenizer, "--val-fraction", 0.05]
        run("prep", folder / source, "--out", folder / "shards" / name, *flags)
    return folder


def run_bash(script, folder):
    """Run a script, and the commands that `PASS_ON` hands to this process, which has torch."""
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    ours, theirs = socket.socketpair()
    printed, errors = folder.parent / "printed", folder.parent / "errors"
    env = {"PATH": path, "PYTHONPATH": str(ROOT), "LINK": str(theirs.fileno()), "PRINTED": printed}
    with theirs, errors.open("w") as log:
        options = {"env": os.environ | env, "pass_fds": [theirs.fileno()], "stderr": log}
        shell = subprocess.Popen(["bash", "-ec", PASS_ON + script], cwd=folder, **options)
    with shell, ours, ours.makefile() as requests:
        for request in requests:
            cwd, *arguments = request.split("\0")[:-1]
            with contextlib.chdir(cwd):
                ended = run("shardmill", *arguments)
            assert "Traceback" not in ended.err
            printed.write_text(ended.out)
            ours.sendall(b"\n")
    assert shell.returncode == 0 and "Traceback" not in errors.read_text(), errors.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, playground, tmp_path, monkeypatch):
    folder = shutil.copytree(playground, tmp_path / "page")
    monkeypatch.chdir(folder)
    commands, program = (
        "\n".join(code for its_kind, code in examples(page) if its_kind == kind)
        for kind in ("bash", "python")
    )
    run_bash(commands, folder)
    if program:  # the Python of a page is one program, run after its commands
        assert "Traceback" not in run_python("-c", program)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    text = BLOCK.sub("", page.read_text())
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
