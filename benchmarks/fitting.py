"""Fitting a SuperBPE, beside `tokenizers`' trainer with the same splitting.

As a program it is that peer: python -m benchmarks.fitting FOLDER_OF_PARQUET
"""

import sys
from pathlib import Path

from tokenizers import models, pre_tokenizers, trainers

from benchmarks.corpus import documents
from benchmarks.jobs import Timed, faster
from benchmarks.measure import measure
from benchmarks.table import Row
from shardmill.tokenizer.fitting.bpe import SUPERWORDS, byte_level

VOCAB_SIZE, SUPERWORD_FROM = 32_000, 24_000


def run(corpus: Path, work: Path) -> list[Row]:
    flags = f"--vocab-size {VOCAB_SIZE} --superword-from {SUPERWORD_FROM} --overwrite".split()
    fit = ["shardmill", "fit-tokenizer", corpus, *flags, "--out", work / "superbpe.json"]
    ours, theirs = (
        Timed(measure([sys.executable, "-m", *c]), 0) for c in (fit, [__name__, corpus])
    )
    return [faster("fit-tokenizer, SuperBPE of 32,000 ids", ours, "`tokenizers`' trainer", theirs)]


def main(corpus: str) -> None:
    texts = (text for file in sorted(Path(corpus).glob("*.parquet")) for text in documents(file))
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=VOCAB_SIZE - 1, initial_alphabet=alphabet)
    byte_level(models.BPE(), SUPERWORDS).train_from_iterator(texts, trainer)


if __name__ == "__main__":
    main(*sys.argv[1:])
