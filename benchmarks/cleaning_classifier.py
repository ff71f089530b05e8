"""Times `score` with our classifier beside fastText. As a program, it compares their AUCs.

Usage: python -m benchmarks.cleaning_classifier LABELLED.jsonl

Each row of that file has a "text", and a "label" that is 1 for good and 0 for bad.
"""

import itertools
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import fasttext
import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq

import shardmill
from benchmarks.corpus import all_documents, ten_copies
from benchmarks.curating import compile_kernels
from benchmarks.jobs import Program, Timed, in_turns, ours
from benchmarks.measure import measure_module
from benchmarks.table import Row
from shardmill.console import byte_size
from shardmill.jobs.executors import ONE_THREAD

_EXAMPLES = 2000  # to fit the models that are timed
_FOLDS, _SHUFFLES = 5, 3
# fastText's tutorial gives a small set more epochs and a higher rate, and tokenizes it first.
# The number of buckets stays: with a small table and one thread, fastText stops with a NaN.
_FOR_A_SMALL_SET = {"epoch": 25, "lr": 1.0, "dim": 10}


def run(corpus: Path, work: Path) -> Iterator[Row]:
    """Time both on ten copies. fastText gets one, and its time, less that to start, is scaled."""
    texts = sorted(itertools.islice(all_documents(corpus), _EXAMPLES), key=len)
    good, bad = texts[len(texts) // 2 :], texts[: len(texts) // 2]
    own_model = shardmill.fit_classifier(good, bad, work / "quality.model")
    peer_model = work / "quality.bin"
    _fit_fasttext(good, bad, work, _one_line).save_model(str(peer_model))

    ten, nothing = work / "classifier-ten", work / "classifier-nothing"
    shardmill.prepare(ten_copies(corpus, "parquet", work), ten)
    nothing.mkdir()
    pq.write_table(pa.table({"text": ["one two three"]}), nothing / "0.parquet")

    def own(out: Path) -> Timed:
        # A new column for each run, since `score` would find the last one finished.
        return ours(ten, "shardmill", "score", ten, f"{out.name}={own_model}")

    def peer(source: Path) -> Program:
        arguments = ["benchmarks.fasttext_peer", peer_model, source]
        return lambda out: Timed(measure_module(*arguments, env=ONE_THREAD), 0)

    compile_kernels(work, own)
    scored, start, one_copy = in_turns(work, own, peer(nothing), peer(corpus))
    shutil.rmtree(ten)
    peer_model.unlink()
    seconds = start.seconds + (one_copy.seconds - start.seconds) * 10
    peak = byte_size(one_copy.measured.peak_bytes)
    yield Row(
        "score, our classifier, ten copies",
        str(scored),
        "fastText's `predict`, with word bigrams",
        f"{seconds:.1f} s, {peak} (scaled from {one_copy.seconds:.1f} s)",
        f"{seconds / scored.seconds:.1f}x as fast",
    )


def print_aucs(labelled: Path, work: Path) -> None:
    """Print each classifier's mean AUC over five folds, for several shuffles of the folds."""
    rows = [orjson.loads(line) for line in labelled.read_bytes().splitlines()]
    texts = np.array([row["text"] for row in rows], object)
    is_good = np.array([row["label"] == 1 for row in rows])
    peers = {
        "shardmill": _own_scores,
        "fastText, its defaults with bigrams": partial(_fasttext_scores, _one_line, {}),
        "fastText, for a small set": partial(_fasttext_scores, _tokenized, _FOR_A_SMALL_SET),
    }
    for name, scores_of in peers.items():
        aucs = np.zeros((_SHUFFLES, _FOLDS))
        for seed, fold in np.ndindex(aucs.shape):
            held_out = np.random.default_rng(seed).permutation(len(rows)) % _FOLDS == fold
            good, bad = texts[is_good & ~held_out], texts[~is_good & ~held_out]
            scores = scores_of(list(good), list(bad), list(texts[held_out]), work)
            differences = scores[is_good[held_out], None] - scores[~is_good[held_out]]
            aucs[seed, fold] = (np.sign(differences).mean() + 1) / 2
        means = aucs.mean(axis=1)
        print(f"{name}: {means.mean():.3f} ({min(means):.3f} to {max(means):.3f})")


def _own_scores(good: list[str], bad: list[str], texts: list[str], work: Path) -> np.ndarray:
    model = shardmill.fit_classifier(good, bad, work / "quality.model", overwrite=True)
    data = shardmill.prepare(texts, work / "held-out", val_fraction=0, overwrite=True)
    shardmill.score(data, {"quality": model})
    return data.columns("quality")["quality"].to_numpy()


def _fasttext_scores(
    as_line: Callable[[str], str],
    settings: dict[str, Any],
    good: list[str],
    bad: list[str],
    texts: list[str],
    work: Path,
) -> np.ndarray:
    model = _fit_fasttext(good, bad, work, as_line, **settings)
    predictions = zip(*model.predict(list(map(as_line, texts)), k=2), strict=True)
    return np.array([scores[labels.index("__label__good")] for labels, scores in predictions])


def _fit_fasttext(
    good: list[str], bad: list[str], work: Path, as_line: Callable[[str], str], **settings: Any
) -> Any:
    """Fit with word bigrams, as DCLM did. The lines are shuffled, since it reads them in order."""
    lines = [f"__label__good {as_line(text)}\n" for text in good]
    lines += [f"__label__bad {as_line(text)}\n" for text in bad]
    np.random.default_rng(0).shuffle(lines)
    (work / "lines.txt").write_text("".join(lines))
    return fasttext.train_supervised(
        str(work / "lines.txt"), wordNgrams=2, thread=1, verbose=0, **settings
    )


def _one_line(text: str) -> str:
    return text.replace("\n", " ")


def _tokenized(text: str) -> str:
    """Cut a text into about the words that we see: folded, with punctuation and line ends."""
    return " ".join(re.findall(r"\w+|\S", text.casefold().replace("\n", "¶")))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print_aucs(Path(sys.argv[1]), Path(scratch))
