"""`make gpu-check`, as far as it goes without a GPU."""

import os
import subprocess
import sys

import pytest
import torch

from benchmarks import gpu_check, gpu_learning
from tests.commands import ROOT

FAILS_AND_HANGS = """
import time, pytest
pytestmark = pytest.mark.cuda
def test_first(): assert 6 * 7 == 43
def test_second(): time.sleep(600)
"""


def test_a_time_out_keeps_the_tracebacks_and_stops_no_other_part(tmp_path, monkeypatch):
    (tmp_path / "test_it.py").write_text(FAILS_AND_HANGS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytest_flags = gpu_check.PARTS["tests"].rpartition(" ")[0]
    parts = {"learning": "no_such_module", "tests": f"{pytest_flags} test_it.py", "shapes": "this"}
    monkeypatch.setattr(gpu_check, "PARTS", parts)
    wait, report = subprocess.Popen.wait, tmp_path / "out/report.txt"

    def impatient(process, timeout=None):
        """The limit comes once the second test has begun, however slow the machine is."""
        while timeout == gpu_check.SECONDS and process.poll() is None:
            try:
                return wait(process, 0.5)
            except subprocess.TimeoutExpired:
                if "pytest" in process.args and "== 43" in report.read_text():
                    return wait(process, 0.5)
        return wait(process, timeout)

    monkeypatch.setattr(subprocess.Popen, "wait", impatient)
    assert gpu_check.main(["--out", "out", "--parts", "shapes", "tests", "learning"]) == 1
    text = report.read_text()
    assert "assert (6 * 7) == 43" in text and "line 5 in test_second" in text
    assert text.endswith("learning failed, tests ran out of time, shapes passed\n")


@pytest.mark.soak
def test_gpu_check_finds_its_tests(tmp_path):
    command = ["make", "gpu-check", f"PYTHON={sys.executable}", f"PROFILES={tmp_path}"]
    env = os.environ | {"PYTEST_ADDOPTS": "--collect-only"}
    subprocess.run([*command, "PARTS=tests shapes"], cwd=ROOT, env=env, check=True)
    assert (tmp_path / "report.txt").read_text().count("tests collected") == 2


@pytest.mark.soak
@pytest.mark.skipif(torch.cuda.is_available(), reason="`make gpu-check` runs it there")
def test_the_cpu_learns_real_text_as_the_cpu_does(monkeypatch, capsys):
    small = {"layers": 1, "width": 128, "heads": 1, "seq_len": 128}
    monkeypatch.setattr(gpu_learning, "SETTINGS", gpu_learning.SETTINGS | small)
    assert gpu_learning.main(["--device", "cpu", "--seconds", "10"]) == 0
    assert capsys.readouterr().out.count("0.0000 apart") == 2
