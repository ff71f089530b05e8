"""Scores Parquet files with a fastText model's `predict`, in two processes.

Usage: python -m benchmarks.fasttext_peer MODEL PARQUET_FOLDER
"""

import functools
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import fasttext
import pyarrow.parquet as pq


def score(model_path: str, files: list[Path]) -> int:
    model, scored = fasttext.load_model(model_path), 0
    for file in files:
        for batch in pq.ParquetFile(file).iter_batches(1000, columns=["text"]):
            lines = [text.replace("\n", " ") for text in batch["text"].to_pylist() if text]
            scored += len(model.predict(lines)[0])
    return scored


def main(model_path: str, source: str) -> None:
    files = sorted(Path(source).glob("*.parquet"))
    with ProcessPoolExecutor(2) as pool:
        print(sum(pool.map(functools.partial(score, model_path), [files[::2], files[1::2]])))


if __name__ == "__main__":
    main(*sys.argv[1:])
