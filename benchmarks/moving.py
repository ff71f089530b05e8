"""GPT-2 moved to another vocabulary, beside the same with fresh embeddings.

python -m benchmarks.moving SHARDS_IN_GPT2 THE_SAME_RETOKENIZED
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

import shardmill
from shardmill.model.hf.export import export_model
from shardmill.model.hf.load import open_pretrained
from shardmill.model.hf.new_vocabulary import move_model, spell

ROWS = {"seq_len": 128, "batch_size": 2, "val_tokens": 256, "val_every": 50}
STEPS, DOCUMENTS = 50, 12


def main(original: str, shards: str) -> None:
    def bits_per_byte(run: shardmill.Run, data: str) -> str:
        return f"{run.evaluate(data, limit=DOCUMENTS, seq_len=128)['bpb']:.3f}"

    def row(name: str, before: Path, **init: Any) -> None:
        after = shardmill.train(shards, out=work / f"{name}-run", steps=STEPS, **init, **ROWS)
        scores = (bits_per_byte(run, shards) for run in (shardmill.Run(before), after))
        print(f"| {name} | {' | '.join(scores)} |", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        work, new = Path(folder), shardmill.open(shards).tokenizer
        gpt2, old, _ = open_pretrained("gpt2")
        model: Any = move_model(gpt2, spell(old, new), new.delimiter)
        export_model(model, new, work / "moved")
        torch.manual_seed(0)
        model.embedding.reset_parameters()
        export_model(model, new, work / "fresh")
        print(f"| GPT-2 as it is | {bits_per_byte(shardmill.Run('gpt2'), original)} | |")
        row("moved", work / "moved", init="gpt2", new_vocabulary=True)
        row("fresh", work / "fresh", init=work / "fresh")


if __name__ == "__main__":
    main(*sys.argv[1:])
