"""Times prep beside bare loops over the fastest engines, to show what its guarantees cost."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.corpus import ten_copies
from benchmarks.jobs import in_turns, peer, prep, time_ratio_row, tokenizer_json
from benchmarks.table import Row
from shardmill.jobs.executors import ALLOCATOR


def run(corpus: Path, work: Path) -> Iterator[Row]:
    bare_loop = peer("fastokens_loop", corpus, tokenizer_json("gpt2", work))
    ours, fastokens = in_turns(work, prep(corpus), bare_loop)
    yield time_ratio_row("prep, GPT-2", ours, "a bare fastokens loop", fastokens)

    ten, file = ten_copies(corpus, "parquet", work), tokenizer_json("llama", work)
    loops = {
        "a bare fastokens loop": peer("fastokens_loop", ten, file),
        "that loop with our allocator's settings": peer("fastokens_loop", ten, file, env=ALLOCATOR),
        "a bare gigatoken loop": peer("gigatoken_loop", ten, file),
    }
    ours, *runs = in_turns(work, prep(ten, "llama"), *loops.values())
    for name, loop in zip(loops, runs, strict=True):
        yield time_ratio_row("prep, Llama-3, ten copies", ours, name, loop)

    driver, total = float(ours.measured.stdout.split()[-1]), ours.measured.cpu_seconds
    yield Row(
        job="prep's driver, which is serial, Llama-3, ten copies",
        ours=f"{driver:.2f} s of CPU",
        peer="all of prep",
        theirs=f"{total:.1f} s of CPU",
        ratio=f"{driver / total:.1%}",
    )
