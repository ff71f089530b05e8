"""Runs the commands of docs/guides/cluster.md with Ray's own `ray start`, in a new home folder."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.commands import ROOT, contents, run, write_jsonl
from tests.marks import soak
from tests.references import prose

pytestmark = pytest.mark.slow

# Ray's dashboard process asks cloud metadata servers where it runs, even with reports off.
# And the switch that keeps Ray on loopback would also have `ray start` refuse a second node.
RAY = f"""#!{sys.executable}
import types, ray._private.services, ray.scripts.scripts as cli
ray._private.services.start_api_server = lambda *_, **__: (None, None)
cli.ray_constants = types.SimpleNamespace(**vars(cli.ray_constants) | dict(ENABLE_RAY_CLUSTER=True))
cli.main()
"""
# One other node, which like all of Slurm's tasks gets the environment and the shared home.
SRUN = '#!/bin/sh\nwhile [ "${1#--}" != "$1" ]; do shift 2; done\nexec "$@"\n'
HOSTNAME = "#!/bin/sh\necho 127.0.0.1\n"


@pytest.fixture
def home():
    """With a short path, for Ray's sockets. Whatever was started with this home ends with it."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield Path(folder)
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("HOME") == folder:
                    process.kill()


@pytest.mark.parametrize("example", [soak(0), 1], ids=["by hand", "on Slurm"])
def test_the_commands_work_as_typed(home, fitted, example):
    for name, program in {"ray": RAY, "srun": SRUN, "hostname": HOSTNAME}.items():
        (home / name).write_text(program)
        (home / name).chmod(0o755)
    write_jsonl(home / "text/a.jsonl", prose(2000))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    page = (ROOT / "docs/guides/cluster.md").read_text()
    script = re.findall(r"```bash\n(.*?)```", page, re.S)[example]
    here = {
        "node0": "127.0.0.1",
        "6379": port,
        "/shared": home,
        "--out": f"--tokenizer {fitted} --out",
    }
    for there, value in here.items():
        script = script.replace(there, str(value))

    env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {
        "HOME": str(home),
        "PATH": f"{home}:{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "RAY_TMPDIR": str(home / "t"),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray then binds to loopback, on Linux too
        "SLURM_NNODES": "2",
        "SLURM_CPUS_ON_NODE": "2",
        "SLURMD_NODENAME": "node0",
    }
    with (home / "log").open("w") as log:
        ended = subprocess.run(
            ["bash", "-ec", script], env=env, stdout=log, stderr=log, timeout=240
        )
    assert ended.returncode == 0, (home / "log").read_text()
    assert (home / ".ray/auth_token").read_text().strip() not in (home / "log").read_text()
    run("prep", home / "text", "--tokenizer", fitted, "--out", home / "local")
    assert contents(home / "shards/web") == contents(home / "local")
