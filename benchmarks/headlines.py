"""Measures the README's figures for the data tools, with default settings, beside the usual tools.

`fitting` and `training` measure the README's other figures.
"""

from collections.abc import Iterator
from pathlib import Path

from benchmarks import curating, loader
from benchmarks.jobs import in_turns, peer, prep, retokenize, speedup_row, tokenizer_json
from benchmarks.table import Row


def run(corpus: Path, work: Path) -> Iterator[Row]:
    gpt2, llama = tokenizer_json("gpt2", work), tokenizer_json("llama", work)
    shards = work / "gpt2"

    peers = peer("datatrove", corpus, gpt2), peer("tiktoken_pool", corpus, gpt2)
    ours, datatrove, tiktoken = in_turns(work, prep(corpus), *peers)
    yield speedup_row("prep, GPT-2", ours, "datatrove", datatrove)
    yield speedup_row("prep, GPT-2", ours, "a tiktoken pool", tiktoken)

    decode_and_encode = peer("decode_and_encode", shards, llama, gpt2)
    ours, pool = in_turns(work, retokenize(shards, "llama"), decode_and_encode)
    job = "retokenize, GPT-2 to Llama-3"
    yield speedup_row(job, ours, "a `tokenizers` decode-and-encode pool", pool)

    yield from loader.speed_rows(shards, work)
    yield curating.near_dedup_beside_datatrove(corpus, work)
