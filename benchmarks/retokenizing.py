"""Times retokenize beside a bare loop, beside prep, and on ten times the tokens."""

from pathlib import Path

from benchmarks.corpus import ten_copies
from benchmarks.jobs import in_turns, peer, prep, retokenize, time_ratio_row, tokenizer_json
from benchmarks.measure import measure_module
from benchmarks.scaling import growth_row
from benchmarks.table import Row


def run(corpus: Path, work: Path) -> list[Row]:
    one, ten = work / "gpt2", work / "ten-gpt2"
    measure_module("prep", ten_copies(corpus, "parquet", work), "--out", ten)
    ours, loop, prepared, larger = in_turns(
        work,
        retokenize(one, "llama"),
        peer("fastokens_loop", corpus, tokenizer_json("llama", work)),
        prep(corpus, "llama"),
        retokenize(ten, "llama"),
    )
    job = "retokenize, GPT-2 to Llama-3"
    return [
        time_ratio_row(job, ours, "a bare fastokens loop over the text", loop),
        time_ratio_row(job, ours, "prep, Llama-3", prepared),
        growth_row(job, ours, larger),
    ]
