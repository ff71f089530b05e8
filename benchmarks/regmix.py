"""Fits the mix model to RegMix's 512 runs of 1M parameters, and ranks its 256 unseen runs.

Usage: python -m benchmarks.regmix DIR

DIR is the data folder of a checkout of https://github.com/sail-sg/regmix.
"""

import argparse
import time
from pathlib import Path

import numpy as np

from shardmill.studies.mixes.model import MixModel
from shardmill.studies.mixes.validation import spearman

_FILES = [
    f"{split}_{kind}_1m.csv" for split in ("train", "test") for kind in ("mixture", "pile_loss")
]


def read(path: Path) -> tuple[list[str], np.ndarray]:
    """Return a table's column names and its numbers, without the index in the first column."""
    header, *lines = path.read_text().splitlines()
    return header.split(",")[1:], np.loadtxt(lines, delimiter=",")[:, 1:]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.regmix")
    parser.add_argument("dir", type=Path, help="the data folder of a RegMix checkout")
    folder = parser.parse_args().dir
    for name in _FILES:
        if not (folder / name).is_file():
            parser.error(f"{folder} has no {name}; give the data folder of a RegMix checkout")
    (_, mixes), (sets, losses), (_, unseen), (_, actual) = (read(folder / name) for name in _FILES)

    start = time.perf_counter()
    model = MixModel.fit(mixes, losses)
    seconds = time.perf_counter() - start
    # The published weights are rounded and do not quite sum to 1, so the peer gets an intercept.
    linear = np.linalg.lstsq(np.c_[mixes, np.ones(len(mixes))], losses)[0]
    predictions = model.predict(unseen), np.c_[unseen, np.ones(len(unseen))] @ linear
    ours, peers = ([*map(spearman, predicted.T, actual.T)] for predicted in predictions)

    print(f"Fitted to {len(mixes)} runs in {seconds:.2f} s.")
    print(f"Spearman correlation on {len(unseen)} unseen runs:\n")
    print("| Validation set | shardmill | Linear fit |\n|---|---|---|")
    for column, our, peer in zip(sets, ours, peers, strict=True):
        name = column.removeprefix("metric/the_pile_").removesuffix("_val_loss")
        print(f"| {name} | {our:.3f} | {peer:.3f} |")
    print(f"| mean | {np.mean(ours):.3f} | {np.mean(peers):.3f} |")


if __name__ == "__main__":
    main()
