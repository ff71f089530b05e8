"""Train on real text for a minute on the GPU at hand, and compare its losses with the CPU's.

The text is Python's standard library, so no network is needed. The CPU cannot keep up for a
minute, so it repeats the GPU's first steps, and then some more from the GPU's last checkpoint.
"""

import math
import shutil
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

import shardmill
from shardmill.cli.dispatch import run_command
from shardmill.cli.parser import Parser
from shardmill.errors import ShardmillError
from shardmill.ops.fit_tokenizer.fit import fit_tokenizer

VOCAB_SIZE = 2048
SETTINGS: dict[str, Any] = {
    "model": "speedrun",
    "layers": 4,
    "width": 256,
    "heads": 2,  # of 128
    "seq_len": 512,
    "batch_size": 8,
    "document_mask": True,
    "schedule": "constant",
    "steps": 10**6,  # the clock ends a run
    "log_every": 1,
    "val_every": 2000,
    "val_tokens": 4096,
}
CPU_STEPS = 50  # at most, at each end. After more, rounding makes two runs drift apart
TOLERANCE = 0.05  # in nats, of the mean distance between the two devices' losses


def main(arguments: list[str] | None = None) -> int:
    parser = Parser("python -m benchmarks.gpu_learning", __doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--seconds", type=float, default=60, help="how long to train")
    flags = parser.parse_args(arguments)
    if flags.device == "cuda" and not torch.cuda.is_available():
        raise ShardmillError(f"torch {torch.__version__} in {sys.executable} sees no GPU")

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
        fit_tokenizer(list(map(str, modules)), VOCAB_SIZE, str(folder / "tok.json"))
        data = shardmill.prepare("stdlib", folder / "data", folder / "tok.json")
        first = _train(data, folder / "gpu", flags.device, flags.seconds)
        shutil.copytree(folder / "gpu", folder / "cpu-end")
        last = _train(data, folder / "gpu", flags.device, flags.seconds / 6, CPU_STEPS)
        cpu_first, cpu_last = (
            _train(data, folder / run, "cpu", flags.seconds / 3, CPU_STEPS)
            for run in ("cpu-start", "cpu-end")
        )
    agrees = [_compare("first", first, cpu_first), _compare("last", last, cpu_last)]
    uniform = math.log(VOCAB_SIZE)
    print(f"{len(first):,} steps took the loss from {uniform:.2f} to {np.mean(last):.2f}")
    if not all(agrees):
        raise ShardmillError(f"the losses are over {TOLERANCE} from the CPU's")
    if not np.mean(last) < uniform - 1:
        raise ShardmillError("the model has hardly learned")
    return 0


def _train(
    data: shardmill.Dataset, out: Path, device: str, seconds: float, most: float = math.inf
) -> list[float]:
    """Go on for `seconds` after the first step, or for `most` steps. Return each step's loss."""
    losses, times = list[float](), list[float]()

    def watch(trainer: Any, metrics: dict[str, Any]) -> None:
        losses.append(metrics["loss"])
        times.append(time.monotonic())
        if times[-1] - times[0] >= seconds or len(losses) >= most:
            trainer.stop()

    shardmill.train(data, out=out, device=device, callbacks=[watch], **SETTINGS)
    return losses


def _compare(which: str, found: list[float], expected: list[float]) -> bool:
    ours, cpu = np.array(list(zip(found, expected, strict=False))).T
    distance = np.abs(ours - cpu).mean()
    print(
        f"the {which} {len(ours)} steps: a mean loss of {ours.mean():.4f}, and {cpu.mean():.4f} "
        f"on the CPU; they are {distance:.4f} apart on average"
    )
    return bool(distance <= TOLERANCE)


if __name__ == "__main__":
    run_command(main)
