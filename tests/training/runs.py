"""Small runs of `shardmill train`, in this process or in others."""

import itertools
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

from shardmill.cli import dispatch
from shardmill.runs.run import Run
from tests.processes import run_on_ranks

SMALL = "--layers 2 --width 32 --heads 2 --seq-len 32 --batch-size 8 --log-every 1 --device cpu"


def main_of(command, words):
    """Errors are raised, with their flags."""
    dispatch.run(command, f"shardmill {command}", words)


def main(words):
    main_of("train", words)


def arguments(out, flags, size=SMALL):
    """Only the last of each flag is kept, so that `flags` can change the size."""
    groups = re.split(r"\s(?=--)", f"{size} --val-tokens 256 {flags}")
    by_flag = {words[0]: words for words in map(str.split, groups) if words}
    return ["--out", str(out), *itertools.chain(*by_flag.values())]


def train(out, flags, size=SMALL):
    main(arguments(out, flags, size))
    return metrics(out)


def launcher(ranks):
    """torchrun on loopback, or with no `ranks`, plain Python."""
    if ranks is None:
        return [sys.executable]
    where = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *where]


def start(out, flags, ranks=None, size=SMALL):
    command = [*launcher(ranks), "-m", "train", *arguments(out, flags, size)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def train_on_ranks(out, flags, ranks=2, size=SMALL):
    run_on_ranks("-m", "train", *arguments(out, flags, size), ranks=ranks)
    return metrics(out)


def train_under_torchrun(out, flags, ranks=2, size=SMALL):
    process = start(out, flags, ranks, size)
    _, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return metrics(out)


def metrics(out):
    path = Path(out, "metrics.jsonl")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


def column(entries, name="loss"):
    """Of the entries that have it, which for a loss is all of them, and never none."""
    sparse = name.startswith("val_") or name == "grad_norm"
    steps = [entry for entry in entries if entry.get("step") != 0 or sparse]  # 0 only validates
    values = [entry[name] for entry in steps if name in entry or not sparse]
    assert values, f"no entry has {name}"
    return values


def saved_steps(run):
    return sorted(int(path.name[5:]) for path in run.glob("checkpoints/step-*"))


def rewind(out, step):
    """Leave a run that kept its checkpoints as a crash after `step` would have."""
    for checkpoint in Path(out, "checkpoints").glob("step-*"):
        if int(checkpoint.name.removeprefix("step-")) > step:
            shutil.rmtree(checkpoint)


def load_run(path):
    run = Run(path)
    return run.model, run.tokenizer if any(Path(path).glob("tokenizer")) else None
