"""Measures the time and memory of a whole process, its children included."""

import contextlib
import os
import resource
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import psutil

_SECONDS_BETWEEN_SAMPLES = 0.2


@dataclass(frozen=True)
class Measured:
    seconds: float
    cpu_seconds: float
    peak_bytes: int  # of the largest single process
    stdout: str


def measure(argv: Sequence[object], env: Mapping[str, str] | None = None) -> Measured:
    command = [str(part) for part in argv]
    cpu_before, peak = _children_cpu(), 0
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        started = time.perf_counter()
        process = subprocess.Popen(
            command, stdout=stdout, stderr=stderr, env={**os.environ, **(env or {})}
        )
        # Popen.wait with a timeout polls, and would see the end late.
        waiter = threading.Thread(target=process.wait, daemon=True)
        waiter.start()
        while waiter.is_alive():
            peak = max(peak, _peak_of_process_tree(process.pid))
            waiter.join(_SECONDS_BETWEEN_SAMPLES)
        seconds = time.perf_counter() - started
        stdout.seek(0)
        stderr.seek(0)
        if process.wait():
            raise RuntimeError(f"{' '.join(command)} failed:\n{stderr.read()[-3000:]}")
        return Measured(seconds, _children_cpu() - cpu_before, peak, stdout.read())


def measure_module(*arguments: object, env: Mapping[str, str] | None = None) -> Measured:
    """Measure `python -m ARGUMENTS`."""
    return measure([sys.executable, "-m", *arguments], env)


def _children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _peak_of_process_tree(pid: int) -> int:
    peak = 0
    with contextlib.suppress(psutil.Error, OSError):
        parent = psutil.Process(pid)
        for process in (parent, *parent.children(recursive=True)):
            peak = max(peak, _peak_of(process))
    return peak


def _peak_of(process: psutil.Process) -> int:
    """Return the peak memory that Linux records. On other systems, return the current memory."""
    if not psutil.LINUX:
        return process.memory_info().rss
    with open(f"/proc/{process.pid}/status") as status:
        marks = [int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM")]
    return max(marks, default=0)
