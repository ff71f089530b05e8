"""retokenize beside a `tokenizers` pool, beside prep, and on ten times the tokens."""

import sys
from pathlib import Path

from benchmarks.corpus import ten_copies
from benchmarks.jobs import faster, in_turns, peer, prep, retokenize, slower, tokenizer_json
from benchmarks.measure import measure
from benchmarks.scaling import growth
from benchmarks.table import Row


def run(corpus: Path, work: Path) -> list[Row]:
    one, ten, job = work / "gpt2", work / "ten-gpt2", "retokenize, GPT-2 to Llama-3"
    measure([sys.executable, "-m", "prep", ten_copies(corpus, "parquet", work), "--out", ten])
    llama, gpt2 = (tokenizer_json(spec, work) for spec in ("llama", "gpt2"))
    ours, pool, loop, prepared, larger = in_turns(
        work,
        retokenize(one, "llama"),
        peer("decode_and_encode", one, llama, gpt2),
        peer("fastokens_loop", corpus, llama),
        prep(corpus, "llama"),
        retokenize(ten, "llama"),
    )
    return [
        faster(job, ours, "a `tokenizers` decode-and-encode pool", pool),
        slower(job, ours, "a bare fastokens loop over the text", loop),
        slower(job, ours, "prep, Llama-3", prepared),
        growth(job, ours, larger),
    ]
