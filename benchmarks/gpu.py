"""The throughput of GPT-2 124M on the card at hand, on synthetic shards.

It needs no network, and no package that training does not need.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from shardmill.console import Parser, byte_size, run_command
from shardmill.errors import ShardmillError
from shardmill.store.llmc import write_shard
from train.__main__ import main as train

VOCAB_SIZE = 50257
FLAGS = "--model gpt2 --seq-len 1024 --batch-size 128 --steps 12 --val-tokens 1024 --log-every 1"


def main(arguments: list[str] | None = None) -> int:
    epilog = "Any other flag goes to `python -m train`, such as --no-compile or --model speedrun."
    _, more = Parser("python -m benchmarks.gpu", __doc__, epilog).parse_known_args(arguments)
    if "--device" not in more and not torch.cuda.is_available():
        raise ShardmillError(f"torch {torch.__version__} in {sys.executable} sees no CUDA card")
    with tempfile.TemporaryDirectory() as folder:
        shard, run = Path(folder, "random.bin"), Path(folder, "run")
        write_shard(shard, np.random.default_rng(0).integers(VOCAB_SIZE, size=2**23, dtype="<u2"))
        data = ["--shards", str(shard), "--vocab-size", str(VOCAB_SIZE), "--out", str(run)]
        if status := train([*data, *FLAGS.split(), *more]):
            return status
        entries = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]

    first, later = entries[0], entries[len(entries) // 2 :]
    speed, mfu = (statistics.median(e[n] for e in later) for n in ("tokens_per_second", "mfu"))
    print(f"{speed:,.0f} tokens/s, MFU {mfu:.1%}; the first step took {first['seconds']:.0f} s")
    if torch.cuda.is_initialized():
        peak = byte_size(torch.cuda.max_memory_allocated())
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {peak} at the peak")
    return 0


if __name__ == "__main__":
    run_command(main)
