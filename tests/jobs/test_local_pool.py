"""Local workers get the right environment, report how they died, and never stay behind."""

import os
import signal
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest

from shardmill.cli.table import COMMANDS
from shardmill.jobs.executors import Response
from shardmill.jobs.executors.local import LocalPool, WorkerDied

EVALUATOR = SimpleNamespace(handle=eval)  # a handler for which a worker has nothing to import
ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="it needs prctl or /proc")


def started(pool, count):
    pool.start(count)
    while count:
        count -= len(pool.events(timeout=60))
    return pool


def ask(pool, worker, expression):
    pool.send(worker, 0, f"__import__('os').{expression}")
    [response] = pool.events(timeout=60)
    assert isinstance(response, Response)
    return response.result


def test_closing_ends_busy_workers_and_their_server():
    with closing(started(LocalPool(EVALUATOR), 2)) as pool:
        pids = {ask(pool, n, call) for n in (0, 1) for call in ("getpid()", "getppid()")}
        pool.send(0, 0, "sum(range(10**12))")  # this never lets the worker look at its link
    assert len(pids) == 3
    assert not any(map(psutil.pid_exists, pids))


@pytest.mark.parametrize("victim", ["getpid()", pytest.param("getppid()", marks=ON_LINUX)])
def test_a_kill_is_reported_by_its_signal(victim):
    with closing(started(LocalPool(EVALUATOR), 2)) as pool:
        os.kill(ask(pool, 1, victim), signal.SIGTERM)
        with pytest.raises(WorkerDied, match="SIGTERM"):
            pool.events(timeout=60)


def test_workers_get_the_users_environment_as_it_is_when_they_start(monkeypatch):
    monkeypatch.setenv("ARROW_DEFAULT_MEMORY_POOL", "mimalloc")
    with closing(LocalPool(EVALUATOR)) as pool:
        monkeypatch.setenv("SET_AFTER_THE_SERVER_BEGAN", "yes")
        env = ask(started(pool, 1), 0, "environ.copy()")
    assert env["ARROW_DEFAULT_MEMORY_POOL"] == "mimalloc"
    assert env["SET_AFTER_THE_SERVER_BEGAN"] == "yes"


@ON_LINUX
def test_what_the_server_imports_starts_no_thread():
    """A lock that another thread holds during a fork stays locked in the worker."""
    modules = [f"shardmill.{it.module}" for it in COMMANDS.values() if it.starts_workers_early]
    program = f"import os, {', '.join(modules)}; print(len(os.listdir('/proc/self/task')))"
    env = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    assert subprocess.check_output([sys.executable, "-c", program], env=env) == b"1\n"
