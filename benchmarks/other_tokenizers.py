"""Times prep and retokenize with vocabularies in the styles of SuperBPE and SentencePiece."""

from pathlib import Path

from benchmarks.corpus import documents
from benchmarks.jobs import in_turns, peer, prep, retokenize, speedup_row, times_row
from benchmarks.table import Row
from benchmarks.vocabularies import sentencepiece, superbpe
from shardmill import load_tokenizer

VOCAB_SIZE = 32_000
_SAMPLE_CHARACTERS = 6_000_000


def run(corpus: Path, work: Path) -> list[Row]:
    texts = list(documents(min(corpus.glob("*.parquet"))))
    texts = texts[:: 1 + sum(map(len, texts)) // _SAMPLE_CHARACTERS]
    lines = [line for text in texts for line in text.splitlines(keepends=True)]
    rows = []
    for name, fit in {"SuperBPE": superbpe, "SentencePiece": sentencepiece}.items():
        file = work / f"{name}.json"
        fit(lines, VOCAB_SIZE).save(str(file))
        load_tokenizer(file).start_engine()  # every benchmark starts with warm caches
        ours, theirs = in_turns(work, prep(corpus, file), peer("tokenizers_pool", corpus, file))
        rows.append(
            speedup_row(f"prep, {name}-style vocabulary", ours, "a `tokenizers` pool", theirs)
        )
    targets = work / "SuperBPE.json", "llama"
    ours, llama = in_turns(work, *(retokenize(work / "gpt2", target) for target in targets))
    return [*rows, times_row("retokenize, GPT-2 to SuperBPE", ours, "to Llama-3", llama)]
