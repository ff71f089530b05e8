"""Times prep beside bare loops over the fastest engines, to show what its guarantees cost."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.corpus import ten_copies
from benchmarks.jobs import in_turns, peer, prep, time_ratio_row, tokenizer_json
from benchmarks.table import Row


def run(corpus: Path, work: Path) -> Iterator[Row]:
    bare_loop = peer("fastokens_loop", corpus, tokenizer_json("gpt2", work))
    ours, fastokens = in_turns(work, prep(corpus), bare_loop)
    yield time_ratio_row("prep, GPT-2", ours, "a bare fastokens loop", fastokens)

    ten = ten_copies(corpus, "parquet", work)
    for name, spec in {"GPT-2": "gpt2", "Llama-3": "llama"}.items():
        file = tokenizer_json(spec, work)
        loops = peer("fastokens_loop", ten, file), peer("gigatoken_loop", ten, file)
        ours, fastokens, gigatoken = in_turns(work, prep(ten, spec), *loops)
        job = f"prep, {name}, ten copies"
        yield time_ratio_row(job, ours, "a bare fastokens loop", fastokens)
        yield time_ratio_row(job, ours, "a bare gigatoken loop", gigatoken)

        driver, total = float(ours.measured.stdout.split()[-1]), ours.measured.cpu_seconds
        yield Row(
            job=f"prep's driver, which is serial, {name}, ten copies",
            ours=f"{driver:.2f} s of CPU",
            peer="all of prep",
            theirs=f"{total:.1f} s of CPU",
            ratio=f"{driver / total:.1%}",
        )
