"""prep beside the usual tools, and beside bare loops over the fastest engines."""

from pathlib import Path

from benchmarks.corpus import ten_copies
from benchmarks.jobs import faster, in_turns, peer, prep, slower, tokenizer_json
from benchmarks.table import Row


def run(corpus: Path, work: Path) -> list[Row]:
    gpt2 = tokenizer_json("gpt2", work)
    peers = (peer(name, corpus, gpt2) for name in ("datatrove", "tiktoken_pool", "fastokens_loop"))
    ours, datatrove, tiktoken, loop = in_turns(work, prep(corpus), *peers)
    rows = [
        faster("prep, GPT-2", ours, "datatrove", datatrove),
        faster("prep, GPT-2", ours, "a tiktoken pool", tiktoken),
        slower("prep, GPT-2", ours, "a bare fastokens loop", loop),
    ]

    ten = ten_copies(corpus, "parquet", work)
    for name, spec in (("GPT-2", "gpt2"), ("Llama-3", "llama")):
        engines, file = ("fastokens", "gigatoken"), tokenizer_json(spec, work)
        loops = (peer(f"{engine}_loop", ten, file) for engine in engines)
        ours, *bare = in_turns(work, prep(ten, spec), *loops)
        for engine, theirs in zip(engines, bare, strict=True):
            rows.append(slower(f"prep, {name}, ten copies", ours, f"a bare {engine} loop", theirs))
        driver, total = float(ours.measured.stdout.split()[-1]), ours.measured.cpu_seconds
        job = f"prep's driver, which is serial, {name}, ten copies"
        times = (f"{driver:.2f} s of CPU", "all of prep", f"{total:.1f} s of CPU")
        rows.append(Row(job, *times, f"{driver / total:.1%}"))
    return rows
