"""Runs the examples of the manual, and follows its links."""

import contextlib
import os
import random
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill
from shardmill.ops.prepare import file_source
from tests import crawls
from tests.commands import ROOT, run, with_flags, write_jsonl
from tests.curating import write_rows
from tests.processes import run_python
from tests.references import prose
from tests.studies.helpers import paragraphs

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"(<!-- not run: [^\n]*-->\n)?```(\w+)\n(.*?)```", re.DOTALL)
# The commands that import torch run in the test's process. The others run as they are typed.
PASS_ON = r"""
shardmill() {
    case $1 in
        train | generate | evaluate | export | trace | compare | fit-classifier | ablate | tune-mix)
            { printf '%s\0' "$PWD" "$@"; echo; } >&"$LINK"
            read -r <&"$LINK" && cat "$PRINTED" ;;
        *) command shardmill "$@" ;;
    esac
}
"""


def blocks(page, kind):
    """Return the page's code blocks in one language, without those marked as not run."""
    found = BLOCK.findall(page.read_text())
    return [code for skip, its_kind, code in found if its_kind == kind and not skip]


def shortened(code):
    """Make each run of hundreds of steps a hundredth as long, with two rows to a step."""
    study = "--steps 100 --layers 1 --seq-len 32 --out"
    code = code.replace("--tokens 1M --out", study).replace("250kB", "4kB")
    code = re.sub(r"--steps (\d+)00\b", r"--steps \1 --batch-size 2", code)
    return re.sub(r"\bsteps=(\d+)00\b", r"steps=\1, batch_size=2", code)


def name_of(page):
    return str(page.relative_to(ROOT))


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


@pytest.fixture(scope="module")
def playground_with_run(playground):
    """Add the files that only the manual needs. Several pages share the one run."""
    (playground / "input.txt").write_text("\n\n".join(prose(4000)))
    crawls.crawl(playground / "crawl.warc.gz")
    write_jsonl(playground / "good.jsonl", [crawls.prose(random.Random(-n)) for n in range(1, 40)])
    pages = paragraphs("prose")
    write_jsonl(
        playground / "texts/a.jsonl",
        ["\n".join(pages[n : n + 3]) for n in range(0, 360, 3)] + prose(300),
    )
    write_jsonl(playground / "pages.jsonl", pages[370:376])
    flags = ["--steps", 2, "--seq-len", 64, "--batch-size", 4]
    run("train", "--shards", playground / "shards/web", "--out", playground / "runs/web", *flags)
    return playground


def run_bash(script, folder):
    """Run a script, and return all that it printed.

    This process already has torch, so it runs the commands that `PASS_ON` hands to it.
    """
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    ours, theirs = socket.socketpair()
    printed, log = folder.parent / "printed", folder.parent / "log"
    env = {"PATH": path, "PYTHONPATH": str(ROOT), "LINK": str(theirs.fileno()), "PRINTED": printed}
    with theirs, log.open("w") as file:
        shell = subprocess.Popen(
            ["bash", "-ec", PASS_ON + script],
            cwd=folder,
            env=os.environ | env,
            pass_fds=[theirs.fileno()],
            stdout=file,
            stderr=file,
        )
    with shell, ours, ours.makefile() as requests:
        for request in requests:
            cwd, *arguments = request.split("\0")[:-1]
            with contextlib.chdir(cwd):
                ended = run("shardmill", *arguments)
            printed.write_text(ended.err + ended.out)
            ours.sendall(b"\n")
    output = log.read_text()
    assert shell.returncode == 0 and "Traceback" not in output, output
    return output


def first_words(text):
    return {line.split()[0] for line in text.splitlines() if line.strip()}


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "bash") or blocks(page, "python")], ids=name_of
)
def test_the_examples_run(page, playground_with_run, tmp_path, monkeypatch, inline_studies):
    folder = shutil.copytree(playground_with_run, tmp_path / "page")
    monkeypatch.chdir(folder)
    output = run_bash(shortened("\n".join(blocks(page, "bash"))), folder)
    # The figures depend on the data, so compare only how each line of the output begins.
    assert first_words("\n".join(blocks(page, "text"))) <= first_words(output), output
    if program := "\n".join(blocks(page, "python")):  # it runs after the page's commands
        assert "Traceback" not in run_python("-c", shortened(program))
    if page.name == "ablate.md":
        assert blocks(page, "bash")[0].count("shardmill ") <= 5
        assert "Which data is better" in Path("report.html").read_text()
    if page.name == "tutorial.md":
        check_cleaned_crawl(blocks(page, "bash")[-1])


def check_cleaned_crawl(commands):
    """The junk is gone, no page is there twice, and the scores and the report are there."""
    assert commands.count("shardmill ") <= 5
    clean = shardmill.open("shards/clean")
    columns = clean.columns().to_pydict()
    kinds = {url.split("/")[3] for url in columns["url"]}
    assert "article" in kinds and kinds <= {"article", "copy", "near-copy", "quoting"}
    assert len({clean.text(n)[:300] for n in range(len(clean))}) == len(clean)
    assert set(columns["lang"]) == {"en"} and len(set(columns["quality"])) > 1
    assert "near duplicate" in Path("report.html").read_text()


@pytest.mark.slow
def test_the_demo_drops_the_tables_and_can_run_again(tmp_path, monkeypatch, inline_workers):
    """Its commands run on a few of the library's files, and train for one step."""
    paths = [path for path in file_source.stdlib_paths() if re.search(r"asyncio/[a-q]|/cp85", path)]
    monkeypatch.setattr(file_source, "stdlib_paths", lambda: paths)
    monkeypatch.chdir(tmp_path)
    recipe = subprocess.check_output(["make", "-sn", "-o", "install", "demo"], cwd=ROOT, text=True)
    recipe = re.sub(r"--batch-size \d+ --steps \d+", "--batch-size 1 --steps 1", recipe)
    lines = recipe.replace("\\\n", "").splitlines()
    *data, train, generate = (shlex.split(line)[1:] for line in lines)
    for command in (*data, *data, [*train, "--val-tokens", 128]):
        run("shardmill", *command)

    assert run("shardmill", *with_flags(generate, "--max-tokens", 1)).out.count("class Queue") == 3
    clean = shardmill.open("runs/demo/python")
    library = "".join(map(clean.text, range(len(clean))))
    assert "async def" in library and "decoding_table" not in library
    assert "Character Mapping" in Path("runs/demo/report.html").read_text()


def links(page):
    """Return the file and the anchor of each link that stays inside the repository."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text()))
    return [((page.parent / file).resolve() if file else page, anchor) for file, anchor in found]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name_of)
def test_the_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", BLOCK.sub("", target.read_text()), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    assert {page.resolve() for page in others} <= {target for target, _ in links(readme)}
