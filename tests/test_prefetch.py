"""The thread that works ahead for the loader and for downloads."""

import subprocess
import sys
import threading
import time

import pytest

from shardmill.prefetch import Prefetcher


def test_is_ready_follows_the_thread_and_an_error_comes_in_its_turn():
    may_start = threading.Event()

    def items():
        may_start.wait(30)
        yield 1
        raise KeyError("second")

    ahead = Prefetcher(items(), 2, join=False)
    assert not ahead.is_ready
    may_start.set()
    deadline = time.monotonic() + 30
    while not ahead.is_ready:
        assert time.monotonic() < deadline
        time.sleep(0.001)
    assert next(ahead) == 1
    with pytest.raises(KeyError, match="second"):
        next(ahead)
    assert ahead.is_ready and list(ahead) == []


@pytest.mark.parametrize("ending", ["pass", "del ahead", "ahead.close()"])
@pytest.mark.parametrize(("join", "seconds", "printed"), [(True, 0.1, "made\n"), (False, 60, "")])
def test_only_a_joined_thread_is_waited_for(ending, join, seconds, printed):
    program = f"""
import threading, time
from shardmill.prefetch import Prefetcher
started = threading.Event()
def items():
    started.set()
    time.sleep({seconds})
    yield print("made")
ahead = Prefetcher(items(), 1, join={join})
started.wait()
{ending}
"""
    ran = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=30
    )
    assert (ran.returncode, ran.stdout, ran.stderr) == (0, printed, "")
