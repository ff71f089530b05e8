"""Each framework, stopped and resumed, on one process and on two."""

import os
import subprocess
import sys

import pytest

from tests.commands import ROOT
from tests.loader.frameworks.helpers import web
from tests.marks import soak
from tests.training.runs import launcher

pytestmark = pytest.mark.slow


def run(command):
    env = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    if sys.platform == "linux":
        env["GLOO_SOCKET_IFNAME"] = "lo"
    ended = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert ended.returncode == 0, ended.stderr
    return ended


@pytest.mark.parametrize("ranks", [soak(None), 2])
def test_the_examples_see_the_batches_of_an_unbroken_run(ranks, tmp_path):
    web(tmp_path / "shards/web")
    ended = run([*launcher(ranks), "-m", "tests.loader.frameworks.on_ranks"])
    assert all(f"rank {rank} passed" in ended.stdout for rank in range(ranks or 1))


def test_a_loader_imports_no_framework(data):
    program = f"""
import sys
from shardmill import *
next(iter(Loader({str(data)!r}))).to("meta").cu_seqlens
print(sys.modules.keys() & {{"accelerate", "lightning", "torchdata", "transformers"}})
"""
    assert run([sys.executable, "-c", program]).stdout == "set()\n"
