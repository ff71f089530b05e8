"""Python programs in processes of their own, without the seconds that importing torch takes.

Each is forked from a server that has done those imports once. A test of how a program starts, or
of torchrun itself, needs `subprocess` instead.
"""

import atexit
import gc
import multiprocessing
import multiprocessing.connection
import os
import runpy
import signal
import socket
import sys
import tempfile
import traceback
import uuid

import torch
import torch.distributed as dist

from shardmill.runs import plots

_SECONDS = 300
_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(
    [
        "matplotlib.backends.backend_agg",
        "matplotlib.figure",
        "numba.np.arraymath",
        "pytest",
        "shardmill.runs.train",
        "torch._dynamo",
        "torch.distributed.fsdp",
    ]
)


class Program:
    """`python ARGUMENTS`, which begin with -m or -c. It prints into one file."""

    def __init__(self, *arguments, env=()):
        self._log = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        setup = list(map(str, arguments)), os.environ | dict(env), self._log.name
        self.process = _SERVER.Process(target=_run, args=setup)
        self.process.start()

    @property
    def output(self):
        self._log.seek(0)
        return self._log.read()

    def wait(self):
        """Return its exit status."""
        try:
            self.process.join(_SECONDS)
        finally:
            self.process.kill()
        return self.process.exitcode


def run_python(*arguments):
    """Run a program that must succeed, and return what it printed."""
    program = Program(*arguments)
    assert program.wait() == 0, program.output
    return program.output


def run_on_ranks(*arguments, ranks=2):
    """Run a program on each rank as torchrun does, with its store and variables, on loopback."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    env = {
        "MASTER_ADDR": store.host,
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "OMP_NUM_THREADS": "1",
        "TORCHELASTIC_RUN_ID": uuid.uuid4().hex,
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    if sys.platform == "linux":
        env["GLOO_SOCKET_IFNAME"] = "lo"
    programs = [
        Program(*arguments, env=env | {"RANK": str(rank), "LOCAL_RANK": str(rank)})
        for rank in range(ranks)
    ]
    running = {program.process.sentinel: program for program in programs}
    try:
        while running:  # in the order in which they end, since a failure may leave the rest waiting
            ended = multiprocessing.connection.wait(running, _SECONDS)
            assert ended, [program.output for program in programs]
            program = running.pop(ended[0])
            assert program.wait() == 0, program.output
    finally:
        for program in running.values():
            program.process.kill()
    return "".join(program.output for program in programs)


def _run(arguments, env, log):
    gc.freeze()  # or the first full collection would copy all of the server's pages
    os.environ.clear()
    os.environ.update(env)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(descriptor, stream.fileno())
    # A test run that a shell put in the background would pass on that it ignores Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    torch.set_num_threads(1)
    if "RANK" in env:  # ranks under torchrun itself still draw
        plots.plot_losses = lambda entries, title: None
    try:
        match arguments:
            case ["-m", module, *rest]:
                sys.argv = [module, *rest]
                runpy.run_module(module, run_name="__main__", alter_sys=True)
            case ["-c", code]:
                sys.argv = ["-c"]
                exec(code, vars(sys.modules["__main__"]))
    except Exception:
        traceback.print_exc()  # before the exit handlers, which may wait for other ranks
        sys.exit(1)
    finally:
        atexit._run_exitfuncs()  # multiprocessing would end the process without them
