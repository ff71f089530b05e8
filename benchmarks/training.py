"""The speed and memory of `shardmill train`, beside a plain PyTorch GPT and transformers."""

import itertools
import json
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import shardmill
from benchmarks.measure import measure
from benchmarks.table import Row
from shardmill.console import byte_size

STEPS = 6  # the first is not counted, and the median of the rest is taken
# Only the first does the same arithmetic as the peer.
PRESETS = {"the same model": "tiny", "default recipe with its sampled softmax": "speedrun-tiny"}


@dataclass(frozen=True)
class Speed:
    tokens_per_second: float
    peak_bytes: int

    def __str__(self) -> str:
        return f"{self.tokens_per_second:,.0f} tokens/s, {byte_size(self.peak_bytes)}"


def run(corpus: Path, work: Path) -> list[Row]:
    rows = []
    for vocabulary, dataset in {"GPT-2": work / "gpt2", "Llama-3": _llama(corpus, work)}.items():
        plain = _peer("plain", dataset, 8, 256)
        for name, preset in PRESETS.items():
            job = f"Training step, 4 x 128, batch 8 x 256, {vocabulary} vocabulary, {name}"
            rows.append(_row(job, _ours(preset, dataset, 8, 256), "plain eager PyTorch GPT", plain))
    ours, theirs = _ours("gpt2", work / "gpt2", 4, 64), _peer("transformers", work / "gpt2", 4, 64)
    job = "Training step, GPT-2 124M, batch 4 x 64, fp32"
    return [*rows, _row(job, ours, "transformers with fused AdamW", theirs)]


def _llama(corpus: Path, work: Path) -> Path:
    dataset = work / "llama-sample"
    flags = ["--tokenizer", "llama", "--max-tokens", "2M", "--out", dataset]
    measure([sys.executable, "-m", "prep", corpus, *flags])
    return dataset


def _ours(preset: str, dataset: Path, rows: int, length: int) -> Speed:
    """Run the whole command. Its peak memory includes validation, the checkpoint and the plot."""
    flags = f"--model {preset} --batch-size {rows} --seq-len {length} --steps {STEPS} --device cpu"
    with tempfile.TemporaryDirectory(dir=dataset.parent) as out:
        command = [sys.executable, "-m", "train", "--shards", dataset, "--out", out]
        measured = measure([*command, *flags.split(), "--val-tokens", rows * length])
        lines = Path(out, "metrics.jsonl").read_text().splitlines()
    clock = [json.loads(line)["seconds"] for line in lines]
    seconds = [after - before for before, after in itertools.pairwise(clock)]
    return Speed(rows * length / statistics.median(seconds), measured.peak_bytes)


def _peer(name: str, dataset: Path, rows: int, length: int) -> Speed:
    shard, vocab_size = min(dataset.glob("*_train_*.bin")), shardmill.open(dataset).vocab_size
    arguments = [name, shard, vocab_size, rows, length, STEPS]
    measured = measure([sys.executable, "-m", "benchmarks.training_peers", *arguments])
    seconds = [float(line) for line in measured.stdout.split()[1:]]
    return Speed(rows * length / statistics.median(seconds), measured.peak_bytes)


def _row(job: str, ours: Speed, peer: str, theirs: Speed) -> Row:
    speed = ours.tokens_per_second / theirs.tokens_per_second
    memory = ours.peak_bytes / theirs.peak_bytes
    return Row(job, str(ours), peer, str(theirs), f"{speed:.2f}x, in {memory:.0%} of the memory")
