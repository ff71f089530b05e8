"""Time and test the GPU at hand, part by part, as `make gpu-check` does.

Each part is a process with a time limit, and runs whatever became of those before it. All that
they print is added to report.txt as it comes. Any other flag goes to the timings.
"""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from shardmill.cli.dispatch import run_command
from shardmill.cli.parser import Parser

SECONDS = 280  # for each part, so that any two end within ten minutes and all within thirty
_SECONDS_TO_END = 4  # that a part gets after each signal

_TIMING = "benchmarks.gpu --model"
_TESTS = "pytest -v -m cuda --noconftest --tb=short --no-summary -p benchmarks.gpu_check"
PARTS = {
    "gpt2": f"{_TIMING} gpt2",
    "speedrun": f"{_TIMING} speedrun",
    "document-mask": f"{_TIMING} speedrun --document-mask",
    "learning": "benchmarks.gpu_learning",
    "tests": f"{_TESTS} tests/training/test_cuda.py",
    "shapes": f"{_TESTS} tests/training/test_cuda_shapes.py",
}


def main(arguments: list[str] | None = None) -> int:
    parser = Parser("python -m benchmarks.gpu_check", __doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"), help="for the results")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="each part's time limit")
    flags, more = parser.parse_known_args(arguments)
    flags.out.mkdir(parents=True, exist_ok=True)

    def report(line: str) -> None:
        print(line, flush=True)
        with (flags.out / "report.txt").open("a") as file:
            print(line, file=file)

    verdicts = {}
    for part in sorted(set(flags.parts), key=list(PARTS).index):
        command = PARTS[part].split()
        if PARTS[part].startswith(_TIMING):
            command += ["--profile", str(flags.out / part), *more]
        report(f"== {part}, {time.strftime('%F %T')}")
        started = time.monotonic()
        verdicts[part] = _run(command, flags.seconds, report)
        report(f"== {part} {verdicts[part]} after {time.monotonic() - started:.0f} s\n")
    report(", ".join(f"{part} {verdict}" for part, verdict in verdicts.items()))
    return int(set(verdicts.values()) != {"passed"})


def _run(command: list[str], seconds: float, report: Callable[[str], None]) -> str:
    """Run a module. If it runs out of time, it prints where each of its threads stands."""

    def relay(lines: Iterable[str]) -> None:
        for line in lines:
            report(line.rstrip("\n"))

    process = subprocess.Popen(
        [sys.executable, "-u", "-X", "faulthandler", "-m", *command],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        start_new_session=True,
    )
    reader = threading.Thread(target=relay, args=[process.stdout], daemon=True)
    reader.start()
    try:
        return "failed" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        resource.prlimit(process.pid, resource.RLIMIT_CORE, (0, 0))
        process.send_signal(signal.SIGABRT)  # faulthandler answers it even inside a call to C
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_SECONDS_TO_END)
        return "ran out of time"
    finally:
        for number in (signal.SIGTERM, signal.SIGKILL):  # for torchrun and the compiler's workers
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, number)
            reader.join(_SECONDS_TO_END)


def pytest_runtest_logreport(report: Any) -> None:
    """As a plugin of pytest, print each failure at once, since the end may never come."""
    if report.failed:
        print(f"\n{report.longreprtext}\n{report.capstderr}", flush=True)


if __name__ == "__main__":
    run_command(main)
