"""The `shardmill` executable."""

import inspect
import re
from pathlib import Path

import pytest

import shardmill
from tests.commands import ROOT, attempt, finish, refused, run, start, stream
from tests.references import expected

DATA_COMMANDS = ["prep", "retokenize", "score", "curate", "convert", "fit-tokenizer"]
DATA_COMMANDS += ["fit-classifier", "info", "show", "report", "search", "verify"]
MODEL_COMMANDS = [
    "train",
    "generate",
    "evaluate",
    "export",
    "trace",
    "compare",
    "ablate",
    "tune-mix",
]


def test_it_lists_its_commands_and_helps_with_a_mistyped_one():
    listed = re.findall(r"^  ([a-z][a-z-]+)  ", run("shardmill", "--help").out, re.MULTILINE)
    assert listed == DATA_COMMANDS + MODEL_COMMANDS
    assert run("shardmill", "--version").out == f"shardmill {shardmill.__version__}\n"
    assert "Did you mean prep?" in refused("shardmill", "prepare", "corpus")
    assert "retokenize" in refused("shardmill", "--workers", 2)
    assert attempt("shardmill").status == 2


@pytest.mark.parametrize("command", DATA_COMMANDS + MODEL_COMMANDS)
def test_every_command_is_a_call_whose_keywords_are_its_flags(command):
    text = run("shardmill", command, "--help").out
    flags = set(re.findall(r"^  --([a-z\d-]+)", text, re.MULTILINE)) - {"json"}
    keywords = {"src_tokenizer" if flag == "from" else flag.replace("-", "_") for flag in flags}
    name = "prepare" if command == "prep" else command.replace("-", "_")
    parameters = inspect.signature(getattr(shardmill, name)).parameters
    assert name in shardmill.__all__ and keywords <= parameters.keys()
    by_keyword = {key for key, each in parameters.items() if each.kind is each.KEYWORD_ONLY}
    assert by_keyword - keywords <= {"filter", "callbacks"}


def test_messages_name_only_settings_that_exist():
    """A misspelt name in `named` would show only on the day that its error is raised."""
    calls = [getattr(shardmill, name) for name in shardmill.__all__ if name != "ShardmillError"]
    known = {keyword for call in calls for keyword in inspect.signature(call).parameters}
    for file in ROOT.glob("shardmill/**/*.py"):
        used = re.findall(r"""(?<![\w.])(?:named|SettingName)\(["'](\w+)["']""", file.read_text())
        assert set(used) <= known, file


@pytest.mark.parametrize("command", ["prep", "curate", "fit-tokenizer", "verify", "train"])
def test_help_needs_no_numpy_and_never_runs_the_users_scripts(tmp_path, command):
    for name in ("train", "prep", "retokenize"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the user\\'s script ran')")
    env = {"PYTHONPROFILEIMPORTTIME": "1"}
    ended = finish(start("shardmill", command, "--help", cwd=tmp_path, env=env))
    assert (ended.status, ended.out[:7]) == (0, "usage: ")
    assert "argparse" in ended.err
    assert command == "train" or "numpy" not in ended.err


def test_encoding_reaches_prep_and_fit_tokenizer(tmp_path, monkeypatch, fitted):
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_bytes("café €5".encode("cp1252"))
    flags = ["a.txt", "--encoding", "cp1252"]
    run("prep", *flags, "--out", "out", "--tokenizer", fitted, "--val-fraction", 0)
    assert stream(Path("out")) == expected(fitted, ["café €5"])
    assert (
        "10 B" in run("shardmill", "fit-tokenizer", *flags, "--vocab-size", 260, "--out", "t").out
    )


_CTRL_C = """
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
def watch(event, arguments):
    if event == "import" and arguments[0] == {module!r} and "shardmill" in sys.modules:
        signal.raise_signal(signal.SIGINT)
sys.addaudithook(watch)
"""


@pytest.mark.parametrize(
    ("command", "module"),
    [
        ("prep", "argparse"),
        ("prep", "shardmill.errors"),
        ("prep", "datetime"),  # NumPy's C code imports it, and makes any failure an ImportError
        ("shardmill", "shardmill.cli.parser"),
        ("train", "torch._C"),
    ],
)
def test_ctrl_c_during_an_import_prints_one_word(tmp_path, command, module):
    (tmp_path / "sitecustomize.py").write_text(_CTRL_C.format(module=module))
    arguments = ["--shards", "nowhere"] if command == "train" else ["nowhere"]
    ended = finish(
        start(command, *arguments, cwd=tmp_path, env={"PYTHONPATH": f"{tmp_path}:{ROOT}"})
    )
    assert (ended.status, ended.err) == (130, "interrupted\n")
