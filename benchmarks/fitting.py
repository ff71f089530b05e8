"""Times fitting a SuperBPE, beside the trainer of `tokenizers` with the same splitting.

Run as a program, this module is that peer: python -m benchmarks.fitting FOLDER_OF_PARQUET
"""

import sys
from pathlib import Path

from tokenizers import models, pre_tokenizers, trainers

from benchmarks.corpus import all_documents
from benchmarks.jobs import Timed, speedup_row
from benchmarks.measure import measure_module
from benchmarks.table import Row
from shardmill.tokenizer.definition import SUPERWORDS
from shardmill.tokenizer.fitting.bpe import byte_level

VOCAB_SIZE, SUPERWORD_FROM = 32_000, 24_000


def run(corpus: Path, work: Path) -> list[Row]:
    flags = f"--vocab-size {VOCAB_SIZE} --superword-from {SUPERWORD_FROM} --overwrite".split()
    out = work / "superbpe.json"
    ours = Timed(measure_module("shardmill", "fit-tokenizer", corpus, *flags, "--out", out), 0)
    theirs = Timed(measure_module(__name__, corpus), 0)
    return [
        speedup_row("fit-tokenizer, SuperBPE of 32,000 ids", ours, "`tokenizers`' trainer", theirs)
    ]


def main(corpus: str) -> None:
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=VOCAB_SIZE - 1, initial_alphabet=alphabet)
    byte_level(models.BPE(), SUPERWORDS).train_from_iterator(all_documents(Path(corpus)), trainer)


if __name__ == "__main__":
    main(*sys.argv[1:])
