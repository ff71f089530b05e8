"""A preset's throughput on the GPU at hand, beside a plain compiled PyTorch GPT, and a profile.

It trains on synthetic shards, with no network and no package that training does not need.
"""

import gc
import json
import math
import re
import statistics
import sys
import tempfile
import time
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from benchmarks.shards import write_shard
from benchmarks.training_peers import PlainGPT
from shardmill.cli import dispatch
from shardmill.cli.dispatch import run_command
from shardmill.cli.parser import Parser
from shardmill.console import byte_size
from shardmill.errors import ShardmillError
from shardmill.model.device import Device, pick_device
from shardmill.training.trainer import Trainer

VOCAB_SIZE, DELIMITER = 50257, 50256
FLAGS = "--model gpt2 --seq-len 1024 --batch-size 512 --steps 20 --val-tokens 1024 --log-every 1"
PROFILED_STEP = 3  # after compilation, and before the steps that are timed
TIMED_SECONDS = 30  # a slow GPU takes fewer steps


class _TimeIsUp(Exception):
    """Ends a run without the wait for its checkpoint."""


def main(arguments: list[str] | None = None) -> int:
    epilog = "Any other flag goes to `shardmill train`, such as --no-compile or --model speedrun."
    parser = Parser("python -m benchmarks.gpu", __doc__, epilog)
    about = "how the names of one step's trace and table of kernels begin (runs/gpu-check/gpt2)"
    parser.add_argument("--profile", type=Path, default=Path("runs/gpu-check/gpt2"), help=about)
    flags, more = parser.parse_known_args(arguments)
    if "--device" not in more and not torch.cuda.is_available():
        raise ShardmillError(f"torch {torch.__version__} in {sys.executable} sees no GPU")
    flags.profile.parent.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory() as folder, _watching_steps(flags.profile) as starts:
        shard, run = Path(folder, "random.bin"), Path(folder, "run")
        write_shard(shard, _documents())
        given = {word.partition("=")[0] for word in more}
        usual = [flag for flag in re.findall(r"--\S+ \S+", FLAGS) if flag.split()[0] not in given]
        data = f"--vocab-size {VOCAB_SIZE} --delimiter {DELIMITER} {' '.join(usual)}".split()
        began = time.monotonic()
        with suppress(_TimeIsUp):
            words = ["--shards", str(shard), "--out", str(run), *data, *more]
            dispatch.run("train", "shardmill train", words)
        entries = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
        groups = tomllib.loads((run / "settings.toml").read_text()).values()
    settings = {name: value for group in groups for name, value in group.items()}
    device = pick_device(settings.get("device", "auto"), settings.get("precision", "auto"))

    later = entries[PROFILED_STEP:] or entries[-1:]
    speed, mfu = (statistics.median(e[n] for e in later) for n in ("tokens_per_second", "mfu"))
    mode = "compiled" if settings["compile"] else "uncompiled"
    print(f"{device.name}, torch {torch.__version__}: {' '.join([*usual, *more])}")
    print(
        f"{speed:,.0f} tokens/s, MFU {mfu:.1%}, {mode}, {settings['micro_batch_size']} rows a pass"
    )
    print(f"the first step began after {starts[0] - began:.0f} s", flush=True)
    if device.can_compile and not settings["compile"] and "--no-compile" not in more:
        raise ShardmillError("the model did not compile")
    if device.is_cuda:
        print(f"{byte_size(torch.cuda.max_memory_allocated())} at the peak", flush=True)
        gc.collect()
        torch.cuda.empty_cache()

    shape = (settings[name] for name in ("seq_len", "layers", "width", "heads"))
    model = PlainGPT(math.ceil(VOCAB_SIZE / 64) * 64, *shape).to(device.torch_device)
    seconds = _time_plain(model, device, settings, steps=len(later))
    plain = settings["batch_size"] * settings["seq_len"] / statistics.median(seconds)
    print(f"a plain PyTorch GPT: {plain:,.0f} tokens/s, so ours is {speed / plain:.2f}x")
    return 0


def _time_plain(
    model: PlainGPT, device: Device, settings: dict[str, Any], steps: int
) -> list[float]:
    """Run nanoGPT's loop on a batch that is already on the device. Return each step's seconds."""
    loss = torch.compile(model) if settings["compile"] else model
    optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), device.loss_scaler()
    shape = settings["batch_size"], settings["seq_len"] + 1
    rows = max(settings["micro_batch_size"] // 2, 1)  # it holds all the logits, so fewer fit
    parts = torch.randint(VOCAB_SIZE, shape, device=device.torch_device).split(rows)
    seconds = []
    for _ in range(2 + steps):
        started = time.perf_counter()
        for part in parts:
            with device.autocast():
                mean = loss(part[:, :-1], part[:, 1:]) / len(parts)
            scaler.scale(mean).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        device.synchronize()
        seconds.append(time.perf_counter() - started)
    return seconds[2:]


def _documents() -> np.ndarray:
    """Return random tokens, in documents about as long as FineWeb's."""
    random = np.random.default_rng(0)
    tokens = random.integers(DELIMITER, size=2**24, dtype="<u2")
    starts = np.append(0, random.lognormal(6, 1, 2**16).astype(int) + 2).cumsum()
    tokens[starts[starts < len(tokens)]] = DELIMITER
    return tokens


@contextmanager
def _watching_steps(stem: Path) -> Iterator[list[float]]:
    """Note when each step starts, and end the run once enough have been timed.

    One step leaves a trace, for Perfetto or chrome://tracing, and a table of its kernels.
    """
    train_step, starts = Trainer.train_step, list[float]()

    def step(trainer: Trainer, *arguments: Any) -> Any:
        starts.append(time.monotonic())
        if trainer.step == 0 and trainer.device.is_cuda:
            torch.cuda.reset_peak_memory_stats()  # leave out the trial passes
        if trainer.step > PROFILED_STEP and starts[-1] - starts[PROFILED_STEP] > TIMED_SECONDS:
            raise _TimeIsUp
        if trainer.step + 1 != PROFILED_STEP:
            return train_step(trainer, *arguments)
        with torch.profiler.profile() as profile:
            result = train_step(trainer, *arguments)
            trainer.device.synchronize()
        profile.export_chrome_trace(f"{stem}.trace.json.gz")
        column = "self_device_time_total" if trainer.device.is_cuda else "self_cpu_time_total"
        Path(f"{stem}.kernels.txt").write_text(profile.key_averages().table(column, row_limit=40))
        return result

    with mock.patch.object(Trainer, "train_step", step):
        yield starts


if __name__ == "__main__":
    run_command(main)
