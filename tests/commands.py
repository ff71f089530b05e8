"""Runs the commands, and reads what they wrote without shardmill's help."""

import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np

from shardmill.cli.main import main
from shardmill.console import say_once
from shardmill.jobs import driver

ROOT = Path(__file__).parent.parent


@dataclass
class Ended:
    status: int
    out: str
    err: str


def attempt(command, *arguments, out=None):
    """In this process, to save its start. The workers are real processes all the same."""
    out, err = out or io.StringIO(), io.StringIO()
    say_once.cache_clear()
    with (
        mock.patch.object(sys, "argv", [command, *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main(None if command == "shardmill" else command, None)
        except SystemExit as end:
            return Ended(end.code, out.getvalue(), err.getvalue())


def run(command, *arguments):
    ended = attempt(command, *arguments)
    assert ended.status == 0, ended.err
    return ended


def refused(command, *arguments):
    """The message of a command that must fail."""
    ended = attempt(command, *arguments)
    assert ended.status in (1, 2), ended
    assert ended.err.splitlines()[-1].startswith("error: ")
    return ended.err.splitlines()[-1]


def with_flags(command, *flags):
    """Add flags to a command. Each replaces an earlier one of its name, and that one's value."""
    command = list(command)
    for flag in flags:
        if str(flag).startswith("--") and flag in command:
            del command[command.index(flag) : command.index(flag) + 2]
    return [*command, *flags]


def stop_after(segments, *command):
    """Ctrl-C once so many segments are in the journal."""
    real, left = driver.Driver._on_result, iter(range(segments - 1))

    def counted(self, worker, request, result):
        real(self, worker, request, result)
        if isinstance(result, driver.SegmentResult) and next(left, None) is None:
            raise KeyboardInterrupt

    with mock.patch.object(driver.Driver, "_on_result", counted):
        assert attempt(*command).status == 130


def states_during(action, folder):
    """Copies of a folder as a kill would leave it, before each change to a name."""
    copies = []

    def after_a_copy(function):
        def call(*arguments, **keywords):
            copies.append(shutil.copytree(folder, folder.with_name(f"killed-{len(copies)}")))
            return function(*arguments, **keywords)

        return call

    with contextlib.ExitStack() as stack:
        for name in ("fsync", "replace", "rename", "unlink"):
            stack.enter_context(mock.patch.object(os, name, after_a_copy(getattr(os, name))))
        action()
    return copies


def start(command, *arguments, env=(), **options):
    argv = [sys.executable, "-m", command, *map(str, arguments)]
    env = os.environ | {"PYTHONPATH": str(ROOT)} | dict(env)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(argv, env=env, start_new_session=True, **pipes, **options)


def finish(process):
    try:
        out, err = process.communicate(timeout=240)
    finally:
        process.kill()
    return Ended(process.returncode, out, err)


def write_jsonl(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def read_llmc(path):
    magic, version, count = np.fromfile(path, "<i4", 3).tolist()
    dtype = {(20240520, 1): "<u2", (20240801, 7): "<u4"}[magic, version]
    tokens = np.fromfile(path, dtype, offset=1024)
    assert len(tokens) == count
    return tokens.tolist()


def write_llmc(path, tokens, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = (*((20240520, 1) if dtype == "<u2" else (20240801, 7)), len(tokens))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(header.tobytes() + np.array(tokens, dtype).tobytes())
    return path


def write_bare(path, tokens, dtype="<u2"):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.array(tokens, dtype).tofile(path)
    return path


def stream(folder, split=None):
    """The tokens of a split, or of val and then train."""
    splits = [split] if split else ["val", "train"]
    files = [file for name in splits for file in sorted(folder.glob(f"*_{name}_*.bin"))]
    return [token for file in files for token in read_llmc(file)]


def contents(folder, pattern="**/*"):
    files = (path for path in folder.glob(pattern) if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def manifest(folder):
    return json.loads((folder / "manifest.json").read_bytes())
