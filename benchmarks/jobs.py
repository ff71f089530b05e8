"""Times prep, retokenize and their peers as whole processes, each into a fresh folder."""

import json
import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import shardmill
from benchmarks.measure import Measured, measure, measure_module
from benchmarks.table import Row
from shardmill.console import byte_size
from shardmill.jobs.executors import ONE_THREAD

_ROUNDS = 3
_RUN_ONCE_SECONDS = 20  # a program that takes this long is not repeated
# Runs a module as `python -m` does, and then prints the CPU time of the driver alone.
_WITH_OWN_TIME = (
    "import atexit, runpy, sys, time; atexit.register(lambda: print(time.process_time())); "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__')"
)


@dataclass(frozen=True)
class Timed:
    measured: Measured
    tokens: int  # without delimiters

    @property
    def seconds(self) -> float:
        return self.measured.seconds

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {byte_size(self.measured.peak_bytes)}"


Program = Callable[[Path], Timed]


def prep(source: Path, tokenizer: object = "gpt2") -> Program:
    return lambda out: ours(out, "prep", source, "--out", out, "--tokenizer", tokenizer)


def retokenize(source: Path, tokenizer: object) -> Program:
    return lambda out: ours(out, "retokenize", source, out, tokenizer)


def peer(name: str, source: Path, *tokenizers: Path, env: dict[str, str] | None = None) -> Program:
    def run(out: Path) -> Timed:
        program, variables = "benchmarks.tokenizing_peers", ONE_THREAD | (env or {})
        measured = measure_module(program, name, source, out, *tokenizers, env=variables)
        return Timed(measured, int(measured.stdout.split()[-1]))

    return run


def in_turns(work: Path, *programs: Program) -> list[Timed]:
    """Return each program's median run. They take turns, so a drift in speed affects all alike."""
    runs: list[list[Timed]] = [[] for _ in programs]
    for _ in range(_ROUNDS):
        for program, own in zip(programs, runs, strict=True):
            if not own or own[0].seconds < _RUN_ONCE_SECONDS:
                with tempfile.TemporaryDirectory(dir=work) as out:
                    own.append(program(Path(out)))
                os.sync()  # so that no program pays for another's writing
    return [sorted(own, key=lambda run: run.seconds)[len(own) // 2] for own in runs]


def speedup_row(job: str, ours: Timed, name: str, theirs: Timed) -> Row:
    _check_same_work(name, ours, theirs)
    return Row(job, str(ours), name, str(theirs), f"{theirs.seconds / ours.seconds:.1f}x as fast")


def time_ratio_row(job: str, ours: Timed, name: str, theirs: Timed) -> Row:
    _check_same_work(name, ours, theirs)
    return times_row(job, ours, name, theirs)


def times_row(job: str, own: Timed, name: str, other: Timed) -> Row:
    return Row(job, str(own), name, str(other), f"{own.seconds / other.seconds:.2f}x the time")


def tokenizer_json(spec: str, work: Path) -> Path:
    shardmill.load_tokenizer(spec).save(work / f"{spec}-tokenizer")
    return work / f"{spec}-tokenizer/tokenizer.json"


def ours(out: Path, *arguments: object, env: dict[str, str] | None = None) -> Timed:
    """Time one of our commands with two workers, and count the tokens that it wrote to `out`."""
    measured = measure([sys.executable, "-c", _WITH_OWN_TIME, *arguments, "--workers", 2], env)
    counts = json.loads((out / "manifest.json").read_bytes())["counts"]
    return Timed(measured, counts["tokens"] - counts["documents"])


def _check_same_work(name: str, ours: Timed, theirs: Timed) -> None:
    # Allow 0.1%, because some peers turn the text of a special token into that token.
    if abs(ours.tokens - theirs.tokens) > ours.tokens / 1000:
        raise RuntimeError(f"{name} wrote {theirs.tokens:,} tokens, and we {ours.tokens:,}")
